//! How many workers a launch has, and how many threads each of them has.

use dlferry_kernel::launch::{
    AXES, Divisor, Holding, Kind, LARGEST_BLOCK, Liveness, Schedule, WARP,
};

use super::{ROOM_BYTES, Run, Sweep};
use crate::op::gpu::binding::SHARED_BYTES_FOR_ROOMS;

const BLOCK: usize = 256;
/// The threads that add to totals. They fill a large GPU, with about 1,024 on each multiprocessor.
const SUMMING_THREADS: usize = 1 << 17;
/// The fewest and the most calls that one worker's totals are for. With fewer, the totals would be about as
/// large as the gradient at its full size. With more, a total would outgrow its terms and lose accuracy.
const CALLS_FOR_TOTALS: (usize, usize) = (4, 4096);

/// How the calls of a launch are shared out. `parts` workers share the sum for each kept index.
pub(super) struct Crew {
    pub parts: usize,
    pub workers: usize,
    pub schedule: Schedule,
    pub threads: usize,
}

impl Sweep<'_> {
    /// Shares out the calls along `runs`. The bytes are those of one worker.
    pub(super) fn crew(&self, runs: &[Run], shared_bytes: usize, totals_bytes: usize) -> Crew {
        let interface = self.binding.interface;
        let count = |is_summed: bool| {
            runs.iter()
                .filter(|run| run.is_summed == is_summed)
                .map(|run| run.len)
                .product::<usize>()
        };
        let kept = count(false);
        let summed = count(true);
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
        // The stagers of a core take four values each at a time, but at least eight of them read side by side.
        // Their number must divide the block's.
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
}
