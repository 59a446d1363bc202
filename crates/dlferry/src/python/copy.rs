//! Copies asked for from Python.

use pyo3::marker::Ungil;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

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
    Ok(detach_if_large(py, tensor.nbytes(), || tensor.contiguous())?)
}

pub(super) fn astype(
    py: Python<'_>,
    tensor: &Tensor,
    dtype: DType,
    saturate: bool,
) -> PyResult<Tensor> {
    let cast = || if saturate { tensor.cast_saturating(dtype) } else { tensor.cast(dtype) };
    Ok(detach_if_large(py, tensor.nbytes(), cast)?)
}

pub(super) fn tobytes<'py>(py: Python<'py>, tensor: &Tensor) -> PyResult<Bound<'py, PyBytes>> {
    Ok(PyBytes::new(py, &detach_if_large(py, tensor.nbytes(), || tensor.to_bytes())?))
}
