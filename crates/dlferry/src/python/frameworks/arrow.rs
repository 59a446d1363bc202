//! PyArrow, which has two kinds of array. Releases that cannot import DLPack go through NumPy.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use super::{Framework, numpy};
use crate::Tensor;

type Object<'py> = Bound<'py, PyAny>;

struct Arrow {
    array_type: Py<PyAny>,
    tensor: Constructors,
    array: Constructors,
}

struct Constructors {
    from_dlpack: Option<Py<PyAny>>,
    from_numpy: Py<PyAny>,
}

impl Arrow {
    #[inline]
    fn get(py: Python<'_>) -> PyResult<&'static Self> {
        static ARROW: PyOnceLock<Arrow> = PyOnceLock::new();
        ARROW.get_or_try_init(py, || {
            let module = Framework::PyArrow.import(py)?;
            let (tensor, array) = (module.getattr("Tensor")?, module.getattr("Array")?);
            Ok(Self {
                tensor: Constructors::of(&tensor, tensor.getattr("from_numpy")?)?,
                array: Constructors::of(&array, module.getattr("array")?)?,
                array_type: array.unbind(),
            })
        })
    }
}

impl Constructors {
    fn of(class: &Object<'_>, from_numpy: Object<'_>) -> PyResult<Self> {
        let from_dlpack = class.getattr_opt("from_dlpack")?.map(Bound::unbind);
        Ok(Self { from_dlpack, from_numpy: from_numpy.unbind() })
    }

    fn call<'py>(&self, py: Python<'py>, tensor: Tensor) -> PyResult<Object<'py>> {
        match &self.from_dlpack {
            Some(from_dlpack) => from_dlpack.bind(py).call1((tensor,)),
            None => self.from_numpy.bind(py).call1((numpy::export(py, tensor)?,)),
        }
    }
}

/// Whether one of PyArrow's objects is an `Array`, and so no `Tensor`.
pub(in crate::python) fn is_array(object: &Object<'_>) -> PyResult<bool> {
    object.is_instance(Arrow::get(object.py())?.array_type.bind(object.py()))
}

pub(super) fn from_numpy(py: Python<'_>) -> PyResult<&Object<'_>> {
    Ok(Arrow::get(py)?.tensor.from_numpy.bind(py))
}

pub(super) fn export(py: Python<'_>, tensor: Tensor) -> PyResult<Object<'_>> {
    Arrow::get(py)?.tensor.call(py, tensor)
}

/// For a contiguous tensor of one axis.
pub(super) fn export_array(py: Python<'_>, tensor: Tensor) -> PyResult<Object<'_>> {
    Arrow::get(py)?.array.call(py, tensor)
}
