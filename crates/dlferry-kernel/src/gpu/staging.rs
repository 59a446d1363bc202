//! Moves cores between tensors, shared memory and registers.
//!
//! Values are moved as *units*, by their size alone. One of 4 bytes is moved as an `f32`, which keeps an
//! integer's bits and converts a narrow float.

#![allow(unsafe_code)]

use super::group::Group;
use super::machine::{block_size, thread};
use super::worker::Worker;
use crate::launch::{Core, Place, Schedule};
use crate::memory::{Chunk, Format, Plane, Stored};

/// Runs `$body` with `$type` as the type that moves units of that size. If the size is a `const`
/// block, the branches for the other types are not even compiled.
macro_rules! with_unit {
    ($size:expr, $type:ident => $body:expr) => {
        with_unit!($size, $type, $body, 1 u8, 2 u16, 4 f32, _ f64)
    };
    ($size:expr, $type:ident, $body:expr, $($bytes:tt $unit:ty),*) => {
        match $size {$(
            $bytes => {
                type $type = $unit;
                $body
            }
        )*}
    };
}
pub(super) use with_unit;

/// Copies the first `count` units of a core.
///
/// # Safety
/// Both planes must hold that many values of `U`.
#[inline]
pub(super) unsafe fn copy<U: Stored>(from: Plane, to: Plane, count: usize) {
    for index in 0..count {
        // SAFETY: both planes hold the value.
        unsafe { U::write_at(to, index, U::read_at(from.alone(), index)) };
    }
}

/// Copies the pack at the start of a plane.
///
/// # Safety
/// Both planes must hold the pack.
#[inline]
pub(super) unsafe fn copy_pack<U: Stored<Loaded = <U as Stored>::Lanes>>(
    from: Plane,
    to: Plane,
    width: usize,
) {
    let chunk = Chunk { start: 0, width, vectors: Group::ALONE };
    // SAFETY: both planes hold the chunk.
    unsafe { U::store_lanes(to, chunk, U::load_lanes(from.alone(), chunk)) }
}

/// Copies an input's pack as it is stored, in units of that many bytes. If the plane's step is 0, one value
/// stands for all. Nothing is converted yet, so a thread can ask for all its inputs before it waits for any.
///
/// # Safety
/// The plane must hold the pack, or else one value. The target must have aligned room for the pack.
#[inline]
pub(super) unsafe fn fetch_pack(from: Plane, to: *mut u8, width: usize, unit: usize) -> Plane {
    let stored = Plane { format: Format::Native, ..from };
    // SAFETY: the plane holds what is read from it, and the target has room for the pack.
    with_unit!(unit, U => unsafe {
        if from.step == 0 {
            let chunk = Chunk { start: 0, width, vectors: Group::ALONE };
            U::store_lanes(Plane::of(to), chunk, U::splat(U::read_at(stored.alone(), 0)));
        } else {
            copy_pack::<U>(stored, Plane::of(to), width);
        }
    });
    Plane { format: from.format, ..Plane::of(to) }
}

/// Copies the cores that a block's workers have in one round, into their rooms or out of them. Neighbouring
/// threads take neighbouring values, so that the tensor is read and written in whole lines.
///
/// # Safety
/// The place and the room must each hold `units` values of `U` for every call. Barriers must part this from
/// the workers' own use of the rooms.
#[inline]
pub(super) unsafe fn stage<U: Stored>(
    schedule: &Schedule,
    round: usize,
    (core, place): (&Core, &Place),
    units: usize,
    is_written: bool,
) {
    /// How many values a thread asks for before it waits for the first.
    const BATCH: usize = 4;
    let stagers = 1_usize << schedule.stager_shift;
    let mut local = thread() >> schedule.stager_shift;
    while local < schedule.workers_in_block {
        let worker = Worker::new(schedule, local);
        local += block_size() >> schedule.stager_shift;
        let Some(call) = worker.call(schedule, round) else { continue };
        let tensor = worker.plane(place, size_of::<U>(), call);
        let room = Plane::of(worker.room(core.room));
        let (from, to) = if is_written { (room, tensor) } else { (tensor, room) };
        let mut first = thread() as usize & (stagers - 1);
        while first < units {
            // SAFETY: both planes hold each index that is less than `units`, and no other thread has it.
            unsafe {
                let mut values = [core::mem::zeroed::<U>(); BATCH];
                for (step, value) in values.iter_mut().enumerate() {
                    *value = U::read_at(from.alone(), (first + step * stagers).min(units - 1));
                }
                for (step, &value) in values.iter().enumerate() {
                    if first + step * stagers < units {
                        U::write_at(to, first + step * stagers, value);
                    }
                }
            }
            first += BATCH * stagers;
        }
    }
}

/// Zeroes the totals that a block keeps in shared memory, or in the end copies them to device memory.
///
/// # Safety
/// The place must have totals in both memories for each worker, whose pitch is a multiple of 4 bytes.
/// Barriers must part this from the workers' own use of the totals.
#[inline]
pub(super) unsafe fn clear_or_flush(schedule: &Schedule, place: &Place, is_flushed: bool) {
    let first = Worker::new(schedule, 0);
    let workers = (schedule.workers - first.global).min(schedule.workers_in_block as usize);
    let kept = first.totals(place, true).cast::<u32>();
    let flushed = first.totals(place, false).cast::<u32>();
    let mut index = thread() as usize;
    while index < workers * place.strides[0] as usize / size_of::<u32>() {
        // SAFETY: the totals of a block's workers lie side by side, and no other thread has this word.
        unsafe {
            match is_flushed {
                true => *flushed.add(index) = *kept.add(index),
                false => *kept.add(index) = 0,
            }
        }
        index += block_size() as usize;
    }
}
