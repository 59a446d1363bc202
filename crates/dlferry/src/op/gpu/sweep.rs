//! Plans the launches that make every call once.
//!
//! The gradient of a broadcast input is summed along some leading axes. Each worker then takes calls that
//! differ only along those axes, and adds to totals of its own. A transfer adds up the workers' totals in a
//! fixed order. Gradients that are summed along different axes each need a *sweep* of their own.

use dlferry_kernel::launch::{
    AXES, Access, Core, Divisor, EXCHANGE_BYTES, Holding, Kind, LARGEST_BLOCK, Liveness, Place,
    Room, Schedule, WARP,
};
use dlferry_kernel::memory::Format;

use super::array::Array;
use super::binding::{Binding, Bound, SHARED_BYTES_FOR_ROOMS};
use super::kernels::Kernel;
use super::plan::{Launch, MOST_BLOCKS, Plan, SHARED_BYTES, Step};
use super::transfer::Link;
use crate::DType;
use crate::cuda::Grid;
use crate::error::Result;
use crate::op::host::PerTensor;

const BLOCK: usize = 256;
/// The threads that add to totals. They fill a large GPU, with about 1,024 on each multiprocessor.
const SUMMING_THREADS: usize = 1 << 17;
/// The fewest and the most calls that one worker's totals are for. With fewer, the totals would be about as
/// large as the gradient at its full size. With more, a total would outgrow its terms and lose accuracy.
const CALLS_FOR_TOTALS: (usize, usize) = (4, 4096);
/// The most that the workers' rooms take in the workspace, unless one worker needs more. Totals have as much.
const ROOM_BYTES: usize = 256 << 20;
/// From so many single values on, a ragged end is worth a launch of its own, so that the rest go in packs.
const MANY_VALUES: usize = 1 << 16;

/// Some leading axes that follow each other in every tensor.
#[derive(Clone)]
struct Run {
    len: usize,
    is_summed: bool,
    /// In bytes, for each tensor.
    strides: PerTensor<isize>,
}

/// The calls of one launch, or of several if there are too many axes.
#[derive(Clone)]
pub(super) struct Sweep<'a> {
    binding: &'a Binding,
    kernel: &'static Kernel,
    /// The tensors that take part.
    tensors: PerTensor<Option<&'a Bound>>,
    /// The bytes from the start of each tensor to the first call's core.
    offsets: PerTensor<isize>,
    /// Innermost first. The summed ones stand together, before the others or after them.
    runs: Vec<Run>,
    /// The values in a pack, or 1.
    width: usize,
}

/// The totals that the workers keep for one place.
struct Totals {
    tensor: usize,
    dtype: DType,
    address: usize,
    pitch: usize,
    /// Their offset in shared memory, or 0.
    shared: usize,
}

/// How the calls of a launch are shared out. `parts` workers share the sum for each kept index.
struct Crew {
    parts: usize,
    workers: usize,
    schedule: Schedule,
    threads: usize,
}

impl<'a> Sweep<'a> {
    /// The sweep for the results that are summed along the axes of `summed`. The first also writes the
    /// results that are not summed.
    pub fn new(binding: &'a Binding, kernel: &'static Kernel, summed: u64, is_first: bool) -> Self {
        let takes_part =
            |it: &&Bound| !it.is_written || it.summed == summed || it.summed == 0 && is_first;
        let tensors: PerTensor<_> =
            binding.tensors.iter().map(|it| it.as_ref().filter(takes_part)).collect();
        let run = |(back, &len): (usize, &usize)| Run {
            len,
            is_summed: summed >> back & 1 == 1,
            strides: tensors
                .iter()
                .map(|it| it.map_or(0, |it| it.array.leading_axis(back).stride))
                .collect(),
        };
        let mut runs: Vec<_> =
            binding.leading.iter().enumerate().filter(|(_, len)| **len != 1).map(run).collect();
        let is_innermost_summed = runs.first().is_some_and(|run| run.is_summed);
        runs.sort_by_key(|run| run.is_summed != is_innermost_summed);
        runs.dedup_by(|outer, inner| {
            let mut strides = outer.strides.iter().zip(&inner.strides);
            let follows = outer.is_summed == inner.is_summed
                && strides.all(|(&outer, &own)| outer == own.wrapping_mul(inner.len as isize));
            inner.len *= if follows { outer.len } else { 1 };
            follows
        });
        Self {
            binding,
            kernel,
            offsets: tensors.iter().map(|_| 0).collect(),
            tensors,
            runs,
            width: 1,
        }
    }

