//! Copies that release the interpreter while they work.

use pyo3::marker::Ungil;
use pyo3::prelude::*;

use crate::error::error;
use crate::{Device, Tensor};

/// Below this, releasing the interpreter and waiting to get it back costs more than the copy.
pub(crate) const LARGE: usize = 256 << 10;

/// Runs `work` over `bytes` bytes, with the interpreter released if that is worth it.
#[inline]
pub fn detach_if_large<R: Ungil>(
    py: Python<'_>,
    bytes: usize,
    work: impl FnOnce() -> R + Ungil,
) -> R {
    if bytes < LARGE { work() } else { py.detach(work) }
}

/// A row-major copy of host memory, made with the interpreter released if that is worth it.
pub(crate) fn copy(py: Python<'_>, tensor: &Tensor) -> crate::Result<Tensor> {
    detach_if_large(py, tensor.nbytes(), || tensor.copy())
}

/// [`Tensor::to_device`] with the interpreter released, since it waits for the device.
pub(crate) fn to_device(py: Python<'_>, tensor: &Tensor, device: Device) -> PyResult<Tensor> {
    #[cfg(feature = "cudarc")]
    if tensor.can_move_to(device) {
        return Ok(py.detach(|| tensor.to_device(device))?);
    }
    Err(no_driver_for(py, format_args!("move {tensor} to {device}")))
}

/// A row-major copy of device memory, on the same device.
pub(crate) fn copy_on_device(py: Python<'_>, tensor: &Tensor) -> PyResult<Tensor> {
    #[cfg(feature = "cudarc")]
    if tensor.device().is_cuda_memory() {
        return Ok(py.detach(|| tensor.copy_on_device())?);
    }
    Err(no_driver_for(py, format_args!("copy {tensor}")))
}

fn no_driver_for(_: Python<'_>, action: std::fmt::Arguments<'_>) -> PyErr {
    let limit = if cfg!(feature = "cudarc") {
        "dlferry copies only on and between cpu and cuda"
    } else {
        "this extension was built without dlferry's `cuda` feature, and copies only on cpu"
    };
    error!(Unsupported, "cannot {action}: {limit}").into()
}
