//! Reads a call frame, and answers through it.

#![allow(unsafe_code)]

use std::ffi::{CString, c_int, c_void};
use std::mem::offset_of;
use std::ptr::null_mut;
use std::slice;

use crate::engine::threads::Threads;
use crate::engine::walk::Role;
use crate::error::{Error, ErrorKind, Result, bail, error};
use crate::op::host::Operand;
use crate::xla_abi::*;
use crate::{DType, MAX_RANK};

/// A frame that XLA has passed to a handler which has not returned.
#[derive(Clone, Copy)]
pub(super) struct Frame<'a>(&'a XLA_FFI_CallFrame);

/// # Safety
/// Unless `len` is 0, `first` must point to that many values that stay as they are for `'a`.
#[inline]
unsafe fn list<'a, T>(first: *const T, len: usize) -> &'a [T] {
    // SAFETY: a list that is not empty has `len` values that last for `'a`, as the caller promises.
    if len == 0 { &[] } else { unsafe { slice::from_raw_parts(first, len) } }
}

#[inline(always)]
fn dtype_of(number: c_int) -> Result<DType> {
    let found = DATA_TYPES.iter().find(|(_, known, _)| *known == number);
    found.map(|row| row.2).ok_or_else(|| error!(DType, "XLA's element type {number} is unknown"))
}

impl<'a> Frame<'a> {
    /// # Safety
    /// The frame must be XLA's, and stay valid for `'a`.
    #[inline]
    pub unsafe fn new(frame: *const XLA_FFI_CallFrame) -> Self {
        // SAFETY: the caller promises a frame that is valid for `'a`.
        Self(unsafe { &*frame })
    }

    /// Says whether XLA only asks what the handler is, and if so tells it.
    #[inline]
    pub fn answer_query(self, is_capturable: impl FnOnce() -> bool) -> bool {
        // SAFETY: `new` was given XLA's frame, in a call that has not returned.
        unsafe { self.0.answer_query(is_capturable) }
    }

    /// Fails unless XLA has called the handler to run it, with a frame that has all the known fields.
    #[inline]
    pub fn expect_execution(self) -> Result<()> {
        if self.0.struct_size < size_of::<XLA_FFI_CallFrame>() || self.0.stage != STAGE_EXECUTE {
            bail!(Unsupported, "XLA called the handler in a way that it does not know");
        }
        Ok(())
    }

    /// The index of the GPU that the call is for, and its stream there.
    #[cfg(feature = "cudarc")]
    pub fn device_and_stream(self) -> Result<(i32, crate::Stream)> {
        self.expect_execution()?;
        // SAFETY: the frame is XLA's, and the stream outlives the handler's work.
        let found = unsafe {
            self.0.device_ordinal().zip(self.0.stream().map(|it| crate::Stream::from_raw(it)))
        };
        found.ok_or_else(|| error!(Unsupported, "XLA did not tell the call's GPU and stream"))
    }

