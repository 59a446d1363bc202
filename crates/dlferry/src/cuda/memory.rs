//! Allocating on a device, and copying to, from and within one.

#![allow(unsafe_code)]

use std::sync::Mutex;

use cudarc::driver::sys::{self, CUdevice_attribute, CUdeviceptr};
use cudarc::driver::{DriverError, result};

use super::deferred::{before_exit, lock};
use super::fence::{Cover, Fence};
use super::streams::{Gpu, handle};
use crate::borrow::Access;
use crate::error::{Result, bail, error};
use crate::layout::Extent;
use crate::storage::{Fill, KeptStream, Storage};
use crate::tensor::{Descriptor, Place, Writability, measure};
use crate::{DType, Device, Packing, RawParts, Stream, Tensor};

/// Memory from `cuMemAlloc`. `cuMemFree` usually waits for the device but does not promise to, so
/// the fence covers each user that does not hold the memory until its work has run.
struct Allocation(Mutex<Fence>);

struct Free(CUdeviceptr);

impl Drop for Free {
    fn drop(&mut self) {
        // SAFETY: the allocation is ours, and is freed once.
        before_exit(|| unsafe { sys::cuMemFree_v2(self.0) });
    }
}

/// If dlferry allocated the memory, makes its release wait for the work on `stream`. `None` stands for
/// every stream.
pub(crate) fn free_after(storage: &Storage, stream: Option<Stream>) {
    if let Some(Allocation(fence)) = storage.inner_companion() {
        lock(fence).extend_to(stream);
    }
}

impl Gpu {
    /// A row-major tensor of unspecified values that counts as ready on a stream.
    pub(crate) fn allocate(
        &self,
        shape: &[usize],
        (dtype, packing): (DType, Packing),
        ready: KeptStream,
    ) -> Result<Tensor> {
        let (_, extent) = measure(shape, dtype, packing)?;
        let device = self.device();
        let bytes = extent.span.max(1);
        // SAFETY: a `Gpu` has made its device current, which is all that allocating needs.
        let attempt = || self.despite_captures(|| unsafe { result::malloc_sync(bytes) });
        let is_full = |error: &DriverError| error.0 == sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY;
        let address = match attempt() {
            Err(error) if is_full(&error) => self.reclaim().map(|()| attempt())?,
            outcome => outcome,
        };
        let address = address.map_err(|error| match is_full(&error) {
            true => error!(OutOfMemory, "cannot allocate {bytes} bytes on {device}"),
            false => error.into(),
        })?;
        let stream = ready.0.for_any_thread();
        // Queued work may hold the memory for longer than a stream that nothing here keeps alive.
        let stays_alive = stream == Stream::DEFAULT || ready.1.is_some();
        let cover =
            if stays_alive { Cover::Stream((stream, ready.1.clone())) } else { Cover::Nothing };
        let fence = Fence::new(device, cover, Storage::from_owner(Free(address)).0);
        let storage = Storage::on_stream(ready, None, Allocation(Mutex::new(fence)));
        self.keep_for_graph(storage.stream(), &storage)?;
        let parts = RawParts::new(address as _, dtype, shape);
        // SAFETY: the storage owns that many bytes, which the host never reads in place.
        unsafe {
            Tensor::from_storage(parts.device(device).packing(packing).writable(true), storage)
        }
    }
}

impl Tensor {
    /// The values on `device`, which is the CPU or a CUDA device: the same memory if it is there
    /// already, and otherwise a row-major copy. It returns when the copy is complete.
    ///
    /// Pinned memory is on the CPU as it is. Managed memory is on its CUDA device as it is, and
    /// on the CPU once its stream has finished, which this waits for.
    ///
    /// # Errors
    /// For other devices, without a driver, for a conflicting borrow, or if memory runs out.
    pub fn to_device(&self, device: Device) -> Result<Self> {
        let from = self.device();
        if from == device {
            Ok(self.clone())
        } else if !self.can_move_to(device) {
            bail!(Unsupported, "cannot move {self} to {device}; only cpu and cuda are supported")
        } else if self.is_reachable_from(device) {
            if device.is_cpu() && !from.is_host() {
                self.await_managed()?;
            }
            Ok(self.clone().seen_from(device))
        } else if device.is_cpu() {
            self.download()?.contiguous()
        } else {
            self.upload(device)
        }
    }

    pub(crate) fn can_move_to(&self, device: Device) -> bool {
        (self.device().is_host() || self.device().is_cuda_memory())
            && (device == Device::CPU || device.is_cuda())
    }

