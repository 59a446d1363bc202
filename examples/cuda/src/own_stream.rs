//! For code that has a cudarc stream and `CudaSlice`s of its own.

use std::sync::{Arc, OnceLock};

use dlferry::cuda::cudarc::driver::{CudaSlice, CudaStream};
use dlferry::{Device, Error, Stream, Tensor};
use pyo3::prelude::*;

/// This module's stream, on device 0.
fn stream() -> dlferry::Result<&'static Arc<CudaStream>> {
    static STREAM: OnceLock<Arc<CudaStream>> = OnceLock::new();
    if let Some(stream) = STREAM.get() {
        return Ok(stream);
    }
    let stream = dlferry::cuda::context(0)?.new_stream()?;
    Ok(STREAM.get_or_init(|| stream))
}

/// Any float32 array as a slice. Its producer is told which stream will read it.
fn slice_of(x: &Bound<'_, PyAny>) -> PyResult<CudaSlice<f32>> {
    let stream = stream()?;
    // SAFETY: the stream is never destroyed.
    let name = unsafe { Stream::from_raw(stream.cu_stream().cast()) };
    Ok(Tensor::import_on_stream(x, Device::cuda(0), name)?.into_cuda_slice(stream)?)
}

/// A list of floats as a Tensor on the GPU, which any framework can import.
#[pyfunction]
pub fn upload(values: Vec<f32>) -> PyResult<Tensor> {
    let slice = stream()?.clone_htod(&values).map_err(Error::from)?;
    Ok(Tensor::from_cuda_slice([values.len()], slice)?)
}

/// The values of a float32 array, as a flat list.
#[pyfunction]
pub fn download(x: &Bound<'_, PyAny>) -> PyResult<Vec<f32>> {
    Ok(stream()?.clone_dtoh(&slice_of(x)?).map_err(Error::from)?)
}

/// Passes a slice of `n` zeros through a Tensor, and returns its address there and afterwards.
#[pyfunction]
pub fn round_trip(n: usize) -> PyResult<(usize, usize)> {
    let slice = stream()?.alloc_zeros::<f32>(n).map_err(Error::from)?;
    let tensor = Tensor::from_cuda_slice([n], slice)?;
    let before = tensor.data_ptr().addr();
    let slice = tensor.into_cuda_slice::<f32>(stream()?)?;
    Ok((before, Tensor::from_cuda_slice([n], slice)?.data_ptr().addr()))
}
