//! Managed tensors out.

#![allow(unsafe_code)]

use std::ptr::{NonNull, null_mut};

use dlferry_sys::*;

use super::{CopyMode, LegacyManagedTensor, ManagedTensor, Raw};
use crate::error::Result;
use crate::storage::{Storage, without_unwinding};
use crate::{Packing, Tensor};

pub(crate) const LEGACY_PADDED: &str = "a legacy capsule cannot say that its elements are padded";
pub(crate) const LEGACY_READ_ONLY: &str = "a legacy capsule cannot say that it is read-only; drop the \
    mark first, with from_dlpack(x, assume_writable=True) or Rust's Tensor::assume_writable";

/// One allocation for the struct, which comes first, and the tensor that it points into.
#[repr(C)]
struct Export<M> {
    managed: M,
    tensor: Tensor,
}

/// Who gets an export, which decides how its deleter may let go of the memory.
pub(crate) trait Consumer {
    /// Whether it gets the strides that axes of length 1 came with, and not row-major ones.
    const KEEPS_GIVEN_STRIDES: bool = true;

    #[inline]
    fn release(storage: Storage) {
        drop(storage);
    }
}

struct Anyone;

impl Consumer for Anyone {
    const KEEPS_GIVEN_STRIDES: bool = false;
}

impl Tensor {
    /// Exports the tensor without a copy, with its read-only and padded flags.
    #[inline(always)]
    pub fn into_dlpack(self) -> ManagedTensor {
        self.into_dlpack_for::<Anyone>(0)
    }

    #[inline(always)]
    pub(crate) fn into_dlpack_for<C: Consumer>(self, mut flags: u64) -> ManagedTensor {
        if self.is_read_only() {
            flags |= DLPACK_FLAG_BITMASK_READ_ONLY;
        }
        if self.packing() == Packing::Padded {
            flags |= DLPACK_FLAG_BITMASK_IS_SUBBYTE_TYPE_PADDED;
        }
        // SAFETY: the export is fresh, describes a valid tensor, and keeps that tensor's memory.
        unsafe { ManagedTensor::from_raw(export::<_, C>(self, flags)) }
    }

    /// Exports the tensor for a consumer from before DLPack 1.0. Its struct has no flags, so
    /// memory that is read-only or padded has to be copied.
    ///
    /// # Errors
    /// If a copy is needed and is ruled out or fails.
    pub fn into_dlpack_legacy(self, copy: CopyMode) -> Result<LegacyManagedTensor> {
        let tensor = if copy.decide(&self, self.legacy_obstacle())? {
            self.repacked(Packing::Packed)?
        } else {
            self
        };
        tensor.into_dlpack_legacy_for::<Anyone>()
    }

    /// Exports without a copy, and so without any read-only mark. Rust never writes to what
    /// comes in a legacy struct, and the caller knows whether another consumer would.
    pub(crate) fn into_dlpack_legacy_for<C: Consumer>(self) -> Result<LegacyManagedTensor> {
        if self.packing() == Packing::Padded {
            CopyMode::Never.decide(&self, self.legacy_obstacle())?;
        }
        // SAFETY: the export is fresh, describes a valid tensor, and keeps that tensor's memory. Its
        // elements are packed, as a legacy struct implies.
        Ok(unsafe { LegacyManagedTensor::from_raw(export::<_, C>(self, 0)) })
    }

    /// Why a legacy capsule cannot share this tensor, if it cannot.
    fn legacy_obstacle(&self) -> Option<&'static str> {
        if self.is_empty() {
            None
        } else if self.packing() == Packing::Padded {
            Some(LEGACY_PADDED)
        } else if self.is_read_only() {
            Some(LEGACY_READ_ONLY)
        } else {
            None
        }
    }

    /// A description that points into `self`.
    #[inline]
    pub(crate) fn dl_tensor(&self) -> DLTensor {
        let (data, byte_offset) =
            if self.is_empty() { (null_mut(), 0) } else { (self.data_ptr(), self.byte_offset()) };
        DLTensor {
            data: data.cast(),
            device: self.device().into(),
            ndim: self.ndim() as i32,
            dtype: self.dtype().into(),
            shape: self.shape().as_ptr().cast_mut().cast(),
            strides: self.strides().as_ptr().cast_mut().cast(),
            byte_offset: byte_offset as u64,
        }
    }
}

#[inline(always)]
fn export<M: Raw, C: Consumer>(tensor: Tensor, flags: u64) -> NonNull<M> {
    // Filled in place, which saves moving the tensor twice more.
    let export = Box::into_raw(Box::<Export<M>>::new_uninit()).cast::<Export<M>>();
    // SAFETY: the box is live, and both fields are written. The tensor is described where it rests.
    unsafe {
        (&raw mut (*export).tensor).write(tensor);
        if C::KEEPS_GIVEN_STRIDES {
            (*export).tensor.restore_given_strides();
        }
        let managed = M::new((*export).tensor.dl_tensor(), flags, delete::<M, C>);
        (&raw mut (*export).managed).write(managed);
        NonNull::new_unchecked(export.cast())
    }
}

/// # Safety
/// `managed` must be null or come from [`export`], and never be used again.
unsafe extern "C" fn delete<M: Raw, C: Consumer>(managed: *mut M) {
    if managed.is_null() {
        return;
    }
    // SAFETY: this is the box from `export`, which the consumer releases once.
    let export = unsafe { Box::from_raw(managed.cast::<Export<M>>()) };
    without_unwinding(|| C::release(export.tensor.into_storage()));
}
