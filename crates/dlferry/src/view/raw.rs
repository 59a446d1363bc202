//! A typed pointer with a layout: the arithmetic under every view. It reads no element.

#![allow(unsafe_code)]

use std::ptr::{self, NonNull};

use super::{AnyRank, Fixed, IndexFor, OuterRank, Rank, out_of_bounds, walk};
use crate::element::checked_dtype;
use crate::engine::Side;
use crate::engine::sweep::{Role, Track};
use crate::error::Result;
use crate::layout::{Layout, dense_start, is_contiguous};
use crate::tensor::{check_len, measure};
use crate::{Element, Packing};

/// Invariant: the axes are measured and outlive the value, and each index within the shape
/// leads from `first` to an aligned `T` in one allocation.
pub(crate) struct RawView<T, R: Rank> {
    first: NonNull<T>,
    axes: R::Axes,
}

impl<T, R: Rank> Clone for RawView<T, R> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T, R: Rank> Copy for RawView<T, R> {}

impl<T, R: Rank> RawView<T, R> {
    /// # Safety
    /// The invariant must hold for as long as the value, or any made from it, is used.
    #[inline]
    pub(crate) unsafe fn new(first: NonNull<T>, axes: R::Axes) -> Self {
        Self { first, axes }
    }

    #[inline]
    pub(super) fn first(&self) -> NonNull<T> {
        self.first
    }

    #[inline]
    pub(super) fn axes(&self) -> R::Axes {
        self.axes
    }

    #[inline]
    pub(super) fn slices(&self) -> (&[usize], &[isize]) {
        // SAFETY: the invariant.
        unsafe { R::slices(&self.axes) }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.slices().0.iter().product()
    }

    /// # Safety
    /// The result may point to the axes in `self`, so it must not be used once `self` has moved.
    #[inline]
    pub(super) unsafe fn any_rank(&self) -> RawView<T, AnyRank> {
        let (shape, strides) = self.slices();
        RawView { first: self.first, axes: AnyRank::from_slices(shape, strides) }
    }

    /// The offset of the element at `indices`, its last index, and a limit. The element exists
    /// only if that index is below the limit.
    #[inline(always)]
    fn locate(&self, indices: &[usize]) -> (isize, usize, usize) {
        let (shape, strides) = self.slices();
        let mut offset = 0_isize;
        let mut last = 0;
        let mut limit = (indices.len() == shape.len()).into();
        for ((&index, &length), &stride) in indices.iter().zip(shape).zip(strides) {
            offset = offset.wrapping_add((index as isize).wrapping_mul(stride));
            (last, limit) = (index, if last < limit { length } else { 0 });
        }
        (offset, last, limit)
    }

    #[inline]
    pub(super) fn element(&self, indices: &[usize]) -> Option<NonNull<T>> {
        let (offset, last, limit) = self.locate(indices);
        // SAFETY: the offset is that of an element.
        (last < limit).then(|| unsafe { self.first.offset(offset) })
    }

    /// [`RawView::element`] or a panic, in the one form in which a loop over the last index still
    /// uses vectors: a single check, against a limit that does not change.
    #[inline(always)]
    #[track_caller]
    pub(super) fn at(&self, index: impl IndexFor<R>) -> NonNull<T> {
        let (offset, last, limit) = self.locate(index.indices());
        if last >= limit {
            // If only the other path used these, the optimiser would load them after the check,
            // where they could not be moved out of a loop, and would split the check in two.
            std::hint::black_box((*self, limit));
            // SAFETY: the axes are valid while `self` is used.
            out_of_bounds(index, unsafe { R::expose(self.axes) }.0);
        }
        // SAFETY: the offset is that of an element.
        unsafe { self.first.offset(offset) }
    }

    #[inline]
    pub(super) fn flat(&self) -> Option<NonNull<[T]>> {
        let (shape, strides) = self.slices();
        is_contiguous(shape, strides).then(|| NonNull::slice_from_raw_parts(self.first, self.len()))
    }

    /// The elements in the order of their addresses, if they fill that range once.
    #[inline]
    pub(super) fn flat_in_memory_order(&self) -> Option<NonNull<[T]>> {
        let (shape, strides) = self.slices();
        // SAFETY: the offset is that of an element, or 0 if there is none.
        let lowest = unsafe { self.first.offset(dense_start(shape, strides)?) };
        Some(NonNull::slice_from_raw_parts(lowest, self.len()))
    }

    /// The number of rows along the last axis; one at rank 0.
    #[inline]
    pub(super) fn row_count(&self) -> usize {
        self.slices().0.iter().rev().skip(1).product()
    }

