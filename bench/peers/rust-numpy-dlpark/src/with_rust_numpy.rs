//! rust-numpy, which reaches other frameworks through NumPy.

#[pyo3::pymodule(name = "rust_numpy", submodule)]
pub mod module {
    use numpy::{IntoPyArray, PyArray1, PyArrayLike2, PyReadonlyArray2};
    use pyo3::{exceptions::PyIndexError, prelude::*, sync::PyOnceLock};

    #[pyfunction]
    fn first(x: PyReadonlyArray2<'_, f32>) -> PyResult<f32> {
        corner(&x)
    }

    #[pyfunction]
    fn first_array_like(x: PyArrayLike2<'_, f32>) -> PyResult<f32> {
        corner(&x)
    }

    #[pyfunction]
    fn ones_numpy(py: Python<'_>, n: usize) -> Bound<'_, PyArray1<f32>> {
        vec![1.0; n].into_pyarray(py)
    }

    #[pyfunction]
    fn ones_torch(py: Python<'_>, n: usize) -> PyResult<Bound<'_, PyAny>> {
        static FROM_NUMPY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        FROM_NUMPY.import(py, "torch", "from_numpy")?.call1((ones_numpy(py, n),))
    }

    #[inline]
    fn corner(x: &PyReadonlyArray2<'_, f32>) -> PyResult<f32> {
        x.get([0, 0]).copied().ok_or_else(|| PyIndexError::new_err("the tensor is empty"))
    }
}
