//! Runs a function on XLA's buffers.
//!
//! The operands are the inputs that are present, and then the scalars that are traced. The results
//! are the function's, with no elements if they are unwanted. The one attribute lists a mask of the
//! tensors that are absent or unwanted, a mask of the traced scalars, and each scalar's bits. From
//! bit 32 on, the first mask has the optional scalars that are absent.
//!
//! One handler serves all of an operator's derivative functions. From bit 32 on, the second mask has
//! the number of the function.
//!
//! A traced scalar can have axes, which every buffer then starts with, and the function runs on the
//! block at each index of those. One more bit in the scalars' mask adds a last operand with such axes.
//! It is positive for the live blocks. The others are XLA's padding, and are skipped.
//!
//! On a GPU, one more result can follow the function's. It is the workspace of the kernels. For a CUDA body
//! every buffer has all the leading axes, and a result counts as unwanted only if it is optional too.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null_mut;
use std::slice;

use arrayvec::ArrayVec;

use super::frame::Frame;
use crate::Scalar;
use crate::engine::walk::Role;
use crate::error::{Result, bail};
use crate::op::Operator;
use crate::op::block::panicked;
use crate::op::call::about;
use crate::op::definition::{
    Definition, Function, MAX_SCALARS, ScalarKind, ScalarParameter, ScalarValue, not_on_gpu,
};
use crate::op::host::{self, Operand, PerTensor};
use crate::op::shapes::{Lengths, Plain, broadcast};
use crate::xla_abi::XLA_FFI_CallFrame;

/// Where a handler's buffers are. It is a number, since an enum cannot be a constant parameter.
pub(crate) type Platform = usize;
pub(crate) const CPU: Platform = 0;
pub(crate) const CUDA: Platform = 1;
/// A GPU too, where the handler asks XLA for its workspace. A command buffer cannot capture that.
pub(crate) const CUDA_ALLOCATING: Platform = 2;

pub(crate) type Handler = unsafe extern "C" fn(*mut XLA_FFI_CallFrame) -> *mut c_void;

/// Answers XLA's query, or else runs one of the operator's functions. Each operator has its own
/// copies of this, in which its definition is a constant and most checks fold away.
///
/// # Safety
/// Only XLA may call it, with no result that aliases an operand. The buffers must be where
/// `PLATFORM` says.
pub(crate) unsafe extern "C" fn handler<
    O: Operator,
    const IS_BACKWARD: bool,
    const PLATFORM: Platform,
>(
    frame: *mut XLA_FFI_CallFrame,
) -> *mut c_void {
    // SAFETY: XLA is the caller, and its frame is valid until the handler returns.
    let frame = unsafe { Frame::new(frame) };
    if frame.answer_query(|| PLATFORM == CUDA && is_capturable(O::DEFINITION)) {
        return null_mut();
    }
    let outcome = catch_unwind(AssertUnwindSafe(
        #[inline(always)]
        // SAFETY: XLA calls a handler only for the platform that it was registered for.
        || unsafe { execute(O::DEFINITION, IS_BACKWARD, PLATFORM, frame) },
    ));
    match outcome.unwrap_or_else(|payload| Err(panicked(payload))) {
        Ok(()) => null_mut(),
        Err(error) => frame.fail(&about(&O::DEFINITION.forward, error)),
    }
}

/// A CUDA body may allocate or upload, and a kernel that needs a larger stack cannot be loaded in a capture.
#[cold]
fn is_capturable(definition: &Definition) -> bool {
    #[cfg(feature = "cudarc")]
    if definition.has_recursive_kernel() {
        return false;
    }
    !definition.has_cuda_body()
}

