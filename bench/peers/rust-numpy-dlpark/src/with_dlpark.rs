//! dlpark, which uses PyTorch's exchange table in both directions.

#[pyo3::pymodule(name = "dlpark", submodule)]
pub mod module {
    use dlpark::ffi::{DLDevice, DLDeviceType};
    use dlpark::metadata::Fixed;
    use dlpark::python::{ImportedDlpack, consumer::exchange::ExchangeApi, from_dlpack};
    use dlpark::{DlpackElement, TryFromDlpack, versioned::Dlpack};
    use ndarray::ArrayViewD;
    use pyo3::{exceptions::PyBufferError, prelude::*, sync::PyOnceLock};
    use std::{cell::OnceCell, fmt::Display};

    #[pyfunction]
    fn first(x: &Bound<'_, PyAny>) -> PyResult<f32> {
        let tensor = from_dlpack(x.as_borrowed(), None, None)?;
        // SAFETY: `tensor` keeps the memory alive, and nothing writes to it during the call.
        let view = unsafe {
            match &tensor {
                ImportedDlpack::Versioned(t) => ArrayViewD::<f32>::try_from_dlpack(t, ()),
                ImportedDlpack::Legacy(t) => ArrayViewD::<f32>::try_from_dlpack(t, ()),
            }
        };
        view.map_err(refuse)?.get([0, 0]).copied().ok_or_else(|| refuse(EXPECTED))
    }

    #[pyfunction]
    fn first_raw(x: &Bound<'_, PyAny>) -> PyResult<f32> {
        let imported = from_dlpack(x.as_borrowed(), None, None)?;
        let tensor = imported.validate().map_err(refuse)?;
        let on_cpu = tensor.device().device_type == DLDeviceType::CPU;
        if !on_cpu || tensor.ndim() != 2 || tensor.num_elements() == 0 {
            return Err(refuse(EXPECTED));
        }
        // SAFETY: the tensor has an element on the CPU, and dlpark checks dtype and alignment.
        Ok(unsafe { *tensor.offset_data_ptr::<f32>().map_err(refuse)? })
    }

    #[pyfunction]
    fn ones_numpy(py: Python<'_>, n: usize) -> PyResult<Bound<'_, PyAny>> {
        static FROM_DLPACK: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let producer = SingleUse(ones(n)?.into_pyobject(py)?.into_any().unbind());
        FROM_DLPACK.import(py, "numpy", "from_dlpack")?.call1((producer,))
    }

    #[pyfunction]
    fn ones_torch(py: Python<'_>, n: usize) -> PyResult<Bound<'_, PyAny>> {
        thread_local!(static TABLE: OnceCell<ExchangeApi> = const { OnceCell::new() });
        TABLE.with(|cell| {
            let table = match cell.get() {
                Some(table) => table,
                None => {
                    let sample = py.import("torch")?.call_method1("empty", (0,))?;
                    let table = ExchangeApi::from_object(sample.as_borrowed())?
                        .ok_or_else(|| refuse("this PyTorch has no exchange table"))?;
                    cell.get_or_init(|| table)
                }
            };
            table.managed_tensor_to_py_object_no_sync(ones(n)?, py)
        })
    }

    /// The least that NumPy takes in place of a bare capsule.
    #[pyclass(frozen)]
    struct SingleUse(Py<PyAny>);

    #[pymethods]
    impl SingleUse {
        #[pyo3(signature = (*, max_version=None, dl_device=None, copy=None))]
        fn __dlpack__(
            &self,
            max_version: Option<&Bound<'_, PyAny>>,
            dl_device: Option<&Bound<'_, PyAny>>,
            copy: Option<bool>,
        ) -> PyResult<&Py<PyAny>> {
            if max_version.is_none() || dl_device.is_some() || copy == Some(true) {
                return Err(refuse("only a versioned export without a copy is offered"));
            }
            Ok(&self.0)
        }
    }

    fn ones(n: usize) -> PyResult<Dlpack> {
        let mut values = Box::new(vec![1.0_f32; n]);
        let data = values.as_mut_ptr();
        let mut tensor = Fixed::new([n], [1_i64]).initialize(values).map_err(refuse)?;
        tensor.set_data(data.cast()).set_dtype(f32::DTYPE).set_device(DLDevice::CPU);
        // SAFETY: the descriptor covers exactly the `n` floats that its context owns.
        Ok(unsafe { tensor.finish() })
    }

    const EXPECTED: &str = "expected a non-empty 2-D float32 tensor on the CPU";

    fn refuse(reason: impl Display) -> PyErr {
        PyBufferError::new_err(reason.to_string())
    }
}
