//! The public views: shared and mutable, with borrowed axes or with their own.

use std::ops::RangeBounds;

use super::{AnyRank, Fixed, Iter, Part, Rank, Strided, read_methods, write_methods};
use crate::Element;
use crate::engine::walk::{Operand, Role};
use crate::error::Result;

/// A typed, shared view of host memory: the strided counterpart of `&[T]`.
///
/// It is `Copy`, `Send` and `Sync`, and holds no Python object, so it can be used while the GIL
/// is released.
///
/// `T` can be any `Copy` type, such as the number of an operator that is being differentiated. Only
/// the methods that copy, fill or map the elements need an [`Element`].
///
/// ```
/// use dlferry::View;
///
/// let matrix = View::from_slice([2, 3], &[0, 1, 2, 3, 4, 5])?;
/// assert_eq!(matrix[[1, 0]], 3);
/// let sums: Vec<i32> = matrix.rows().map(|row| row.iter().sum()).collect();
/// assert_eq!(sums, [3, 12]);
///
/// // Rearranging never copies, so the result may not be contiguous.
/// let columns = matrix.permute([1, 0])?;
/// assert_eq!(columns.as_slice(), None);
/// assert_eq!(columns.as_slice_memory_order(), matrix.as_slice());
/// assert_eq!(*columns.contiguous_slice()?, [0, 3, 1, 4, 2, 5]);
/// assert_eq!(columns.slice(0, 1..)?.to_vec()?, [1, 4, 2, 5]);
/// assert_eq!(matrix.reshape([-1, 1, 2])?.shape(), [3, 1, 2]);
///
/// // These make new tensors.
/// let halves = matrix.map(|value| value as f32 / 2.0)?;
/// let sums = matrix.zip_map(&halves.read::<f32>()?, |value, half| value as f32 + half)?;
/// assert_eq!(sums.select(0, 0)?.to_vec::<f32>()?, [0.0, 1.5, 3.0]);
/// assert_eq!(columns.zeros_like::<f32>()?.strides(), [1, 3]);
/// # Ok::<(), dlferry::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct View<'a, T, R: Rank = AnyRank>(pub(crate) Strided<&'a T, R>);

/// A typed, exclusive view of host memory: the strided counterpart of `&mut [T]`.
///
/// It is `Send` and `Sync`, and holds no Python object, so it can be used while the GIL is
/// released.
pub struct ViewMut<'a, T, R: Rank = AnyRank>(pub(crate) Strided<&'a mut T, R>);

/// A [`View`] that holds its own shape and strides: the result of [`View::slice`] and its
/// relatives. It has the methods of a view, and lends one with [`view`](Self::view).
#[derive(Clone)]
pub struct Subview<'a, T, R: Rank = AnyRank>(pub(crate) Part<&'a T, R>);

/// A [`ViewMut`] that holds its own shape and strides: the result of [`ViewMut::slice_mut`] and
/// its relatives. It has the methods of a view, and lends one with [`view_mut`](Self::view_mut).
pub struct SubviewMut<'a, T, R: Rank = AnyRank>(pub(crate) Part<&'a mut T, R>);

impl<'a, T: Copy, const N: usize> View<'a, T, Fixed<N>> {
    /// A row-major view of a slice.
    ///
    /// # Errors
    /// If the shape does not match the number of values.
    #[inline(always)]
    pub fn from_slice(shape: [usize; N], values: &'a [T]) -> Result<Self> {
        Strided::reshaping(values, shape).map(Self)
    }
}

impl<'a, T: Copy, const N: usize> ViewMut<'a, T, Fixed<N>> {
    /// A mutable, row-major view of a slice.
    ///
    /// # Errors
    /// If the shape does not match the number of values.
    #[inline(always)]
    pub fn from_slice(shape: [usize; N], values: &'a mut [T]) -> Result<Self> {
        Strided::reshaping(values, shape).map(Self)
    }
}

