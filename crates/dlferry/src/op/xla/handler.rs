//! Runs a function on XLA's buffers.
//!
//! The operands are the inputs that are present, and then the scalars that are traced. The results
//! are the function's, with no elements if they are unwanted. The one attribute lists a mask of the
//! tensors that are absent or unwanted, a mask of the traced scalars, and each scalar's bits.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::slice;

use arrayvec::ArrayVec;

use super::frame::Frame;
use crate::engine::Side;
use crate::engine::batch::Duty;
use crate::error::{Result, bail};
use crate::layout::row_major;
use crate::op::Operator;
use crate::op::block::panicked;
use crate::op::call::PerTensor;
use crate::op::definition::{Function, Instance, MAX_SCALARS, Number, NumberKind, ScalarParameter};
use crate::op::dense::{self, Dense as Buffer};
use crate::op::job::{Job, about};
use crate::op::shapes::{Lengths, Plain, broadcast};
use crate::xla_abi::XLA_FFI_CallFrame;
use crate::{Packing, Scalar, num_threads};

pub(crate) type Handler = unsafe extern "C" fn(*mut XLA_FFI_CallFrame) -> *mut c_void;

/// # Safety
/// Only XLA may call it, for the CPU, and with no result that aliases an operand.
pub(crate) unsafe extern "C" fn forward<O: Operator>(frame: *mut XLA_FFI_CallFrame) -> *mut c_void {
    // SAFETY: the caller's promise.
    unsafe { handle(&O::DEFINITION.forward, Frame::new(frame)) }
}

/// # Safety
/// As for [`forward`].
pub(crate) unsafe extern "C" fn backward<O: Operator>(
    frame: *mut XLA_FFI_CallFrame,
) -> *mut c_void {
    // SAFETY: the caller's promise.
    unsafe {
        let frame = Frame::new(frame);
        match O::DEFINITION.function(true) {
            Ok(function) => handle(function, frame),
            Err(error) => frame.fail(&error),
        }
    }
}

/// # Safety
/// The buffers must be in host memory, and no result may alias an operand.
#[inline(always)]
unsafe fn handle(function: &Function, frame: Frame<'_>) -> *mut c_void {
    answer(
        function,
        frame,
        #[inline(always)]
        // SAFETY: the caller's promise.
        || unsafe { execute(function, frame) },
    )
}

/// Answers XLA's query, or else does the work, and gives what a handler returns.
#[inline(always)]
pub(super) fn answer(
    function: &Function,
    frame: Frame<'_>,
    work: impl FnOnce() -> Result<()>,
) -> *mut c_void {
    if frame.answer_query() {
        return std::ptr::null_mut();
    }
    let outcome = catch_unwind(AssertUnwindSafe(work));
    match outcome.unwrap_or_else(|payload| Err(panicked(payload))) {
        Ok(()) => std::ptr::null_mut(),
        Err(error) => frame.fail(&about(function, error)),
    }
}

/// What a frame holds, in the order of the function's parameters.
pub(super) struct Arguments<'a, 'b> {
    /// `None` for an input that is absent.
    pub tensors: &'b mut PerTensor<Option<Buffer<'a>>>,
    pub scalars: &'b mut ArrayVec<Number, MAX_SCALARS>,
    /// Each traced scalar's place among those, and its buffer.
    pub traced: &'b mut ArrayVec<(usize, Buffer<'a>), MAX_SCALARS>,
}

impl<'a> Arguments<'a, '_> {
    /// Fills the lists, and returns a bit for each tensor that is absent or unwanted.
    #[inline(always)]
    pub fn read(self, function: &Function, frame: Frame<'a>) -> Result<i64> {
        frame.expect_execution()?;
        let mut operands = frame.operands();
        let results = frame.results();
        let count = |mask: i64, len: usize| (mask & ((1 << len) - 1)).count_ones() as usize;
        let (left_out, traced, words) = match *frame.words()? {
            [left_out, traced, ref words @ ..]
                if words.len() == function.scalars.len()
                    && results.len() == function.outputs().len()
                    && operands.len() + count(left_out, function.reads)
                        == function.reads + count(traced, words.len()) =>
            {
                (left_out, traced, words)
            }
            _ => bail!(Argument, "the call was compiled for another version of the operator"),
        };
        for at in 0..function.reads {
            let buffer = if left_out >> at & 1 == 0 { operands.next() } else { None };
            self.tensors.push(buffer.transpose()?);
        }
        for result in results {
            self.tensors.push(Some(result?));
        }
        for (at, (parameter, &word)) in function.scalars.iter().zip(words).enumerate() {
            self.scalars.push(match parameter.kind {
                NumberKind::Float => Number::Float(f64::from_bits(word as u64)),
                _ => Number::Integer(word.into()),
            });
            if traced >> at & 1 == 1 {
                self.traced.extend(operands.next().transpose()?.map(|buffer| (at, buffer)));
            }
        }
        Ok(left_out)
    }
}

/// # Safety
/// As for [`handle`].
#[inline(always)]
unsafe fn execute(function: &Function, frame: Frame<'_>) -> Result<()> {
    // Apart, since the compiler would zero all of a struct that held them.
    let tensors = &mut ArrayVec::new();
    let scalars = &mut ArrayVec::new();
    let traced = &mut ArrayVec::new();
    let left_out = Arguments { tensors, scalars, traced }.read(function, frame)?;
    // SAFETY: the caller's promise.
    unsafe {
        match traced.is_empty() {
            true => run(function, tensors, left_out, scalars),
            false => run_traced(function, (tensors, left_out), (scalars, traced)),
        }
    }
}

