//! The argument of an operator's kernel. Every part is whole words, so the host can write it as a list.

use super::{Divisor, Liveness, ValueType};
use crate::memory::Format;

/// The most leading axes in one launch, once neighbours have been joined.
pub const AXES: usize = 4;
/// The most axes of a view.
pub const MOST_VIEW_AXES: usize = 4;
/// What every driver allows.
pub const MOST_ARGUMENT_BYTES: usize = 4096;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Arguments<const SCALARS: usize, const PARAMETERS: usize, const PLACES: usize> {
    pub schedule: Schedule,
    pub scalars: [Scalar; SCALARS],
    pub cores: [Core; PARAMETERS],
    pub places: [[Place; PLACES]; PARAMETERS],
}

/// Which threads make which calls.
///
/// A *worker* is a group of threads, or one thread. The calls are numbered in row-major order, and are
/// cut into equal *segments*, each with its own workers. Those take the segment's calls in turn, one each
/// in every *round*. In a kernel for packs of single values, a call here stands for a pack of them.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Schedule {
    /// That of the [`Interface`](super::Interface) which the host has followed.
    pub fingerprint: u64,
    pub liveness: Liveness,
    /// This launch has the workers from the first of these numbers up to the second.
    pub first_worker: usize,
    pub workers: usize,
    /// Only a kernel that can add to totals reads this, or has more than one segment. Any other makes one round.
    pub rounds: usize,
    pub calls_in_segment: usize,
    pub workers_in_segment: Divisor,
    /// The lengths of the leading axes, innermost first. Nothing is divided by the outermost.
    pub axes: [Divisor; AXES - 1],
    pub rank: u32,
    /// The logarithm of a worker's threads. A worker of more than a warp is a whole block.
    pub group_shift: u32,
    /// A block can have more threads than its workers need. The others only help to stage cores.
    pub workers_in_block: u32,
    /// The logarithm of the threads that stage one core together.
    pub stager_shift: u32,
}

impl Schedule {
    /// The schedule in which each worker makes the call that has its number, as constants for the compiler.
    #[inline(always)]
    pub const fn with_one_round(self) -> Self {
        Self { rounds: 1, calls_in_segment: 1, workers_in_segment: Divisor::ONE, ..self }
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Scalar {
    /// The bits of an `f64` or an `i64`, or else the address of a value that is on the device.
    pub word: u64,
    /// The type of the value on the device.
    pub stored: ValueType,
    pub is_on_device: bool,
    pub is_absent: bool,
}

/// What all the places of one parameter have in common.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Core {
    /// The number of elements.
    pub len: usize,
    /// The first axes, which a view has.
    pub shape: [usize; MOST_VIEW_AXES],
    /// Where a worker stages a borrowed core, or puts numbers together.
    pub room: Room,
    pub is_present: bool,
}

/// Memory that each worker of a launch has for itself.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Room {
    /// The address of the first worker's, or its offset in a block's shared memory. It is 0 if there is
    /// no room.
    pub start: usize,
    /// The bytes from one worker's to the next.
    pub pitch: usize,
    pub is_shared: bool,
}

impl Room {
    pub const NONE: Self = Self { start: 0, pitch: 0, is_shared: false };
}

/// Where the cores of one tensor are.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Place {
    pub start: usize,
    /// The bytes that each leading axis steps by, innermost first. For totals, the first is the bytes from
    /// one worker's to the next.
    pub strides: [isize; AXES],
    /// From one unit of a core to the next, counted in units.
    pub step: isize,
    /// Where the block keeps its workers' totals in shared memory until it ends, or else 0.
    pub shared_totals: u32,
    pub format: Format,
    pub access: Access,
}

#[derive(Clone, Copy, PartialEq)]
#[repr(u8)]
pub enum Access {
    /// The values are read as zeros, and what is written is dropped.
    Absent,
    /// The values are read as ones.
    Ones,
    /// Each call has the core that the strides lead to.
    Strided,
    /// Each worker adds to totals of its own, which start as zeros.
    Totals,
}
