//! The benchmarked functions, written with pyo3-dlpack.
//!
//! There is no `ones_numpy`: the crate exports a bare capsule, which NumPy does not take.

#[pyo3::pymodule]
mod peer_pyo3_dlpack {
    use pyo3::{exceptions::PyTypeError, prelude::*, sync::PyOnceLock};
    use pyo3_dlpack::{IntoDLPack, PyTensor, TensorInfo, cpu_device, dtype_f32};

    #[pyfunction]
    fn first(x: &Bound<'_, PyAny>) -> PyResult<f32> {
        let tensor = PyTensor::from_pyany(x.py(), x)?;
        let is_f32_on_cpu = tensor.device().is_cpu() && tensor.dtype().is_f32();
        if !is_f32_on_cpu || tensor.ndim() != 2 || tensor.numel() == 0 {
            return Err(PyTypeError::new_err("expected a non-empty 2-D float32 tensor on the CPU"));
        }
        // SAFETY: `tensor` keeps alive at least one float in CPU memory.
        Ok(unsafe { tensor.data_ptr().cast::<f32>().read_unaligned() })
    }

    #[pyfunction]
    fn ones_torch(py: Python<'_>, n: usize) -> PyResult<Bound<'_, PyAny>> {
        static FROM_DLPACK: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let capsule = Floats(vec![1.0; n]).into_dlpack(py)?;
        FROM_DLPACK.import(py, "torch", "from_dlpack")?.call1((capsule,))
    }

    struct Floats(Vec<f32>);

    impl IntoDLPack for Floats {
        fn tensor_info(&self) -> TensorInfo {
            let data = self.0.as_ptr().cast_mut().cast();
            TensorInfo::contiguous(data, cpu_device(), dtype_f32(), vec![self.0.len() as i64])
        }
    }
}
