//! Contiguous device memory, in the form that cudarc takes.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::sync::Arc;

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{
    CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, LaunchArgs, PushKernelArg, SyncOnDrop,
};

/// Row-major elements on a device, to read, from
/// [`Launch::read`](crate::cuda::Launch::read), or an input of an operator's CUDA body.
///
/// Pass `&view` to a kernel as a `const T*`, or to whatever takes cudarc's [`DevicePtr`].
#[derive(Debug)]
pub struct DeviceView<'a, T> {
    address: CUdeviceptr,
    shape: &'a [usize],
    stream: &'a Arc<CudaStream>,
    elements: PhantomData<&'a [T]>,
}

/// Row-major elements on a device, to write, from
/// [`Launch::write`](crate::cuda::Launch::write), or a result of an operator's CUDA body.
///
/// Pass `&mut view` to a kernel as a `T*`, or to whatever takes cudarc's [`DevicePtrMut`].
#[derive(Debug)]
pub struct DeviceViewMut<'a, T>(DeviceView<'a, T>);

impl<'a, T> DeviceView<'a, T> {
    /// # Safety
    /// Work that is queued on `stream` during `'a` must be able to read a row-major array of that
    /// shape there.
    #[inline]
    pub(crate) unsafe fn new(
        address: u64,
        shape: &'a [usize],
        stream: &'a Arc<CudaStream>,
    ) -> Self {
        Self { address, shape, stream, elements: PhantomData }
    }

    /// The length of each axis.
    #[inline]
    pub fn shape(&self) -> &'a [usize] {
        self.shape
    }

    /// # Safety
    /// Work on the view's stream must be able to write the elements, and nothing else may reach them.
    #[inline]
    pub(crate) unsafe fn into_mut(self) -> DeviceViewMut<'a, T> {
        DeviceViewMut(self)
    }
}

impl<'a, T> DeviceViewMut<'a, T> {
    /// The length of each axis.
    #[inline]
    pub fn shape(&self) -> &'a [usize] {
        self.0.shape
    }
}

impl<T> DeviceSlice<T> for DeviceView<'_, T> {
    fn len(&self) -> usize {
        // The other lengths of an empty shape may overflow.
        if self.shape.contains(&0) { 0 } else { self.shape.iter().product() }
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.stream
    }
}

impl<T> DeviceSlice<T> for DeviceViewMut<'_, T> {
    fn len(&self) -> usize {
        self.0.len()
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.0.stream
    }
}

impl<T> DevicePtr<T> for DeviceView<'_, T> {
    fn device_ptr<'s>(&'s self, stream: &'s CudaStream) -> (CUdeviceptr, SyncOnDrop<'s>) {
        if *stream == **self.stream {
            return (self.address, SyncOnDrop::Sync(None));
        }
        // Only the launch's own stream is ordered with the release of the memory, so the thread
        // waits for work that is queued on any other stream.
        stream.context().record_err(stream.join(self.stream));
        (self.address, SyncOnDrop::sync_stream(stream))
    }
}

impl<T> DevicePtr<T> for DeviceViewMut<'_, T> {
    fn device_ptr<'s>(&'s self, stream: &'s CudaStream) -> (CUdeviceptr, SyncOnDrop<'s>) {
        self.0.device_ptr(stream)
    }
}

impl<T> DevicePtrMut<T> for DeviceViewMut<'_, T> {
    fn device_ptr_mut<'s>(&'s mut self, stream: &'s CudaStream) -> (CUdeviceptr, SyncOnDrop<'s>) {
        self.0.device_ptr(stream)
    }
}

// SAFETY: the argument is an address, which lives as long as the builder.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b DeviceView<'_, T>> for LaunchArgs<'a> {
    #[inline]
    fn arg(&mut self, view: &'b DeviceView<'_, T>) -> &mut Self {
        self.arg(&view.address)
    }
}

// SAFETY: the argument is an address, and the view that holds it lives as long as the builder.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b mut DeviceViewMut<'_, T>> for LaunchArgs<'a> {
    #[inline]
    fn arg(&mut self, view: &'b mut DeviceViewMut<'_, T>) -> &mut Self {
        self.arg(&view.0.address)
    }
}
