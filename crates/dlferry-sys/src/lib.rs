//! The C ABI of [DLPack](https://dmlc.github.io/dlpack/latest/) 1.4.
//!
//! Names follow `dlpack.h`. Its enums are open integer newtypes here, because a producer
//! may send any value and a Rust enum holding an unlisted one is undefined behaviour.
//! Nothing is validated at this level: use the `dlferry` crate for that.

#![no_std]
#![forbid(unsafe_code)]
#![allow(non_upper_case_globals)]

use core::ffi::{CStr, c_char, c_int, c_void};

/// The major version described here. Another major version has another layout.
pub const DLPACK_MAJOR_VERSION: u32 = 1;
/// The minor version described here. Later ones only add enum values.
pub const DLPACK_MINOR_VERSION: u32 = 4;

/// The consumer must not write to the memory.
pub const DLPACK_FLAG_BITMASK_READ_ONLY: u64 = 1 << 0;
/// The producer made a copy that the consumer alone owns.
pub const DLPACK_FLAG_BITMASK_IS_COPIED: u64 = 1 << 1;
/// Each sub-byte element takes a whole byte instead of being packed.
pub const DLPACK_FLAG_BITMASK_IS_SUBBYTE_TYPE_PADDED: u64 = 1 << 2;

/// Names a Python capsule that holds a [`DLManagedTensor`].
pub const CAPSULE_NAME: &CStr = c"dltensor";
/// Replaces [`CAPSULE_NAME`] once a consumer has taken the tensor.
pub const USED_CAPSULE_NAME: &CStr = c"used_dltensor";
/// Names a Python capsule that holds a [`DLManagedTensorVersioned`].
pub const VERSIONED_CAPSULE_NAME: &CStr = c"dltensor_versioned";
/// Replaces [`VERSIONED_CAPSULE_NAME`] once a consumer has taken the tensor.
pub const USED_VERSIONED_CAPSULE_NAME: &CStr = c"used_dltensor_versioned";
/// Names the Python capsule that holds a [`DLPackExchangeAPI`].
pub const EXCHANGE_API_CAPSULE_NAME: &CStr = c"dlpack_exchange_api";

/// A version of the ABI.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DLPackVersion {
    /// Changes with the layout of [`DLManagedTensorVersioned`].
    pub major: u32,
    /// Changes when enum values are added.
    pub minor: u32,
}

impl DLPackVersion {
    /// The version that this crate describes.
    pub const CURRENT: Self = Self { major: DLPACK_MAJOR_VERSION, minor: DLPACK_MINOR_VERSION };
}

/// Declares an enum of C as an integer newtype, with a constant for each value that has a name.
macro_rules! open_enum {
    (#[$doc:meta] $name:ident($integer:ty) { $(#[$meaning:meta] $constant:ident = $value:literal,)* }) => {
        #[$doc]
        #[repr(transparent)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub $integer);
        $(
            #[$meaning]
            pub const $constant: $name = $name($value);
        )*
    };
}

open_enum! {
    /// A kind of memory.
    DLDeviceType(i32) {
        /// Ordinary host memory.
        kDLCPU = 1,
        /// CUDA device memory.
        kDLCUDA = 2,
        /// Host memory pinned by CUDA.
        kDLCUDAHost = 3,
        /// An OpenCL buffer.
        kDLOpenCL = 4,
        /// A Vulkan buffer.
        kDLVulkan = 7,
        /// A Metal buffer.
        kDLMetal = 8,
        /// A Verilog simulator's buffer.
        kDLVPI = 9,
        /// ROCm device memory.
        kDLROCM = 10,
        /// Host memory pinned by ROCm.
        kDLROCMHost = 11,
        /// Set aside for experiments.
        kDLExtDev = 12,
        /// CUDA managed memory.
        kDLCUDAManaged = 13,
        /// oneAPI unified shared memory.
        kDLOneAPI = 14,
        /// A WebGPU buffer.
        kDLWebGPU = 15,
        /// Qualcomm Hexagon memory.
        kDLHexagon = 16,
        /// Microsoft MAIA memory.
        kDLMAIA = 17,
        /// AWS Trainium memory.
        kDLTrn = 18,
        /// Google TPU memory.
        kDLTPU = 19,
        /// Host memory pinned for a TPU.
        kDLTPUHost = 20,
        /// Huawei Ascend memory.
        kDLAscend = 21,
    }
}

/// Where a tensor lives.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DLDevice {
    /// The kind of memory.
    pub device_type: DLDeviceType,
    /// Which device of that kind; 0 for host, pinned and managed memory.
    pub device_id: i32,
}

open_enum! {
    /// A family of element types. One byte wide, as [`DLDataType`] stores it.
    DLDataTypeCode(u8) {
        /// Signed integers.
        kDLInt = 0,
        /// Unsigned integers.
        kDLUInt = 1,
        /// IEEE 754 binary floats.
        kDLFloat = 2,
        /// Handles whose meaning the two sides agree on.
        kDLOpaqueHandle = 3,
        /// `bfloat16`.
        kDLBfloat = 4,
        /// Pairs of IEEE floats, the real part first.
        kDLComplex = 5,
        /// Booleans, a byte each.
        kDLBool = 6,
        /// `float8_e3m4`.
        kDLFloat8_e3m4 = 7,
        /// `float8_e4m3`.
        kDLFloat8_e4m3 = 8,
        /// `float8_e4m3b11fnuz`.
        kDLFloat8_e4m3b11fnuz = 9,
        /// `float8_e4m3fn`.
        kDLFloat8_e4m3fn = 10,
        /// `float8_e4m3fnuz`.
        kDLFloat8_e4m3fnuz = 11,
        /// `float8_e5m2`.
        kDLFloat8_e5m2 = 12,
        /// `float8_e5m2fnuz`.
        kDLFloat8_e5m2fnuz = 13,
        /// `float8_e8m0fnu`.
        kDLFloat8_e8m0fnu = 14,
        /// `float6_e2m3fn`; `bits` must be 6.
        kDLFloat6_e2m3fn = 15,
        /// `float6_e3m2fn`; `bits` must be 6.
        kDLFloat6_e3m2fn = 16,
        /// `float4_e2m1fn`; `bits` must be 4.
        kDLFloat4_e2m1fn = 17,
        /// Pairs of `bfloat16`, the real part first.
        kDLBcomplex = 18,
    }
}

