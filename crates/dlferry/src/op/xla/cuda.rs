//! Runs a function's CUDA body on XLA's buffers. The frame is as `handler` describes it, but every
//! buffer has all the leading axes, and a result that is unwanted is left out only if it is optional.

#![allow(unsafe_code)]

use std::ffi::c_void;

use arrayvec::ArrayVec;

use super::frame::Frame;
use super::handler::{Arguments, answer};
use crate::Device;
use crate::cuda::Gpu;
use crate::error::{Result, bail};
use crate::op::Operator;
use crate::op::call::PerTensor;
use crate::op::definition::Definition;
use crate::op::device::{self, DeviceArray};
use crate::op::shapes::{Lengths, Plain, Shapes};
use crate::xla_abi::XLA_FFI_CallFrame;

/// # Safety
/// Only XLA may call it, for CUDA, and with no result that aliases an operand.
pub(crate) unsafe extern "C" fn on_cuda<O: Operator, const IS_BACKWARD: bool>(
    frame: *mut XLA_FFI_CallFrame,
) -> *mut c_void {
    // SAFETY: the caller's promise.
    let frame = unsafe { Frame::new(frame) };
    answer(&O::DEFINITION.forward, frame, || {
        // SAFETY: the caller's promise.
        unsafe { execute(O::DEFINITION, IS_BACKWARD, frame) }
    })
}

/// # Safety
/// As for [`on_cuda`].
unsafe fn execute(definition: &Definition, is_backward: bool, frame: Frame<'_>) -> Result<()> {
    let function = definition.function(is_backward)?;
    let tensors = &mut ArrayVec::new();
    let scalars = &mut ArrayVec::new();
    let traced = &mut ArrayVec::new();
    let left_out = Arguments { tensors, scalars, traced }.read(function, frame)?;
    if let Some((at, _)) = traced.first() {
        bail!(
            Argument,
            "argument '{}': on a GPU a scalar must be static, since reading it would wait for the \
             device; pass a Python number, and see static_argnums",
            function.scalars[*at].name
        );
    }
    if !is_backward {
        let inputs = tensors[..function.reads].iter();
        let shapes: PerTensor<_> = inputs.map(|input| input.map(|it| it.shape)).collect();
        let scalar = |index: usize| Ok(scalars[index].integer() as usize);
        Shapes::new((definition, &Plain), &shapes, &scalar).check(&mut Lengths::new())?;
    }
    let mut arrays = PerTensor::new();
    arrays.extend(tensors.iter().enumerate().map(|(at, buffer)| {
        let it = buffer.filter(|_| left_out >> at & 1 == 0)?;
        Some(DeviceArray { address: it.data.addr() as u64, dtype: it.dtype, shape: it.shape })
    }));
    let (id, stream) = frame.device_and_stream()?;
    let gpu = Gpu::enter(Device::cuda(id))?;
    let stream = gpu.borrow_stream(stream)?;
    // SAFETY: XLA lends the operands to the work on its stream, and each result is its own.
    unsafe { device::run((function, definition.forward.scalars), &arrays, scalars, &stream) }
}