    /// Plans the sweep, with the kernel for packs as far as the tensors allow. Its generic ones have `format`.
    pub fn plan(
        mut self,
        packs: Option<&'static Kernel>,
        format: Format,
        plan: &mut Plan,
    ) -> Result<()> {
        let Some(packs) = packs else { return self.launch(plan) };
        let width = packs.interface.pack_width(format);
        if !self.holds_packs(width, format) {
            return self.launch(plan);
        }
        if packs.interface.kind == Kind::Values {
            let Run { len, is_summed, .. } = self.runs[0];
            if len % width != 0 {
                if self.runs.len() > 1 || is_summed || len < MANY_VALUES {
                    return self.launch(plan);
                }
                let mut end = self.clone();
                end.runs[0].len = len % width;
                end.offsets = end.runs[0]
                    .strides
                    .iter()
                    .map(|stride| stride * (len - len % width) as isize)
                    .collect();
                end.launch(plan)?;
            }
            self.runs[0].len /= width;
            self.runs[0].strides.iter_mut().for_each(|stride| *stride *= width as isize);
        }
        Self { kernel: packs, width, ..self }.launch(plan)
    }

    /// Whether every tensor that the kernel would move in packs has them, aligned.
    fn holds_packs(&self, width: usize, format: Format) -> bool {
        let interface = self.binding.interface;
        let holds = |at: usize, tensor: usize, bound: &Bound| {
            let parameter = interface.parameters[at];
            let unit = parameter.stored_unit(format);
            let bytes = (width * unit).min(16);
            let array = &bound.array;
            let is_aligned = |runs: &[Run]| {
                array.address.is_multiple_of(bytes)
                    && runs.iter().all(|run| run.strides[tensor] % bytes as isize == 0)
            };
            bound.summed != 0
                || array.dtype.itemsize() == unit
                    && match (interface.kind, &self.runs[..]) {
                        (Kind::Values, [first, rest @ ..]) => match first.strides[tensor] {
                            0 => !bound.is_written,
                            stride => stride == unit as isize && is_aligned(rest),
                        },
                        (_, runs) => array.core_step(unit) == Some(1) && is_aligned(runs),
                    }
        };
        let mut parameters =
            self.binding.parameters.iter().enumerate().filter(|(at, _)| interface.is_in_packs(*at));
        (interface.kind == Kind::Rows || !self.runs.is_empty())
            && parameters.all(|(at, lodged)| {
                let mut tensors = lodged.tensors.iter().flatten();
                (interface.kind == Kind::Values || lodged.len % width == 0)
                    && tensors.all(|&tensor| {
                        self.tensors[tensor].is_none_or(|bound| holds(at, tensor, bound))
                    })
            })
    }

    /// Whether each call of the schedule stands for a pack of calls.
    fn is_of_packs(&self) -> bool {
        self.width > 1 && self.binding.interface.kind == Kind::Values
    }

