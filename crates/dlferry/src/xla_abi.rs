//! The parts of XLA's `xla/ffi/api/c_api.h` that a handler uses.
//!
//! Structs only grow at their ends, so each has here the fields up to the last one that is needed.

#![allow(non_camel_case_types, non_snake_case)]
#![allow(unsafe_code)]
#![allow(dead_code, reason = "each feature uses a part")]

use std::ffi::{c_char, c_int, c_void};
use std::mem::offset_of;
use std::ops::RangeInclusive;
use std::ptr::null_mut;

use crate::DType;

/// The versions in which all of this is as it is declared here. jaxlib refuses a handler whose
/// version is newer than its own, or much older.
pub const API_MAJOR: c_int = 0;
pub const MINORS: RangeInclusive<c_int> = 1..=5;

pub const EXTENSION_METADATA: c_int = 1;
pub const HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE: u32 = 1;
pub const STAGE_EXECUTE: c_int = 3;
pub const ARG_BUFFER: c_int = 1;
pub const RET_BUFFER: c_int = 1;
pub const ATTR_ARRAY: c_int = 1;
pub const ERROR_INVALID_ARGUMENT: c_int = 3;
pub const ERROR_RESOURCE_EXHAUSTED: c_int = 8;
pub const ERROR_INTERNAL: c_int = 13;

/// Each `XLA_FFI_DataType` that fills whole bytes: its name's end, its number and its dtype.
pub const DATA_TYPES: &[(&str, c_int, DType)] = &[
    ("F32", 11, DType::FLOAT32),
    ("S64", 5, DType::INT64),
    ("F64", 12, DType::FLOAT64),
    ("F16", 10, DType::FLOAT16),
    ("BF16", 16, DType::BFLOAT16),
    ("S32", 4, DType::INT32),
    ("PRED", 1, DType::BOOL),
    ("S8", 2, DType::INT8),
    ("S16", 3, DType::INT16),
    ("U8", 6, DType::UINT8),
    ("U16", 7, DType::UINT16),
    ("U32", 8, DType::UINT32),
    ("U64", 9, DType::UINT64),
    ("C64", 15, DType::COMPLEX64),
    ("C128", 18, DType::COMPLEX128),
    ("F8E5M2", 19, DType::FLOAT8_E5M2),
    ("F8E3M4", 29, DType::FLOAT8_E3M4),
    ("F8E4M3", 28, DType::FLOAT8_E4M3),
    ("F8E4M3FN", 20, DType::FLOAT8_E4M3FN),
    ("F8E4M3B11FNUZ", 23, DType::FLOAT8_E4M3B11FNUZ),
    ("F8E5M2FNUZ", 24, DType::FLOAT8_E5M2FNUZ),
    ("F8E4M3FNUZ", 25, DType::FLOAT8_E4M3FNUZ),
    ("F8E8M0FNU", 33, DType::FLOAT8_E8M0FNU),
];

/// `XLA_FFI_Extension_Base`, which newer headers call `XLA_FFI_InternalExtension`.
#[repr(C)]
pub struct Extension {
    pub struct_size: usize,
    pub r#type: c_int,
    pub next: *mut Extension,
}

#[repr(C)]
pub struct XLA_FFI_Api_Version {
    pub struct_size: usize,
    pub extension_start: *mut Extension,
    pub major_version: c_int,
    pub minor_version: c_int,
}

#[repr(C)]
pub struct XLA_FFI_Metadata {
    pub struct_size: usize,
    pub api_version: XLA_FFI_Api_Version,
    pub traits: u32,
}

#[repr(C)]
pub struct XLA_FFI_Metadata_Extension {
    pub extension_base: Extension,
    pub metadata: *mut XLA_FFI_Metadata,
}

#[repr(C)]
pub struct XLA_FFI_Error_Create_Args {
    pub struct_size: usize,
    pub extension_start: *mut Extension,
    pub message: *const c_char,
    pub errc: c_int,
}

