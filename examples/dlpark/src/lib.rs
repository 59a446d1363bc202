//! Tensors to and from dlpark. Any two DLPack libraries meet in the same way: at the C struct.

use std::ptr::NonNull;

use dlferry::{ManagedTensor, Result, Tensor};
use dlpark::versioned::Dlpack;

/// Hands a tensor to dlpark without a copy.
pub fn to_dlpark(tensor: Tensor) -> Dlpack {
    // SAFETY: a live `DLManagedTensorVersioned`, whose ownership we pass on.
    unsafe { Dlpack::from_raw(tensor.into_dlpack().into_raw().as_ptr().cast()) }
        .expect("both libraries speak DLPack 1")
}

/// Takes a tensor from dlpark without a copy.
///
/// # Safety
/// The tensor must describe memory that lives until its deleter runs, as [`ManagedTensor::from_raw`]
/// requires. dlpark does not vouch for that.
pub unsafe fn from_dlpark(tensor: Dlpack) -> Result<Tensor> {
    // SAFETY: the caller vouches for the memory, and dlpark never holds a null pointer.
    Tensor::from_dlpack(unsafe {
        ManagedTensor::from_raw(NonNull::new_unchecked(tensor.into_raw().cast()))
    })
}