    fn launch(&self, plan: &mut Plan) -> Result<()> {
        let (runs, outer) = self.runs.split_at(self.runs.len().min(AXES));
        let repeats: usize = outer.iter().map(|run| run.len).product();
        let mut totals = self.totals();
        let room_bytes = |is_shared: bool| {
            let rooms =
                self.binding.parameters.iter().filter(|it| it.is_in_shared_memory == is_shared);
            rooms.fold(0_usize, |bytes, it| bytes.saturating_add(it.pitch))
        };
        let most_at_once =
            ROOM_BYTES.checked_div(room_bytes(false)).map_or(MOST_BLOCKS, |most| most.max(1));
        let totals_bytes = totals.iter().fold(0_usize, |bytes, it| bytes.saturating_add(it.pitch));
        let crew = self.crew(runs, room_bytes(true), totals_bytes);
        let in_block = crew.schedule.workers_in_block as usize;
        let at_once = crew.workers.min(most_at_once);

        let mut shared_bytes = EXCHANGE_BYTES;
        let mut share = |bytes: usize| {
            let start = shared_bytes.next_multiple_of(align_of::<u128>());
            let end = start.saturating_add(bytes);
            (end <= SHARED_BYTES).then(|| (shared_bytes = end, start).1)
        };
        let mut cores = Vec::with_capacity(self.binding.parameters.len());
        for lodged in &self.binding.parameters {
            let pitch = lodged.pitch;
            let shared = lodged.is_in_shared_memory.then(|| share(pitch * in_block)).flatten();
            let room = match shared {
                _ if pitch == 0 => Room::NONE,
                Some(start) => Room { start, pitch, is_shared: true },
                None => Room {
                    start: plan.reserve(pitch.saturating_mul(at_once))?,
                    pitch,
                    is_shared: false,
                },
            };
            cores.push(Core {
                len: lodged.len,
                shape: lodged.shape,
                room,
                is_present: lodged.is_present,
            });
        }
        for totals in &mut totals {
            let bytes = totals.pitch.saturating_mul(crew.workers).saturating_mul(repeats);
            totals.address = plan.reserve(bytes)?;
            let can_share = self.binding.interface.kind != Kind::Sequential;
            totals.shared = can_share
                .then(|| share(totals.pitch.saturating_mul(in_block)))
                .flatten()
                .unwrap_or(0);
            if totals.shared == 0 {
                plan.zero(totals.address, bytes);
            }
        }

        for repeat in 0..repeats {
            let mut offsets = self.offsets.clone();
            let mut rest = repeat;
            for run in outer {
                offsets
                    .iter_mut()
                    .zip(&run.strides)
                    .for_each(|(offset, stride)| *offset += stride * (rest % run.len) as isize);
                rest /= run.len;
            }
            for first_worker in (0..crew.workers).step_by(at_once) {
                let workers = crew.workers.min(first_worker + at_once);
                let blocks = (workers - first_worker).div_ceil(in_block) as u32;
                plan.steps.push(Step::Launch(Box::new(Launch {
                    kernel: self.kernel,
                    schedule: Schedule { first_worker, workers, ..crew.schedule },
                    cores: cores.clone(),
                    places: self.places(runs, &offsets, &totals, repeat * crew.workers),
                    grid: Grid {
                        blocks,
                        threads: crew.threads as u32,
                        shared_bytes: shared_bytes as u32,
                    },
                })));
            }
        }
        totals.iter().try_for_each(|totals| self.add_up(totals, &crew, plan))
    }

    /// The totals that the sweep needs, which have no memory yet.
    fn totals(&self) -> Vec<Totals> {
        let mut all = Vec::new();
        for (lodged, parameter) in
            self.binding.parameters.iter().zip(&self.binding.interface.parameters)
        {
            let is_summed =
                |&&tensor: &&usize| self.tensors[tensor].is_some_and(|it| it.summed != 0);
            for &tensor in lodged.tensors.iter().flatten().filter(is_summed) {
                let is_double =
                    parameter.unit == size_of::<f64>() || parameter.holding == Holding::Accumulator;
                let dtype = if is_double { DType::FLOAT64 } else { DType::FLOAT32 };
                let values =
                    if self.is_of_packs() { self.width } else { lodged.len * parameter.units };
                all.push(Totals {
                    tensor,
                    dtype,
                    address: 0,
                    pitch: values * dtype.itemsize(),
                    shared: 0,
                });
            }
        }
        all
    }