#[repr(C)]
pub struct XLA_FFI_Api {
    pub struct_size: usize,
    pub extension_start: *mut Extension,
    pub api_version: XLA_FFI_Api_Version,
    pub internal_api: *const c_void,
    pub XLA_FFI_Error_Create: unsafe extern "C" fn(*mut XLA_FFI_Error_Create_Args) -> *mut c_void,
    get_message: *const c_void,
    pub XLA_FFI_Error_Destroy: unsafe extern "C" fn(*mut XLA_FFI_Error_Destroy_Args),
    register: *const c_void,
    pub XLA_FFI_Stream_Get: unsafe extern "C" fn(*mut XLA_FFI_Stream_Get_Args) -> *mut c_void,
    unused: [*const c_void; 4],
    pub XLA_FFI_DeviceMemory_Allocate:
        unsafe extern "C" fn(*mut XLA_FFI_DeviceMemory_Allocate_Args) -> *mut c_void,
    pub XLA_FFI_DeviceMemory_Free:
        unsafe extern "C" fn(*mut XLA_FFI_DeviceMemory_Free_Args) -> *mut c_void,
    pub XLA_FFI_ThreadPool_Schedule:
        unsafe extern "C" fn(*mut XLA_FFI_ThreadPool_Schedule_Args) -> *mut c_void,
    pub XLA_FFI_ThreadPool_NumThreads:
        unsafe extern "C" fn(*mut XLA_FFI_ThreadPool_NumThreads_Args) -> *mut c_void,
    also_unused: [*const c_void; 4],
    /// Older tables end before this.
    pub XLA_FFI_DeviceOrdinal_Get:
        unsafe extern "C" fn(*mut XLA_FFI_DeviceOrdinal_Get_Args) -> *mut c_void,
}

#[repr(C)]
pub struct XLA_FFI_Error_Destroy_Args {
    pub struct_size: usize,
    pub extension_start: *mut Extension,
    pub error: *mut c_void,
}

pub type XLA_FFI_Task = unsafe extern "C" fn(*mut c_void);

#[repr(C)]
pub struct XLA_FFI_DeviceMemory_Allocate_Args {
    pub struct_size: usize,
    pub extension_start: *mut Extension,
    pub ctx: *mut c_void,
    pub size: usize,
    pub alignment: usize,
    pub data: *mut c_void,
}

#[repr(C)]
pub struct XLA_FFI_DeviceMemory_Free_Args {
    pub struct_size: usize,
    pub extension_start: *mut Extension,
    pub ctx: *mut c_void,
    pub size: usize,
    pub data: *mut c_void,
}

#[repr(C)]
pub struct XLA_FFI_ThreadPool_Schedule_Args {
    pub struct_size: usize,
    pub extension_start: *mut Extension,
    pub ctx: *mut c_void,
    pub task: XLA_FFI_Task,
    pub data: *mut c_void,
}

#[repr(C)]
pub struct XLA_FFI_ThreadPool_NumThreads_Args {
    pub struct_size: usize,
    pub extension_start: *mut Extension,
    pub ctx: *mut c_void,
    pub num_threads: *mut i64,
}

#[repr(C)]
pub struct XLA_FFI_Stream_Get_Args {
    pub struct_size: usize,
    pub extension_start: *mut Extension,
    pub ctx: *mut c_void,
    pub stream: *mut c_void,
}

#[repr(C)]
pub struct XLA_FFI_DeviceOrdinal_Get_Args {
    pub struct_size: usize,
    pub extension_start: *mut Extension,
    pub ctx: *mut c_void,
    pub device_ordinal: i32,
}

#[repr(C)]
pub struct XLA_FFI_Buffer {
    pub struct_size: usize,
    pub extension_start: *mut Extension,
    pub dtype: c_int,
    pub data: *mut c_void,
    pub rank: i64,
    pub dims: *const i64,
}

#[repr(C)]
pub struct XLA_FFI_Array {
    pub dtype: c_int,
    pub size: usize,
    pub data: *const c_void,
}

