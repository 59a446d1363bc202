//! A reference with a shape and strides: the pointer arithmetic under every view.

#![allow(unsafe_code)]

use std::iter::FusedIterator;
use std::marker::PhantomData;
use std::ops::Range;
use std::ptr::NonNull;
use std::{fmt, slice};

use super::{AnyRank, Fixed, IndexFor, OuterRank, Rank, View, ViewMut};
use crate::error::{ErrorKind, Result};
use crate::layout::{Extent, Layout, MAX_RANK, dense_start, is_contiguous, offset_at, row_major};

/// `&T` or `&mut T`, so that one piece of code serves both shared and mutable views.
pub trait Reference: Sized {
    type Element: Copy;
    /// `&[T]` or `&mut [T]`.
    type Slice: Into<NonNull<[Self::Element]>>
        + IntoIterator<Item = Self, IntoIter: DoubleEndedIterator>;
    /// [`View`] or [`ViewMut`].
    type View<R: Rank>;

    fn view<R: Rank>(elements: Strided<Self, R>) -> Self::View<R>;

    /// # Safety
    /// It must be sound to refer to the element in this way, for this type's lifetime.
    unsafe fn to(element: NonNull<Self::Element>) -> Self;

    /// # Safety
    /// It must be sound to refer to all the elements in this way, for this type's lifetime.
    unsafe fn to_slice(elements: NonNull<[Self::Element]>) -> Self::Slice;
}

macro_rules! reference {
    ($view:ident $($mut:ident)?) => {
        impl<'a, T: Copy> Reference for &'a $($mut)? T {
            type Element = T;
            type Slice = &'a $($mut)? [T];
            type View<R: Rank> = $view<'a, T, R>;

            #[inline]
            fn view<R: Rank>(elements: Strided<Self, R>) -> Self::View<R> {
                $view(elements)
            }

            #[inline]
            unsafe fn to(element: NonNull<T>) -> Self {
                // SAFETY: the caller has the right to this kind of reference for `'a`.
                unsafe { &$($mut)? *element.as_ptr() }
            }

            #[inline]
            unsafe fn to_slice(elements: NonNull<[T]>) -> Self::Slice {
                // SAFETY: the caller has the right to this kind of reference for `'a`.
                unsafe { &$($mut)? *elements.as_ptr() }
            }
        }
    };
}
reference!(View);
reference!(ViewMut mut);

/// Stands for one reference of type `P` to each element of a layout.
///
/// These invariants hold for the lifetime of `P`:
/// 1. The axes stay alive and unchanged, and their offsets and element count fit in an `isize`.
/// 2. Each index within the shape leads from `first` to an aligned, initialised element of one
///    allocation. If there are no elements, `first` is aligned but may dangle.
/// 3. If `P` is `&T`, nothing writes to the elements. If `P` is `&mut T`, the elements are distinct
///    and writable, and nothing else reaches them.
#[derive(Clone, Copy)]
pub struct Strided<P, R: Rank> {
    /// Untyped, since naming `P::Element` here would make a view invariant in its lifetime.
    first: NonNull<u8>,
    axes: R::Axes,
    references: PhantomData<P>,
}

// SAFETY: it stands for references of type `P`, and it only reads the axes.
unsafe impl<P: Send, R: Rank> Send for Strided<P, R> {}
// SAFETY: a shared `Strided` gives out only shared references, to the elements and to the axes.
unsafe impl<P: Sync, R: Rank> Sync for Strided<P, R> {}

impl<P: Reference, R: Rank> Strided<P, R> {
    /// # Safety
    /// The arguments must meet the type's invariants, and `R` must allow their number of axes. A
    /// fixed rank copies the slices, so only [`AnyRank`] needs them to last.
    #[inline]
    pub(super) unsafe fn new(
        first: NonNull<P::Element>,
        shape: &[usize],
        strides: &[isize],
    ) -> Self {
        Self { first: first.cast(), axes: R::from_slices(shape, strides), references: PhantomData }
    }

    /// Views another crate's memory, whose pointer may be anything if there are no elements.
    ///
    /// # Safety
    /// Apart from that pointer, the arguments must meet the contract of [`Strided::new`].
    #[inline]
    pub(crate) unsafe fn foreign(
        first: *const P::Element,
        shape: &[usize],
        strides: &[isize],
    ) -> Self {
        let first = NonNull::new(first.cast_mut()).filter(|_| !shape.contains(&0));
        // SAFETY: an empty view gets an aligned pointer here, and the caller vouches for the rest.
        unsafe { Self::new(first.unwrap_or(NonNull::dangling()), shape, strides) }
    }

