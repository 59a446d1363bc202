//! Storages for memory that Python owns. Each is released attached, whoever drops it.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr::{NonNull, null_mut};

use pyo3::ffi;
use pyo3::prelude::*;

use super::release::{Job, run_when_attached};
use crate::dlpack::Raw;
use crate::storage::{Context, OwnerKind, Storage};

/// A kind of pointer that keeps memory alive, and is released with the interpreter attached.
pub(crate) trait Owner {
    /// # Safety
    /// `owner` must be of this kind, and not released before.
    unsafe fn release(py: Python<'_>, owner: *mut c_void);
}

impl Owner for PyAny {
    unsafe fn release(_: Python<'_>, object: *mut c_void) {
        // SAFETY: the thread is attached, and the owner is a reference that is ours to give up.
        unsafe { ffi::Py_DECREF(object.cast()) }
    }
}

/// A leaked box that `PyObject_GetBuffer` has filled.
impl Owner for ffi::Py_buffer {
    unsafe fn release(_: Python<'_>, buffer: *mut c_void) {
        // SAFETY: the thread is attached, and the owner is such a box, which is released only here.
        unsafe { ffi::PyBuffer_Release(&mut *Box::from_raw(buffer.cast())) }
    }
}

impl<M: Raw> Owner for M {
    unsafe fn release(_: Python<'_>, managed: *mut c_void) {
        // SAFETY: the owner is a managed tensor that is ours to delete. Some deleters wait for the
        // GIL, which this thread holds.
        unsafe { M::delete(managed) }
    }
}

/// The kind of a storage whose context starts with an owner of kind `O`.
pub(super) const fn kind<O: Owner>() -> OwnerKind {
    /// # Safety
    /// The context must start with an owner of kind `O`, and never be used again.
    unsafe fn release<O: Owner>([owner, _]: Context) {
        // SAFETY: the owner is of kind `O`, and the job is its last use.
        unsafe { run_when_attached(Job::Release(O::release, owner)) }
    }
    OwnerKind { release: release::<O>, written: None, nests: true, opaque: false, private: false }
}

/// # Safety
/// `owner` must be of kind `O`, and the storage's to release.
#[inline]
pub(crate) unsafe fn storage<O: Owner>(owner: NonNull<c_void>) -> Storage {
    // SAFETY: the kind is that of the owner, and leaves its release to an attached thread.
    unsafe { Storage::new([owner.as_ptr(), null_mut()], &const { kind::<O>() }) }
}

/// Holds an object whose life is that of the memory.
#[inline]
pub(crate) fn of_object(object: Bound<'_, PyAny>) -> Storage {
    // SAFETY: the reference is ours, and no object is at null.
    unsafe { storage::<PyAny>(NonNull::new_unchecked(object.into_ptr()).cast()) }
}