/// An element type, in native byte order.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DLDataType {
    /// The family.
    pub code: DLDataTypeCode,
    /// The width of one lane.
    pub bits: u8,
    /// Values in one element; 1 unless it is a vector type.
    pub lanes: u16,
}

/// A description of a tensor that owns nothing.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct DLTensor {
    /// An address, or a buffer handle on devices that have those. May be null when empty.
    pub data: *mut c_void,
    /// Where `data` lives.
    pub device: DLDevice,
    /// The length of `shape` and of `strides`.
    pub ndim: i32,
    /// The element type.
    pub dtype: DLDataType,
    /// The length of each axis. May be null at rank 0.
    pub shape: *mut i64,
    /// The step of each axis in elements. Producers before 1.2 send null for row-major.
    pub strides: *mut i64,
    /// Bytes from `data` to the first element.
    pub byte_offset: u64,
}

/// An owned tensor from before DLPack 1.0, with no version and no flags.
#[repr(C)]
#[derive(Debug)]
pub struct DLManagedTensor {
    /// The tensor.
    pub dl_tensor: DLTensor,
    /// The producer's own state.
    pub manager_ctx: *mut c_void,
    /// Releases the tensor and this struct. The consumer calls it once.
    pub deleter: Option<unsafe extern "C" fn(*mut DLManagedTensor)>,
}

/// An owned tensor. The fields up to `flags` keep their place in every major version.
#[repr(C)]
#[derive(Debug)]
pub struct DLManagedTensorVersioned {
    /// On a major version it does not know, a consumer may only call `deleter`.
    pub version: DLPackVersion,
    /// The producer's own state.
    pub manager_ctx: *mut c_void,
    /// Releases the tensor and this struct. The consumer calls it once.
    pub deleter: Option<unsafe extern "C" fn(*mut DLManagedTensorVersioned)>,
    /// The `DLPACK_FLAG_BITMASK_*` bits.
    pub flags: u64,
    /// The tensor.
    pub dl_tensor: DLTensor,
}

/// Receives an allocator's failure: the name of a Python exception class, and a message.
pub type DLPackSetError =
    unsafe extern "C" fn(error_ctx: *mut c_void, kind: *const c_char, message: *const c_char);

/// Allocates a tensor with the prototype's dtype, shape and device. Returns 0, or calls
/// `set_error` and returns another value.
pub type DLPackManagedTensorAllocator = unsafe extern "C" fn(
    prototype: *mut DLTensor,
    out: *mut *mut DLManagedTensorVersioned,
    error_ctx: *mut c_void,
    set_error: Option<DLPackSetError>,
) -> c_int;

/// Exports a Python object without synchronising. Returns 0, or -1 with an exception set.
pub type DLPackManagedTensorFromPyObjectNoSync =
    unsafe extern "C" fn(py_object: *mut c_void, out: *mut *mut DLManagedTensorVersioned) -> c_int;

/// Turns a tensor, which it consumes, into a Python object. Returns 0, or -1 with an
/// exception set.
pub type DLPackManagedTensorToPyObjectNoSync = unsafe extern "C" fn(
    tensor: *mut DLManagedTensorVersioned,
    out_py_object: *mut *mut c_void,
) -> c_int;

/// Describes a Python object, valid until control returns to Python. Returns 0, or -1 with
/// an exception set.
pub type DLPackDLTensorFromPyObjectNoSync =
    unsafe extern "C" fn(py_object: *mut c_void, out: *mut DLTensor) -> c_int;

/// Gives the stream that the framework is working on. Returns 0, or -1 with an exception set.
pub type DLPackCurrentWorkStream = unsafe extern "C" fn(
    device_type: DLDeviceType,
    device_id: i32,
    out_current_stream: *mut *mut c_void,
) -> c_int;

/// The part of an exchange table that is the same in every version.
#[repr(C)]
#[derive(Debug)]
pub struct DLPackExchangeAPIHeader {
    /// The version of the table that this header begins.
    pub version: DLPackVersion,
    /// A table of an older version, or null.
    pub prev_api: *mut DLPackExchangeAPIHeader,
}

/// The table that a Python type publishes as `__dlpack_c_exchange_api__`. It lives as long
/// as the process. The standard lets only `dltensor_from_py_object_no_sync` be null.
#[repr(C)]
#[derive(Debug)]
pub struct DLPackExchangeAPI {
    /// The version, and the way to older tables.
    pub header: DLPackExchangeAPIHeader,
    /// Allocates with the framework's allocator.
    pub managed_tensor_allocator: Option<DLPackManagedTensorAllocator>,
    /// Python object to owned tensor.
    pub managed_tensor_from_py_object_no_sync: Option<DLPackManagedTensorFromPyObjectNoSync>,
    /// Owned tensor to Python object.
    pub managed_tensor_to_py_object_no_sync: Option<DLPackManagedTensorToPyObjectNoSync>,
    /// Python object to borrowed description.
    pub dltensor_from_py_object_no_sync: Option<DLPackDLTensorFromPyObjectNoSync>,
    /// The framework's current stream.
    pub current_work_stream: Option<DLPackCurrentWorkStream>,
}
