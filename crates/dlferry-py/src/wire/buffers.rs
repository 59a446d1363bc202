//! Python's buffers as input, and its `bytes` as output.

use dlferry::{DType, Error, ErrorKind, Tensor};
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;

pub(super) use crate::trusted::to_bytes;

/// The bytes of any contiguous buffer, as a flat `uint8` tensor that shares them.
pub(super) fn flat(buffer: &Bound<'_, PyAny>) -> PyResult<Tensor> {
    let tensor: Tensor = PyMemoryView::from(buffer)?.extract()?;
    if !tensor.is_contiguous() {
        let strides = tensor.strides();
        let message = format!("expected contiguous bytes, got {tensor} with strides {strides:?}");
        return Err(Error::new(ErrorKind::Layout, message).into());
    }
    Ok(tensor.reinterpret([tensor.nbytes()], DType::UINT8)?)
}
