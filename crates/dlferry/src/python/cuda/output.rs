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
        let shape = shape.as_ref();
        let (array, is_callers_kind) = self.allocate(shape, checked_dtype::<T>())?;
        let mut output: CudaMut<'py, T> = array.extract()?;
        let got = output.claim.shape();
        if got != shape {
            bail!(Malformed, "asked for {0}{shape:?}, the allocator gave {0}{got:?}", T::DTYPE);
        }
        output.role =
            if is_callers_kind { Role::Output } else { Role::OutputLike(self.example.clone()) };
        Ok(output)
    }

    /// A new array, and whether it is of the caller's kind. If it is not, it is a `Tensor`.
    #[inline]
    pub(in crate::python) fn allocate(
        &self,
        shape: &[usize],
        dtype: DType,
    ) -> PyResult<(Bound<'py, PyAny>, bool)> {
        let py = self.example.py();
        let info = type_info(&self.example)?;
        measure(shape, dtype, Packing::Padded)?;
        let gpu = Gpu::enter(self.device())?;
        let own = match (info.spec.and_then(|spec| spec.allocate), info.route) {
            (Some(allocate), _) => allocate(py, shape, dtype, self.device())?,
            (None, Route::Table(table)) => table.allocate(py, shape, dtype, self.device())?,
            _ => None,
        };
        if let Some(array) = own {
            return Ok((array, true));
        }
        let ready = (self.handle, self.stream_owner.clone());
        Ok((gpu.allocate(shape, (dtype, Packing::Padded), ready)?.into_pyobject(py)?, false))
    }
}
