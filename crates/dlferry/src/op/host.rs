//! Runs a function over host memory that is given, results included.

#![allow(unsafe_code)]

use std::mem::MaybeUninit;

use arrayvec::ArrayVec;

use super::block::{Block, Cores};
use super::definition::{Definition, Function, Instance, Length, MAX_AXES, ScalarValue};
use super::forms::is_dense;
use super::workspace::Workspace;
use crate::DType;
use crate::engine::threads::Threads;
use crate::engine::walk::{MAX_OPERANDS, Role, is_large};
use crate::engine::{DefaultFloatMode, Level, SmallFloat};
use crate::error::Result;

/// Something for each of a function's tensors.
pub(crate) type PerTensor<T> = ArrayVec<T, MAX_OPERANDS>;

/// The most values that a small call widens, between all its tensors.
const MOST_WIDENED: usize = 2048;

/// Says whether long work should go on. Every thread calls it, between short runs of calls.
pub(crate) type Poll<'a> = &'a (dyn Fn() -> Result<()> + Sync);

/// Is given large work, and calls it with the threads that it may use. Python's launcher releases the
/// GIL around the call.
pub(crate) type Launcher<'a> = &'a dyn Fn(&mut (dyn FnMut(Threads<'_>, Poll<'_>) + Send));

/// One tensor of a call, on the host or on a GPU. Its size in bytes fits in an `isize`.
#[derive(Clone, Copy)]
pub(crate) struct Operand<'a> {
    pub data: *mut u8,
    pub dtype: DType,
    pub shape: &'a [usize],
    /// The product of the shape, unless the tensor is discarded.
    pub len: usize,
    /// `None` if the elements are in row-major order, with no gaps.
    pub strides: Option<&'a [isize]>,
    pub role: Role,
}

