//! Outputs from the caller's allocator.

use pyo3::prelude::*;

use super::Launch;
use super::arguments::{CudaMut, Role};
use crate::cuda::Gpu;
use crate::element::checked_dtype;
use crate::error::bail;
use crate::python::route::{Route, type_info};
use crate::tensor::measure;
use crate::{DType, Element, Packing};

impl<'py> Launch<'py> {
    /// A row-major array of unspecified values, of the same kind as the argument that the launch
    /// is [`on`](Self::on). [`write`](Self::write) it, then return it.
    ///
    /// It comes from the caller's allocator if that can be reached: PyTorch's, CuPy's, or one in an
    /// exchange table. Otherwise, as for JAX, it comes from the driver, which is slower.
    ///
    /// # Errors
    /// If the shape is impossible, memory runs out or the framework lacks the dtype.
    pub fn empty<T: Element>(&self, shape: impl AsRef<[usize]>) -> PyResult<CudaMut<'py, T>> {
        self.empty_as(shape.as_ref(), checked_dtype::<T>(), |array| array.extract())
    }

    /// The same for any dtype, with the way to borrow the new array.
    #[inline]
    pub(in crate::python) fn empty_as<T>(
        &self,
        shape: &[usize],
        dtype: DType,
        borrow: fn(&Bound<'py, PyAny>) -> PyResult<CudaMut<'py, T>>,
    ) -> PyResult<CudaMut<'py, T>> {
        let py = self.example.py();
        let info = type_info(&self.example)?;
        measure(shape, dtype, Packing::Padded)?;
        let gpu = Gpu::enter(self.device())?;
        let own = match (info.spec.and_then(|spec| spec.allocate), info.route) {
            (Some(allocate), _) => allocate(py, shape, dtype, self.device())?,
            (None, Route::Table(table)) => table.allocate(py, shape, dtype, self.device())?,
            _ => None,
        };
        let (array, role) = match own {
            Some(array) => (array, Role::Output),
            None => {
                let ready = (self.handle, self.stream_owner.clone());
                let tensor = gpu.allocate(shape, (dtype, Packing::Padded), ready)?;
                (tensor.into_pyobject(py)?, Role::OutputLike(self.example.clone()))
            }
        };
        let mut output = borrow(&array)?;
        let claim = &output.claim;
        if !claim.shape().iter().eq(shape) || claim.dtype != dtype {
            let got = format_args!("{}{:?}", claim.dtype, claim.shape());
            bail!(Malformed, "asked for {dtype}{shape:?}, the allocator gave {got}");
        }
        output.role = role;
        Ok(output)
    }
}
