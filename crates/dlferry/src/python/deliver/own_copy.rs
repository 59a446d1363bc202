//! Copies on a GPU that belong to the target's own allocator. That allocator is pooled and takes
//! part in graph captures, and it alone honours such promises as PyTorch's `record_stream`.

use pyo3::prelude::*;

use crate::cuda::Gpu;
use crate::python::frameworks::spec::{Object, Spec};
use crate::python::import::share;
use crate::{Device, Tensor};

/// A framework's own array, to which the values are being copied on its current stream. `None`
/// unless the tensor is contiguous CUDA memory, and the framework's allocator can be reached.
pub(super) fn own_copy<'py>(
    py: Python<'py>,
    spec: Option<&Spec>,
    tensor: &Tensor,
) -> PyResult<Option<Object<'py>>> {
    let is_suitable = tensor.device().is_cuda_memory() && tensor.is_contiguous();
    let Some(allocate) = spec.and_then(|spec| spec.allocate).filter(|_| is_suitable) else {
        return Ok(None);
    };
    let device = Device::cuda(tensor.device().id());
    let _current = Gpu::enter(device)?;
    let Some(array) = allocate(py, tensor.shape(), tensor.dtype(), device)? else {
        return Ok(None);
    };
    tensor.queue_copy_to(&share(&array)?)?;
    Ok(Some(array))
}
