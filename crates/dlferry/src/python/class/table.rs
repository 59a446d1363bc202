//! The exchange table that `Tensor` publishes.

#![allow(unsafe_code)]

use std::ffi::{CString, c_int, c_void};
use std::ptr::{NonNull, null_mut};

use dlferry_sys::*;
use pyo3::prelude::*;

use crate::dlpack::describe;
use crate::error::{Result, bail, error};
use crate::python::interp::capi::{static_capsule, status_for_c};
use crate::python::interp::release::{Interpreter, release_pending};
use crate::python::object::PyTensor;
use crate::python::protocol::capsule::adopt;
use crate::{ErrorKind, Packing, Stream, Tensor};

#[repr(transparent)]
struct Table(DLPackExchangeAPI);

// SAFETY: it is never written, and its one pointer is null.
unsafe impl Sync for Table {}

/// Its current stream is the default stream, which is made to wait for each tensor that leaves.
static TABLE: Table = Table(DLPackExchangeAPI {
    header: DLPackExchangeAPIHeader { version: DLPackVersion::CURRENT, prev_api: null_mut() },
    managed_tensor_allocator: Some(allocate),
    managed_tensor_from_py_object_no_sync: Some(export),
    managed_tensor_to_py_object_no_sync: Some(import),
    dltensor_from_py_object_no_sync: Some(lend),
    current_work_stream: Some(current_stream),
});

pub(super) fn capsule(py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
    static_capsule(py, &TABLE, EXCHANGE_API_CAPSULE_NAME)
}

/// # Safety
/// The thread must be attached, and `object` be a live Python object.
unsafe fn with_tensor(object: *mut c_void, work: impl FnOnce(&Tensor) -> PyResult<()>) -> c_int {
    let run = |py: Python<'_>| {
        release_pending(py);
        // SAFETY: the object is live for the whole call.
        work(&unsafe { Borrowed::from_ptr(py, object.cast()) }.cast::<PyTensor>()?.get().tensor)
    };
    // SAFETY: the caller of this function is attached.
    unsafe { status_for_c(run) }
}

/// # Safety
/// As DLPack states for `managed_tensor_from_py_object_no_sync`.
unsafe extern "C" fn export(object: *mut c_void, out: *mut *mut DLManagedTensorVersioned) -> c_int {
    // SAFETY: the table's contract gives an object and a place for the result.
    unsafe {
        with_tensor(object, |tensor| {
            let tensor = tensor.clone().handed_to(Stream::DEFAULT)?;
            out.write(tensor.into_dlpack_for::<Interpreter>(0).into_raw().as_ptr());
            Ok(())
        })
    }
}

/// # Safety
/// As DLPack states for `dltensor_from_py_object_no_sync`.
unsafe extern "C" fn lend(object: *mut c_void, out: *mut DLTensor) -> c_int {
    // SAFETY: the table's contract gives an object and a place for the result, which may
    // point into the object.
    unsafe {
        with_tensor(object, |tensor| {
            if tensor.packing() == Packing::Padded {
                bail!(Unsupported, "a borrowed DLTensor cannot say that its elements are padded");
            }
            tensor.make_ready_on(Stream::DEFAULT)?;
            out.write(tensor.dl_tensor());
            Ok(())
        })
    }
}

/// # Safety
/// As DLPack states for `managed_tensor_to_py_object_no_sync`.
unsafe extern "C" fn import(
    managed: *mut DLManagedTensorVersioned,
    out: *mut *mut c_void,
) -> c_int {
    let run = |py: Python<'_>| {
        let managed = NonNull::new(managed)
            .ok_or_else(|| error!(Malformed, "expected a tensor, got null"))?;
        // SAFETY: the table's contract gives us the tensor, and a place for the result.
        unsafe {
            let tensor = adopt(managed, false)?;
            out.write(tensor.into_pyobject(py)?.into_ptr().cast());
        }
        Ok(())
    };
    // SAFETY: the table's contract has the caller attached.
    unsafe { status_for_c(run) }
}

/// # Safety
/// `prototype` must have a shape of `ndim` entries, or a null one.
unsafe fn allocate_like(prototype: DLTensor) -> Result<Tensor> {
    // SAFETY: the shape is null or has `ndim` entries, and the strides are not read. Only
    // the dtype, shape and device mean anything.
    let wanted = unsafe { describe(&DLTensor { strides: null_mut(), ..prototype }, Some(0)) }?;
    let shape: Result<Vec<usize>, _> =
        wanted.shape.iter().map(|&length| length.try_into()).collect();
    let shape = shape
        .map_err(|_| error!(Shape, "expected no negative dimension, got {:?}", wanted.shape))?;
    #[cfg(feature = "cudarc")]
    if wanted.device.is_cuda() {
        let gpu = crate::cuda::Gpu::enter(wanted.device)?;
        return gpu.allocate(&shape, (wanted.dtype, Packing::Packed), (Stream::DEFAULT, None));
    }
    if !wanted.device.is_cpu() {
        bail!(Unsupported, "this build of dlferry cannot allocate on {}", wanted.device);
    }
    Tensor::zeros(shape, wanted.dtype)
}

/// # Safety
/// As DLPack states for `managed_tensor_allocator`.
unsafe extern "C" fn allocate(
    prototype: *mut DLTensor,
    out: *mut *mut DLManagedTensorVersioned,
    error_context: *mut c_void,
    set_error: Option<DLPackSetError>,
) -> c_int {
    // SAFETY: the table's contract gives a prototype, a place for the result and a callback.
    unsafe {
        let error = match allocate_like(*prototype) {
            Ok(tensor) => {
                out.write(tensor.into_dlpack_for::<Interpreter>(0).into_raw().as_ptr());
                return 0;
            }
            Err(error) => error,
        };
        out.write(null_mut());
        let kind =
            if error.kind() == ErrorKind::OutOfMemory { c"MemoryError" } else { c"ValueError" };
        let message = CString::new(error.to_string()).unwrap_or_default();
        if let Some(set_error) = set_error {
            set_error(error_context, kind.as_ptr(), message.as_ptr());
        }
        -1
    }
}

/// Each tensor has a stream of its own, so the default one stands for them all.
///
/// # Safety
/// As DLPack states for `current_work_stream`.
unsafe extern "C" fn current_stream(_: DLDeviceType, _: i32, out: *mut *mut c_void) -> c_int {
    // SAFETY: the table's contract gives a place for the result.
    unsafe { out.write(null_mut()) };
    0
}
