//! The memory and the argument of each launch of a sweep.

use dlferry_kernel::launch::{AXES, Access, Core, EXCHANGE_BYTES, Kind, Place, Room, Schedule};
use dlferry_kernel::memory::Format;

use super::totals::Totals;
use super::{ALIGNED, ROOM_BYTES, Run, Sweep};
use crate::cuda::Grid;
use crate::error::Result;
use crate::op::gpu::plan::{Launch, MOST_BLOCKS, Plan, SHARED_BYTES, Step};

impl Sweep<'_> {
    /// It takes several launches if there are more axes than one can have, or if the rooms of all the workers
    /// would be too large at once.
    pub(super) fn launch(&self, plan: &mut Plan) -> Result<()> {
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
            (end <= SHARED_BYTES).then(|| {
                shared_bytes = end;
                start
            })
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
}