    #[inline]
    pub(crate) fn first(&self) -> NonNull<P::Element> {
        self.first.cast()
    }

    /// The shape and the strides.
    #[inline]
    pub(crate) fn axes(&self) -> (&[usize], &[isize]) {
        // SAFETY: the axes are alive and unchanged, by invariant 1.
        unsafe { R::slices(&self.axes) }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.axes().0.iter().product()
    }

    /// Lends the elements to read, for as long as `self` is borrowed.
    #[inline]
    pub(super) fn shared(&self) -> Strided<&P::Element, R> {
        Strided { first: self.first, axes: self.axes, references: PhantomData }
    }

    /// Returns the offset of the element at `indices`, the last index, and a limit. The element
    /// exists only if the last index is below the limit.
    #[inline(always)]
    fn locate(&self, indices: &[usize]) -> (isize, usize, usize) {
        let (shape, strides) = self.axes();
        let mut offset = 0_isize;
        let mut last = 0;
        let mut limit = (indices.len() == shape.len()).into();
        for ((&index, &length), &stride) in indices.iter().zip(shape).zip(strides) {
            offset = offset.wrapping_add((index as isize).wrapping_mul(stride));
            limit = if last < limit { length } else { 0 };
            last = index;
        }
        (offset, last, limit)
    }

    #[inline]
    pub(crate) fn get(self, index: impl IndexFor<R>) -> Option<P> {
        let (offset, last, limit) = self.locate(index.indices());
        // SAFETY: the index is within the shape, and consuming `self` passes its access on.
        (last < limit).then(|| unsafe { P::to(self.first().offset(offset)) })
    }

    /// The element at `index`, or a panic. It makes a single check, against a limit that does not
    /// depend on the last index. Only in that form does a loop over the last index use vectors.
    #[inline(always)]
    #[track_caller]
    pub(crate) fn at(self, index: impl IndexFor<R>) -> P {
        let (offset, last, limit) = self.locate(index.indices());
        if last >= limit {
            // If only the other branch used these values, the optimiser would load them after the
            // check. It could then not move them out of a loop, and would split the check in two.
            std::hint::black_box((self.first, self.axes, limit));
            // SAFETY: the axes are alive and unchanged, by invariant 1.
            out_of_bounds(index, unsafe { R::expose(self.axes) }.0);
        }
        // SAFETY: the index is within the shape, and consuming `self` passes its access on.
        unsafe { P::to(self.first().offset(offset)) }
    }

    /// The elements as one slice if they are contiguous, and otherwise `self` again.
    #[inline]
    pub(crate) fn into_slice(self) -> Result<P::Slice, Self> {
        let (shape, strides) = self.axes();
        if !is_contiguous(shape, strides) {
            return Err(self);
        }
        // SAFETY: contiguous elements fill this slice, and consuming `self` passes its access on.
        Ok(unsafe { P::to_slice(NonNull::slice_from_raw_parts(self.first(), self.len())) })
    }

    /// The elements in the order of their addresses, if they fill that range once.
    #[inline]
    pub(crate) fn into_slice_memory_order(self) -> Option<P::Slice> {
        let (shape, strides) = self.axes();
        let lowest = dense_start(shape, strides)?;
        // SAFETY: `dense_start` has found that the elements fill the slice that starts at `lowest`,
        // and consuming `self` passes its access on.
        unsafe {
            Some(P::to_slice(NonNull::slice_from_raw_parts(
                self.first().offset(lowest),
                self.len(),
            )))
        }
    }

    /// The views along the first axis. There are none at rank 0.
    #[inline]
    pub(crate) fn outer(
        self,
    ) -> impl ExactSizeIterator<Item = P::View<R::Inner>> + DoubleEndedIterator
    where
        R: OuterRank,
    {
        let (shape, strides) = self.axes();
        let (&length, shape) = shape.split_first().unwrap_or((&0, &[]));
        let (&stride, strides) = strides.split_first().unwrap_or((&0, &[]));
        // An empty view's pointer dangles, and must not be moved.
        let stride = if shape.contains(&0) { 0 } else { stride };
        let first = self.first();
        let axes = R::Inner::from_slices(shape, strides);
        (0..length).map(move |index| {
            // SAFETY: the index is within the first axis. It comes up once, so no part is repeated.
            let first = unsafe { first.offset(index as isize * stride) }.cast();
            P::view(Strided { first, axes, references: PhantomData })
        })
    }