    /// # Safety
    /// `index` must be less than [`RawView::row_count`].
    #[inline]
    pub(super) unsafe fn row(&self, index: usize) -> RawView<T, Fixed<1>> {
        let (shape, strides) = self.slices();
        let (&len, outer) = shape.split_last().unwrap_or((&1, &[]));
        // An empty view's pointer dangles, and must not be moved.
        let offset = if len == 0 { 0 } else { walk::offset(outer, strides, index) };
        // SAFETY: the row is within the shape.
        let first = unsafe { self.first.offset(offset) };
        RawView { first, axes: ([len], [strides.last().copied().unwrap_or(1)]) }
    }

    /// The view as an operand of a sweep.
    #[inline]
    pub(super) fn track(&self, role: Role) -> Track<'_>
    where
        T: Element,
    {
        let data = self.first.as_ptr().cast();
        let (shape, strides) = self.slices();
        let dtype = checked_dtype::<T>();
        let packing = Packing::Padded;
        Track::new(Side { data, offset: 0, dtype, packing, shape, strides }, role)
    }

    /// The views along the first axis; none at rank 0.
    #[inline]
    pub(super) fn outer(
        self,
    ) -> impl ExactSizeIterator<Item = RawView<T, R::Inner>> + DoubleEndedIterator
    where
        R: OuterRank,
    {
        let (shape, strides) = self.slices();
        let (&length, shape) = shape.split_first().unwrap_or((&0, &[]));
        let (&stride, strides) = strides.split_first().unwrap_or((&0, &[]));
        // An empty view's pointer dangles, and must not be moved.
        let stride = if shape.contains(&0) { 0 } else { stride };
        let first = self.first;
        let axes = R::Inner::from_slices(shape, strides);
        (0..length).map(move |index| RawView {
            // SAFETY: each index is within the first axis.
            first: unsafe { first.offset(index as isize * stride) },
            axes,
        })
    }
}

impl<T: Element, const N: usize> RawView<T, Fixed<N>> {
    /// A row-major view of all of `values`.
    ///
    /// # Safety
    /// `values` must be a slice for as long as the value, or any made from it, is used.
    #[inline]
    pub(super) unsafe fn of_slice(shape: [usize; N], values: NonNull<[T]>) -> Result<Self> {
        let (layout, extent) = measure(&shape, checked_dtype::<T>(), Packing::Padded)?;
        check_len(&shape, extent, values.len())?;
        Ok(Self { first: values.cast(), axes: Fixed::from_slices(&shape, layout.strides()) })
    }
}

/// How the views and guards of one rank store their shape and strides. This seals [`Rank`].
pub trait StoredAxes: Sized {
    #[doc(hidden)]
    const NDIM: Option<usize>;
    /// A shape and strides that a view can copy.
    #[doc(hidden)]
    type Axes: Copy;
    /// A shape and strides that borrow nothing.
    #[doc(hidden)]
    type Owned: Send + Sync;

    /// Zeroed axes, given a rank that `NDIM` allows.
    #[doc(hidden)]
    fn blank(ndim: usize) -> Result<Self::Owned>;
    #[doc(hidden)]
    fn parts(owned: &Self::Owned) -> (&[usize], &[isize]);
    #[doc(hidden)]
    fn parts_mut(owned: &mut Self::Owned) -> (&mut [usize], &mut [isize]);
    /// Given slices of a length that `NDIM` allows.
    #[doc(hidden)]
    fn from_slices(shape: &[usize], strides: &[isize]) -> Self::Axes;

    /// # Safety
    /// Whatever `axes` was made from must be alive and unchanged while the slices are in use.
    #[doc(hidden)]
    unsafe fn slices(axes: &Self::Axes) -> (&[usize], &[isize]);

    /// The shape and strides in the types that users see.
    ///
    /// # Safety
    /// Whatever `axes` was made from must be alive and unchanged for `'a`.
    #[doc(hidden)]
    unsafe fn expose<'a>(axes: Self::Axes) -> (Self::Shape<'a>, Self::Strides<'a>)
    where
        Self: Rank;
}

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

    /// # Safety
    /// As the trait says.
    #[inline]
    unsafe fn slices((shape, strides): &Self::Axes) -> (&[usize], &[isize]) {
        (shape, strides)
    }

    /// # Safety
    /// As the trait says.
    #[inline]
    unsafe fn expose<'a>(
        axes: Self::Axes,
    ) -> (<Self as Rank>::Shape<'a>, <Self as Rank>::Strides<'a>) {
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

    /// # Safety
    /// As the trait says.
    #[inline]
    unsafe fn slices(axes: &Self::Axes) -> (&[usize], &[isize]) {
        // SAFETY: the caller's promise.
        unsafe { Self::expose(*axes) }
    }

    /// # Safety
    /// As the trait says.
    #[inline]
    unsafe fn expose<'a>(
        (shape, strides, ndim): Self::Axes,
    ) -> (<Self as Rank>::Shape<'a>, <Self as Rank>::Strides<'a>) {
        // SAFETY: these came from slices that the caller says are still there.
        unsafe {
            (&*ptr::slice_from_raw_parts(shape, ndim), &*ptr::slice_from_raw_parts(strides, ndim))
        }
    }
}
