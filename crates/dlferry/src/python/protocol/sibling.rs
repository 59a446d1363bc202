//! Tensors between extensions that are built on the same release of dlferry. They pass with their
//! stream, which an exchange table has no way to tell, and with what keeps that stream alive.
//!
//! Extensions of different releases do not find each other's table, and meet through plain DLPack.
//! The layouts here are C's only because two extensions may come from different compilers.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::sync::Arc;

use dlferry_sys::DLManagedTensorVersioned;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyType};

use super::capsule::adopt;
use crate::python::interp::capi::{static_capsule, status_for_c};
use crate::python::interp::release::Interpreter;
use crate::python::object::PyTensor;
use crate::storage::{ReusedOn, Storage, without_unwinding};
use crate::{Stream, Tensor};

/// The name of the capsule that holds a [`SiblingTable`] of this release.
const CAPSULE_NAME: &CStr = {
    let name = concat!("dlferry.sibling_table.", env!("CARGO_PKG_VERSION"), "\0");
    let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else { unreachable!() };
    name
};

/// The functions that take an extension's `Tensor` apart and make one. Each needs an attached
/// thread, and gives 0 or else sets an exception.
#[repr(C)]
pub(crate) struct SiblingTable {
    pack: unsafe extern "C" fn(object: *mut pyo3::ffi::PyObject, out: *mut Parcel) -> c_int,
    unpack: unsafe extern "C" fn(Parcel, out: *mut *mut pyo3::ffi::PyObject) -> c_int,
}

impl SiblingTable {
    /// This extension's table, for the attribute `_sibling_table` of its `Tensor`.
    pub(crate) fn capsule(py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
        static_capsule(py, &Self { pack, unpack }, CAPSULE_NAME)
    }

    pub(crate) fn published_by(class: &Bound<'_, PyType>) -> Option<&'static Self> {
        let capsule = class.getattr("_sibling_table").ok()?.cast_into::<PyCapsule>().ok()?;
        // SAFETY: a capsule of this name holds a static table, and extensions are never unloaded.
        Some(unsafe { capsule.pointer_checked(Some(CAPSULE_NAME)).ok()?.cast().as_ref() })
    }

    pub(crate) fn import(&self, object: &Bound<'_, PyAny>) -> PyResult<Tensor> {
        let mut parcel = MaybeUninit::uninit();
        // SAFETY: the thread is attached, and `pack` checks the object's type and fills the parcel.
        unsafe {
            if (self.pack)(object.as_ptr(), parcel.as_mut_ptr()) != 0 {
                return Err(PyErr::fetch(object.py()));
            }
            Ok(parcel.assume_init().into_tensor()?)
        }
    }

    pub(crate) fn export<'py>(
        &self,
        py: Python<'py>,
        tensor: Tensor,
    ) -> PyResult<Bound<'py, PyAny>> {
        let mut object = std::ptr::null_mut();
        // SAFETY: the thread is attached. `unpack` gives a new reference, or leaves null and an exception.
        unsafe {
            (self.unpack)(Parcel::new(tensor), &mut object);
            Bound::from_owned_ptr_or_err(py, object)
        }
    }
}

/// # Safety
/// The thread must be attached, `object` be live, and `out` be a place for the result.
unsafe extern "C" fn pack(object: *mut pyo3::ffi::PyObject, out: *mut Parcel) -> c_int {
    // SAFETY: the thread is attached, the object is live, and `out` may be written.
    unsafe {
        status_for_c(|py| {
            let object = Borrowed::from_ptr(py, object).cast::<PyTensor>()?;
            out.write(Parcel::new(object.get().tensor.clone()));
            Ok(())
        })
    }
}

/// # Safety
/// The thread must be attached, and `out` be a place for the result.
unsafe extern "C" fn unpack(parcel: Parcel, out: *mut *mut pyo3::ffi::PyObject) -> c_int {
    // SAFETY: the thread is attached, and `out` may be written.
    unsafe {
        status_for_c(|py| {
            out.write(parcel.into_tensor()?.into_pyobject(py)?.into_ptr());
            Ok(())
        })
    }
}

/// A tensor on its way to another extension. Only [`Parcel::new`] makes one.
#[repr(C)]
struct Parcel {
    managed: NonNull<DLManagedTensorVersioned>,
    /// The stream on which the tensor is ready, with the owner that keeps the stream alive. If the
    /// memory had to stand for that owner, each result on the stream would hold its input.
    ready_on: HeldStream,
    /// The two parts of a [`ReusedOn`], if the tensor has one.
    reused_on: HeldStream,
}