    /// The views along the last axis. There is one at rank 0.
    #[inline]
    pub(crate) fn rows(self) -> Rows<P, R> {
        Rows { left: 0..self.axes().0.iter().rev().skip(1).product(), whole: self }
    }
}

impl<'a, T: Copy, R: Rank> Strided<&'a T, R> {
    /// The shape and the strides in the types that users see.
    #[inline]
    pub(crate) fn public_axes(self) -> (R::Shape<'a>, R::Strides<'a>) {
        // SAFETY: the axes are alive and unchanged for `'a`, by invariant 1.
        unsafe { R::expose(self.axes) }
    }
}

impl<T: Copy, R: Rank> Strided<&mut T, R> {
    /// Lends the elements to write, for as long as `self` is borrowed.
    #[inline]
    pub(super) fn reborrow(&mut self) -> Strided<&mut T, R> {
        Strided { ..*self }
    }
}

impl<P: Reference, const N: usize> Strided<P, Fixed<N>> {
    /// A row-major view of all of `values`.
    #[inline(always)]
    pub(crate) fn reshaping(values: P::Slice, shape: [usize; N]) -> Result<Self> {
        const { assert!(N <= MAX_RANK, "a view has at most 64 axes") };
        let values = values.into();
        let mut strides = [0; N];
        row_major(&shape, &mut strides);
        Extent::measure(&shape, &mut strides, 8 * size_of::<P::Element>())
            .map_err(|overflow| overflow.describe(ErrorKind::Shape, &shape, &[]))?
            .expect_len(&shape, values.len())?;
        // SAFETY: the axes have been measured and cover the slice exactly once, and the slice's
        // access passes on.
        Ok(unsafe { Self::new(values.cast(), &shape, &strides) })
    }
}

impl<P: Reference> Strided<P, Fixed<1>> {
    #[inline]
    pub(super) fn of_slice(values: P::Slice) -> Self {
        let values = values.into();
        // SAFETY: the axis is that of the slice, and the slice's access passes on.
        unsafe { Self::new(values.cast(), &[values.len()], &[1]) }
    }
}

/// Takes its arguments by value, so that a loop that indexes can keep them in registers.
#[cold]
#[inline(never)]
#[track_caller]
fn out_of_bounds<R: Rank>(index: impl IndexFor<R>, shape: impl AsRef<[usize]>) -> ! {
    panic!("index {:?} is out of bounds for shape {:?}", index.indices(), shape.as_ref())
}

/// The rows of a view along its last axis, from [`View::rows`] or [`ViewMut::rows_mut`].
///
/// `P` is `&T` if the rows are [`View`]s, and `&mut T` if they are [`ViewMut`]s. With the `rayon`
/// feature, `into_par_iter` makes this an indexed parallel iterator.
#[derive(Clone)]
pub struct Rows<P, R: Rank = AnyRank> {
    /// Only the rows in `left` may be reached through this.
    whole: Strided<P, R>,
    /// The numbers of the rows that have not been given out.
    left: Range<usize>,
}

impl<P: Reference, R: Rank> Rows<P, R> {
    /// # Safety
    /// `number` must have just been taken out of `left`.
    #[inline]
    unsafe fn row(&self, number: usize) -> P::View<Fixed<1>> {
        let (shape, strides) = self.whole.axes();
        let (&len, outer) = shape.split_last().unwrap_or((&1, &[]));
        let step = strides.last().copied().unwrap_or(1);
        // An empty view's pointer dangles, and must not be moved.
        let offset = if len == 0 { 0 } else { offset_at(outer, strides, number) };
        // SAFETY: the row was in `left`, so it is within the shape and was not given out before.
        P::view(unsafe { Strided::new(self.whole.first().offset(offset), &[len], &[step]) })
    }

    /// The first `count` rows, and the others.
    pub(super) fn split_at(self, count: usize) -> (Self, Self) {
        let Range { start, end } = self.left;
        let middle = start + count.min(end - start);
        let part = |left| Self { whole: Strided { ..self.whole }, left };
        (part(start..middle), part(middle..end))
    }
}

impl<P: Reference, R: Rank> Iterator for Rows<P, R> {
    type Item = P::View<Fixed<1>>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        self.nth(0)
    }

    #[inline]
    fn nth(&mut self, skipped: usize) -> Option<Self::Item> {
        // SAFETY: the number has just been taken out of `left`.
        self.left.nth(skipped).map(|number| unsafe { self.row(number) })
    }

    #[inline]
    fn size_hint(&self) -> (usize, Option<usize>) {
        self.left.size_hint()
    }
}