/// Writes every result, or fails. `operands` has `None` for an optional tensor that is absent.
///
/// # Safety
/// Each tensor must lie in one allocation, and a tensor that is read must be initialised. A tensor
/// that is written must be writable, and share no byte with itself or another, except as its role
/// allows. No other code may write any of the tensors, or read one that is written.
#[inline(always)]
pub(super) unsafe fn run(
    (definition, function): (&Definition, &Function),
    instance: &Instance,
    operands: &[Option<Operand<'_>>],
    scalars: &[ScalarValue],
    launcher: Launcher<'_>,
) -> Result<()> {
    let mut cores = PerTensor::new();
    let floats = dtype_of_floats(function, instance, operands);
    let Some(len) = as_one_block(function, (instance, floats), operands, &mut cores) else {
        // SAFETY: the walk needs of the memory just what this function does.
        return unsafe {
            super::job::run((definition, function), instance, operands, scalars, launcher)
        };
    };
    let level = Level::current()?;
    let _mode = DefaultFloatMode::enter();
    let run = {
        #[inline(always)]
        |tensors: &[Option<Cores<'_>>]| {
            let workspace = &mut Workspace::default();
            let block = Block {
                function,
                len,
                tensors,
                floats,
                scratch: &[],
                scalars,
                level,
                team: None,
                workspace,
                is_done: false,
            };
            // SAFETY: each tensor has `len` aligned cores, or one that is read and repeats. The caller
            // promises that the inputs are initialised, and that nothing else touches the results.
            // Cores that have been widened do not overlap, and the inputs among them have been filled.
            unsafe { block.run(instance) }
        }
    };
    if instance.dtype.and_then(SmallFloat::of_half).is_some() {
        // SAFETY: the caller vouches for the operands, and `cores` describes them.
        return unsafe { run_widened(operands, &mut cores, level, run) };
    }
    run(&cores)
}

/// The dtype in which the tensors that can be narrow are lent. A function is compiled for one format of
/// them all, so if they differ, the narrow ones are widened for it. So are single values of float16, since
/// the compiler does not find the processor's instructions for them.
#[inline(always)]
pub(super) fn dtype_of_floats(
    function: &Function,
    instance: &Instance,
    operands: &[Option<Operand<'_>>],
) -> DType {
    let narrow = match instance.dtype {
        Some(DType::BFLOAT16) if instance.takes_narrow => DType::BFLOAT16,
        Some(DType::FLOAT16) if instance.takes_narrow && !is_dense(instance.forms) => {
            DType::FLOAT16
        }
        _ => return DType::FLOAT32,
    };
    for (form, operand) in instance.forms.iter().zip(operands).take(function.tensors.len()) {
        if form.can_be_narrow
            && operand.is_some_and(|it| it.role != Role::Discard && it.dtype != narrow)
        {
            return DType::FLOAT32;
        }
    }
    narrow
}

/// Runs one block, whose tensors of 16-bit floats pass through a buffer of `f32` on the stack.
///
/// # Safety
/// The operands must be as [`run`] needs them, and `cores` come from [`as_one_block`]. Unless it
/// fails, `run` must set every core that is written.
#[inline(always)]
unsafe fn run_widened(
    operands: &[Option<Operand<'_>>],
    cores: &mut [Option<Cores<'_>>],
    level: Level,
    run: impl FnOnce(&[Option<Cores<'_>>]) -> Result<()>,
) -> Result<()> {
    let mut buffer = [MaybeUninit::<f32>::uninit(); MOST_WIDENED];
    let mut free = buffer.as_mut_ptr().cast::<u8>();
    let mut results = PerTensor::new();
    for (operand, cores) in operands.iter().zip(&mut *cores) {
        let (Some(operand), Some(cores)) = (operand, cores) else { continue };
        let Some(float) =
            SmallFloat::of_half(operand.dtype).filter(|_| operand.dtype != cores.dtype)
        else {
            continue;
        };
        let count = operand.len;
        cores.start = free;
        free = free.wrapping_add(count * size_of::<f32>());
        if cores.role != Role::Read {
            results.push((float, cores.start, operand.data, count));
        } else {
            // SAFETY: the input has `count` values, and `as_one_block` saw that the buffer has room.
            unsafe { float.widen(operand.data, cores.start, count, level) };
        }
    }
    run(cores)?;
    for &(float, wide, data, count) in &results {
        // SAFETY: the block has written all `count` values, and the result has room for them.
        unsafe { float.narrow(wide, data, count, level) };
    }
    Ok(())
}

/// Lists each tensor's cores and gives the number of calls, if the work is small and the function
/// can use every tensor as it lies, or once it is widened. For such work, planning a walk would cost
/// more than all the rest.
#[inline(always)]
fn as_one_block<'a>(
    function: &Function,
    (instance, floats): (&Instance, DType),
    operands: &[Option<Operand<'a>>],
    cores: &mut PerTensor<Option<Cores<'a>>>,
) -> Option<usize> {
    let operands =
        operands.get(..function.tensors.len()).filter(|_| function.scratch.is_empty())?;
    // A gradient that is not wanted may be absent.
    let mut results = function.outputs().iter().zip(&operands[function.reads..]);
    let (result, first) =
        results.find_map(|(result, operand)| Some((result, operand.as_ref()?)))?;
    let leading = result.leading(first.shape);
    let calls = if result.core.is_empty() { first.len } else { leading.iter().product() };
    let widened = instance.dtype.filter(|&dtype| SmallFloat::of_half(dtype).is_some());
    let mut room = MOST_WIDENED;
    let forms = &instance.forms[..operands.len()];
    for_each_unrolled(
        operands.len(),
        #[inline(always)]
        |at| {
            let form = &forms[at];
            let Some(Operand { data, dtype, shape, len, strides, role }) = operands[at] else {
                cores.push(form.is_optional.then_some(None)?);
                return Some(());
            };
            let (own, core) =
                shape.split_at(shape.len().checked_sub(function.tensors[at].core.len())?);
            let core_len: usize = core.iter().product();
            let is_written = at >= function.reads;
            let size = dtype.itemsize();
            let mut seen_size = size;
            let seen = form.lent_as(floats);
            if dtype != seen {
                (Some(dtype) == widened && seen == DType::FLOAT32).then_some(())?;
                room = room.checked_sub(len)?;
                seen_size = size_of::<f32>();
            }
            // A forward result has all the leading axes, so an input with as many cores has them too.
            let is_whole =
                core_len.checked_mul(calls)? == len && (!result.is_gradient() || own == leading);
            let step = match is_whole {
                true => core_len * seen_size,
                // One core that is read serves every call.
                false if len == core_len && !is_written && !function.is_elementwise() => 0,
                false => return None,
            };
            let is_usable = strides.is_none()
                && matches!(role, Role::Read | Role::Write)
                && size.is_power_of_two()
                && data.addr() & (size - 1) == 0;
            (is_usable && len > 0).then_some(())?;
            cores.push(Some(Cores {
                start: data,
                step: step as isize,
                shape: core,
                dtype: seen,
                held: dtype,
                role,
            }));
            Some(())
        },
    )?;
    let cores = cores[..operands.len()].iter().map(|cores| cores.map(|it| it.shape));
    (calls > 0 && !is_large(calls.saturating_mul(work_of_a_call(function, cores)))).then_some(calls)
}

/// Calls `step` with each number below `count`, until it gives `None`. The first few calls are written
/// out, so that all that an operator's definition says about those tensors is a constant in each.
#[inline(always)]
pub(super) fn for_each_unrolled(
    count: usize,
    mut step: impl FnMut(usize) -> Option<()>,
) -> Option<()> {
    if count > 0 {
        step(0)?;
    }
    if count > 1 {
        step(1)?;
    }
    if count > 2 {
        step(2)?;
    }
    if count > 3 { (3..count).try_for_each(step) } else { Some(()) }
}

/// Guesses the work of one call from the cores' shapes. The guess is the larger of visiting each value
/// once and a loop over all the named axes, as in a matrix product.
#[inline(always)]
pub(super) fn work_of_a_call<'a>(
    function: &Function,
    cores: impl Iterator<Item = Option<&'a [usize]>>,
) -> usize {
    if function.is_elementwise() {
        return function.tensors.len();
    }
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
                nested = nested.saturating_mul(len);
                seen |= 1 << name;
            }
        }
    }
    values.max(nested)
}
