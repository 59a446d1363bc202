//! The Python object that holds a tensor. Its methods are in `class`.

use std::sync::atomic::{AtomicBool, Ordering};

#[cfg(feature = "experimental-inspect")]
use pyo3::inspect::PyStaticExpr;
use pyo3::prelude::*;

use super::interp;
use super::interp::loans::before_export;
use crate::Tensor;

/// An n-dimensional array of any dtype, on any device, that any framework can import.
///
/// It does no arithmetic. Get one from `from_dlpack`, `zeros`, `load` or a Rust extension.
///
/// >>> import array, dlferry
/// >>> t = dlferry.from_dlpack(array.array("i", range(6))).reshape((2, 3))
/// >>> t[:, ::-1]
/// Tensor([[2, 1, 0], [5, 4, 3]], dtype=int32, shape=(2, 3), strides=(3, -1))
#[pyclass(name = "Tensor", module = "dlferry", frozen, weakref)]
pub(super) struct PyTensor {
    pub tensor: Tensor,
    /// Set when the one consumer is known never to write, so that a legacy capsule may share
    /// read-only memory with it.
    pub is_for_reader: bool,
}

impl PyTensor {
    #[inline]
    fn object(py: Python<'_>, tensor: Tensor, is_for_reader: bool) -> PyResult<Bound<'_, PyAny>> {
        prepare(py)?;
        before_export(py, tensor.storage());
        Ok(Bound::new(py, Self { tensor, is_for_reader })?.into_any())
    }

    /// The object to give a `from_dlpack` whose arrays are never written.
    pub(super) fn for_reader(py: Python<'_>, tensor: Tensor) -> PyResult<Bound<'_, PyAny>> {
        Self::object(py, tensor, true)
    }
}

static IS_READY: AtomicBool = AtomicBool::new(false);

/// Must run before any tensor crosses to or from Python.
#[inline]
pub(super) fn prepare(py: Python<'_>) -> PyResult<()> {
    if IS_READY.load(Ordering::Acquire) { Ok(()) } else { prepare_now(py) }
}

#[cold]
fn prepare_now(py: Python<'_>) -> PyResult<()> {
    interp::prepare(py)?;
    IS_READY.store(true, Ordering::Release);
    Ok(())
}

/// The first element's address, or a valid one for an empty tensor, which may have none.
#[inline]
pub(super) fn address_for_python(tensor: &Tensor) -> *mut u8 {
    static NOTHING: u128 = 0;
    if tensor.is_empty() {
        std::ptr::from_ref(&NOTHING).cast_mut().cast()
    } else {
        tensor.data_ptr()
    }
}

/// Gives a `dlferry.Tensor`, which needs neither the `dlferry` package nor any framework.
impl<'py> IntoPyObject<'py> for Tensor {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;
    #[cfg(feature = "experimental-inspect")]
    const OUTPUT_TYPE: PyStaticExpr = <PyTensor as pyo3::PyTypeInfo>::TYPE_HINT;

    #[inline]
    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        PyTensor::object(py, self, false)
    }
}

/// The strides in bytes that Python is given, for elements of whole bytes.
pub(super) fn byte_strides(tensor: &Tensor) -> Vec<isize> {
    let mut strides = tensor.given_strides().unwrap_or_else(|| tensor.strides().to_vec());
    strides.iter_mut().for_each(|stride| *stride *= tensor.dtype().itemsize() as isize);
    strides
}