#[repr(C)]
struct HeldStream(*mut c_void, Held);

/// An `Option<SharedStorage>` with a fixed layout.
#[repr(C)]
enum Held {
    Nothing,
    Storage(SharedStorage),
}

impl HeldStream {
    fn new(stream: Stream, storage: Option<Storage>) -> Self {
        Self(
            stream.as_raw(),
            storage.map_or(Held::Nothing, |it| Held::Storage(SharedStorage::new(it))),
        )
    }

    fn into_parts(self) -> (Stream, Option<Storage>) {
        let storage = match self.1 {
            Held::Nothing => None,
            Held::Storage(shared) => Some(Storage::stream_owner(shared)),
        };
        // SAFETY: the handle came from a `Stream`, which outlives the tensors that are ready on it.
        (unsafe { Stream::from_raw(self.0) }, storage)
    }
}

impl Parcel {
    fn new(tensor: Tensor) -> Self {
        let (stream, owner) = tensor.storage().kept_stream();
        let reuse = tensor.storage().inner_companion::<ReusedOn>();
        Self {
            ready_on: HeldStream::new(stream, owner),
            reused_on: HeldStream::new(
                reuse.map_or(stream, |it| it.stream),
                reuse.map(|it| it.keeper.clone()),
            ),
            managed: tensor.into_dlpack_for::<Interpreter>(0).into_raw(),
        }
    }

    fn into_tensor(self) -> crate::Result<Tensor> {
        // SAFETY: a parcel owns its managed tensor, and this consumes the parcel.
        let mut tensor = unsafe { adopt(self.managed, false) }?;
        if !tensor.device().has_streams() {
            return Ok(tensor);
        }
        if let (stream, Some(keeper)) = self.reused_on.into_parts() {
            tensor = tensor.also_holding(ReusedOn { stream, keeper });
        }
        let (stream, owner) = self.ready_on.into_parts();
        // With no other owner, the memory's owner may be all that keeps the stream alive.
        let owner = owner.unwrap_or_else(|| tensor.storage().clone());
        Ok(tensor.ready_on((stream, Some(owner))))
    }
}

/// One reference to a storage of any extension, with that extension's functions for its refcount.
#[repr(C)]
struct SharedStorage {
    /// An `Arc<Storage>`.
    storage: *const c_void,
    retain: unsafe extern "C" fn(*const c_void),
    release: unsafe extern "C" fn(*const c_void),
}

// SAFETY: an `Arc<Storage>` may be cloned and dropped on any thread.
unsafe impl Send for SharedStorage {}
// SAFETY: a shared reference only changes the atomic refcount.
unsafe impl Sync for SharedStorage {}

impl SharedStorage {
    fn new(storage: Storage) -> Self {
        #[cfg(feature = "cudarc")]
        let storage = crate::cuda::first_owner(storage);
        match storage.inner_companion::<Self>() {
            // A sibling's storage is passed on as it is, or every crossing would add a link.
            Some(shared) => {
                // SAFETY: `shared` holds a reference, and the result takes the new one.
                unsafe { (shared.retain)(shared.storage) };
                Self { ..*shared }
            }
            None => Self { storage: Arc::into_raw(Arc::new(storage)).cast(), retain, release },
        }
    }
}

impl Drop for SharedStorage {
    fn drop(&mut self) {
        // SAFETY: this value holds one reference, which it gives up.
        unsafe { (self.release)(self.storage) }
    }
}

/// # Safety
/// `storage` must come from [`SharedStorage::new`], and somebody must hold a reference to it.
unsafe extern "C" fn retain(storage: *const c_void) {
    // SAFETY: the pointer is that of a live `Arc<Storage>`.
    unsafe { Arc::increment_strong_count(storage.cast::<Storage>()) }
}

/// # Safety
/// `storage` must come from [`SharedStorage::new`], and the caller gives up its reference.
unsafe extern "C" fn release(storage: *const c_void) {
    // SAFETY: the pointer is that of an `Arc<Storage>`, of which one reference is ours to drop.
    without_unwinding(|| unsafe { Arc::decrement_strong_count(storage.cast::<Storage>()) });
}
