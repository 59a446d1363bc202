//! Runs one function over memory that is given, results included.

#![allow(unsafe_code)]

use std::cell::Cell;

use super::block::{self, Cores};
use super::definition::{Function, Instance, Number};
use super::host::{self, Launcher, Operand, PerTensor, Poll};
use super::shapes::{Lengths, Plain, broadcast};
use crate::engine::threads::{OwnPool, Threads};
use crate::engine::walk::{self, Block, MAX_OPERANDS, Order, Role, Walk, is_large};
use crate::engine::{Conversion, Level, Mode, Side, pieces};
use crate::error::{Result, bail};
use crate::layout::is_broadcast;
use crate::{DType, Packing};

/// The dtypes in which a result that is broadcast can be added up.
const SUMMED: [DType; 4] = [DType::FLOAT16, DType::BFLOAT16, DType::FLOAT32, DType::FLOAT64];

/// How many values the calls handle between two polls.
const POLLED_WORK: usize = 64 << 10;

/// Counts work that this thread is about to do, and says whether to poll first. A tile is often so
/// small that a poll for each one would show.
#[inline]
fn is_poll_due(work: usize) -> bool {
    thread_local!(static UNPOLLED: Cell<usize> = const { Cell::new(0) });
    let unpolled = UNPOLLED.get().saturating_add(work);
    let is_due = unpolled >= POLLED_WORK;
    UNPOLLED.set(if is_due { 0 } else { unpolled });
    is_due
}

/// Runs a function on the engine, which broadcasts, tiles, stages and sums its tensors.
///
/// # Safety
/// The operands must be as [`host::run`](super::host::run) needs them.
#[inline(never)]
pub(super) unsafe fn run(
    function: &Function,
    instance: &Instance,
    given: &[Option<Operand<'_>>],
    scalars: &[Number],
    launcher: Launcher<'_>,
) -> Result<()> {
    let mut row_major_strides = PerTensor::new();
    for shape in given.iter().map(|operand| operand.map_or(&[][..], |it| it.shape)) {
        row_major_strides.push(Lengths::new());
        let strides = row_major_strides.last_mut().expect("one was just added");
        strides.extend(shape.iter().map(|_| 0));
        crate::layout::row_major(shape, strides);
    }
    let mut leading = Lengths::new();
    let mut operands = PerTensor::new();
    // The place of each of the function's tensors among the operands, unless it is absent.
    let mut places = PerTensor::new();
    for (at, (operand, strides)) in given.iter().zip(&row_major_strides).enumerate() {
        let is_optional = instance.forms[at].is_optional;
        match operand.filter(|operand| !is_optional || operand.role != Role::Discard) {
            Some(operand) => {
                places.push(Some(operands.len()));
                operands.push(describe(function, instance, at, operand, strides, &mut leading)?);
            }
            None if is_optional => places.push(None),
            None => bail!(NotATensor, "argument '{}' is required", function.tensors[at].name),
        }
    }

    let count = |count: usize, &len: &usize| count.checked_mul(len.max(1));
    let Some(calls) = leading.iter().try_fold(1, count).filter(|&it| it <= isize::MAX as usize)
    else {
        bail!(Shape, "the element count of the broadcast shape {leading:?} overflows");
    };
    for (tensor, place) in function.tensors.iter().zip(&places) {
        if let Some(operand) = place.map(|at| &operands[at])
            && is_summed(operand, &leading)
            && !(SUMMED.contains(&operand.seen) && SUMMED.contains(&operand.side.dtype))
        {
            let dtype = operand.side.dtype;
            bail!(DType, "'{}' is broadcast, and {dtype} cannot be summed", tensor.name);
        }
    }
    let cores = places.iter().map(|place| place.map(|at| operands[at].core()));
    let work_of_a_call = host::work_of_a_call(function, cores);
    let work = calls.saturating_mul(work_of_a_call);
    let level = Level::current()?;
    let longest_run = POLLED_WORK.div_ceil(work_of_a_call.max(1));

    let kernel = |block: &Block<MAX_OPERANDS>, poll: Poll<'_>| {
        let [rows, len] = block.shape();
        for row in 0..rows {
            for (first, calls) in pieces(len, longest_run) {
                if is_poll_due(calls.saturating_mul(work_of_a_call.max(1))) {
                    poll()?;
                }
                let mut tensors = PerTensor::new();
                for place in &places {
                    tensors.push(place.map(|at| {
                        let operand = &operands[at];
                        let (start, step) = block.cores(at, row);
                        let start = start.wrapping_offset(step * first as isize);
                        let is_written = operand.role != Role::Read;
                        Cores {
                            start,
                            step,
                            shape: operand.core(),
                            dtype: operand.seen,
                            is_written,
                        }
                    }));
                }
                // SAFETY: a walk gives its kernel `len` aligned cores in each row, of which the
                // written ones are the kernel's alone, and every operand has one place.
                unsafe { block::run(instance, (calls, &tensors), scalars, level) }?;
            }
        }
        Ok(())
    };
    let walk = Walk { shape: &leading, operands: &operands, order: Order::Runs, level };
    let mut outcome = None;
    let mut run = |threads: Threads<'_>, poll: Poll<'_>| {
        // SAFETY: the caller vouches for the memory, `describe` checked the shapes and the casts,
        // and `block::run` keeps to the roles.
        outcome = Some(unsafe { walk.run_operator(work, threads, &|block| kernel(block, poll)) });
    };
    if is_large(work) {
        launcher(&mut run)
    } else {
        run(Threads { pool: &OwnPool, most: 1 }, &|| Ok(()))
    }
    outcome.expect("a launcher calls its work")
}

