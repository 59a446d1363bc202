//! The stream on which a tensor is ready, and making others wait for it.

use super::Stream;
use crate::error::{Result, bail};
use crate::storage::Storage;
use crate::tensor::Descriptor;
use crate::{Device, DeviceType, Tensor};

impl Tensor {
    /// The stream on which the values are ready, or `None` on a device without streams.
    #[inline]
    pub fn stream(&self) -> Option<Stream> {
        self.device().has_streams().then(|| self.storage().stream())
    }

    /// Makes work that is queued on `stream` from now on wait until the values are ready. The
    /// calling thread does not wait. It does nothing on a device without streams.
    ///
    /// # Errors
    /// A wait between two streams takes an event, and so fails on ROCm, without the `cuda`
    /// feature or without a driver.
    #[inline]
    pub fn make_ready_on(&self, stream: Stream) -> Result<()> {
        match self.stream() {
            Some(ready) if ready != stream.lasting() && !self.is_empty() => {
                self.wait_for(ready, stream)
            }
            _ => Ok(()),
        }
    }

    /// The same memory, stated to be ready on `stream`: for a tensor from raw parts or a managed
    /// tensor, or one that you have just queued a write to. Nothing waits.
    ///
    /// # Safety
    /// Work that is queued on `stream` from now on must come after every pending write.
    #[must_use]
    pub unsafe fn assume_ready_on(self, stream: Stream) -> Self {
        if self.stream().is_none_or(|ready| ready == stream.lasting()) {
            return self;
        }
        let storage = Storage::on_stream((stream, None), Some(self.storage().clone()), ());
        // SAFETY: the new storage holds the old one.
        unsafe { self.restated(self.device(), storage) }
    }

    /// The same elements under another owner or name of their device.
    ///
    /// # Safety
    /// `storage` must keep the memory alive, and `device` must be able to address it.
    pub(crate) unsafe fn restated(&self, device: Device, storage: Storage) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Descriptor { device, ..self.descriptor() }.with_storage(storage) }
            .expect("a tensor's own description is valid")
    }

    /// Whether `device` can use the memory where it is.
    #[cfg(any(feature = "cuda", feature = "pyo3"))]
    pub(crate) fn is_reachable_from(&self, device: Device) -> bool {
        match self.device().device_type() {
            DeviceType::CUDA_MANAGED => device.is_cpu() || device.id() == self.device().id(),
            _ => self.device() == device || (self.device().is_host() && device.is_cpu()),
        }
    }

    #[cold]
    fn wait_for(&self, ready: Stream, waiter: Stream) -> Result<()> {
        #[cfg(feature = "cuda")]
        if self.device().is_cuda_memory() {
            return crate::cuda::Gpu::enter(self.device())?.order(ready, waiter);
        }
        let obstacle = match self.device().device_type() {
            DeviceType::ROCM => "dlferry has no ROCm driver",
            _ => "this extension was built without dlferry's `cuda` feature",
        };
        bail!(
            Unsupported,
            "cannot make {waiter} wait for {self}, which is ready on {ready}: {obstacle}; use one \
             stream for both, or synchronise and pass stream=-1"
        )
    }
}
