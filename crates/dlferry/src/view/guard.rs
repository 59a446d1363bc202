//! Typed borrows of a [`Tensor`].

use super::{AnyRank, Claimed, Fixed, Rank, View, ViewMut, read_methods, write_methods};
use crate::error::Result;
use crate::storage::Storage;
use crate::{Element, Rejected, Tensor};

/// A borrow of a tensor for reading, from [`Tensor::read`]. It keeps the memory alive, and
/// writers out, until it is dropped.
pub struct ReadGuard<T, R: Rank = AnyRank>(Claimed<T, R, Storage, false>);

/// A borrow of a tensor for writing, from [`Tensor::write`]. It keeps the memory alive, and
/// every other borrow out, until it is dropped.
pub struct WriteGuard<T, R: Rank = AnyRank>(Claimed<T, R, Storage, true>);

/// Borrows never wait. They fail if the dtype or a fixed rank is another, if the memory is on
/// a device or misaligned for `T`, or if a conflicting borrow of any of the same bytes is
/// live, through whatever tensor. Writing also fails on memory that is read-only or that
/// overlaps itself.
impl Tensor {
    /// Borrows the elements for reading.
    #[inline]
    pub fn read<T: Element>(&self) -> Result<ReadGuard<T>> {
        Claimed::of(self).map(ReadGuard)
    }

    /// Borrows the elements of a tensor of rank `N` for reading.
    #[inline]
    pub fn read_fixed<T: Element, const N: usize>(&self) -> Result<ReadGuard<T, Fixed<N>>> {
        Claimed::of(self).map(ReadGuard)
    }

    /// Borrows the elements for writing.
    #[inline]
    pub fn write<T: Element>(&self) -> Result<WriteGuard<T>> {
        Claimed::of(self).map(WriteGuard)
    }

    /// Borrows the elements of a tensor of rank `N` for writing.
    #[inline]
    pub fn write_fixed<T: Element, const N: usize>(&self) -> Result<WriteGuard<T, Fixed<N>>> {
        Claimed::of(self).map(WriteGuard)
    }
}

/// Borrows the elements for reading, as [`Tensor::read`] does. Giving up the tensor saves counting
/// the handles to its memory.
impl<T: Element, R: Rank> TryFrom<Tensor> for ReadGuard<T, R> {
    type Error = Rejected<Tensor>;

    #[inline(always)]
    fn try_from(tensor: Tensor) -> Result<Self, Self::Error> {
        Claimed::taking(tensor).map(Self)
    }
}

impl<T: Element, R: Rank> ReadGuard<T, R> {
    /// The elements as a plain view.
    #[inline]
    pub fn view(&self) -> View<'_, T, R> {
        self.0.view()
    }
}

impl<T: Element> ReadGuard<T> {
    /// Gives the borrow a single axis, if the elements are contiguous.
    #[inline(always)]
    pub(crate) fn flattened(self) -> Option<ReadGuard<T, Fixed<1>>> {
        self.0.flattened().map(ReadGuard)
    }
}

impl<T: Element, R: Rank> WriteGuard<T, R> {
    /// The elements as a plain, shared view.
    #[inline]
    pub fn view(&self) -> View<'_, T, R> {
        self.0.view()
    }

    /// The elements as a plain, mutable view.
    #[inline]
    pub fn view_mut(&mut self) -> ViewMut<'_, T, R> {
        self.0.view_mut()
    }
}

impl<T, R: Rank> Drop for WriteGuard<T, R> {
    fn drop(&mut self) {
        self.0.announce_write();
        self.0.owner().mark_written();
    }
}

read_methods!(ReadGuard<T, R>);
read_methods!(WriteGuard<T, R>);
write_methods!(WriteGuard<T, R>);