/// # Safety
/// The frame's buffers must be where `platform` says, and no result may alias an operand.
#[inline(always)]
unsafe fn execute(
    definition: &Definition,
    is_backward: bool,
    platform: Platform,
    frame: Frame<'_>,
) -> Result<()> {
    frame.expect_execution()?;
    let words = frame.words()?;
    let function = match is_backward {
        true => definition.derivative(words.get(1).map_or(0, |mask| (mask >> 32) as usize))?,
        false => &definition.forward,
    };
    let mut operands = frame.operands();
    let mut results = frame.results();
    let count = |mask: i64, len: usize| (mask & ((1 << len) - 1)).count_ones() as usize;
    let (left_out, is_traced, words) = match *words {
        [left_out, is_traced, ref words @ ..]
            if words.len() == function.scalars.len()
                && (results.len() == function.outputs().len()
                    || platform == CUDA && results.len() == function.outputs().len() + 1)
                && operands.len() + count(left_out, function.reads)
                    == function.reads + count(is_traced, words.len() + 1) =>
        {
            (left_out, is_traced, words)
        }
        _ => bail!(Argument, "the call was compiled for another version of the operator"),
    };
    let is_body = platform != CPU && !function.cuda.is_empty();
    let mut tensors = PerTensor::new();
    for at in 0..function.reads {
        let input = if left_out >> at & 1 == 0 { operands.next() } else { None };
        tensors.push(input.transpose()?);
    }
    for (at, result) in (function.reads..function.tensors.len()).zip(&mut results) {
        tensors.push(match left_out >> at & 1 {
            0 => Some(result?),
            _ if is_body => None,
            _ => Some(Operand { role: Role::Discard, ..result? }),
        });
    }
    let mut scalars = ArrayVec::<_, MAX_SCALARS>::new();
    let mut traced = ArrayVec::<_, MAX_SCALARS>::new();
    for (at, (parameter, &word)) in function.scalars.iter().zip(words).enumerate() {
        scalars.push(parameter.check(match parameter.kind {
            _ if left_out >> (32 + at) & 1 == 1 => ScalarValue::Absent,
            ScalarKind::Float => ScalarValue::Float(f64::from_bits(word as u64)),
            _ => ScalarValue::Integer(word.into()),
        })?);
        if is_traced >> at & 1 == 0 {
            continue;
        }
        if is_body {
            bail!(
                Argument,
                "argument '{}': a CUDA body's scalar must be static, since reading it would wait \
                 for the device; pass a Python number, and see static_argnums",
                parameter.name
            );
        }
        traced.extend(operands.next().transpose()?.map(|buffer| (at, buffer)));
    }
    let liveness = operands.next().transpose()?;
    if platform != CPU {
        if let Some(reason) = definition.why_not_on_gpu() {
            return Err(not_on_gpu(reason));
        }
        #[cfg(feature = "cudarc")]
        {
            let workspace = results.next().transpose()?;
            let buffers = super::gpu::Buffers {
                tensors: &tensors,
                traced: &traced,
                liveness,
                workspace,
                may_allocate: platform == CUDA_ALLOCATING,
            };
            // SAFETY: the buffers are XLA's and are on the call's GPU, and no result aliases an operand.
            unsafe { super::gpu::run(frame, (definition, function), buffers, &scalars) }?;
        }
        return Ok(());
    }
    // SAFETY: the call is not for a GPU, so the buffers are in host memory, and none is aliased.
    unsafe {
        match traced.is_empty() && liveness.is_none() {
            true => run(frame, (definition, function), &tensors, &scalars),
            false => {
                run_traced(frame, (definition, function), &tensors, &mut scalars, &traced, liveness)
            }
        }
    }
}

