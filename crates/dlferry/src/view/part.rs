//! Slices, permutations, reshapes and broadcasts of a view, which need a layout of their own.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::RangeBounds;
use std::ptr::NonNull;

use super::{AnyRank, Rank, Reference, Strided};
use crate::error::Result;
use crate::layout::{Extent, Layout};

/// A [`Strided`] that owns its shape and strides. It has the same invariants, and `R` allows the
/// layout's rank.
#[derive(Clone)]
pub(crate) struct Part<P, R> {
    first: NonNull<u8>,
    layout: Layout,
    references: PhantomData<(P, R)>,
}

// SAFETY: it stands for references of type `P`, and owns everything else.
unsafe impl<P: Send, R> Send for Part<P, R> {}
// SAFETY: a shared `Part` gives out only shared references to the elements.
unsafe impl<P: Sync, R> Sync for Part<P, R> {}

impl<P: Reference, R: Rank> Part<P, R> {
    pub(crate) fn whole(view: Strided<P, R>) -> Result<Self> {
        let (shape, strides) = view.axes();
        let layout = Layout::new(shape, Some(strides))?;
        Ok(Self { first: view.first().cast(), layout, references: PhantomData })
    }

    /// # Safety
    /// `layout`, starting `offset` elements on, must reach only elements of `self`, and if `P` is
    /// mutable, each at most once. `S` must allow its rank.
    unsafe fn rearranged<S>(self, (mut layout, offset): (Layout, isize)) -> Result<Part<P, S>> {
        let (shape, strides) = layout.parts_mut();
        let extent = Extent::of(shape, strides, 8 * size_of::<P::Element>())?;
        // An empty view's pointer dangles, and must not be moved.
        let offset = if extent.len == 0 { 0 } else { offset };
        // SAFETY: the offset is 0, or that of an element of `self`.
        let first = unsafe { self.first.cast::<P::Element>().offset(offset) }.cast();
        Ok(Part { first, layout, references: PhantomData })
    }

    pub(crate) fn slice(self, axis: usize, range: impl RangeBounds<usize>) -> Result<Self> {
        let sliced = self.layout.slice(axis, range, 1)?;
        // SAFETY: a slice keeps the rank, and has some of the elements once each.
        unsafe { self.rearranged(sliced) }
    }

    pub(crate) fn permute(self, axes: &[usize]) -> Result<Self> {
        let permuted = self.layout.permute(axes)?;
        // SAFETY: a permutation keeps the rank, and has each element once.
        unsafe { self.rearranged((permuted, 0)) }
    }

    pub(crate) fn reshape(self, shape: &[impl Copy + TryInto<i128>]) -> Result<Part<P, AnyRank>> {
        let remedy = "; make one with contiguous_slice, and view that with View::from_slice";
        let reshaped = self.layout.reshape(shape, remedy)?;
        // SAFETY: a reshaped layout has each element once.
        unsafe { self.rearranged((reshaped, 0)) }
    }

    #[inline]
    pub(super) fn shared(&self) -> Strided<&P::Element, R> {
        // SAFETY: while `self` is borrowed, its layout stays and nothing writes to its elements.
        unsafe { Strided::new(self.first.cast(), self.layout.shape(), self.layout.strides()) }
    }
}

impl<'a, T: Copy, R: Rank> Part<&'a T, R> {
    pub(crate) fn broadcast(self, shape: &[usize]) -> Result<Part<&'a T, AnyRank>> {
        let repeated = self.layout.broadcast(shape)?;
        // SAFETY: a broadcast only repeats elements, and shared references may be repeated.
        unsafe { self.rearranged((repeated, 0)) }
    }
}

impl<T: Copy, R: Rank> Part<&mut T, R> {
    #[inline]
    pub(super) fn reborrow(&mut self) -> Strided<&mut T, R> {
        // SAFETY: while `self` is borrowed, its layout stays and nothing else reaches its elements.
        unsafe { Strided::new(self.first.cast(), self.layout.shape(), self.layout.strides()) }
    }
}
