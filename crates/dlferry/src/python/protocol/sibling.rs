//! Tensors between extensions that are built on dlferry. They pass with their stream, which an
//! exchange table has no way to tell, and with what keeps that alive.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::NonNull;
use std::sync::Arc;

use dlferry_sys::DLManagedTensorVersioned;
use pyo3::prelude::*;
use pyo3::types::PyType;

use super::capsule::adopt;
use super::exchange::Exchange;
use crate::borrow::abi::names::SIBLING_EXCHANGE_API;
use crate::borrow::abi::{HAS_STREAM_OWNER, StreamOwner, WithStreamOwner};
use crate::python::interp::owners::Watcher;
use crate::python::interp::release::Interpreter;
use crate::python::interp::siblings::Sibling;
use crate::storage::Storage;
use crate::{ManagedTensor, Stream, Tensor};

/// The private table of another extension's `Tensor`.
#[derive(Clone, Copy)]
pub(in crate::python) struct SiblingExchange(Exchange);

impl SiblingExchange {
    pub(in crate::python) fn published_by(class: &Bound<'_, PyType>) -> PyResult<Option<Self>> {
        Ok(Exchange::named(class, SIBLING_EXCHANGE_API)?.map(Self))
    }

    pub(in crate::python) fn import(self, object: &Bound<'_, PyAny>) -> PyResult<Tensor> {
        // SAFETY: the tensor is ours, and comes from a sibling's table.
        Ok(unsafe { Self::adopt(self.0.managed(object)?, &Sibling(object)) }?)
    }

    pub(in crate::python) fn export(
        self,
        py: Python<'_>,
        tensor: Tensor,
    ) -> PyResult<Bound<'_, PyAny>> {
        self.0.wrap(py, Self::managed(tensor))
    }

    /// A managed tensor for a sibling.
    #[inline]
    pub(in crate::python) fn managed(tensor: Tensor) -> ManagedTensor {
        let (stream, owner) = tensor.storage().kept_stream();
        let managed = match owner {
            Some(owner) => with_stream_owner(tensor, owner),
            // The memory's owner may be all that keeps the stream.
            None => tensor.into_dlpack_for::<Interpreter>(0),
        };
        // SAFETY: the export is ours alone, and its deleter does not use the context.
        unsafe { (*managed.as_ptr().cast_mut()).manager_ctx = stream.as_raw() };
        managed
    }

    /// # Safety
    /// `managed` must come from a sibling's [`managed`](Self::managed), and be ours to release.
    #[inline]
    pub(in crate::python) unsafe fn adopt(
        managed: NonNull<DLManagedTensorVersioned>,
        watcher: &impl Watcher,
    ) -> crate::Result<Tensor> {
        // SAFETY: the caller's promise.
        let tensor = unsafe { adopt(managed, watcher) }?;
        if !tensor.device().has_streams() {
            return Ok(tensor);
        }
        // SAFETY: the tensor holds the struct, whose flags say what follows it. That keeps the
        // stream alive, and so does the struct itself.
        let ready = unsafe {
            let DLManagedTensorVersioned { manager_ctx, flags, .. } = *managed.as_ref();
            let owner = match flags & HAS_STREAM_OWNER {
                0 => tensor.storage().clone(),
                _ => Storage::stream_owner(Shared::retained(
                    managed.cast::<WithStreamOwner>().as_ref().owner,
                )),
            };
            (Stream::from_raw(manager_ctx), Some(owner))
        };
        Ok(tensor.ready_on(ready))
    }
}

/// One reference to a stream's owner, in whichever extension that is.
struct Shared(StreamOwner);

// SAFETY: an owner's functions work on any thread.
unsafe impl Send for Shared {}
// SAFETY: as above.
unsafe impl Sync for Shared {}

impl Shared {
    fn new(owner: Storage) -> Self {
        #[cfg(feature = "cudarc")]
        let owner = crate::gpu::first_owner(owner);
        match owner.inner_companion::<Self>() {
            // A sibling's goes on as it is, or every crossing would add a link.
            // SAFETY: `owner` holds a reference to it.
            Some(shared) => unsafe { Self::retained(shared.0) },
            None => {
                let context = Arc::into_raw(Arc::new(owner)).cast();
                Self(StreamOwner { context, retain, release })
            }
        }
    }

    /// # Safety
    /// Somebody must hold a reference to `owner`.
    unsafe fn retained(owner: StreamOwner) -> Self {
        // SAFETY: the caller's promise.
        unsafe { (owner.retain)(owner.context) };
        Self(owner)
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // SAFETY: this value holds one reference.
        unsafe { (self.0.release)(self.0.context) }
    }
}

/// # Safety
/// `context` must come from [`Shared::new`], and somebody hold a reference to it.
unsafe extern "C" fn retain(context: *const c_void) {
    // SAFETY: the caller's promise.
    unsafe { Arc::increment_strong_count(context.cast::<Storage>()) }
}

/// # Safety
/// As for [`retain`], and the reference is the caller's to give up.
unsafe extern "C" fn release(context: *const c_void) {
    // SAFETY: the caller's promise.
    drop_for_c(unsafe { Arc::from_raw(context.cast::<Storage>()) });
}

/// An owner's destructor may panic, and neither that nor its payload's may unwind into C.
fn drop_for_c<T>(value: T) {
    std::mem::forget(catch_unwind(AssertUnwindSafe(|| drop(value))));
}

/// A managed tensor that is followed by its stream's owner. If the memory had to stand for that, each
/// result on the stream would hold its input, and a loop all of them.
#[cold]
fn with_stream_owner(tensor: Tensor, owner: Storage) -> ManagedTensor {
    #[repr(C)]
    struct Export {
        public: WithStreamOwner,
        _held: (ManagedTensor, Shared),
    }

    /// # Safety
    /// `managed` must be the one made below, and never be used again.
    unsafe extern "C" fn delete(managed: *mut DLManagedTensorVersioned) {
        // SAFETY: the caller's promise.
        drop_for_c(unsafe { Box::from_raw(managed.cast::<Export>()) });
    }

    let (inner, held) = (tensor.into_dlpack_for::<Interpreter>(0), Shared::new(owner));
    let owner = held.0;
    // SAFETY: the copy points into `inner`, which the box holds, and `delete` frees the box.
    unsafe {
        let managed = inner.as_ptr().read();
        let flags = managed.flags | HAS_STREAM_OWNER;
        let managed = DLManagedTensorVersioned { deleter: Some(delete), flags, ..managed };
        let export = Export { public: WithStreamOwner { managed, owner }, _held: (inner, held) };
        ManagedTensor::from_raw(NonNull::from(Box::leak(Box::new(export))).cast())
    }
}
