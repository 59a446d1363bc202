//! PyArrow, which has two kinds of array.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use super::Framework;
use crate::Tensor;

type Object<'py> = Bound<'py, PyAny>;

/// Whether one of PyArrow's objects is an `Array`, and so no `Tensor`.
pub(in crate::python) fn is_array(object: &Object<'_>) -> PyResult<bool> {
    static ARRAY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    object.is_instance(ARRAY.import(object.py(), "pyarrow", "Array")?)
}

pub(super) fn from_numpy(py: Python<'_>) -> PyResult<&Object<'_>> {
    static FUNCTION: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    constructor(py, &FUNCTION, ("Tensor", "from_numpy"))
}

pub(super) fn export(py: Python<'_>, tensor: Tensor) -> PyResult<Object<'_>> {
    static FUNCTION: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    constructor(py, &FUNCTION, ("Tensor", "from_dlpack"))?.call1((tensor,))
}

/// For a contiguous tensor of one axis.
pub(super) fn export_array(py: Python<'_>, tensor: Tensor) -> PyResult<Object<'_>> {
    static FUNCTION: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    constructor(py, &FUNCTION, ("Array", "from_dlpack"))?.call1((tensor,))
}

fn constructor<'a, 'py>(
    py: Python<'py>,
    cache: &'a PyOnceLock<Py<PyAny>>,
    (class, name): (&str, &str),
) -> PyResult<&'a Object<'py>> {
    let look_up =
        || Framework::PyArrow.import(py)?.getattr(class)?.getattr(name).map(Bound::unbind);
    Ok(cache.get_or_try_init(py, look_up)?.bind(py))
}
