//! Which calls a worker makes, and where their cores are. Nothing here touches memory.

use super::machine::{block, shared};
use crate::launch::{AXES, Access, Place, Room, Schedule};
use crate::memory::{Content, Format, Plane};

/// One of a block's workers.
#[derive(Clone, Copy)]
pub(super) struct Worker {
    /// Its number in the block, in the launch, and among the workers of all the launches.
    local: usize,
    in_launch: usize,
    pub global: usize,
    /// Whether the launch has such a worker.
    pub exists: bool,
}

/// The index of a call along each leading axis, innermost first.
#[derive(Clone, Copy)]
pub(super) struct Call {
    indices: [usize; AXES],
    has_one_axis: bool,
}

impl Worker {
    #[inline]
    pub fn new(schedule: &Schedule, local: u32) -> Self {
        let in_launch = block() as usize * schedule.workers_in_block as usize + local as usize;
        let global = schedule.first_worker + in_launch;
        let exists = (local < schedule.workers_in_block) & (global < schedule.workers);
        Self { local: local as usize, in_launch, global, exists }
    }

    /// The call that this worker makes in a round, if any is left for it.
    #[inline]
    pub fn call(self, schedule: &Schedule, round: usize) -> Option<Call> {
        let (segment, turn) = schedule.workers_in_segment.divide(self.global);
        let within = round * schedule.workers_in_segment.len + turn;
        if !self.exists | (within >= schedule.calls_in_segment) {
            return None;
        }
        let mut indices = [0; AXES];
        indices[0] = segment * schedule.calls_in_segment + within;
        for axis in 0..AXES - 1 {
            if axis + 1 >= schedule.rank as usize {
                break;
            }
            (indices[axis + 1], indices[axis]) = schedule.axes[axis].divide(indices[axis]);
        }
        Some(Call { indices, has_one_axis: schedule.rank <= 1 })
    }

    /// This worker's part of a room.
    #[inline]
    pub fn room(self, room: Room) -> *mut u8 {
        match room.is_shared {
            true => shared().wrapping_add(room.start + self.local * room.pitch),
            false => (room.start + self.in_launch * room.pitch) as *mut u8,
        }
    }

    /// This worker's totals, in device memory or else where its block keeps them.
    #[inline]
    pub fn totals(self, place: &Place, is_shared: bool) -> *mut u8 {
        let start = if is_shared { place.shared_totals as usize } else { place.start };
        Self { in_launch: self.global, ..self }.room(Room {
            start,
            pitch: place.strides[0] as usize,
            is_shared,
        })
    }

    /// The core that a place has for one of this worker's calls.
    #[inline]
    pub fn plane(self, place: &Place, unit: usize, call: Call) -> Plane {
        static ONES: (f32, f64) = (1.0, 1.0);
        let mut offset = call.indices[0] as isize * place.strides[0];
        if !call.has_one_axis {
            for axis in 1..AXES {
                offset += call.indices[axis] as isize * place.strides[axis];
            }
        }
        let one = match unit == size_of::<f32>() {
            true => (&raw const ONES.0).cast::<u8>(),
            false => (&raw const ONES.1).cast(),
        };
        let (start, content) = match place.access {
            Access::Strided => {
                (place.start.wrapping_add_signed(offset) as *mut u8, Content::Values)
            }
            Access::Totals => (self.totals(place, place.shared_totals != 0), Content::Totals),
            Access::Ones => (one.cast_mut(), Content::Values),
            Access::Absent => (place.start as *mut u8, Content::Absent),
        };
        let format = if unit <= size_of::<f32>() { place.format } else { Format::Native };
        Plane { start, format, content, step: place.step }
    }
}
