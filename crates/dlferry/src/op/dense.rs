//! Calls that need no plan: little work, on row-major tensors that the function can use as they are.
//! For a small tensor, planning would cost more than all the rest.

#![allow(unsafe_code)]

use super::block::{self, Cores};
use super::call::PerTensor;
use super::definition::{Function, Instance, Length, MAX_AXES, Number};
use crate::DType;
use crate::engine::batch::is_large;
use crate::engine::{DefaultFloatMode, Level};
use crate::error::Result;

/// Row-major elements with no gaps, whose size in bytes fits in an `isize`.
#[derive(Clone, Copy)]
pub(crate) struct Dense<'a> {
    pub data: *mut u8,
    pub dtype: DType,
    pub shape: &'a [usize],
}

/// Writes every result, or fails. `None`, with nothing touched, if the call needs a plan.
///
/// # Safety
/// The inputs must be initialised, and each result be writable and share no byte with another
/// tensor. No other code may write any, or read a result.
#[inline(always)]
pub(super) unsafe fn run(
    (function, instance): (&Function, &Instance),
    tensors: &[Option<Dense<'_>>],
    scalars: &[Number],
) -> Option<Result<()>> {
    let tensors = tensors.get(..function.tensors.len())?;
    let model = (*tensors.get(function.reads)?)?;
    let rank = function.outputs().first()?.core.len();
    let leading = &model.shape[..model.shape.len().checked_sub(rank)?];
    let mut all = PerTensor::new();
    let is_elementwise = function.is_elementwise();
    for (at, tensor) in tensors.iter().enumerate() {
        let form = &instance.forms[at];
        let Some(Dense { data, dtype, shape }) = *tensor else {
            all.push(form.is_optional.then_some(None)?);
            continue;
        };
        let (own, core) = shape.split_at(shape.len().checked_sub(function.tensors[at].core.len())?);
        let is_written = at >= function.reads;
        let size = dtype.itemsize();
        let bytes = core.iter().product::<usize>() * size;
        let is_whole = own.iter().eq(leading);
        let repeats = || !is_written && !is_elementwise && own.iter().all(|&len| len == 1);
        let is_usable = dtype == form.dtype
            && !form.holds_indices
            && data.addr() & (size.next_power_of_two() - 1) == 0;
        if !is_usable || bytes == 0 || own.len() > leading.len() || !(is_whole || repeats()) {
            return None;
        }
        let step = if is_whole { bytes as isize } else { 0 };
        all.push(Some(Cores { start: data, step, shape: core, dtype, is_written }));
    }
    let len: usize = leading.iter().product();
    let work = work_of_a_call(function, all.iter().map(|cores| cores.map(|it| it.shape)));
    if len == 0 || is_large(len.saturating_mul(work)) {
        return None;
    }
    let level = Level::current().ok()?;
    let _mode = DefaultFloatMode::enter();
    // SAFETY: the caller's promise, and each tensor has `len` aligned cores, or one that repeats.
    Some(unsafe { block::run(instance, (len, &all), scalars, level) })
}

/// A guess from the cores' shapes: each value once, or else a loop over all the named axes, as in a
/// matrix product.
#[inline(always)]
pub(super) fn work_of_a_call<'a>(
    function: &Function,
    cores: impl Iterator<Item = Option<&'a [usize]>>,
) -> usize {
    let mut values = 0_usize;
    let mut nested = 1_usize;
    let mut seen = 0_u32;
    for (tensor, core) in function.tensors.iter().zip(cores) {
        let Some(core) = core else { continue };
        values = values.saturating_add(core.iter().product());
        for (length, &len) in tensor.core.iter().zip(core) {
            if let Length::Axis(name @ ..MAX_AXES) = *length
                && seen >> name & 1 == 0
            {
                (nested, seen) = (nested.saturating_mul(len), seen | 1 << name);
            }
        }
    }
    values.max(nested)
}
