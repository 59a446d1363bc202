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
use crate::borrow::abi::{
    HAS_REUSE_STREAM, HAS_STREAM_OWNER, StreamOwner, WithReuseStream, WithStreamOwner,
};
use crate::cuda::ReusedOn;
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
            None if tensor.storage().inner_companion::<ReusedOn>().is_none() => {
                tensor.into_dlpack_for::<Interpreter>(0)
            }
            owner => with_streams(tensor, owner),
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
        let mut tensor = unsafe { adopt(managed, watcher) }?;
        if !tensor.device().has_streams() {
            return Ok(tensor);
        }
        // SAFETY: the tensor holds the struct, whose flags say what follows it. The struct holds a
        // reference to each owner, and those keep the streams alive.
        unsafe {
            let DLManagedTensorVersioned { manager_ctx, flags, .. } = *managed.as_ref();
            let retain = |owner| Storage::stream_owner(Shared::retained(owner));
            if flags & HAS_REUSE_STREAM != 0 {
                let WithReuseStream { stream, keeper, .. } = *managed.cast().as_ref();
                let reuse = ReusedOn { stream: Stream::from_raw(stream), keeper: retain(keeper) };
                tensor = tensor.also_holding(reuse);
            }
            let owner = match flags & HAS_STREAM_OWNER {
                // The memory's owner may be all that keeps the stream.
                0 => tensor.storage().clone(),
                _ => retain(managed.cast::<WithStreamOwner>().as_ref().owner),
            };
            Ok(tensor.ready_on((Stream::from_raw(manager_ctx), Some(owner))))
        }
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
        let owner = crate::cuda::first_owner(owner);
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

/// A managed tensor that is followed by its stream's owner, and by the stream on which its memory
/// is reused, whichever of those it has.
///
/// If the memory had to stand for the stream's owner, each result on the stream would hold its
/// input, and a loop all of them.
#[cold]
fn with_streams(tensor: Tensor, owner: Option<Storage>) -> ManagedTensor {
    #[repr(C)]
    struct Export {
        public: WithReuseStream,
        _held: (ManagedTensor, Shared, Option<Shared>),
    }

    /// # Safety
    /// `managed` must be the one made below, and never be used again.
    unsafe extern "C" fn delete(managed: *mut DLManagedTensorVersioned) {
        // SAFETY: the caller's promise.
        drop_for_c(unsafe { Box::from_raw(managed.cast::<Export>()) });
    }

    let owner = Shared::new(owner.unwrap_or_else(|| tensor.storage().clone()));
    let reuse = tensor.storage().inner_companion::<ReusedOn>();
    let added_flags = HAS_STREAM_OWNER | if reuse.is_some() { HAS_REUSE_STREAM } else { 0 };
    let stream = reuse.map_or(Stream::DEFAULT, |reuse| reuse.stream).as_raw();
    let keeper = reuse.map(|reuse| Shared::new(reuse.keeper.clone()));
    let inner = tensor.into_dlpack_for::<Interpreter>(0);
    // SAFETY: the copy points into `inner`, which the box holds, and `delete` frees the box.
    unsafe {
        let managed = inner.as_ptr().read();
        let flags = managed.flags | added_flags;
        let managed = DLManagedTensorVersioned { deleter: Some(delete), flags, ..managed };
        let base = WithStreamOwner { managed, owner: owner.0 };
        let public = WithReuseStream { base, stream, keeper: keeper.as_ref().unwrap_or(&owner).0 };
        let export = Export { public, _held: (inner, owner, keeper) };
        ManagedTensor::from_raw(NonNull::from(Box::leak(Box::new(export))).cast())
    }
}
