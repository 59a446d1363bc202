//! What the native module of the Python package needs beyond the public API.

use pyo3::prelude::*;
use pyo3::types::PyType;

use super::class::PyTensor;
pub use super::convert::Converter;
pub use super::copy::*;
pub use super::frameworks::Request;
#[allow(unused_imports, reason = "empty without the features that need it")]
pub use super::pickle::*;
use crate::Tensor;

/// This extension's `Tensor` class.
pub fn tensor_type(py: Python<'_>) -> PyResult<Bound<'_, PyType>> {
    super::runtime::prepare(py)?;
    Ok(py.get_type::<PyTensor>())
}

/// Imports any array for reading. Unlike extracting a `Tensor`, it also takes what only a copy
/// can give: big-endian data, uneven strides, and PyTorch's conjugated and negated views.
pub fn import_for_reading(object: &Bound<'_, PyAny>) -> PyResult<Tensor> {
    let import = super::import::Import::of(object, true)?;
    match import.need_to_mend() {
        Some(flaw) => import.into_mended(object, flaw),
        None => import.into_tensor(),
    }
}