/// Describes the function's tensor `at` to the engine, if the engine can take it, and broadcasts
/// `leading` with its leading axes.
#[inline]
fn describe<'a>(
    function: &'a Function,
    instance: &Instance,
    at: usize,
    Operand { data, mut dtype, mut shape, strides, role, .. }: Operand<'a>,
    row_major: &'a [isize],
    leading: &mut Lengths<usize>,
) -> Result<walk::Operand<'a>> {
    let name = function.tensors[at].name;
    let core_rank = function.tensors[at].core.len();
    let form = &instance.forms[at];
    assert_eq!(role == Role::Read, at < function.reads);
    let mut strides = strides.unwrap_or(row_major);
    if role == Role::Discard {
        // Only the core's shape matters, and no product of its lengths may overflow.
        shape = &shape[shape.len().saturating_sub(core_rank)..];
        crate::tensor::measure(shape, DType::COMPLEX128, Packing::Packed)?;
        strides = &[0; crate::MAX_RANK][..shape.len()];
        dtype = function.dtype(instance, at, DType::INT64);
    }
    let is_plain = |dtype: DType| dtype.lanes() == 1 && dtype.bits().is_multiple_of(8);
    let suits = function.takes(instance, at, dtype)
        && is_plain(dtype)
        && is_plain(form.dtype)
        && (!form.holds_indices || form.dtype == DType::INT64);
    match shape.len().checked_sub(core_rank) {
        Some(rank) if suits && broadcast(&Plain, leading, &shape[..rank])? => {}
        _ => bail!(Shape, "'{name}' cannot be {dtype}{shape:?} in this call"),
    }
    if dtype != form.dtype {
        Conversion::new(dtype, form.dtype, Mode::Cast)?;
        Conversion::new(form.dtype, dtype, Mode::Cast)?;
    }
    let side = Side { data, offset: 0, dtype, packing: Packing::Packed, shape, strides };
    // A signed index needs a check only where it is narrowed.
    let is_checked =
        form.is_unsigned_index || form.holds_indices && role != Role::Read && dtype != form.dtype;
    let indices = is_checked.then_some((name, !form.is_unsigned_index));
    Ok(walk::Operand { side, role, seen: form.dtype, core_rank, indices, widened: None })
}

/// Whether an operand is written, and some of its elements get the sum of several calls or of none.
fn is_summed(operand: &walk::Operand<'_>, leading: &[usize]) -> bool {
    let Side { shape, strides, .. } = operand.side;
    let rank = shape.len() - operand.core_rank;
    operand.is_written()
        && !shape.contains(&0)
        && (leading.contains(&0) || is_broadcast(&shape[..rank], &strides[..rank], leading))
}
