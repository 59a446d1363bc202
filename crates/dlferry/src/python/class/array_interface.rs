//! The attributes by which NumPy, and libraries that follow it, recognise an array.
//!
//! An attribute that does not apply raises `AttributeError`, so that they go on to the next protocol.

use pyo3::exceptions::PyAttributeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::python::frameworks::accepts::{COMMON, STANDARD};
use crate::python::object::{address_for_python, byte_strides};
use crate::python::protocol::buffer::typestr;
use crate::{DType, Tensor};

pub(super) fn describe<'py>(py: Python<'py>, tensor: &Tensor) -> PyResult<Bound<'py, PyDict>> {
    let dtype = tensor.dtype();
    if !tensor.device().is_host() || !(COMMON.contains(&dtype) || STANDARD.contains(&dtype)) {
        return Err(PyAttributeError::new_err(format!("{tensor} has no __array_interface__")));
    }
    let strides = (!tensor.is_contiguous()).then(|| PyTuple::new(py, byte_strides(tensor)));
    let address = address_for_python(tensor).expose_provenance();
    let interface = PyDict::new(py);
    interface.set_item("version", 3)?;
    interface.set_item("shape", PyTuple::new(py, tensor.shape())?)?;
    interface.set_item("typestr", typestr(dtype))?;
    interface.set_item("strides", strides.transpose()?)?;
    interface.set_item("data", (address, tensor.is_read_only()))?;
    Ok(interface)
}

pub(super) fn numpy_dtype(py: Python<'_>, dtype: DType) -> PyResult<Bound<'_, PyAny>> {
    let nothing = Tensor::zeros([0], dtype)?.into_numpy(py);
    nothing
        .map_err(|cause| PyAttributeError::new_err(cause.value(py).to_string()))?
        .getattr("dtype")
}
