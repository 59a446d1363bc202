//! Ranks known at compile time or at run time, and the indices that each takes.

/// The number of axes of a view: [`Fixed`] or [`AnyRank`].
pub trait Rank: sealed::Rank + 'static {
    /// A view's shape: `[usize; N]` for a fixed rank, and otherwise `&[usize]`.
    type Shape<'a>: Copy + AsRef<[usize]>;
    /// A view's strides: `[isize; N]` for a fixed rank, and otherwise `&[isize]`.
    type Strides<'a>: Copy + AsRef<[isize]>;
}

/// Exactly `N` axes. Indexing with the wrong number of indices does not compile.
#[derive(Clone, Copy, Debug)]
pub enum Fixed<const N: usize> {}

/// Any number of axes.
#[derive(Clone, Copy, Debug)]
pub enum AnyRank {}

/// A rank that has a first axis to iterate over: [`AnyRank`], or [`Fixed`] from 1 to 8.
pub trait OuterRank: Rank {
    /// The rank without that axis.
    type Inner: Rank;
}

/// An index into a view of rank `R`: an array with an entry for each axis, a lone `usize`
/// for one axis, or a slice for [`AnyRank`].
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot index a view of rank `{R}`",
    note = "indices are `usize`, one for each axis: `view[[i, j]]`, or `view[i]` for one axis"
)]
pub trait IndexFor<R: Rank>: sealed::Index {}

pub(crate) mod sealed {
    pub use crate::view::strided::StoredAxes as Rank;

    pub trait Index {
        fn indices(&self) -> &[usize];
    }
}

impl<const N: usize> Rank for Fixed<N> {
    type Shape<'a> = [usize; N];
    type Strides<'a> = [isize; N];
}

impl Rank for AnyRank {
    type Shape<'a> = &'a [usize];
    type Strides<'a> = &'a [isize];
}

impl OuterRank for AnyRank {
    type Inner = Self;
}

macro_rules! outer_ranks {
    ($($n:literal)*) => {$(
        impl OuterRank for Fixed<$n> {
            type Inner = Fixed<{ $n - 1 }>;
        }
    )*};
}
outer_ranks!(1 2 3 4 5 6 7 8);

impl sealed::Index for usize {
    #[inline]
    fn indices(&self) -> &[usize] {
        std::slice::from_ref(self)
    }
}

impl<const N: usize> sealed::Index for [usize; N] {
    #[inline]
    fn indices(&self) -> &[usize] {
        self
    }
}

impl sealed::Index for &[usize] {
    #[inline]
    fn indices(&self) -> &[usize] {
        self
    }
}

impl IndexFor<Fixed<1>> for usize {}
impl IndexFor<AnyRank> for usize {}
impl<const N: usize> IndexFor<Fixed<N>> for [usize; N] {}
impl<const N: usize> IndexFor<AnyRank> for [usize; N] {}
impl IndexFor<AnyRank> for &[usize] {}
