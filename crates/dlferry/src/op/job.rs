//! Runs one function over memory that is given, results included.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use dlferry_kernel::row::Team;

use super::block::{Block, Cores};
use super::definition::{Definition, Function, Instance, ScalarValue};
use super::forms::is_dense;
use super::host::{self, Launcher, Operand, PerTensor, Poll};
use super::shapes::{Lengths, Plain, Shapes, broadcast};
use super::team;
use super::workspace::Workspace;
use crate::engine::threads::{OwnPool, Threads};
use crate::engine::walk::{self, MAX_OPERANDS, Order, Role, Walk, is_large};
use crate::engine::{Conversion, Level, Mode, Side};
use crate::error::{Result, bail};
use crate::layout::is_broadcast;
use crate::{DType, Packing};

/// The dtypes in which a result that is broadcast can be added up.
const SUMMED: [DType; 4] = [DType::FLOAT16, DType::BFLOAT16, DType::FLOAT32, DType::FLOAT64];

/// How many values the calls handle between two polls.
const POLLED_WORK: usize = 64 << 10;
/// A run of calls that takes less time was thought to be more work than it is.
const BRIEF_RUN: Duration = Duration::from_micros(4);
/// Most functions have so few tensors, and a walk is cheaper the fewer it has room for.
const FEW_OPERANDS: usize = 8;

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
    (definition, function): (&Definition, &Function),
    instance: &Instance,
    given: &[Option<Operand<'_>>],
    scalars: &[ScalarValue],
    launcher: Launcher<'_>,
) -> Result<()> {
    let mut row_major_strides = PerTensor::new();
    for shape in given.iter().map(|operand| operand.map_or(&[][..], |it| it.shape)) {
        row_major_strides.push(Lengths::new());
        let strides = row_major_strides.last_mut().expect("one was just added");
        strides.extend(shape.iter().map(|_| 0));
        crate::layout::row_major(shape, strides);
    }
    let mut floats = host::dtype_of_floats(function, instance, given);
    let mut leading = Lengths::new();
    let mut operands = PerTensor::new();
    // The place of each of the function's tensors among the operands, unless it is absent.
    let mut places = PerTensor::new();
    for (at, (operand, strides)) in given.iter().zip(&row_major_strides).enumerate() {
        let is_optional = instance.forms[at].is_optional;
        match operand.filter(|operand| !is_optional || operand.role != Role::Discard) {
            Some(operand) => {
                places.push(Some(operands.len()));
                operands.push(describe(
                    function,
                    (instance, floats),
                    at,
                    operand,
                    strides,
                    &mut leading,
                )?);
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
    let mut has_sums = false;
    for (tensor, place) in function.tensors.iter().zip(&places) {
        let Some(operand) = place.map(|at| &operands[at]).filter(|it| is_summed(it, &leading))
        else {
            continue;
        };
        let dtype = operand.side.dtype;
        if !(SUMMED.contains(&operand.seen) && SUMMED.contains(&dtype)) {
            bail!(DType, "'{}' is broadcast, and {dtype} cannot be summed", tensor.name);
        }
        has_sums = true;
    }
    // A single value is added up only after it has been written, and must not be rounded before that.
    if has_sums && is_dense(instance.forms) {
        floats = DType::FLOAT32;
        for (form, place) in instance.forms.iter().zip(&places) {
            place.inspect(|&at| operands[at].seen = form.lent_as(floats));
        }
    }
    let cores = places.iter().map(|place| place.map(|at| operands[at].core()));
    let work_of_a_call = host::work_of_a_call(function, cores.clone()).max(1);
    let work = calls.saturating_mul(work_of_a_call);
    let level = Level::current()?;
    let job = Job {
        function,
        instance,
        places: &places,
        floats,
        scratch: scratch_shapes(definition, function, given, scalars)?,
        scalars,
        level,
        work_of_a_call,
        longest_run: AtomicUsize::new(POLLED_WORK.div_ceil(work_of_a_call)),
        workspaces: Mutex::default(),
    };
    let lens = cores.map(|core| core.map_or(0, |core| core.iter().product()));
    let is_plain = function.wires.is_empty() && function.scratch.is_empty();
    let suits_a_team =
        is_plain && !has_sums && team::is_worthwhile(function.instances[0].forms.iter().zip(lens));

    let walk = Walk { shape: &leading, operands: &operands, order: Order::Runs, level };
    let mut outcome = None;
    let mut run = |threads: Threads<'_>, poll: Poll<'_>| {
        let team = Crew((suits_a_team && calls < threads.most).then_some(threads));
        let threads = if team.0.is_some() { Threads { most: 1, ..threads } } else { threads };
        // SAFETY: the caller vouches for the memory, `describe` checked the shapes and the casts,
        // and a job keeps to the roles.
        outcome = Some(unsafe {
            match operands.len() {
                ..=FEW_OPERANDS => {
                    walk.run_operator::<FEW_OPERANDS>(work, threads, &|block, operands| {
                        job.run(block, operands, &team, poll)
                    })
                }
                _ => walk.run_operator::<MAX_OPERANDS>(work, threads, &|block, operands| {
                    job.run(block, operands, &team, poll)
                }),
            }
        });
    };
    if is_large(work) {
        launcher(&mut run)
    } else {
        run(Threads { pool: &OwnPool, most: 1 }, &|| Ok(()))
    }
    outcome.expect("a launcher calls its work")
}

/// The threads that share each call, if there are fewer calls than threads.
struct Crew<'a>(Option<Threads<'a>>);

// SAFETY: it has threads only where the walk is given one, and so runs its kernel on the caller's.
unsafe impl Sync for Crew<'_> {}

/// What all the blocks of one run have in common.
struct Job<'a> {
    function: &'a Function,
    instance: &'a Instance,
    /// The place of each of the function's tensors among the operands, unless it is absent.
    places: &'a [Option<usize>],
    /// The dtype of all the tensors that can be narrow.
    floats: DType,
    scratch: Vec<Vec<usize>>,
    scalars: &'a [ScalarValue],
    level: Level,
    work_of_a_call: usize,
    /// The most calls between two polls.
    longest_run: AtomicUsize,
    /// Those that no thread is using.
    workspaces: Mutex<Vec<Workspace>>,
}

impl Job<'_> {
    /// Makes the calls of one of a walk's blocks.
    ///
    /// # Safety
    /// The block and the operands must be what the walk of this job gives its kernel.
    unsafe fn run<const N: usize>(
        &self,
        block: &walk::Block<N>,
        operands: &[walk::Operand<'_>],
        crew: &Crew<'_>,
        poll: Poll<'_>,
    ) -> Result<()> {
        let Self { function, instance, scalars, level, .. } = *self;
        let workspaces = || self.workspaces.lock().unwrap_or_else(PoisonError::into_inner);
        let needs_workspace = !(function.scratch.is_empty() && function.wires.is_empty());
        let mut workspace =
            needs_workspace.then(|| workspaces().pop()).flatten().unwrap_or_default();
        let run = |len,
                   tensors: &[Option<Cores<'_>>],
                   team: Option<&dyn Team>,
                   workspace: &mut Workspace| {
            let scratch = &self.scratch;
            let block = Block {
                function,
                len,
                tensors,
                floats: self.floats,
                scratch,
                scalars,
                level,
                team: team.as_ref(),
                workspace,
                is_done: false,
            };
            // SAFETY: a walk gives its kernel aligned cores in each row, of which the written ones are
            // the kernel's alone, and every operand has one place. In a team, each thread has its own
            // results apart from the rows.
            unsafe { block.run(instance) }
        };
        let [rows, len] = block.shape();
        for row in 0..rows {
            let mut first = 0;
            while first < len {
                let longest = self.longest_run.load(Ordering::Relaxed);
                let calls = if crew.0.is_some() { 1 } else { longest.min(len - first) };
                if is_poll_due(
                    calls.saturating_mul(POLLED_WORK.div_ceil(longest).min(self.work_of_a_call)),
                ) {
                    poll()?;
                }
                let mut tensors = PerTensor::new();
                for (tensor, place) in self.places.iter().enumerate() {
                    let is_read = tensor < function.reads;
                    tensors.push(
                        place.map(|at| cores(&operands[at], is_read, block.cores(at, row), first)),
                    );
                }
                first += calls;
                // A call may touch only a little of a large core, as a lookup in a table does.
                let start = (first < len).then(Instant::now);
                match crew.0 {
                    None => run(calls, &tensors, None, &mut workspace)?,
                    Some(threads) => team::share(
                        threads,
                        function.instances[0].forms,
                        &tensors,
                        |tensors, team| run(1, tensors, Some(team), &mut Workspace::default()),
                    )?,
                }
                if start.is_some_and(|start| start.elapsed() < BRIEF_RUN) {
                    self.longest_run.store(POLLED_WORK.min(2 * longest), Ordering::Relaxed);
                }
            }
        }
        if needs_workspace {
            workspaces().push(workspace);
        }
        Ok(())
    }
}

/// An operand's cores from the call `first` on, given where those of a row start and their step.
#[inline(always)]
fn cores<'a>(
    operand: &walk::Operand<'a>,
    is_read: bool,
    (start, step): (*mut u8, isize),
    first: usize,
) -> Cores<'a> {
    let role = match operand.role {
        // A walk discards an input that has no elements.
        _ if is_read => Role::Read,
        Role::Sum | Role::Discard if !operand.can_add => Role::Write,
        role => role,
    };
    let start = start.wrapping_offset(step * first as isize);
    Cores {
        start,
        step,
        shape: operand.core(),
        dtype: operand.seen,
        held: operand.side.dtype,
        role,
    }
}

