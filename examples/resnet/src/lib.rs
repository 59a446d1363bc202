//! Weights and photographs from Rust to PyTorch without a copy.

use std::path::PathBuf;

use dlferry::python::Framework;
use dlferry::{CopyMode, Tensor, safetensors};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyDict;

/// Maps a safetensors file as a PyTorch state dict. The file must not change while it is in use.
#[pyfunction]
fn map_weights(py: Python<'_>, path: PathBuf) -> PyResult<Bound<'_, PyDict>> {
    // SAFETY: the condition is passed on to the caller.
    let contents = unsafe { safetensors::map(path) }?;
    let state = PyDict::new(py);
    for (name, tensor) in contents.tensors {
        // SAFETY: the mapping is private, so a write changes only this process's copy of a page.
        // PyTorch cannot keep a read-only mark, and would otherwise be given a copy.
        let tensor = unsafe { tensor.assume_writable() };
        state.set_item(name, tensor.into_framework(py, Framework::Torch, CopyMode::Never)?)?;
    }
    Ok(state)
}

/// Decodes a JPEG or PNG file as a `uint8` H x W x 3 PyTorch tensor.
#[pyfunction]
fn decode(py: Python<'_>, path: PathBuf) -> PyResult<Bound<'_, PyAny>> {
    let image = image::open(path).map_err(|error| PyValueError::new_err(error.to_string()))?;
    Tensor::try_from(image.into_rgb8())?.into_framework(py, Framework::Torch, CopyMode::Never)
}

#[pymodule]
mod dlferry_resnet {
    #[pymodule_export]
    use super::{decode, map_weights};
}