/// # Safety
/// As for [`handle`].
#[inline(never)]
unsafe fn run_traced(
    function: &Function,
    (tensors, left_out): (&[Option<Buffer<'_>>], i64),
    (scalars, traced): (&mut [Number], &[(usize, Buffer<'_>)]),
) -> Result<()> {
    // Under `vmap` a traced scalar has the mapped axes, which every buffer then starts with.
    let mut mapped = Lengths::new();
    if traced.iter().any(|(_, scalar)| scalar.shape.iter().any(|&len| len != 1)) {
        let rank = traced[0].1.shape.len();
        let all = tensors.iter().flatten().chain(traced.iter().map(|(_, scalar)| scalar));
        for buffer in all {
            match buffer.shape.get(..rank) {
                Some(own) if broadcast(&Plain, &mut mapped, own)? => {}
                _ => bail!(Shape, "a traced scalar's axes do not suit shape {:?}", buffer.shape),
            }
        }
    }
    for index in 0..mapped.iter().product() {
        for (at, scalar) in traced.iter() {
            // SAFETY: the caller's promise.
            scalars[*at] = unsafe { number(&function.scalars[*at], scalar.part(&mapped, index)) }?;
        }
        let mut parts = PerTensor::new();
        parts.extend(tensors.iter().map(|it| it.map(|buffer| buffer.part(&mapped, index))));
        // SAFETY: the caller's promise, and each part lies in its buffer.
        unsafe { run(function, &parts, left_out, scalars) }?;
    }
    Ok(())
}

impl Buffer<'_> {
    /// What it holds at one `index` of the first axes, counted in row-major order over `mapped`,
    /// to which those axes broadcast.
    #[inline(always)]
    fn part(self, mapped: &[usize], mut index: usize) -> Self {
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
        Self { data: self.data.wrapping_add(offset), shape, ..self }
    }
}

/// A traced scalar's value. It is decoded from its bits, because XLA's threads are set to take a
/// subnormal float for zero when they convert it.
///
/// # Safety
/// The buffer must be in host memory.
unsafe fn number(parameter: &ScalarParameter, buffer: Buffer<'_>) -> Result<Number> {
    let Buffer { data, dtype, shape } = buffer;
    if shape.contains(&0) {
        bail!(Shape, "argument '{}' is empty", parameter.name);
    }
    // SAFETY: the buffer is not empty, so it starts with one initialised element of its dtype.
    let bytes = unsafe { slice::from_raw_parts(data, dtype.itemsize()) };
    Ok(match Scalar::decode_bytes(bytes, dtype) {
        Some(Scalar::Float(value)) => Number::Float(value),
        Some(Scalar::Int(value)) => Number::Integer(value),
        Some(Scalar::UInt(value)) => Number::Integer(value as i128),
        Some(Scalar::Bool(value)) => Number::Bool(value),
        _ => bail!(DType, "argument '{}' cannot be {dtype}", parameter.name),
    })
}

/// # Safety
/// As for [`handle`].
#[inline(always)]
unsafe fn run(
    function: &Function,
    buffers: &[Option<Buffer<'_>>],
    left_out: i64,
    scalars: &[Number],
) -> Result<()> {
    function.check_scalars(scalars)?;
    let inputs = buffers[..function.reads].iter();
    let instance = function.instance(inputs.map(|input| input.map(|it| it.dtype)))?;
    // SAFETY: XLA lends the operands, and gives each result memory of its own, until we return.
    unsafe {
        dense::run((function, instance), buffers, scalars)
            .unwrap_or_else(|| run_planned((function, instance), buffers, left_out, scalars))
    }
}

/// # Safety
/// As for [`dense::run`].
#[inline(never)]
unsafe fn run_planned(
    (function, instance): (&Function, &Instance),
    buffers: &[Option<Buffer<'_>>],
    left_out: i64,
    scalars: &[Number],
) -> Result<()> {
    let mut all_strides = PerTensor::new();
    for shape in buffers.iter().map(|buffer| buffer.map_or(&[][..], |it| it.shape)) {
        all_strides.push(Lengths::new());
        let strides = all_strides.last_mut().expect("one was just added");
        strides.extend(shape.iter().map(|_| 0));
        row_major(shape, strides);
    }
    let mut job = Job::new(function, instance);
    for (at, (buffer, strides)) in buffers.iter().zip(&all_strides).enumerate() {
        match *buffer {
            None => job.skip()?,
            Some(unwanted) if left_out >> at & 1 == 1 => job.discard(unwanted.shape)?,
            Some(Buffer { data, dtype, shape }) => {
                let side =
                    Side { data, offset: 0, dtype, packing: Packing::Packed, shape, strides };
                job.add(side, true, if at < function.reads { Duty::Read } else { Duty::Write })?;
            }
        }
    }
    let ready = job.ready(scalars)?;
    // SAFETY: the caller's promise.
    unsafe { ready.run(if ready.is_large() { num_threads() } else { 1 }) }
}