impl<P: Reference, R: Rank> DoubleEndedIterator for Rows<P, R> {
    #[inline]
    fn next_back(&mut self) -> Option<Self::Item> {
        // SAFETY: the number has just been taken out of `left`.
        self.left.next_back().map(|number| unsafe { self.row(number) })
    }
}

impl<P: Reference, R: Rank> ExactSizeIterator for Rows<P, R> {}
impl<P: Reference, R: Rank> FusedIterator for Rows<P, R> {}

impl<P, R: Rank> fmt::Debug for Rows<P, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rows {:?}", self.left)
    }
}

/// How the views and guards of one rank store their shape and strides. This seals [`Rank`].
#[doc(hidden)]
pub trait StoredAxes: Copy {
    const NDIM: Option<usize>;
    /// A shape and strides that a view can copy.
    type Axes: Copy;
    /// A shape and strides that borrow nothing.
    type Owned: Send + Sync;

    /// Zeroed axes. `NDIM` must allow the rank.
    fn blank(ndim: usize) -> Result<Self::Owned>;
    fn parts(owned: &Self::Owned) -> (&[usize], &[isize]);
    fn parts_mut(owned: &mut Self::Owned) -> (&mut [usize], &mut [isize]);
    /// `NDIM` must allow the length of the slices.
    fn from_slices(shape: &[usize], strides: &[isize]) -> Self::Axes;

    /// # Safety
    /// The slices that `axes` was made from must be alive and unchanged while the result is used.
    unsafe fn slices(axes: &Self::Axes) -> (&[usize], &[isize]);

    /// The shape and strides in the types that users see.
    ///
    /// # Safety
    /// The slices that `axes` was made from must be alive and unchanged for `'a`.
    unsafe fn expose<'a>(axes: Self::Axes) -> PublicAxes<'a, Self>
    where
        Self: Rank;
}

type PublicAxes<'a, R> = (<R as Rank>::Shape<'a>, <R as Rank>::Strides<'a>);

impl<const N: usize> StoredAxes for Fixed<N> {
    const NDIM: Option<usize> = Some(N);
    type Axes = ([usize; N], [isize; N]);
    type Owned = Self::Axes;

    #[inline]
    fn blank(_: usize) -> Result<Self::Owned> {
        Ok(([0; N], [0; N]))
    }

    #[inline]
    fn parts_mut((shape, strides): &mut Self::Owned) -> (&mut [usize], &mut [isize]) {
        (shape, strides)
    }

    #[inline]
    fn parts((shape, strides): &Self::Owned) -> (&[usize], &[isize]) {
        (shape, strides)
    }

    #[inline]
    fn from_slices(shape: &[usize], strides: &[isize]) -> Self::Axes {
        (std::array::from_fn(|axis| shape[axis]), std::array::from_fn(|axis| strides[axis]))
    }

    #[inline]
    unsafe fn slices(axes: &Self::Axes) -> (&[usize], &[isize]) {
        Self::parts(axes)
    }

    #[inline]
    unsafe fn expose<'a>(axes: Self::Axes) -> PublicAxes<'a, Self> {
        axes
    }
}

// The axes are raw pointers, because references here would make `View<'a>` invariant in `'a`.
impl StoredAxes for AnyRank {
    const NDIM: Option<usize> = None;
    type Axes = (*const usize, *const isize, usize);
    type Owned = Layout;

    #[inline]
    fn blank(ndim: usize) -> Result<Layout> {
        Layout::blank(ndim)
    }

    #[inline]
    fn parts_mut(owned: &mut Layout) -> (&mut [usize], &mut [isize]) {
        owned.parts_mut()
    }

    #[inline]
    fn parts(owned: &Layout) -> (&[usize], &[isize]) {
        (owned.shape(), owned.strides())
    }

    #[inline]
    fn from_slices(shape: &[usize], strides: &[isize]) -> Self::Axes {
        (shape.as_ptr(), strides.as_ptr(), shape.len().min(strides.len()))
    }

    #[inline]
    unsafe fn slices(axes: &Self::Axes) -> (&[usize], &[isize]) {
        // SAFETY: the caller keeps the original slices alive while the result is used.
        unsafe { Self::expose(*axes) }
    }

    #[inline]
    unsafe fn expose<'a>((shape, strides, ndim): Self::Axes) -> PublicAxes<'a, Self> {
        // SAFETY: both pointers came from slices of at least `ndim` items, which the caller keeps
        // alive for `'a`.
        unsafe { (slice::from_raw_parts(shape, ndim), slice::from_raw_parts(strides, ndim)) }
    }
}