/// Runs a function whose `traced` scalars, each listed with its place, are in buffers.
///
/// # Safety
/// All the buffers must be XLA's and in host memory, and no result may alias an operand.
#[inline(never)]
unsafe fn run_traced(
    frame: Frame<'_>,
    (definition, function): (&Definition, &Function),
    tensors: &[Option<Operand<'_>>],
    scalars: &mut [ScalarValue],
    traced: &[(usize, Operand<'_>)],
    liveness: Option<Operand<'_>>,
) -> Result<()> {
    const LIVENESS: ScalarParameter = ScalarParameter {
        name: "liveness",
        position: 0,
        kind: ScalarKind::Float,
        is_optional: false,
        default: None,
    };
    let mapped = mapped_axes(tensors, traced.iter().map(|(_, scalar)| scalar).chain(&liveness))?;
    for index in 0..mapped.iter().product() {
        if let Some(liveness) = liveness
            // SAFETY: a part lies in its buffer, which is in host memory.
            && unsafe { number(&LIVENESS, liveness.part(&mapped, index)) }?.integer() <= 0
        {
            continue;
        }
        for (at, scalar) in traced.iter() {
            // SAFETY: a part lies in its buffer, which is in host memory.
            scalars[*at] = unsafe { number(&function.scalars[*at], scalar.part(&mapped, index)) }?;
        }
        let mut parts = PerTensor::new();
        parts.extend(tensors.iter().map(|it| it.map(|buffer| buffer.part(&mapped, index))));
        // SAFETY: each part lies in its own buffer, so it is in host memory and is not aliased.
        unsafe { run(frame, (definition, function), &parts, scalars) }?;
    }
    Ok(())
}

/// The first axes of all the buffers, along which some of `per_block` have a value for each block.
pub(super) fn mapped_axes<'a, 'b>(
    tensors: &'a [Option<Operand<'b>>],
    per_block: impl Iterator<Item = &'a Operand<'b>> + Clone,
) -> Result<Lengths<usize>> {
    let mut mapped = Lengths::new();
    if let Some(first) = per_block.clone().find(|it| it.shape.iter().any(|&len| len != 1)) {
        let rank = first.shape.len();
        for buffer in tensors.iter().flatten().chain(per_block) {
            match buffer.shape.get(..rank) {
                Some(own) if broadcast(&Plain, &mut mapped, own)? => {}
                _ => bail!(Shape, "a traced scalar's axes do not suit shape {:?}", buffer.shape),
            }
        }
    }
    Ok(mapped)
}

impl Operand<'_> {
    /// What a row-major buffer holds at one `index` of the first axes, counted in row-major order over
    /// `mapped`, to which those axes broadcast.
    #[inline(always)]
    pub(super) fn part(self, mapped: &[usize], mut index: usize) -> Self {
        if mapped.is_empty() {
            return self;
        }
        let (own, shape) = self.shape.split_at(mapped.len());
        let mut offset = 0;
        let mut step = shape.iter().product::<usize>() * self.dtype.itemsize();
        for (&own, &len) in own.iter().zip(mapped).rev() {
            offset += index % len % own * step;
            (index, step) = (index / len, step * own);
        }
        Self { data: self.data.wrapping_add(offset), shape, len: shape.iter().product(), ..self }
    }
}

/// A traced scalar's value. It is decoded from its bits, because XLA's threads are set to take a
/// subnormal float for zero when they convert it.
///
/// # Safety
/// The buffer must be in host memory.
unsafe fn number(parameter: &ScalarParameter, buffer: Operand<'_>) -> Result<ScalarValue> {
    let Operand { data, dtype, shape, .. } = buffer;
    if shape.contains(&0) {
        bail!(Shape, "argument '{}' is empty", parameter.name);
    }
    // SAFETY: the buffer is not empty, so it starts with one initialised element of its dtype.
    let bytes = unsafe { slice::from_raw_parts(data, dtype.itemsize()) };
    parameter.check(match Scalar::decode_bytes(bytes, dtype) {
        Some(Scalar::Float(value)) => ScalarValue::Float(value),
        Some(Scalar::Int(value)) => ScalarValue::Integer(value),
        Some(Scalar::UInt(value)) => ScalarValue::Integer(value as i128),
        Some(Scalar::Bool(value)) => ScalarValue::Bool(value),
        _ => bail!(DType, "argument '{}' cannot be {dtype}", parameter.name),
    })
}

/// # Safety
/// The buffers must be XLA's and in host memory, and no result may alias an operand.
#[inline(always)]
unsafe fn run(
    frame: Frame<'_>,
    (definition, function): (&Definition, &Function),
    buffers: &[Option<Operand<'_>>],
    scalars: &[ScalarValue],
) -> Result<()> {
    let instance = function.instance(|at| Some(buffers[at]?.dtype))?;
    // SAFETY: XLA lends the operands, and gives each result memory of its own, until we return.
    unsafe {
        host::run((definition, function), instance, buffers, scalars, &|work| {
            work(frame.threads(), &|| Ok(()))
        })
    }
}
