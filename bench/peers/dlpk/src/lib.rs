//! The benchmarked functions, written with dlpk.

#[pyo3::pymodule]
mod peer_dlpk {
    use dlpk::{DLPackTensor, DLPackTensorRef, pyo3::PyDLPack};
    use ndarray::{Array1, ArrayView2};
    use pyo3::types::{IntoPyDict, PyCapsule, PyDict};
    use pyo3::{exceptions::PyBufferError, intern, prelude::*, sync::PyOnceLock};
    use std::fmt::Display;

    /// dlpk takes capsules, so the call to `__dlpack__` is ours.
    #[pyfunction]
    fn first(x: &Bound<'_, PyAny>) -> PyResult<f32> {
        static KEYWORDS: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
        let py = x.py();
        let keywords = KEYWORDS.get_or_try_init(py, || {
            [(intern!(py, "max_version"), (1, 3))].into_py_dict(py).map(Bound::unbind)
        })?;
        let capsule = x.call_method(intern!(py, "__dlpack__"), (), Some(keywords.bind(py)))?;
        let tensor = DLPackTensor::try_from(capsule.cast::<PyCapsule>()?)?;
        let borrowed: DLPackTensorRef<'_> = tensor.as_ref();
        let view = ArrayView2::<f32>::try_from(borrowed).map_err(refuse)?;
        view.get([0, 0]).copied().ok_or_else(|| refuse("the tensor is empty"))
    }

    #[pyfunction]
    fn ones_numpy(py: Python<'_>, n: usize) -> PyResult<Bound<'_, PyAny>> {
        static FROM_DLPACK: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        FROM_DLPACK.import(py, "numpy", "from_dlpack")?.call1((ones(n)?,))
    }

    #[pyfunction]
    fn ones_torch(py: Python<'_>, n: usize) -> PyResult<Bound<'_, PyAny>> {
        static FROM_DLPACK: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        FROM_DLPACK.import(py, "torch", "from_dlpack")?.call1((ones(n)?,))
    }

    fn ones(n: usize) -> PyResult<PyDLPack> {
        DLPackTensor::try_from(Array1::<f32>::ones(n)).map_err(refuse)?.try_into()
    }

    fn refuse(reason: impl Display) -> PyErr {
        PyBufferError::new_err(reason.to_string())
    }
}
