//! Pickling and sharing a `Tensor`.
//!
//! Each extension has its own copy of the class, which a pickle cannot name and which knows no
//! shared memory. So those two jobs go to the `dlferry` package.

use pyo3::intern;
use pyo3::prelude::*;

use crate::Tensor;
use crate::borrow::abi::names::{IS_SHARED, PICKLE_MODULE, REDUCE, SHARE};
use crate::python::interp::capi::loaded_module;
use crate::python::interp::values::import_needed;

pub(super) fn reduce<'py>(
    py: Python<'py>,
    tensor: &Tensor,
    protocol: u32,
) -> PyResult<Bound<'py, PyAny>> {
    package(py, "pickling")?.call_method1(intern!(py, REDUCE), (tensor.clone(), protocol))
}

pub(super) fn share(py: Python<'_>, tensor: &Tensor) -> PyResult<Tensor> {
    package(py, "sharing")?.call_method1(intern!(py, SHARE), (tensor.clone(),))?.extract()
}

pub(super) fn is_shared(py: Python<'_>, tensor: &Tensor) -> PyResult<bool> {
    // Shared memory is made and received only through that module.
    let Some(package) = loaded_module(py, PICKLE_MODULE)? else { return Ok(false) };
    package.call_method1(intern!(py, IS_SHARED), (tensor.clone(),))?.extract()
}

fn package<'py>(py: Python<'py>, job: &str) -> PyResult<Bound<'py, PyModule>> {
    import_needed(
        py,
        PICKLE_MODULE,
        &format!("{job} a Tensor needs the dlferry package (`pip install dlferry`)"),
    )
}
