//! Copies between any two Python arrays.

use pyo3::prelude::*;

use crate::Tensor;
use crate::engine::Mode;
use crate::python::direct::copy_small_arrays;
use crate::python::import;
use crate::python::interp::detach::detach_if_large;
use crate::python::interp::release::release_pending;

/// Imports any array for reading. Unlike extracting a `Tensor`, it also takes what only a copy
/// can give: big-endian data, uneven strides, and PyTorch's conjugated and negated views.
pub fn import_for_reading(object: &Bound<'_, PyAny>) -> PyResult<Tensor> {
    import::read(object)?.into_values(object.py())
}

/// Copies one array into another.
#[inline]
pub fn copy_into(dst: &Bound<'_, PyAny>, src: &Bound<'_, PyAny>, saturate: bool) -> PyResult<()> {
    let mode = if saturate { Mode::Saturate } else { Mode::Cast };
    release_pending(dst.py());
    if copy_small_arrays(dst, src, mode).is_some() {
        return Ok(());
    }
    let target = dst.extract::<Tensor>()?;
    let source = import_for_reading(src)?;
    let bytes = target.nbytes().max(source.nbytes());
    Ok(detach_if_large(dst.py(), bytes, || target.assign(&source, mode))?)
}