impl<T: Copy, R: Rank> View<'_, T, R> {
    #[inline]
    fn view(&self) -> Self {
        *self
    }

    /// The view as an operand that a walk reads.
    #[inline]
    pub(crate) fn operand(&self) -> Operand<'_>
    where
        T: Element,
    {
        self.0.operand(Role::Read)
    }
}

impl<'a, T: Copy, R: Rank> ViewMut<'a, T, R> {
    /// A shared view of the same elements.
    #[inline]
    pub fn view(&self) -> View<'_, T, R> {
        View(self.0.shared())
    }

    /// A mutable view for a shorter time, to pass on without giving this view up.
    #[inline]
    pub fn view_mut(&mut self) -> ViewMut<'_, T, R> {
        ViewMut(self.0.reborrow())
    }

    /// The elements as one slice for the view's whole lifetime, if they are contiguous.
    #[inline]
    pub fn into_slice(self) -> Option<&'a mut [T]> {
        self.0.into_slice().ok()
    }

    /// The view as an operand that a walk updates.
    #[inline]
    pub(crate) fn operand(&self) -> Operand<'_>
    where
        T: Element,
    {
        self.0.operand(Role::Update)
    }
}

impl<T: Copy, R: Rank> Subview<'_, T, R> {
    /// The elements as a plain view.
    #[inline]
    pub fn view(&self) -> View<'_, T, R> {
        View(self.0.shared())
    }
}

/// The methods that rearrange a `SubviewMut` take it by value, so that they chain. To keep it, call
/// them on its [`view_mut`](Self::view_mut).
impl<'a, T: Copy, R: Rank> SubviewMut<'a, T, R> {
    /// The elements as a plain, shared view.
    #[inline]
    pub fn view(&self) -> View<'_, T, R> {
        View(self.0.shared())
    }

    /// The elements as a plain, mutable view.
    #[inline]
    pub fn view_mut(&mut self) -> ViewMut<'_, T, R> {
        ViewMut(self.0.reborrow())
    }

    /// The indices of `axis` that are in `range`, to write.
    pub fn slice_mut(self, axis: usize, range: impl RangeBounds<usize>) -> Result<Self> {
        self.0.slice(axis, range).map(Self)
    }

    /// The axes reordered as by [`View::permute`], to write.
    pub fn permute_mut(self, axes: impl AsRef<[usize]>) -> Result<Self> {
        self.0.permute(axes.as_ref()).map(Self)
    }

    /// The elements under another shape as by [`View::reshape`], to write.
    pub fn reshape_mut<I: Copy + TryInto<i128>>(
        self,
        shape: impl AsRef<[I]>,
    ) -> Result<SubviewMut<'a, T>> {
        self.0.reshape(shape.as_ref()).map(SubviewMut)
    }
}

impl<'a, T: Copy, R: Rank> IntoIterator for View<'a, T, R> {
    type Item = &'a T;
    type IntoIter = Iter<&'a T, R>;

    #[inline]
    fn into_iter(self) -> Self::IntoIter {
        self.0.iter()
    }
}

impl<'a, T: Copy, R: Rank> IntoIterator for ViewMut<'a, T, R> {
    type Item = &'a mut T;
    type IntoIter = Iter<&'a mut T, R>;

    #[inline]
    fn into_iter(self) -> Self::IntoIter {
        self.0.iter()
    }
}

read_methods!(['a] View<'a, T, R>, T: Copy, elements: 'a, parts: 'a = |view| Part::whole(view.0)?);
read_methods!(['a] Subview<'a, T, R>, T: Copy, elements: '_, parts: 'a = |part| part.0.clone());
read_methods!(ViewMut<'_, T, R>, T: Copy);
write_methods!(ViewMut<'_, T, R>, T: Copy);
read_methods!(SubviewMut<'_, T, R>, T: Copy);
write_methods!(without_parts SubviewMut<'_, T, R>, T: Copy);
