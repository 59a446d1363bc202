//! ONNX Runtime's inputs and outputs.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr::{NonNull, null_mut};

use ::bytes::Bytes;
use ::ort::AsPointer;
use ::ort::memory::{Allocator, MemoryInfo};
use ::ort::session::SessionInputValue;
use ::ort::sys::{OrtAllocator, OrtMemoryInfo};
use ::ort::value::{
    DynTensor, DynTensorValueType, DynValue, TensorElementType as Ort, Value, ValueType,
    ValueTypeMarker,
};

use super::checks::{expect_plain_bools, expect_slice, their_dtype};
use crate::error::{Result, bail, error};
use crate::storage::{Storage, without_unwinding};
use crate::tensor::Unowned;
use crate::{DType, RawParts, Rejected, Tensor};

const RUNTIME: &str = "ONNX Runtime";

const DTYPES: &[(DType, Ort)] = &[
    (DType::BOOL, Ort::Bool),
    (DType::INT4, Ort::Int4),
    (DType::INT8, Ort::Int8),
    (DType::INT16, Ort::Int16),
    (DType::INT32, Ort::Int32),
    (DType::INT64, Ort::Int64),
    (DType::UINT4, Ort::Uint4),
    (DType::UINT8, Ort::Uint8),
    (DType::UINT16, Ort::Uint16),
    (DType::UINT32, Ort::Uint32),
    (DType::UINT64, Ort::Uint64),
    (DType::FLOAT16, Ort::Float16),
    (DType::BFLOAT16, Ort::Bfloat16),
    (DType::FLOAT32, Ort::Float32),
    (DType::FLOAT64, Ort::Float64),
    (DType::COMPLEX64, Ort::Complex64),
    (DType::COMPLEX128, Ort::Complex128),
    (DType::FLOAT8_E4M3FN, Ort::Float8E4M3FN),
    (DType::FLOAT8_E4M3FNUZ, Ort::Float8E4M3FNUZ),
    (DType::FLOAT8_E5M2, Ort::Float8E5M2),
    (DType::FLOAT8_E5M2FNUZ, Ort::Float8E5M2FNUZ),
    (DType::FLOAT8_E8M0FNU, Ort::Float8E8M0),
    (DType::FLOAT4_E2M1FN, Ort::Float4E2M1),
];

/// Shares a host tensor of ONNX Runtime's, such as a session's output.
///
/// It is read-only, because the runtime may reach the same memory as an input or through an
/// `IoBinding`. A binding writes its outputs again on each run, so do not run it during a borrow.
impl<Type: ValueTypeMarker + ?Sized + 'static> TryFrom<Value<Type>> for Tensor {
    type Error = Rejected<Value<Type>>;

    fn try_from(value: Value<Type>) -> Result<Self, Self::Error> {
        match describe(&value) {
            Ok((unowned, data)) => {
                // SAFETY: this is the value's own memory, which stays in place while it lives.
                Ok(unsafe { unowned.kept_by(Storage::from_owner(value).0, data) })
            }
            Err(error) => Err(Rejected::new(error, value)),
        }
    }
}

fn describe<Type: ValueTypeMarker + ?Sized>(value: &Value<Type>) -> Result<(Unowned, *mut u8)> {
    let (ValueType::Tensor { ty, shape, .. }, Ok(tensor)) =
        (value.dtype(), value.view().downcast::<DynTensorValueType>())
    else {
        bail!(NotATensor, "expected a tensor from {RUNTIME}, got {}", value.dtype());
    };
    let Some(&(dtype, _)) = DTYPES.iter().find(|row| row.1 == *ty) else {
        bail!(DType, "no dtype stands for {RUNTIME}'s {ty}");
    };
    let memory = tensor.memory_info();
    if !memory.is_cpu_accessible() {
        let device = memory.allocation_device();
        let device = device.as_str().trim_end_matches('\0');
        bail!(Device, "expected a value on the host, got one on {device}; copy it there with `to`");
    }
    let shape: Vec<_> = shape.iter().map(|&length| length as usize).collect();
    let data = tensor.data_ptr().cast_mut();
    Ok((Unowned::new(RawParts::new(data, dtype, &shape))?, data.cast()))
}