/// `XLA_FFI_Rets` is the same, with `rets` for `args`.
#[repr(C)]
pub struct XLA_FFI_Args {
    pub struct_size: usize,
    pub extension_start: *mut Extension,
    pub size: i64,
    pub types: *const c_int,
    pub args: *const *const c_void,
}

#[repr(C)]
pub struct XLA_FFI_Attrs {
    pub struct_size: usize,
    pub extension_start: *mut Extension,
    pub size: i64,
    pub types: *const c_int,
    pub names: *const *const c_void,
    pub attrs: *const *const c_void,
}

#[repr(C)]
pub struct XLA_FFI_CallFrame {
    pub struct_size: usize,
    pub extension_start: *mut Extension,
    pub api: *const XLA_FFI_Api,
    pub ctx: *mut c_void,
    pub stage: c_int,
    pub args: XLA_FFI_Args,
    pub rets: XLA_FFI_Args,
    pub attrs: XLA_FFI_Attrs,
}

/// What every handler asks of its frame.
impl XLA_FFI_CallFrame {
    /// Says whether XLA only asks what the handler is, and if so tells it.
    ///
    /// XLA captures a handler in its command buffers only if `is_capturable` says so. The handler must then
    /// do nothing but launch kernels: it must not allocate, and a replay would not repeat an upload.
    ///
    /// # Safety
    /// The frame must be XLA's, in a call that has not returned.
    #[inline]
    pub unsafe fn answer_query(&self, is_capturable: impl FnOnce() -> bool) -> bool {
        let extension = self.extension_start;
        // SAFETY: an extension starts with its type, and this type has metadata for us to fill in.
        unsafe {
            if extension.is_null() || (*extension).r#type != EXTENSION_METADATA {
                return false;
            }
            let metadata = (*extension.cast::<XLA_FFI_Metadata_Extension>()).metadata;
            let theirs = if self.api.is_null() { 0 } else { (*self.api).api_version.minor_version };
            (*metadata).traits =
                if is_capturable() { HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE } else { 0 };
            (*metadata).api_version = XLA_FFI_Api_Version {
                struct_size: size_of::<XLA_FFI_Api_Version>(),
                extension_start: null_mut(),
                major_version: API_MAJOR,
                minor_version: theirs.clamp(*MINORS.start(), *MINORS.end()),
            };
        }
        true
    }

    /// The stream to queue work on, unless the call is not for a GPU.
    ///
    /// # Safety
    /// The frame must be XLA's, in a call that has not returned and that is no query.
    pub unsafe fn stream(&self) -> Option<*mut c_void> {
        let mut args = XLA_FFI_Stream_Get_Args {
            struct_size: size_of::<XLA_FFI_Stream_Get_Args>(),
            extension_start: null_mut(),
            ctx: self.ctx,
            stream: null_mut(),
        };
        // SAFETY: every version of the table has this function.
        unsafe { ((*self.api).XLA_FFI_Stream_Get)(&mut args) }.is_null().then_some(args.stream)
    }

    /// The index of the device that the call is for, if XLA can tell.
    ///
    /// # Safety
    /// The frame must be XLA's, in a call that has not returned and that is no query.
    pub unsafe fn device_ordinal(&self) -> Option<i32> {
        let mut args = XLA_FFI_DeviceOrdinal_Get_Args {
            struct_size: offset_of!(XLA_FFI_DeviceOrdinal_Get_Args, device_ordinal) + 4,
            extension_start: null_mut(),
            ctx: self.ctx,
            device_ordinal: 0,
        };
        // SAFETY: the function is read only if the table is long enough to have it.
        let is_known = unsafe {
            (*self.api).struct_size >= size_of::<XLA_FFI_Api>()
                && ((*self.api).XLA_FFI_DeviceOrdinal_Get)(&mut args).is_null()
        };
        is_known.then_some(args.device_ordinal)
    }
}
