//! CUDA kernels on the caller's arrays and stream, through [`cudarc`].
//!
//! The driver is loaded when it is first needed, so building and importing need no CUDA. Without
//! one, whatever needs it fails with [`ErrorKind::Driver`](crate::ErrorKind::Driver).
//!
//! | To | Use |
//! |---|---|
//! | take a GPU array from Python | `CudaRef`, `CudaMut` (with the `pyo3` feature) |
//! | run a kernel on the caller's stream | `Launch` (the same) |
//! | compile CUDA C++ at run time | [`compile_ptx`] |
//! | copy between host and device | [`Tensor::to_device`](crate::Tensor::to_device) |
//! | exchange with a `CudaSlice` | [`Tensor::from_cuda_slice`](crate::Tensor::from_cuda_slice), [`into_cuda_slice`](crate::Tensor::into_cuda_slice) |

#[cfg(feature = "cudarc")]
mod deferred;
#[cfg(feature = "cudarc")]
mod driver;
#[cfg(feature = "cudarc")]
mod fence;
#[cfg(feature = "cudarc")]
mod graph;
#[cfg(feature = "cudarc")]
mod lent;
#[cfg(feature = "cudarc")]
mod memory;
#[cfg(feature = "cudarc")]
mod nvrtc;
#[cfg(any(feature = "cudarc", feature = "pyo3"))]
mod reuse;
#[cfg(feature = "cudarc")]
mod slice;
#[cfg(feature = "cudarc")]
mod streams;
#[cfg(all(feature = "cudarc", feature = "pyo3"))]
mod view;
mod wait;

#[cfg(feature = "cudarc")]
pub use cudarc;
#[cfg(feature = "pyo3")]
pub(crate) use reuse::ReusedOn;
#[cfg(all(feature = "cudarc", feature = "pyo3"))]
pub use {
    crate::python::cuda::{CudaMut, CudaRef, Launch},
    view::{DeviceView, DeviceViewMut},
};
#[cfg(feature = "cudarc")]
pub use {driver::context, nvrtc::compile_ptx};
#[cfg(all(feature = "cudarc", feature = "pyo3"))]
pub(crate) use {
    lent::{Loan, first_owner},
    streams::Gpu,
};
