//! An operator with cores, whose CUDA body serves several dtypes.

use std::sync::Arc;

use dlferry::cuda::cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, result};
use dlferry::cuda::{DeviceView, DeviceViewMut};
use dlferry::{Element, Result};

/// The first k values along the last axis.
#[dlferry::op(
    "(n) -> (k) where k <= n",
    types = [f32, i32],
    cuda = [head_cuda::<f32>, head_cuda::<i32>]
)]
pub fn head<T: Element>(x: &[T], k: usize, y: &mut [T]) {
    y.copy_from_slice(&x[..k]);
}

fn head_cuda<T: Element>(
    stream: &Arc<CudaStream>,
    x: DeviceView<'_, T>,
    k: usize,
    mut y: DeviceViewMut<'_, T>,
) -> Result<()> {
    let (n, leading) = x.shape().split_last().expect("the signature gives x an axis");
    let source = x.device_ptr(stream).0;
    let target = y.device_ptr_mut(stream).0;
    let bytes = |count: usize| count * size_of::<T>();
    for row in 0..leading.iter().product() {
        let from = source + bytes(row * n) as u64;
        let to = target + bytes(row * k) as u64;
        // SAFETY: by the signature both have that many rows, of at least k values.
        unsafe { result::memcpy_dtod_async(to, from, bytes(k), stream.cu_stream()) }?;
    }
    Ok(())
}
