//! From a description of memory to a typed, registered borrow of it.

#![allow(unsafe_code)]

use std::ptr::NonNull;

use super::rank::sealed::Rank as _;
use super::{AnyRank, Fixed, Rank, Strided, View, ViewMut};
use crate::borrow::watch::{announce_write, is_anything_watched};
use crate::borrow::{Access, Claim};
use crate::element::checked_dtype;
use crate::error::{Error, Rejected, Result};
use crate::storage::Storage;
use crate::tensor::{Descriptor, mismatch};
use crate::{DType, Element, Tensor};

/// Elements that have been checked and borrowed, together with the owner that keeps them alive.
/// The borrow is for writing if `WRITE`, and otherwise for reading.
pub(crate) struct Claimed<T, R: Rank, Owner, const WRITE: bool> {
    first: NonNull<T>,
    axes: R::Owned,
    _claim: Claim,
    /// It is dropped after the claim. If the claim is forgotten, the owner is leaked too.
    owner: Owner,
}

// SAFETY: elements are `Send + Sync`, and a claim can end on any thread.
unsafe impl<T: Element, R: Rank, O: Send, const WRITE: bool> Send for Claimed<T, R, O, WRITE> {}
// SAFETY: a shared `Claimed` gives out only shared references, to the elements and the owner.
unsafe impl<T: Element, R: Rank, O: Sync, const WRITE: bool> Sync for Claimed<T, R, O, WRITE> {}

impl<T: Element, R: Rank, const WRITE: bool> Claimed<T, R, (), WRITE> {
    /// # Safety
    /// If the description is valid, the memory must be as described until the result is dropped.
    #[inline(always)]
    pub(crate) unsafe fn new(given: &Descriptor<'_>) -> Result<Self> {
        let dtype = checked_dtype::<T>();
        let ndim = given.shape.len();
        if given.dtype != dtype || R::NDIM.is_some_and(|n| n != ndim) || !given.device.is_host() {
            return Err(refusal(*given, dtype, R::NDIM));
        }
        let mut axes = R::blank(ndim)?;
        let (data, extent, claim) =
            given.claim_as::<T>(R::parts_mut(&mut axes), Access::of(WRITE))?;
        let first = NonNull::new(data.cast()).filter(|_| extent.len > 0);
        Ok(Self { first: first.unwrap_or(NonNull::dangling()), axes, _claim: claim, owner: () })
    }

    #[inline(always)]
    pub(crate) fn owned_by<Owner>(self, owner: Owner) -> Claimed<T, R, Owner, WRITE> {
        let Self { first, axes, _claim, owner: () } = self;
        Claimed { first, axes, _claim, owner }
    }
}

impl<T: Element, R: Rank, const WRITE: bool> Claimed<T, R, Storage, WRITE> {
    #[inline]
    pub(super) fn of(tensor: &Tensor) -> Result<Self> {
        // SAFETY: the result holds the tensor's storage, which keeps the memory as described.
        Ok(unsafe { Claimed::new(&tensor.descriptor()) }?.owned_by(tensor.storage().clone()))
    }

    /// Borrows a tensor and takes over its storage, which saves counting the storage's handles.
    #[inline(always)]
    pub(super) fn taking(tensor: Tensor) -> Result<Self, Rejected<Tensor>> {
        // SAFETY: the result holds the tensor's storage, which keeps the memory as described.
        match unsafe { Claimed::new(&tensor.descriptor()) } {
            Ok(claimed) => Ok(claimed.owned_by(tensor.into_storage())),
            Err(error) => Err(Rejected::new(error, tensor)),
        }
    }
}

impl<T, R: Rank, Owner, const WRITE: bool> Claimed<T, R, Owner, WRITE> {
    #[inline]
    pub(crate) fn owner(&self) -> &Owner {
        &self.owner
    }
}

impl<T: Element, R: Rank, Owner, const WRITE: bool> Claimed<T, R, Owner, WRITE> {
    #[inline]
    pub(crate) fn view(&self) -> View<'_, T, R> {
        let (shape, strides) = R::parts(&self.axes);
        // SAFETY: `new` validated the layout. The claim keeps other writers out, and borrowing
        // `self` keeps the axes in place and rules out `view_mut`.
        View(unsafe { Strided::new(self.first, shape, strides) })
    }

    /// Gives the borrow a single axis, if the elements are contiguous.
    #[inline(always)]
    pub(super) fn flattened(self) -> Option<Claimed<T, Fixed<1>, Owner, WRITE>> {
        let axes = ([self.view().as_slice()?.len()], [1]);
        Some(Claimed { first: self.first, axes, _claim: self._claim, owner: self.owner })
    }
}

impl<T, R: Rank, Owner> Claimed<T, R, Owner, true> {
    /// Tells whoever watches these addresses that Rust has written to them.
    #[inline]
    pub(crate) fn announce_write(&self) {
        if is_anything_watched() {
            // Passing copies lets the axes stay in registers when nothing is watched.
            let (shape, strides) = R::parts(&self.axes);
            let shape = shape.to_vec();
            let strides = strides.to_vec();
            announce_write(self.first.addr().get(), (&shape, &strides), 8 * size_of::<T>());
        }
    }
}

impl<T: Element, R: Rank, Owner> Claimed<T, R, Owner, true> {
    #[inline]
    pub(crate) fn view_mut(&mut self) -> ViewMut<'_, T, R> {
        let (shape, strides) = R::parts(&self.axes);
        // SAFETY: `new` validated the layout. A claim for writing is exclusive, and is granted only
        // for writable memory that does not overlap itself.
        ViewMut(unsafe { Strided::new(self.first, shape, strides) })
    }
}

/// The error for the wrong dtype, rank or device. A malformed description is reported as that first.
#[cold]
fn refusal(given: Descriptor<'_>, dtype: DType, ndim: Option<usize>) -> Error {
    let validated = AnyRank::blank(given.shape.len()).and_then(|mut layout| {
        let (shape, strides) = layout.parts_mut();
        given.validate(shape, strides)
    });
    match validated {
        Err(error) if error.kind() == crate::ErrorKind::Malformed => error,
        _ => mismatch(Some(dtype), ndim, &given),
    }
}
