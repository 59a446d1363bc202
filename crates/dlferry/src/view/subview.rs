//! Views with a layout of their own: slices, permutations, reshapes and broadcasts.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::RangeBounds;
use std::ptr::NonNull;

use super::raw::RawView;
use super::{AnyRank, AsView, Rank, View, ViewMut, forward_reads, forward_writes};
use crate::Element;
use crate::error::{ErrorKind, Result, bail};
use crate::layout::{Extent, Layout, infer_shape};

/// Invariant: the layout is measured, and each index within it leads from `first` to an element
/// of the view that this was made from. Only `broadcast` lets two indices lead to the same one.
#[derive(Clone)]
struct Part<T> {
    first: NonNull<T>,
    layout: Layout,
}

// SAFETY: it only does arithmetic on the pointer, and its holders say what may be shared.
unsafe impl<T: Element> Send for Part<T> {}
// SAFETY: as above.
unsafe impl<T: Element> Sync for Part<T> {}

impl<T: Element> Part<T> {
    fn whole<R: Rank>(view: &RawView<T, R>) -> Result<Self> {
        let (shape, strides) = view.slices();
        Ok(Self { first: view.first(), layout: Layout::new(shape, Some(strides))? })
    }

    /// # Safety
    /// `layout`, `offset` elements on, must only select among the elements of `self`.
    unsafe fn rearranged(&self, (mut layout, offset): (Layout, isize)) -> Result<Self> {
        let (shape, strides) = layout.parts_mut();
        let extent = Extent::measure(shape, strides, 8 * size_of::<T>())
            .map_err(|overflow| overflow.describe(ErrorKind::Shape, shape, strides))?;
        // An empty view's pointer dangles, and must not be moved.
        let offset = if extent.len == 0 { 0 } else { offset };
        // SAFETY: the offset is that of an element, whose memory the holder of `self` borrows.
        Ok(Self { first: unsafe { self.first.offset(offset) }, layout })
    }

    fn slice(&self, axis: usize, range: impl RangeBounds<usize>) -> Result<Self> {
        // SAFETY: a transformation of our own layout.
        unsafe { self.rearranged(self.layout.slice(axis, range, 1)?) }
    }

    fn permute(&self, axes: &[usize]) -> Result<Self> {
        // SAFETY: a transformation of our own layout.
        unsafe { self.rearranged((self.layout.permute(axes)?, 0)) }
    }

    fn broadcast(&self, shape: &[usize]) -> Result<Self> {
        // SAFETY: a transformation of our own layout.
        unsafe { self.rearranged((self.layout.broadcast(shape)?, 0)) }
    }

    fn reshape<I: Copy + TryInto<i128>>(&self, shape: &[I]) -> Result<Self> {
        let shape: Vec<_> = shape.iter().map(|&n| n.try_into().unwrap_or(i128::MAX)).collect();
        let own = self.layout.shape();
        let strides = self.layout.strides();
        let Some(layout) = self.layout.reshape(infer_shape(&shape, own.iter().product())?) else {
            bail!(
                CopyNeeded,
                "reshaping a view of shape {own:?} with strides {strides:?} to {shape:?} needs a \
                 copy; make one with contiguous_slice, and view that with View::from_slice"
            );
        };
        // SAFETY: a transformation of our own layout.
        unsafe { self.rearranged((layout, 0)) }
    }

    /// # Safety
    /// `R` must allow the layout's rank, and the result must not outlive the borrow of `self`.
    #[inline]
    unsafe fn raw<R: Rank>(&self) -> RawView<T, R> {
        let axes = R::from_slices(self.layout.shape(), self.layout.strides());
        // SAFETY: the invariant, and the caller's promise.
        unsafe { RawView::new(self.first, axes) }
    }
}

/// A [`View`] that holds its own shape and strides: the result of [`View::slice`] and its
/// relatives. It has the methods of a view, and lends one with [`view`](Self::view).
pub struct Subview<'a, T: Element, R: Rank = AnyRank>(Part<T>, PhantomData<View<'a, T, R>>);

/// A [`ViewMut`] that holds its own shape and strides: the result of [`ViewMut::slice_mut`] and
/// its relatives. It has the methods of a view, and lends one with [`view_mut`](Self::view_mut).
pub struct SubviewMut<'a, T: Element, R: Rank = AnyRank>(Part<T>, PhantomData<ViewMut<'a, T, R>>);

