//! Where a tensor lives.

use std::fmt;
use std::str::FromStr;

use dlferry_sys::*;

use crate::error::{Error, Quoted, Result, debug_as_display, error};

/// A kind of memory: one of DLPack's device types, or a number that this release does not know.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct DeviceType(i32);

macro_rules! device_types {
    ($($constant:ident $name:literal $code:ident;)*) => {
        impl DeviceType {
            $(
                #[doc = concat!("`", $name, "`: [`", stringify!($code), "`].")]
                pub const $constant: Self = Self($code.0);
            )*

            /// Every known device type.
            pub const ALL: &'static [Self] = &[$(Self::$constant),*];

            /// The name used in `cuda:0` and the like, if the type is known.
            pub const fn name(self) -> Option<&'static str> {
                match self {
                    $(Self::$constant => Some($name),)*
                    _ => None,
                }
            }


        }
    };
}

device_types! {
    CPU          "cpu"          kDLCPU;
    CUDA         "cuda"         kDLCUDA;
    CUDA_HOST    "cuda_host"    kDLCUDAHost;
    OPENCL       "opencl"       kDLOpenCL;
    VULKAN       "vulkan"       kDLVulkan;
    METAL        "metal"        kDLMetal;
    VPI          "vpi"          kDLVPI;
    ROCM         "rocm"         kDLROCM;
    ROCM_HOST    "rocm_host"    kDLROCMHost;
    EXT_DEV      "ext_dev"      kDLExtDev;
    CUDA_MANAGED "cuda_managed" kDLCUDAManaged;
    ONEAPI       "oneapi"       kDLOneAPI;
    WEBGPU       "webgpu"       kDLWebGPU;
    HEXAGON      "hexagon"      kDLHexagon;
    MAIA         "maia"         kDLMAIA;
    TRAINIUM     "trainium"     kDLTrn;
    TPU          "tpu"          kDLTPU;
    TPU_HOST     "tpu_host"     kDLTPUHost;
    ASCEND       "ascend"       kDLAscend;
}

impl DeviceType {
    /// The device type with DLPack's number.
    pub const fn new(code: i32) -> Self {
        Self(code)
    }

    /// DLPack's number.
    pub const fn code(self) -> i32 {
        self.0
    }
}

/// A device: its type and its index among those of that type.
///
/// ```
/// use dlferry::Device;
///
/// assert_eq!("cuda:1".parse::<Device>()?, Device::cuda(1));
/// assert_eq!(Device::CPU.to_string(), "cpu");
/// # Ok::<(), dlferry::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Device {
    device_type: DeviceType,
    id: i32,
}

impl Device {
    /// Ordinary host memory.
    pub const CPU: Self = Self::new(DeviceType::CPU, 0);

    /// Device number `id` of a type.
    pub const fn new(device_type: DeviceType, id: i32) -> Self {
        Self { device_type, id }
    }

    /// CUDA device number `id`.
    pub const fn cuda(id: i32) -> Self {
        Self::new(DeviceType::CUDA, id)
    }

    /// The kind of memory.
    pub const fn device_type(self) -> DeviceType {
        self.device_type
    }

    /// The index among devices of the same type.
    pub const fn id(self) -> i32 {
        self.id
    }

    /// Whether this is ordinary host memory.
    pub const fn is_cpu(self) -> bool {
        matches!(self.device_type, DeviceType::CPU)
    }

    /// Whether this is CUDA device memory, neither pinned nor managed.
    pub const fn is_cuda(self) -> bool {
        matches!(self.device_type, DeviceType::CUDA)
    }

    /// Whether the processor can read the memory as it is: ordinary or pinned host memory.
    /// Managed memory does not count, because a device may still be writing it.
    #[inline]
    pub const fn is_host(self) -> bool {
        use DeviceType as T;
        self.is_cpu() || matches!(self.device_type, T::CUDA_HOST | T::ROCM_HOST | T::TPU_HOST)
    }

    /// Whether a tensor's data pointer is an address, and not a handle to a buffer.
    /// Unknown devices count as having handles, so that their pointer is never changed.
    #[inline]
    pub const fn is_addressable(self) -> bool {
        use DeviceType as T;
        self.is_host()
            || matches!(self.device_type, T::CUDA | T::CUDA_MANAGED | T::ROCM | T::ONEAPI)
    }
}

impl From<DLDevice> for Device {
    #[inline]
    fn from(raw: DLDevice) -> Self {
        Self::new(DeviceType(raw.device_type.0), raw.device_id)
    }
}

impl From<Device> for DLDevice {
    #[inline]
    fn from(device: Device) -> Self {
        Self { device_type: DLDeviceType(device.device_type.0), device_id: device.id }
    }
}

/// Reads `cpu`, `cuda` or `cuda:1`, ignoring case and surrounding space.
impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (name, id) = text.trim().split_once(':').unwrap_or((text.trim(), "0"));
        let is_named =
            |known: &&DeviceType| known.name().is_some_and(|n| n.eq_ignore_ascii_case(name));
        match (DeviceType::ALL.iter().find(is_named), id.parse()) {
            (Some(&device_type), Ok(id @ 0..)) => Ok(Self::new(device_type, id)),
            _ => {
                let names: Vec<_> =
                    DeviceType::ALL.iter().filter_map(|known| known.name()).collect();
                Err(error!(
                    Argument,
                    "unknown device {}; expected a name and an optional index, as in \
                     \"cuda:0\"; valid names are {}",
                    Quoted(text),
                    names.join(", ")
                ))
            }
        }
    }
}

impl fmt::Display for DeviceType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name() {
            Some(name) => f.pad(name),
            None => f.pad(&format!("unknown({})", self.0)),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if *self == Self::CPU {
            return f.pad("cpu");
        }
        f.pad(&format!("{}:{}", self.device_type, self.id))
    }
}

debug_as_display!(DeviceType, Device);