    /// A row-major copy of a CUDA tensor on its own device. The copy of a contiguous tensor is
    /// only queued on its stream. Any other tensor goes by way of the host.
    pub(crate) fn copy_on_device(&self) -> Result<Self> {
        if !self.is_contiguous() {
            return self.upload(self.device());
        }
        let gpu = Gpu::enter(self.device())?;
        let format = (self.dtype(), self.packing());
        let copy = gpu.allocate(self.shape(), format, self.storage().kept_stream())?;
        self.queue_copy_to(&copy)?;
        Ok(copy)
    }

    /// Queues a copy of a contiguous CUDA tensor on the stream of `target`, a fresh one like it.
    pub(crate) fn queue_copy_to(&self, target: &Self) -> Result<()> {
        let is_alike = (self.shape(), self.dtype()) == (target.shape(), target.dtype())
            && self.nbytes() == target.nbytes()
            && [self, target].iter().all(|it| it.is_contiguous() && it.device().is_cuda_memory())
            && self.device().id() == target.device().id();
        if !is_alike {
            bail!(Malformed, "asked for a tensor like {self}, the allocator gave {target}");
        }
        let gpu = Gpu::enter(target.device())?;
        let stream = target.storage().stream();
        // SAFETY: the target has room, and is held below.
        let queued = unsafe { self.queue_copy(&gpu, target.data_ptr() as CUdeviceptr, stream) };
        gpu.release_after(stream, vec![target.storage().clone()]);
        queued
    }

    /// Queues a copy of a contiguous tensor on `stream`, and holds the source until it has run.
    ///
    /// # Safety
    /// `target` must have room for the tensor until then.
    pub(super) unsafe fn queue_copy(
        &self,
        gpu: &Gpu,
        target: CUdeviceptr,
        stream: Stream,
    ) -> Result<()> {
        if self.is_empty() {
            return Ok(());
        }
        let source = self.data_ptr() as CUdeviceptr;
        let ready = self.storage().stream();
        let _claim = self.claim(Access::Read)?;
        gpu.order(ready, stream)?;
        // SAFETY: the caller promises that `target` has room, and the source is held below until the
        // copy has run.
        unsafe { result::memcpy_dtod_async(target, source, self.nbytes(), handle(stream)?) }?;
        gpu.release_after(stream, vec![self.storage().clone()]);
        // Later writes to the source must not overtake the copy.
        gpu.order(stream, ready)
    }

    fn await_managed(&self) -> Result<()> {
        let gpu = Gpu::enter(self.device())?;
        let shares = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS;
        if gpu.context().attribute(shares)? != 0 {
            gpu.synchronize(self.storage().stream())
        } else {
            // On such a device the host may touch no managed memory while any kernel runs.
            Ok(gpu.synchronize_all()?)
        }
    }

    /// The bytes from the lowest element to the highest, on the host with the same strides.
    fn download(&self) -> Result<Self> {
        let gpu = Gpu::enter(self.device())?;
        let stream = self.storage().stream();
        let Extent { before, span, .. } = self.extent();
        let _claim = self.claim(Access::Read)?;
        let (storage, start) = Storage::allocate(span, Fill::Uninit)?;
        let source = (self.data_ptr() as CUdeviceptr).wrapping_sub(before as u64);
        let host = Descriptor {
            place: Place::at(start.wrapping_add(before)),
            device: Device::CPU,
            writability: Writability::Writable,
            ..self.descriptor()
        };
        // SAFETY: both sides have `span` bytes, and the copy has ended before either is used.
        unsafe {
            if span > 0 {
                sys::cuMemcpyDtoHAsync_v2(start.cast(), source, span, handle(stream)?).result()?;
                gpu.synchronize(stream)?;
            }
            host.with_storage(storage)
        }
    }

    /// A row-major copy on `device`, made by way of the host. The result is ready on every stream.
    fn upload(&self, device: Device) -> Result<Self> {
        let host = self.to_device(Device::CPU)?.contiguous()?;
        let gpu = Gpu::enter(device)?;
        let stream = Stream::DEFAULT;
        let _borrow = host.borrow(Access::Read)?;
        let copy = gpu.allocate(host.shape(), (host.dtype(), host.packing()), (stream, None))?;
        if !host.is_empty() {
            let target = copy.data_ptr() as CUdeviceptr;
            let source = host.data_ptr().cast();
            // SAFETY: both sides have that many bytes, and the borrow outlasts the copy.
            unsafe { sys::cuMemcpyHtoDAsync_v2(target, source, host.nbytes(), handle(stream)?) }
                .result()?;
            gpu.synchronize(stream)?;
        }
        Ok(copy)
    }
}