    /// Shares out the calls along `runs`. The bytes are those of one worker.
    fn crew(&self, runs: &[Run], shared_bytes: usize, totals_bytes: usize) -> Crew {
        let interface = self.binding.interface;
        let count = |is_summed: bool| {
            runs.iter()
                .filter(|run| run.is_summed == is_summed)
                .map(|run| run.len)
                .product::<usize>()
        };
        let (kept, summed) = (count(false), count(true));
        let calls = kept * summed;
        let longest = |holding: Holding| {
            let parameters = self.binding.parameters.iter().zip(&interface.parameters);
            let held = parameters.filter(|(lodged, it)| {
                it.holding == holding && (holding == Holding::Row || lodged.pitch > 0)
            });
            held.map(|(lodged, it)| lodged.len * it.units).max().unwrap_or(0)
        };
        // A row is fastest with one thread for every two packs.
        let group = match interface.kind {
            Kind::Rows => {
                longest(Holding::Row).div_ceil(if self.width == 1 { 8 } else { 2 * self.width })
            }
            _ => 1,
        };
        let group = group.clamp(1, LARGEST_BLOCK as usize).next_power_of_two();

        let (parts, workers) = if self.runs.iter().any(|run| run.is_summed) {
            let (fewest, most) = CALLS_FOR_TOTALS;
            let affordable = ROOM_BYTES / totals_bytes.max(1) / kept;
            let wanted = (SUMMING_THREADS / group / kept).min(summed / fewest).max(summed / most);
            let parts = 1 << wanted.min(affordable).max(1).ilog2();
            (parts, parts * kept)
        } else {
            (1, calls)
        };
        let (in_segment, calls_in_segment) = match runs.first() {
            Some(run) if run.is_summed => (parts, summed),
            _ if workers == calls => (1, 1),
            _ => (workers, calls),
        };

        let (in_block, threads) = match interface.kind {
            _ if group > WARP as usize => (1, group),
            Kind::Sequential if shared_bytes > 0 => {
                ((SHARED_BYTES_FOR_ROOMS / shared_bytes).clamp(1, BLOCK).min(workers), BLOCK)
            }
            _ => {
                let threads = (workers * group).next_multiple_of(WARP as usize).min(BLOCK);
                (threads / group, threads)
            }
        };
        let mut axes = [Divisor::ONE; AXES - 1];
        for (axis, run) in axes.iter_mut().zip(&runs[..runs.len().saturating_sub(1)]) {
            *axis = Divisor::new(run.len);
        }
        // The stagers of a core take four values each at a time, and a few cores get all the block's threads.
        let stagers = longest(Holding::Borrowed).div_ceil(4).next_power_of_two();
        let stagers = stagers
            .max(longest(Holding::Borrowed).min(8).next_power_of_two())
            .min(1 << threads.trailing_zeros());
        let schedule = Schedule {
            fingerprint: interface.fingerprint,
            liveness: Liveness::ALWAYS,
            first_worker: 0,
            workers,
            rounds: calls_in_segment.div_ceil(in_segment),
            calls_in_segment,
            workers_in_segment: Divisor::new(in_segment),
            axes,
            rank: runs.len() as u32,
            group_shift: group.ilog2(),
            workers_in_block: in_block as u32,
            stager_shift: stagers.ilog2(),
        };
        Crew { parts, workers, schedule, threads }
    }

