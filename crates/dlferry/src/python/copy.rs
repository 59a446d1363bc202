//! Copies asked for from Python.

use std::mem::MaybeUninit;

use pyo3::ffi;
use pyo3::marker::Ungil;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::error::error;
use crate::storage::advise_huge_pages;
use crate::tensor::expect_host;
use crate::{DType, Tensor};

/// Below this, releasing the interpreter and waiting to get it back costs more than the copy.
const LARGE: usize = 256 << 10;

/// Runs `work` over `bytes` bytes, with the interpreter released if that is worth it.
#[inline]
pub fn detach_if_large<R: Ungil>(
    py: Python<'_>,
    bytes: usize,
    work: impl FnOnce() -> R + Ungil,
) -> R {
    if bytes < LARGE { work() } else { py.detach(work) }
}

pub(super) fn contiguous(py: Python<'_>, tensor: &Tensor) -> PyResult<Tensor> {
    let bytes = if tensor.is_contiguous() { 0 } else { tensor.nbytes() };
    Ok(detach_if_large(py, bytes, || tensor.contiguous())?)
}

pub(super) fn astype(
    py: Python<'_>,
    tensor: &Tensor,
    dtype: DType,
    saturate: bool,
) -> PyResult<Tensor> {
    let cast = || if saturate { tensor.cast_saturating(dtype) } else { tensor.cast(dtype) };
    let bytes = tensor.nbytes().max(tensor.len().saturating_mul(dtype.itemsize()));
    Ok(detach_if_large(py, bytes, cast)?)
}

pub(super) fn tobytes<'py>(py: Python<'py>, tensor: &Tensor) -> PyResult<Bound<'py, PyBytes>> {
    expect_host(&tensor.descriptor())?;
    // SAFETY: `write_bytes` sets every byte, or fails.
    unsafe { new_bytes(py, tensor.packed_nbytes(), |fresh| tensor.write_bytes(fresh)) }
}

/// A `bytes` that is filled in place. PyO3 would zero it first.
///
/// # Safety
/// `fill` must set every byte, or fail.
pub unsafe fn new_bytes<'py>(
    py: Python<'py>,
    len: usize,
    fill: impl FnOnce(&mut [MaybeUninit<u8>]) -> crate::Result<()> + Send,
) -> PyResult<Bound<'py, PyBytes>> {
    // SAFETY: given no contents, CPython allocates `len` bytes that are ours to fill until the
    // object is shared. `fill` sets them all, or else the object is dropped.
    unsafe {
        let object = ffi::PyBytes_FromStringAndSize(std::ptr::null(), len as ffi::Py_ssize_t);
        let object = Bound::from_owned_ptr_or_err(py, object)
            .map_err(|_| error!(OutOfMemory, "cannot allocate {len} bytes"))?;
        let start = ffi::PyBytes_AsString(object.as_ptr());
        advise_huge_pages(start.cast(), len);
        let bytes = std::slice::from_raw_parts_mut(start.cast(), len);
        detach_if_large(py, len, || fill(bytes))?;
        Ok(object.cast_into_unchecked())
    }
}
