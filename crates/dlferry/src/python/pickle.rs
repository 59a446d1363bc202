//! Pickling, copying and sharing a `Tensor`.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

use crate::Tensor;

pub(super) fn reduce<'py>(
    _py: Python<'py>,
    _tensor: &Tensor,
    _protocol: u32,
) -> PyResult<Bound<'py, PyAny>> {
    Err(PyTypeError::new_err("cannot pickle a Tensor; convert it to a framework's array first"))
}

pub(super) fn copy(py: Python<'_>, tensor: &Tensor) -> PyResult<Tensor> {
    Ok(super::copy::detach_if_large(py, tensor.nbytes(), || tensor.copy())?)
}

pub(super) fn deepcopy(py: Python<'_>, tensor: &Tensor) -> PyResult<Tensor> {
    copy(py, tensor)
}

pub(super) fn share(_py: Python<'_>, _tensor: &Tensor) -> PyResult<Tensor> {
    Err(PyTypeError::new_err("this build has no shared memory"))
}