/// These never copy, and fail on an axis, range or shape that does not fit.
impl<'a, T: Element, R: Rank> View<'a, T, R> {
    /// The indices of `axis` that are in `range`.
    ///
    /// ```
    /// let matrix = dlferry::View::from_slice([2, 3], &[0, 1, 2, 3, 4, 5])?;
    /// let part = matrix.slice(1, 1..)?.permute([1, 0])?;
    /// assert_eq!(part.to_vec()?, [1, 4, 2, 5]);
    /// # Ok::<(), dlferry::Error>(())
    /// ```
    pub fn slice(&self, axis: usize, range: impl RangeBounds<usize>) -> Result<Subview<'a, T, R>> {
        self.whole()?.slice(axis, range)
    }

    /// The axes reordered: axis `i` of the result is axis `axes[i]` of `self`.
    pub fn permute(&self, axes: impl AsRef<[usize]>) -> Result<Subview<'a, T, R>> {
        self.whole()?.permute(axes)
    }

    /// The same elements in row-major order under another shape, in which one length may be -1
    /// for whatever is left. It fails with [`ErrorKind::CopyNeeded`] if no strides describe that.
    ///
    /// ```
    /// let means = dlferry::View::from_slice([3], &[0.485, 0.456, 0.406])?;
    /// assert_eq!(means.reshape([-1, 1, 1])?.shape(), [3, 1, 1]);
    /// # Ok::<(), dlferry::Error>(())
    /// ```
    pub fn reshape<I: Copy + TryInto<i128>>(
        &self,
        shape: impl AsRef<[I]>,
    ) -> Result<Subview<'a, T>> {
        self.whole()?.reshape(shape)
    }

    /// Repeated to fill `shape`, by NumPy's rules.
    pub fn broadcast(&self, shape: impl AsRef<[usize]>) -> Result<Subview<'a, T>> {
        self.whole()?.broadcast(shape)
    }

    fn whole(&self) -> Result<Subview<'a, T, R>> {
        Ok(Subview(Part::whole(&self.raw)?, PhantomData))
    }
}

impl<'a, T: Element, R: Rank> Subview<'a, T, R> {
    /// The elements as a plain view.
    #[inline]
    pub fn view(&self) -> View<'_, T, R> {
        // SAFETY: the rank is `R`, and the elements may be read for `'a`.
        unsafe { View::new(self.0.raw()) }
    }

    /// As [`View::slice`].
    pub fn slice(&self, axis: usize, range: impl RangeBounds<usize>) -> Result<Self> {
        Ok(Self(self.0.slice(axis, range)?, PhantomData))
    }

    /// As [`View::permute`].
    pub fn permute(&self, axes: impl AsRef<[usize]>) -> Result<Self> {
        Ok(Self(self.0.permute(axes.as_ref())?, PhantomData))
    }

    /// As [`View::reshape`].
    pub fn reshape<I: Copy + TryInto<i128>>(
        &self,
        shape: impl AsRef<[I]>,
    ) -> Result<Subview<'a, T>> {
        Ok(Subview(self.0.reshape(shape.as_ref())?, PhantomData))
    }

    /// As [`View::broadcast`].
    pub fn broadcast(&self, shape: impl AsRef<[usize]>) -> Result<Subview<'a, T>> {
        Ok(Subview(self.0.broadcast(shape.as_ref())?, PhantomData))
    }
}

/// The methods that rearrange it take it by value, so that they chain. To keep it, call them on
/// its [`view_mut`](Self::view_mut).
impl<'a, T: Element, R: Rank> SubviewMut<'a, T, R> {
    pub(crate) fn whole(view: ViewMut<'a, T, R>) -> Result<Self> {
        Ok(Self(Part::whole(&view.raw)?, PhantomData))
    }

    /// The elements as a plain, shared view.
    #[inline]
    pub fn view(&self) -> View<'_, T, R> {
        // SAFETY: the rank is `R`, and nothing writes while `self` is borrowed.
        unsafe { View::new(self.0.raw()) }
    }

    /// The elements as a plain, mutable view.
    #[inline]
    pub fn view_mut(&mut self) -> ViewMut<'_, T, R> {
        // SAFETY: the rank is `R`, and the elements are ours alone and were never broadcast.
        unsafe { ViewMut::new(self.0.raw()) }
    }

    /// [`View::slice`], to write.
    pub fn slice_mut(self, axis: usize, range: impl RangeBounds<usize>) -> Result<Self> {
        Ok(Self(self.0.slice(axis, range)?, PhantomData))
    }

    /// [`View::permute`], to write.
    pub fn permute_mut(self, axes: impl AsRef<[usize]>) -> Result<Self> {
        Ok(Self(self.0.permute(axes.as_ref())?, PhantomData))
    }

    /// [`View::reshape`], to write.
    pub fn reshape_mut<I: Copy + TryInto<i128>>(
        self,
        shape: impl AsRef<[I]>,
    ) -> Result<SubviewMut<'a, T>> {
        Ok(SubviewMut(self.0.reshape(shape.as_ref())?, PhantomData))
    }
}

impl<T: Element, R: Rank> Clone for Subview<'_, T, R> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), PhantomData)
    }
}

impl<T: Element, R: Rank> AsView<T> for Subview<'_, T, R> {
    #[inline]
    fn as_view(&self) -> View<'_, T> {
        // SAFETY: the elements may be read for longer than `self` is borrowed.
        unsafe { View::new(self.0.raw()) }
    }
}

impl<T: Element, R: Rank> AsView<T> for SubviewMut<'_, T, R> {
    #[inline]
    fn as_view(&self) -> View<'_, T> {
        // SAFETY: nothing writes while `self` is borrowed.
        unsafe { View::new(self.0.raw()) }
    }
}

forward_reads!(without_subviews Subview<'_, T, R>);
forward_reads!(SubviewMut<'_, T, R>);
forward_writes!(without_subviews SubviewMut<'_, T, R>);
