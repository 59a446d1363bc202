//! The view that writes.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ptr::NonNull;

use super::iter::{IterMut, RowsMut, for_each_pair};
use super::lend::LendMut;
use super::raw::RawView;
use super::{AnyRank, AsView, FEW_ELEMENTS, Fixed, IndexFor, OuterRank, Rank, View, same_shape};
use crate::Element;
use crate::engine::sweep::{Order, Role, Share, Sweep, Track};
use crate::error::Result;

/// A typed, exclusive view of host memory: the strided counterpart of `&mut [T]`.
///
/// It is `Send` and `Sync`, and holds no Python object, so it can be used while the GIL is
/// released.
pub struct ViewMut<'a, T, R: Rank = AnyRank> {
    pub(super) raw: RawView<T, R>,
    borrow: PhantomData<&'a mut T>,
}

// SAFETY: it stands for exclusive references to the elements, and a shared one to the axes.
unsafe impl<T: Send, R: Rank> Send for ViewMut<'_, T, R> {}
// SAFETY: as above.
unsafe impl<T: Sync, R: Rank> Sync for ViewMut<'_, T, R> {}

impl<'a, T: Element, R: Rank> ViewMut<'a, T, R> {
    /// # Safety
    /// `raw` must stay valid for `'a`, and its elements be distinct, initialised, writable
    /// and reached in no other way.
    #[inline]
    pub(crate) unsafe fn new(raw: RawView<T, R>) -> Self {
        Self { raw, borrow: PhantomData }
    }

    /// A shared view of the same elements.
    #[inline]
    pub fn view(&self) -> View<'_, T, R> {
        // SAFETY: nothing writes while `self` is borrowed.
        unsafe { View::new(self.raw) }
    }

    /// The same view for a shorter time, to pass on without giving this one up.
    #[inline]
    pub fn view_mut(&mut self) -> ViewMut<'_, T, R> {
        Self { raw: self.raw, borrow: PhantomData }
    }

    /// The elements as one slice for the view's whole lifetime, if it is contiguous.
    #[inline]
    pub fn into_slice(self) -> Option<&'a mut [T]> {
        // SAFETY: the view's exclusive access passes to the result.
        self.raw.flat().map(|mut flat| unsafe { flat.as_mut() })
    }

    #[inline]
    pub(crate) fn into_element(self, index: impl IndexFor<R>) -> Option<&'a mut T> {
        // SAFETY: the view's exclusive access passes to the result.
        self.raw.element(index.indices()).map(|mut element| unsafe { element.as_mut() })
    }

    #[inline]
    #[track_caller]
    pub(crate) fn into_at(self, index: impl IndexFor<R>) -> &'a mut T {
        // SAFETY: the view's exclusive access passes to the result.
        unsafe { self.raw.at(index).as_mut() }
    }

    #[inline]
    pub(crate) fn into_outer_iter(
        self,
    ) -> impl ExactSizeIterator<Item = ViewMut<'a, T, R::Inner>> + DoubleEndedIterator
    where
        R: OuterRank,
    {
        // SAFETY: the elements are distinct, so the parts are disjoint.
        self.raw.outer().map(|raw| unsafe { ViewMut::new(raw) })
    }

    #[inline]
    pub(crate) fn into_slice_memory_order(self) -> Option<&'a mut [T]> {
        // SAFETY: the view's exclusive access passes to the result.
        self.raw.flat_in_memory_order().map(|mut flat| unsafe { flat.as_mut() })
    }

    #[inline]
    pub(crate) fn into_rows(self) -> RowsMut<'a, T, R> {
        // SAFETY: the view's exclusive access passes to the iterator.
        unsafe { RowsMut::new(self.raw) }
    }

    #[inline]
    pub(crate) fn into_each(self, order: Order, mut f: impl FnMut(&mut T)) {
        if self.len() < FEW_ELEMENTS {
            return self.into_iter().for_each(f);
        }
        // SAFETY: the elements are ours alone.
        unsafe {
            Sweep::new(self.raw.slices().0, &[self.track()], order).for_each(
                Share::WHOLE,
                #[inline(always)]
                move |at| f(&mut *at.element(0)),
            );
        }
    }

    #[inline]
    pub(crate) fn into_pairs<U: Element>(
        self,
        other: View<'_, U>,
        mut f: impl FnMut(&mut T, U),
    ) -> Result<()> {
        same_shape(self.raw.slices().0, other.shape())?;
        // SAFETY: the shapes are equal, and `self` stays where it is. Our elements are ours alone,
        // and the other view's may be read.
        unsafe {
            if self.len() < FEW_ELEMENTS {
                for_each_pair(self.raw.any_rank(), other.raw, |mut ours, theirs| {
                    f(ours.as_mut(), theirs.read());
                });
            } else {
                Sweep::new(other.shape(), &[self.track(), other.track()], Order::RowMajor)
                    .for_each(
                        Share::WHOLE,
                        #[inline(always)]
                        move |at| f(&mut *at.element(0), *at.element(1)),
                    );
            }
        }
        Ok(())
    }

    /// The view as an operand that a sweep updates.
    #[inline]
    pub(crate) fn track(&self) -> Track<'_> {
        self.raw.track(Role::Update)
    }
}

impl<'a, T: Element, const N: usize> ViewMut<'a, T, Fixed<N>> {
    /// A row-major view of a slice.
    ///
    /// # Errors
    /// If the shape does not match the number of values.
    #[inline]
    pub fn from_slice(shape: [usize; N], values: &'a mut [T]) -> Result<Self> {
        // SAFETY: the slice is borrowed exclusively for `'a`.
        unsafe { Ok(Self::new(RawView::of_slice(shape, values.into())?)) }
    }
}

impl<T: Element> LendMut for [T] {
    #[inline]
    fn lend_mut(&mut self) -> ViewMut<'_, T, Fixed<1>> {
        let axes = ([self.len()], [1]);
        // SAFETY: the axes are those of the slice, which stays borrowed exclusively.
        unsafe { ViewMut::new(RawView::new(NonNull::from(self).cast(), axes)) }
    }
}

impl<T: Element, R: Rank> AsView<T> for ViewMut<'_, T, R> {
    #[inline]
    fn as_view(&self) -> View<'_, T> {
        // SAFETY: nothing writes, and the axes stay, while `self` is borrowed.
        unsafe { View::new(self.raw.any_rank()) }
    }
}

impl<'a, T: Element, R: Rank> IntoIterator for ViewMut<'a, T, R> {
    type Item = &'a mut T;
    type IntoIter = IterMut<'a, T, R>;

    #[inline]
    fn into_iter(self) -> Self::IntoIter {
        // SAFETY: the view's exclusive access passes to the iterator.
        unsafe { IterMut::new(self.raw) }
    }
}

super::forward_reads!(ViewMut<'_, T, R>);
super::forward_writes!(ViewMut<'_, T, R>);