    /// All the places of one launch. `earlier` workers of other launches have their totals before these.
    fn places(
        &self,
        runs: &[Run],
        offsets: &[isize],
        totals: &[Totals],
        earlier: usize,
    ) -> Vec<Place> {
        let interface = self.binding.interface;
        let absent = Place {
            start: ALIGNED,
            strides: [0; _],
            step: 1,
            shared_totals: 0,
            format: Format::Native,
            access: Access::Absent,
        };
        let mut places = Vec::with_capacity(interface.count * interface.places);
        for (at, lodged) in self.binding.parameters.iter().enumerate() {
            let parameter = interface.parameters[at];
            for (number, tensor) in lodged.tensors[..interface.places].iter().enumerate() {
                let Some((tensor, bound)) =
                    tensor.and_then(|tensor| Some((tensor, self.tensors[tensor]?)))
                else {
                    // This input is a result's gradient, which a backward function is differentiated by. The
                    // function is linear in it, so any value would do. It is 1, as the function may skip a 0.
                    let is_ones = number == 0 && lodged.is_present && !parameter.is_written;
                    places.push(if is_ones {
                        Place { step: 0, access: Access::Ones, ..absent }
                    } else {
                        absent
                    });
                    continue;
                };
                let mut place = absent;
                if let Some(totals) = totals.iter().find(|it| it.tensor == tensor) {
                    place.access = Access::Totals;
                    // A function that sees floats of 16 bits has totals of `f32` too.
                    if parameter.unit == size_of::<u16>() {
                        place.format = bound.array.format(size_of::<f32>());
                    }
                    place.start = totals.address + earlier * totals.pitch;
                    place.strides[0] = totals.pitch as isize;
                    place.shared_totals = totals.shared as u32;
                } else {
                    let array = &bound.array;
                    place.access = Access::Strided;
                    place.format = array.format(parameter.unit);
                    place.step = array
                        .core_step(parameter.unit)
                        .expect("an array that has no one step is copied");
                    if array.len() > 0 {
                        place.start = array.address.wrapping_add_signed(offsets[tensor]);
                        place
                            .strides
                            .iter_mut()
                            .zip(runs)
                            .for_each(|(own, run)| *own = run.strides[tensor]);
                    }
                    if self.is_of_packs() && place.strides[0] == 0 {
                        place.step = 0;
                    }
                }
                places.push(place);
            }
        }
        places
    }

    /// Sums the workers' totals into their tensor.
    fn add_up(&self, totals: &Totals, crew: &Crew, plan: &mut Plan) -> Result<()> {
        let Some(Bound { array, .. }) = self.tensors[totals.tensor] else { return Ok(()) };
        let mut summed = Vec::new();
        let mut kept = Vec::new();
        // The totals are row-major, so each axis steps over all those that are listed before it.
        let mut from = totals.dtype.itemsize() as isize;
        let mut list = |len: usize, to: Option<isize>| {
            if to.is_some() { &mut kept } else { &mut summed }.push(Link {
                len,
                from,
                to: to.unwrap_or(0),
            });
            from *= len as isize;
        };
        array.core().iter().rev().for_each(|axis| list(axis.len, Some(axis.stride)));
        let stride = |run: &Run| (!run.is_summed).then(|| run.strides[totals.tensor]);
        if self.is_of_packs() {
            list(self.width, stride(&self.runs[0]).map(|stride| stride / self.width as isize));
        }
        let (runs, outer) = self.runs.split_at(self.runs.len().min(AXES));
        if runs[0].is_summed {
            list(crew.parts, None);
        }
        runs.iter().filter(|run| !run.is_summed).for_each(|run| list(run.len, stride(run)));
        if !runs[0].is_summed {
            list(crew.parts, None);
        }
        outer.iter().for_each(|run| list(run.len, stride(run)));
        plan.sum((totals.address, totals.dtype), (array.address, array.dtype), summed, kept)
    }
}

/// An address for a core that has no values. A slice needs one that is aligned and is not null.
const ALIGNED: usize = 256;

/// Zeroes a gradient that is the sum over no calls.
pub(super) fn sum_of_nothing(array: &Array, plan: &mut Plan) -> Result<()> {
    let kept =
        array.axes.iter().map(|axis| Link { len: axis.len, from: 0, to: axis.stride }).collect();
    plan.sum(
        (ALIGNED, DType::FLOAT32),
        (array.address, array.dtype),
        vec![Link { len: 0, from: 0, to: 0 }],
        kept,
    )
}