/// A tensor's memory as an input to an ONNX Runtime session, without a copy. The memory stays
/// borrowed for reading until the runtime lets go of it.
///
/// **Never write to an output that is one of the model's inputs.** ONNX Runtime returns the same
/// memory, and `ort` 2.0.0-rc.15 lets safe code write to any output, which is undefined behaviour
/// here as it is with `ort`'s own borrowed inputs. An output converted to a [`Tensor`] is read-only.
///
/// ```no_run
/// use dlferry::{OrtInput, Tensor};
/// use ort::session::Session;
///
/// fn infer(session: &mut Session, x: Tensor) -> Result<Tensor, Box<dyn std::error::Error>> {
///     let x = OrtInput::try_from(x)?;
///     let mut outputs = session.run(ort::inputs!["x" => &x])?;
///     Ok(outputs.remove("y").ok_or("no output y")?.try_into()?)
/// }
/// ```
//
// It is no plain `DynValue`, whose owner could write to it.
#[derive(Debug)]
pub struct OrtInput(DynValue);

/// For calls that take a value, such as `IoBinding::bind_input`.
impl AsRef<DynValue> for OrtInput {
    fn as_ref(&self) -> &DynValue {
        &self.0
    }
}

impl<'a> From<&'a OrtInput> for SessionInputValue<'a> {
    fn from(input: &'a OrtInput) -> Self {
        Self::from(&input.0)
    }
}

/// Shares a contiguous host tensor. Like any use of `ort`, it panics if the library is not to be
/// found; `ort::init_from` loads it and returns an error instead.
impl TryFrom<Tensor> for OrtInput {
    type Error = Rejected<Tensor>;

    fn try_from(tensor: Tensor) -> Result<Self, Self::Error> {
        Rejected::attempt(tensor, share).map(Self)
    }
}

fn share(tensor: &Tensor) -> Result<DynValue> {
    let element = their_dtype(tensor, RUNTIME, DTYPES)?;
    expect_slice(tensor, RUNTIME)?;
    let bytes = Bytes::try_from(tensor.clone())?;
    expect_plain_bools(tensor, RUNTIME)?;
    let shape: Vec<_> = tensor.shape().iter().map(|&length| length as i64).collect();
    let value = if bytes.is_empty() {
        DynTensor::new(&Allocator::default(), element, shape).map(Value::into_dyn)
    } else {
        Loan::into_value(bytes, element, &shape)
    };
    value.map_err(|refusal| error!(Unsupported, "{RUNTIME} cannot take {tensor}: {refusal}"))
}

/// Bytes that the runtime gives back through an allocator's `Free`. A binding or an output can
/// keep an input for longer than any Rust lifetime says, so only the runtime knows when.
#[repr(C)]
struct Loan {
    allocator: OrtAllocator,
    memory: MemoryInfo<'static>,
    bytes: Bytes,
}

impl Loan {
    fn into_value(bytes: Bytes, element: Ort, shape: &[i64]) -> ::ort::Result<DynValue> {
        let data = bytes.as_ptr().cast_mut();
        let len = bytes.len();
        let memory = MemoryInfo::default();
        // SAFETY: the default allocator has no functions, and the runtime calls only these two on an
        // allocator that it is given as a deleter.
        let allocator = OrtAllocator {
            Free: Some(Self::free),
            Info: Some(Self::info),
            ..unsafe { OrtAllocator::default() }
        };
        let loan = Box::into_raw(Box::new(Self { allocator, memory, bytes }));
        let create = ::ort::api().CreateTensorWithDataAndDeleterAsOrtValue;
        let mut value = null_mut();
        // SAFETY: the loan keeps the bytes alive, and the runtime does not write to an input. It
        // takes the loan only if it makes a value.
        unsafe {
            let lengths = shape.as_ptr();
            let rank = shape.len();
            let status =
                create(loan.cast(), data.cast(), len, lengths, rank, element.into(), &mut value);
            ::ort::Error::result_from_status(status).inspect_err(|_| drop(Box::from_raw(loan)))?;
            Ok(Value::from_ptr(NonNull::new_unchecked(value), Some(&Allocator::default())))
        }
    }

    /// # Safety
    /// `loan` must come from `into_value`, and not have been freed.
    unsafe extern "system" fn info(loan: *const OrtAllocator) -> *const OrtMemoryInfo {
        // SAFETY: the allocator is the first field of a live loan.
        unsafe { &*loan.cast::<Self>() }.memory.ptr()
    }

    /// # Safety
    /// `loan` must come from `into_value`, and never be used again.
    unsafe extern "system" fn free(loan: *mut OrtAllocator, _data: *mut c_void) {
        // SAFETY: this is the box from `into_value`. The loan has one buffer, so the runtime frees
        // it once.
        let loan = unsafe { Box::from_raw(loan.cast::<Self>()) };
        without_unwinding(|| drop(loan));
    }
}
