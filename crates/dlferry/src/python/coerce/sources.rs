//! Objects that speak no DLPack. `sources.py` gets an array out of each.

use std::ffi::CString;

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::Tensor;
use crate::python::import::{self, speaks_dlpack};

/// This extension's copy of `sources.py`, which is run on first need.
pub fn sources(py: Python<'_>) -> PyResult<&Bound<'_, PyModule>> {
    static MODULE: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    if let Some(module) = MODULE.get(py) {
        return Ok(module.bind(py));
    }
    // Not under the cell's lock: its imports can run any code.
    let module = PyModule::new(py, "dlferry")?;
    module.add_function(wrap_pyfunction!(from_dlpack, py)?)?;
    py.run(&CString::new(include_str!("sources.py"))?, Some(&module.dict()), None)?;
    Ok(MODULE.get_or_init(py, || module.unbind()).bind(py))
}

#[pyfunction]
fn from_dlpack(array: &Bound<'_, PyAny>) -> PyResult<Tensor> {
    import::read(array)?.into_values(array.py())
}

/// Something that speaks DLPack, or `None` if the source has nothing more to offer.
pub fn array_of<'py>(source: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
    let py = source.py();
    let arguments = (source, speaks_dlpack(source)?);
    let array = sources(py)?.call_method1(pyo3::intern!(py, "array_of"), arguments)?;
    Ok((!array.is_none()).then_some(array))
}
