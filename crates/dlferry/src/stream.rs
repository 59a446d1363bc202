//! The queues of work of CUDA and ROCm, and DLPack's numbers for them. None of this needs a driver.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::{fmt, ptr};

use crate::error::{Result, bail, debug_as_display};
use crate::{Device, DeviceType};

/// A CUDA or ROCm stream, which it names but does not own.
///
/// A tensor on such a device is ready on [one stream](crate::Tensor::stream): work that is
/// queued there sees its values. DLPack's structs have no room for that stream, so a tensor from
/// [`from_dlpack`](crate::Tensor::from_dlpack) counts as ready on the default one, and one for
/// [`into_dlpack`](crate::Tensor::into_dlpack) must first be
/// [made ready](crate::Tensor::make_ready_on) on its consumer's. Python's protocol does both.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Stream(usize);

impl Stream {
    /// The legacy default stream.
    pub const DEFAULT: Self = Self(0);
    /// The default stream of whichever thread uses it. To every other thread, a tensor that is
    /// ready on it counts as ready on [`DEFAULT`](Self::DEFAULT).
    pub const PER_THREAD: Self = Self(2);

    /// Names a `CUstream`, `cudaStream_t` or `hipStream_t`. Null is the default stream.
    ///
    /// # Safety
    /// The stream must outlive the result, and every tensor that is ready on it.
    #[inline]
    pub unsafe fn from_raw(handle: *mut c_void) -> Self {
        // Both drivers also spell the legacy stream as 1.
        match handle.expose_provenance() {
            1 => Self::DEFAULT,
            address => Self(address),
        }
    }

    /// The driver's handle, which is null for the default stream.
    #[inline]
    pub fn as_raw(self) -> *mut c_void {
        ptr::with_exposed_provenance_mut(self.0)
    }

    /// The stream that can stand for this one on every thread.
    ///
    /// The per-thread stream names a different stream on each thread, and those do not wait for
    /// each other. But whatever is queued on the legacy stream runs after the earlier work of them
    /// all, and before their later work.
    pub(crate) fn for_any_thread(self) -> Self {
        if self == Self::PER_THREAD { Self::DEFAULT } else { self }
    }

    /// Whether work that is queued on this stream comes after the work on `other` without an event.
    ///
    /// The per-thread stream does not count as following the legacy one, because a tensor that is
    /// ready on the legacy stream may really be waiting for another thread's stream.
    #[inline]
    pub(crate) fn follows(self, other: Self) -> bool {
        self == other || self == other.for_any_thread()
    }

    /// Reads the `stream` of `__dlpack__`, for a device that has streams. -1 asks for no wait.
    ///
    /// # Safety
    /// A number above 2 must be a stream that outlives the result.
    pub(crate) unsafe fn from_number(number: i128, device: Device) -> Result<Option<Self>> {
        let is_rocm = device.device_type() == DeviceType::ROCM;
        match (usize::try_from(number), is_rocm) {
            _ if number == -1 => Ok(None),
            (Ok(0), true) | (Ok(1), false) => Ok(Some(Self::DEFAULT)),
            (Ok(handle @ 2), false) | (Ok(handle @ 3..), _) => Ok(Some(Self(handle))),
            _ => {
                let defaults = if is_rocm { "0" } else { "1 (the legacy default), 2 (per thread)" };
                bail!(
                    Argument,
                    "invalid stream {number} for {device}; expected None, -1 (no wait), \
                     {defaults} or a stream's handle"
                )
            }
        }
    }

    /// The `stream` to pass to `__dlpack__`.
    pub(crate) fn number(self, device: Device) -> usize {
        match device.device_type() {
            DeviceType::ROCM => self.for_any_thread().0,
            _ => self.0.max(1),
        }
    }
}

impl fmt::Display for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::DEFAULT => f.write_str("the default stream"),
            Self::PER_THREAD => f.write_str("the per-thread stream"),
            Self(handle) => write!(f, "stream {handle:#x}"),
        }
    }
}

debug_as_display!(Stream);

impl Device {
    /// Whether DLPack defines streams for this device.
    #[inline]
    pub(crate) fn has_streams(self) -> bool {
        self.is_cuda_memory() || self.device_type() == DeviceType::ROCM
    }

    /// Whether this is CUDA's device or managed memory.
    #[inline]
    pub(crate) fn is_cuda_memory(self) -> bool {
        matches!(self.device_type(), DeviceType::CUDA | DeviceType::CUDA_MANAGED)
    }
}