    /// Device memory from XLA's allocator, for work that the handler queues before it drops this.
    #[cfg(feature = "cudarc")]
    pub fn allocate(self, size: usize) -> Result<DeviceMemory<'a>> {
        let mut args = XLA_FFI_DeviceMemory_Allocate_Args {
            struct_size: size_of::<XLA_FFI_DeviceMemory_Allocate_Args>(),
            extension_start: null_mut(),
            ctx: self.0.ctx,
            size,
            alignment: align_of::<u128>(),
            data: null_mut(),
        };
        // SAFETY: the table has the function, and the arguments have a place for its answer.
        if !self.call(|api| unsafe { (api.XLA_FFI_DeviceMemory_Allocate)(&raw mut args) }) {
            bail!(OutOfMemory, "XLA cannot allocate a workspace of {size} bytes");
        }
        Ok(DeviceMemory { frame: self, data: args.data, size })
    }

    /// The threads of XLA's pool, or only the handler's own if XLA has none to offer.
    pub fn threads(&self) -> Threads<'_> {
        let mut count = 1;
        let mut args = XLA_FFI_ThreadPool_NumThreads_Args {
            struct_size: size_of::<XLA_FFI_ThreadPool_NumThreads_Args>(),
            extension_start: null_mut(),
            ctx: self.0.ctx,
            num_threads: &raw mut count,
        };
        // SAFETY: the table has the function, and `count` is a place for the answer.
        self.call(|api| unsafe { (api.XLA_FFI_ThreadPool_NumThreads)(&raw mut args) });
        Threads::of(self, count as usize)
    }

    /// Asks XLA's pool to call `task` with `data`, and says whether it will.
    ///
    /// # Safety
    /// That call must be sound on any thread, and at any later time.
    pub unsafe fn schedule(self, task: XLA_FFI_Task, data: *mut c_void) -> bool {
        let mut args = XLA_FFI_ThreadPool_Schedule_Args {
            struct_size: size_of::<XLA_FFI_ThreadPool_Schedule_Args>(),
            extension_start: null_mut(),
            ctx: self.0.ctx,
            task,
            data,
        };
        // SAFETY: the table has the function, and the caller vouches for the task.
        self.call(|api| unsafe { (api.XLA_FFI_ThreadPool_Schedule)(&raw mut args) })
    }

    /// Calls one of the table's functions, if the table has them all, and says whether that succeeded.
    fn call(self, function: impl FnOnce(&XLA_FFI_Api) -> *mut c_void) -> bool {
        // SAFETY: every table starts with its size, and is used only if that covers all the fields.
        let api = unsafe {
            ((*self.0.api).struct_size >= size_of::<XLA_FFI_Api>()).then(|| &*self.0.api)
        };
        let Some(api) = api else { return false };
        let error = function(api);
        if !error.is_null() {
            let struct_size = size_of::<XLA_FFI_Error_Destroy_Args>();
            let mut args =
                XLA_FFI_Error_Destroy_Args { struct_size, extension_start: null_mut(), error };
            // SAFETY: the error is ours, and is destroyed once.
            unsafe { (api.XLA_FFI_Error_Destroy)(&raw mut args) };
        }
        error.is_null()
    }

    #[inline(always)]
    pub fn operands(self) -> impl ExactSizeIterator<Item = Result<Operand<'a>>> {
        self.buffers(&self.0.args, ARG_BUFFER, Role::Read)
    }

    #[inline(always)]
    pub fn results(self) -> impl ExactSizeIterator<Item = Result<Operand<'a>>> {
        self.buffers(&self.0.rets, RET_BUFFER, Role::Write)
    }

    #[inline(always)]
    fn buffers(
        self,
        own: &'a XLA_FFI_Args,
        kind: c_int,
        role: Role,
    ) -> impl ExactSizeIterator<Item = Result<Operand<'a>>> {
        let len = own.size as usize;
        // SAFETY: one of the frame's two lists, which has that many entries.
        let (types, entries) = unsafe { (list(own.types, len), list(own.args, len)) };
        types.iter().zip(entries).map(
            #[inline(always)]
            move |(&own_kind, entry)| {
                if own_kind != kind {
                    bail!(NotATensor, "XLA passed something that is no buffer");
                }
                // SAFETY: its type says that it is a buffer, whose lengths are never negative.
                let (buffer, shape) = unsafe {
                    let buffer = &*entry.cast::<XLA_FFI_Buffer>();
                    (buffer, list(buffer.dims.cast::<usize>(), buffer.rank as usize))
                };
                if shape.len() > MAX_RANK {
                    bail!(Shape, "a tensor has at most {MAX_RANK} axes, got {}", shape.len());
                }
                let dtype = dtype_of(buffer.dtype)?;
                Ok(Operand {
                    data: buffer.data.cast(),
                    dtype,
                    shape,
                    len: shape.iter().fold(1, |len, &axis| axis.wrapping_mul(len)),
                    strides: None,
                    role,
                })
            },
        )
    }

    /// The one attribute, which must be an array of 64-bit integers.
    #[inline(always)]
    pub fn words(self) -> Result<&'a [i64]> {
        let attrs = &self.0.attrs;
        let len = self.0.attrs.size as usize;
        // SAFETY: the lists have that many entries, and each is read as its type says.
        unsafe {
            if let ([ATTR_ARRAY], [entry]) = (list(attrs.types, len), list(attrs.attrs, len)) {
                let array = &*entry.cast::<XLA_FFI_Array>();
                if dtype_of(array.dtype)? == DType::INT64 {
                    return Ok(list(array.data.cast(), array.size));
                }
            }
        }
        bail!(Argument, "expected one attribute, an array of int64")
    }

    /// What a handler returns to fail.
    #[cold]
    pub fn fail(self, error: &Error) -> *mut c_void {
        let message = CString::new(error.to_string().replace('\0', " ")).unwrap_or_default();
        let mut args = XLA_FFI_Error_Create_Args {
            struct_size: offset_of!(XLA_FFI_Error_Create_Args, errc) + size_of::<c_int>(),
            extension_start: null_mut(),
            message: message.as_ptr(),
            errc: match error.kind() {
                ErrorKind::OutOfMemory => ERROR_RESOURCE_EXHAUSTED,
                ErrorKind::Panic | ErrorKind::Io | ErrorKind::Driver => ERROR_INTERNAL,
                _ => ERROR_INVALID_ARGUMENT,
            },
        };
        // SAFETY: every version of the table has this function, which copies the message.
        unsafe { ((*self.0.api).XLA_FFI_Error_Create)(&raw mut args) }
    }
}

/// Memory that XLA reuses in the order of the call's stream, once it has been given back.
#[cfg(feature = "cudarc")]
pub(super) struct DeviceMemory<'a> {
    frame: Frame<'a>,
    pub data: *mut c_void,
    size: usize,
}

#[cfg(feature = "cudarc")]
impl Drop for DeviceMemory<'_> {
    fn drop(&mut self) {
        let Self { frame, data, size } = *self;
        let struct_size = size_of::<XLA_FFI_DeviceMemory_Free_Args>();
        let mut args = XLA_FFI_DeviceMemory_Free_Args {
            struct_size,
            extension_start: null_mut(),
            ctx: frame.0.ctx,
            size,
            data,
        };
        // SAFETY: the memory came from this call's allocator, and is given back once.
        frame.call(|api| unsafe { (api.XLA_FFI_DeviceMemory_Free)(&raw mut args) });
    }
}
