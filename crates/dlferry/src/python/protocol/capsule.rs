//! DLPack's Python capsules.

#![allow(unsafe_code)]

use std::ffi::CStr;
use std::ptr::NonNull;

use dlferry_sys::*;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::Tensor;
use crate::dlpack::{Consumer, Raw};
use crate::error::{Result, bail};
use crate::python::interp::Object;
use crate::python::interp::capi::with_critical_section;
use crate::python::interp::owners;
use crate::python::interp::values::qualified_name;
use crate::tensor::{Descriptor, Strides};

enum Taken {
    Versioned(NonNull<DLManagedTensorVersioned>),
    Legacy(NonNull<DLManagedTensor>),
}

/// Consumes a capsule of either kind.
#[inline]
pub(crate) fn consume(capsule: &Object<'_>) -> PyResult<Tensor> {
    consume_as::<false>(capsule)
}

/// Consumes a capsule. `UNSIGNED` is for a producer that divides its strides in bytes as unsigned
/// numbers, so that -4 bytes become 2^62 - 1 elements.
pub(crate) fn consume_as<const UNSIGNED: bool>(capsule: &Object<'_>) -> PyResult<Tensor> {
    if !capsule.is_exact_instance_of::<PyCapsule>() {
        let got = qualified_name(&capsule.get_type());
        bail!(NotATensor, "expected __dlpack__ to return a capsule, got {got}");
    }
    // SAFETY: by the protocol, a capsule of these names holds such a tensor, which is now ours.
    Ok(unsafe {
        match with_critical_section(capsule, || take(capsule))? {
            Taken::Versioned(managed) => adopt(managed, UNSIGNED),
            Taken::Legacy(managed) => adopt(managed, UNSIGNED),
        }
    }?)
}

/// Imports a managed tensor from Python, whose deleter may need the interpreter.
///
/// # Safety
/// `managed` must be a live tensor, and ours to release.
#[inline]
pub(crate) unsafe fn adopt<M: Raw>(
    managed: NonNull<M>,
    has_unsigned_strides: bool,
) -> Result<Tensor> {
    // SAFETY: the tensor is live and ours, and a producer is trusted to describe memory that exists.
    // The storage comes first, so that the tensor is released on every path.
    unsafe {
        let storage = owners::storage::<M>(managed.cast());
        let given = M::describe(managed.as_ptr())?;
        let size = given.dtype.itemsize() as isize;
        match given.strides {
            Strides::Elements(strides) if has_unsigned_strides && size > 1 => {
                // Multiplying wraps them back to signed strides in bytes.
                let signed: Vec<_> =
                    strides.iter().map(|stride| stride.wrapping_mul(size) / size).collect();
                Descriptor { strides: Strides::Elements(&signed), ..given }.with_storage(storage)
            }
            _ => given.with_storage(storage),
        }
    }
}

/// Checks and renames in one step: nothing here lets another thread in, so of two that are
/// given the same capsule, one gets the tensor.
fn take(capsule: &Object<'_>) -> Result<Taken> {
    let capsule = capsule.as_ptr();
    // SAFETY: a live capsule, whose name is null or a string, and whose pointer is not null.
    // With its own name, neither reading that pointer nor renaming can fail.
    unsafe {
        let raw_name = ffi::PyCapsule_GetName(capsule);
        let name = if raw_name.is_null() { c"" } else { CStr::from_ptr(raw_name) };
        let rename = |used: &'static CStr| {
            let managed = NonNull::new_unchecked(ffi::PyCapsule_GetPointer(capsule, raw_name));
            ffi::PyCapsule_SetName(capsule, used.as_ptr());
            managed
        };
        if name == VERSIONED_CAPSULE_NAME {
            Ok(Taken::Versioned(rename(USED_VERSIONED_CAPSULE_NAME).cast()))
        } else if name == CAPSULE_NAME {
            Ok(Taken::Legacy(rename(USED_CAPSULE_NAME).cast()))
        } else if name == USED_VERSIONED_CAPSULE_NAME || name == USED_CAPSULE_NAME {
            bail!(Malformed, "this DLPack capsule has already been consumed; each can be used once")
        } else {
            bail!(
                Malformed,
                "expected a capsule named \"dltensor_versioned\" or \"dltensor\", got the name {name:?}"
            )
        }
    }
}

/// A versioned capsule, with `flags` beside the tensor's own.
pub(crate) fn versioned<C: Consumer>(
    py: Python<'_>,
    tensor: Tensor,
    flags: u64,
) -> PyResult<Object<'_>> {
    let managed = tensor.into_dlpack_for::<C>(flags);
    // SAFETY: we own the tensor.
    unsafe { wrap(py, managed.into_raw()) }
}

/// A legacy capsule, which loses any read-only mark.
pub(crate) fn legacy<C: Consumer>(py: Python<'_>, tensor: Tensor) -> PyResult<Object<'_>> {
    let managed = tensor.into_dlpack_legacy_for::<C>()?;
    // SAFETY: we own the tensor.
    unsafe { wrap(py, managed.into_raw()) }
}

/// # Safety
/// `managed` must be ours to release.
unsafe fn wrap<M: Raw>(py: Python<'_>, managed: NonNull<M>) -> PyResult<Object<'_>> {
    /// # Safety
    /// `capsule` must be the one made below, and be dying.
    unsafe extern "C" fn destroy<M: Raw>(capsule: *mut ffi::PyObject) {
        let name = M::CAPSULE_NAME.as_ptr();
        // SAFETY: a capsule that keeps its name was not consumed, and still owns the tensor.
        unsafe {
            if ffi::PyCapsule_IsValid(capsule, name) != 0 {
                M::delete(ffi::PyCapsule_GetPointer(capsule, name));
            }
        }
    }
    let managed = managed.as_ptr().cast();
    // SAFETY: the capsule takes the tensor; if there is none, it is still ours to release.
    unsafe {
        let capsule = ffi::PyCapsule_New(managed, M::CAPSULE_NAME.as_ptr(), Some(destroy::<M>));
        Bound::from_owned_ptr_or_err(py, capsule).inspect_err(|_| M::delete(managed))
    }
}