/// The shape of each core of a function's scratch.
fn scratch_shapes(
    definition: &Definition,
    function: &Function,
    operands: &[Option<Operand<'_>>],
    scalars: &[ScalarValue],
) -> Result<Vec<Vec<usize>>> {
    let given: &PerTensor<_> = &operands.iter().map(|it| it.map(|it| it.shape)).collect();
    let scalar = &|index: usize| Ok(scalars[index].integer() as usize);
    let shapes = Shapes { definition, function, arithmetic: &Plain, given, scalar };
    let shape_of = |parameter| {
        let mut shape = Lengths::new();
        shapes.append_core(parameter, &mut shape).map(|()| shape.to_vec())
    };
    function.scratch.iter().map(shape_of).collect()
}

/// Describes the function's tensor `at` to the engine, if the engine can take it, and broadcasts
/// `leading` with its leading axes.
#[inline]
fn describe<'a>(
    function: &'a Function,
    (instance, floats): (&Instance, DType),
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
    let seen = form.lent_as(floats);
    if dtype != seen {
        Conversion::new(dtype, seen, Mode::Cast)?;
        Conversion::new(seen, dtype, Mode::Cast)?;
    }
    let side = Side { data, offset: 0, dtype, packing: Packing::Packed, shape, strides };
    Ok(walk::Operand { side, role, seen, core_rank, can_add: form.can_add(), widened: None })
}

/// Whether an operand is written, and some of its elements get the sum of several calls or of none.
fn is_summed(operand: &walk::Operand<'_>, leading: &[usize]) -> bool {
    let Side { shape, strides, .. } = operand.side;
    let rank = shape.len() - operand.core_rank;
    operand.is_written()
        && !shape.contains(&0)
        && (leading.contains(&0) || is_broadcast(&shape[..rank], &strides[..rank], leading))
}
