//! Dicts, lists and tuples of arrays.

use pyo3::exceptions::{PyRecursionError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyComplex, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};

/// Deeper than this is taken for a container that holds itself.
const MAX_DEPTH: usize = 100;

type Leaf<'a, 'py> = &'a dyn Fn(&Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>>;

/// Applies `leaf` to an array, or to each array in containers, which keep their types.
pub(crate) fn map<'py>(
    object: &Bound<'py, PyAny>,
    leaf: Leaf<'_, 'py>,
) -> PyResult<Bound<'py, PyAny>> {
    map_at(object, leaf, 0)
}

fn map_at<'py>(
    object: &Bound<'py, PyAny>,
    leaf: Leaf<'_, 'py>,
    depth: usize,
) -> PyResult<Bound<'py, PyAny>> {
    let py = object.py();
    let is_dict = object.is_instance_of::<PyDict>();
    if !is_dict && !object.is_instance_of::<PyList>() && !object.is_instance_of::<PyTuple>() {
        return if depth > 0 && is_plain_value(object) { Ok(object.clone()) } else { leaf(object) };
    }
    if depth == MAX_DEPTH {
        return Err(PyRecursionError::new_err(format!(
            "containers are nested over {MAX_DEPTH} deep"
        )));
    }
    let member = |key: Bound<'py, PyAny>, value: &Bound<'py, PyAny>| {
        map_at(value, leaf, depth + 1).inspect_err(|error| {
            // The error stands without its note.
            let _ = error.value(py).call_method1("add_note", (format!("in item [{key:?}]"),));
        })
    };
    if is_dict {
        // A shallow copy keeps a subclass's own state, such as a default factory.
        let result = py.import("copy")?.call_method1("copy", (object,))?;
        for pair in object.call_method0("items")?.try_iter()? {
            let (key, value): (Bound<'py, PyAny>, Bound<'py, PyAny>) = pair?.extract()?;
            result.set_item(&key, member(key.clone(), &value)?)?;
        }
        return Ok(result);
    }
    let values: Vec<_> = object.try_iter()?.collect::<PyResult<_>>()?;
    if depth == 0 && !values.is_empty() && values.iter().all(is_plain_value) {
        return Err(PyTypeError::new_err(
            "expected arrays, got a sequence of plain values; make an array of them first",
        ));
    }
    let items = values
        .iter()
        .enumerate()
        .map(|(index, value)| member(index.into_pyobject(py)?.into_any(), value));
    let items = PyList::new(py, items.collect::<PyResult<Vec<_>>>()?)?;
    let class = object.get_type();
    // A named tuple's constructor takes its fields one by one.
    class.getattr_opt("_make")?.unwrap_or_else(|| class.into_any()).call1((items,))
}

/// The labels and settings that sit beside arrays in a batch, and pass through unchanged.
/// Exact types only, since NumPy's `float64` is a `float`.
fn is_plain_value(object: &Bound<'_, PyAny>) -> bool {
    object.is_none()
        || object.is_instance_of::<PyString>()
        || object.is_exact_instance_of::<PyBool>()
        || object.is_exact_instance_of::<PyInt>()
        || object.is_exact_instance_of::<PyFloat>()
        || object.is_exact_instance_of::<PyComplex>()
}
