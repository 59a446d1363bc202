//! The one loop of every operator's kernel.
//!
//! All that follows from the function's types is a constant here, so each kernel keeps only the parts
//! that it needs. An index into the argument must always become a constant too, or else the whole
//! argument would be copied to local memory.

#![allow(unsafe_code)]

use core::mem::MaybeUninit;

use super::failure::expect;
use super::group::Group;
use super::machine::{barrier, leave_out, thread};
use super::passes::Work;
use super::staging::{clear_or_flush, copy, copy_pack, fetch_pack, stage, with_unit};
use super::worker::{Call, Worker};
use crate::launch::{
    Access, Arguments, Holding, Kind, MOST_ARGUMENT_BYTES, MOST_IN_REGISTERS, Place,
};
use crate::lend::Source;
use crate::memory::{Content, Format, Plane};
use crate::scalar::ScalarValue;
use crate::unrolled::unrolled;

/// Runs `$body` for each place that the kernel uses, with the constants `$at` for its parameter and
/// `$place` for its number there.
macro_rules! for_each_place {
    ($at:ident, $place:ident where $condition:expr => $body:expr) => {
        unrolled!($at in 0..COUNT => unrolled!($place, PLACES, {
            if const { W::INTERFACE.use_of($at, $place).is_used && $condition } {
                $body;
            }
        }, 0 1 2))
    };
}

/// Room for a small core, or for a pack. The compiler keeps it in registers.
#[repr(C, align(16))]
struct Registers([u64; MOST_IN_REGISTERS]);

/// What a kernel is compiled for, beside its work.
pub trait Variant {
    /// `None` if the kernel takes any strides and formats, one value at a time. Otherwise it takes aligned
    /// packs, and this is the format of its generic tensors.
    const PACKS: Option<Format>;
}

/// Makes all the calls that the argument describes.
///
/// # Safety
/// The kernel must be launched as the schedule says, with the shared memory that the rooms and the totals
/// take. If the fingerprints agree, each place must suit its parameter as the interface holds it, for
/// every call. Nothing else may touch what is written, and no two calls may share a strided core that is
/// written, unless it is an accumulator's. A kernel for packs needs places that hold packs.
#[inline(always)]
pub unsafe fn run<
    W: Work,
    V: Variant,
    const SCALARS: usize,
    const COUNT: usize,
    const PLACES: usize,
>(
    arguments: &Arguments<SCALARS, COUNT, PLACES>,
) {
    if const {
        !W::IS_POSSIBLE
            || size_of::<Arguments<SCALARS, COUNT, PLACES>>() > MOST_ARGUMENT_BYTES
            || V::PACKS.is_some() && matches!(W::INTERFACE.kind, Kind::Sequential)
    } {
        leave_out();
    } else {
        // SAFETY: the two functions have one contract.
        unsafe { run_rounds::<W, V, SCALARS, COUNT, PLACES>(arguments) }
    }
}

/// # Safety
/// The launch must be as [`run`] needs it.
#[inline(always)]
unsafe fn run_rounds<
    W: Work,
    V: Variant,
    const SCALARS: usize,
    const COUNT: usize,
    const PLACES: usize,
>(
    arguments: &Arguments<SCALARS, COUNT, PLACES>,
) {
    const { assert!(COUNT == W::INTERFACE.count && PLACES == W::INTERFACE.places) };
    let Arguments { schedule, cores, places, .. } = arguments;
    let schedule = &if W::ADDS { *schedule } else { schedule.with_one_round() };
    expect(
        schedule.fingerprint == const { W::INTERFACE.fingerprint },
        "the operator's parameters have other types on the GPU than on the host",
    );
    // SAFETY: the host has checked the liveness. Every thread gets the same answer.
    if !unsafe { schedule.liveness.is_live() } {
        return;
    }
    let mut scalars = [ScalarValue::Absent; SCALARS];
    unrolled!(AT in 0..SCALARS => {
        let (kind, is_optional) = const { if AT < SCALARS { Some(W::SCALARS[AT]) } else { None } }.unwrap();
        // SAFETY: the host has described each scalar that is on the device.
        scalars[AT] = unsafe { arguments.scalars[AT].value(kind, is_optional) };
    });
    let group_shift =
        if const { matches!(W::INTERFACE.kind, Kind::Rows) } { schedule.group_shift } else { 0 };
    let worker = Worker::new(schedule, thread() >> group_shift);
    let group = Group {
        member: thread() & ((1 << group_shift) - 1),
        threads: 1 << group_shift,
        width: const {
            match V::PACKS {
                Some(format) => W::INTERFACE.pack_width(format),
                None => 1,
            }
        },
        reductions: 0,
    };

    let shared_totals = {
        #[inline(always)]
        |is_flushed: bool| {
            for_each_place!(AT, PLACE where W::ADDS && W::INTERFACE.use_of(AT, PLACE).is_written => {
                if places[AT][PLACE].shared_totals != 0 {
                    barrier();
                    // SAFETY: the host has made room for these totals, and barriers stand on both sides.
                    unsafe { clear_or_flush(schedule, &places[AT][PLACE], is_flushed) };
                    barrier();
                }
            });
        }
    };
    let stage_all = {
        #[inline(always)]
        |round: usize, are_written: bool| {
            for_each_place!(AT, PLACE where matches!(W::INTERFACE.kind, Kind::Sequential)
                && matches!(W::INTERFACE.parameters[AT].holding, Holding::Borrowed) => {
                let it = const { W::INTERFACE.parameters[AT] };
                let core = &cores[AT];
                let place = &places[AT][PLACE];
                if it.is_written == are_written && core.room.start != 0 && place.access != Access::Absent {
                    barrier();
                    // SAFETY: the place and the room hold the core, and barriers stand on both sides.
                    with_unit!(it.unit, U => unsafe {
                        stage::<U>(schedule, round, (core, place), core.len * it.units, are_written)
                    });
                    barrier();
                }
            });
        }
    };

    shared_totals(false);
    let mut round = 0;
    loop {
        stage_all(round, false);
        if let Some(call) = worker.call(schedule, round) {
            // SAFETY: the call is this worker's, and its inputs have been staged.
            unsafe {
                make::<W, V, SCALARS, COUNT, PLACES>(arguments, &scalars, (worker, group), call)
            };
        }
        stage_all(round, true);
        round += 1;
        if !W::ADDS || round >= schedule.rounds {
            break;
        }
    }
    shared_totals(true);
}

/// A place, with all that the compiler can know about it restated as constants.
#[inline(always)]
fn known<W: Work, V: Variant>(mut place: Place, at: usize, number: usize) -> Place {
    let interface = const { &W::INTERFACE };
    let parameter = interface.parameters[at];
    let role = interface.use_of(at, number);
    let can_add = W::ADDS && role.is_written;
    // Only a backward function is differentiated without some of its inputs.
    let can_be_ones = W::IS_BACKWARD && interface.pass.is_some() && number == 0 && !role.is_written;
    let is_certain = number == 0 && !parameter.is_optional && !(role.is_written && W::ADDS);
    place.access = match place.access {
        Access::Totals if can_add => Access::Totals,
        Access::Ones if can_be_ones => Access::Ones,
        Access::Absent if !is_certain || interface.pass.is_some() && role.is_written => {
            Access::Absent
        }
        _ => Access::Strided,
    };
    let packs = V::PACKS.filter(|_| interface.is_in_packs(at));
    // A unit of 16 bits has a format only so that it can be added to totals.
    if parameter.unit != size_of::<u16>() && (packs.is_some() || !parameter.is_generic) {
        place.format = parameter.format(packs.unwrap_or(Format::Native));
    }
    if packs.is_some() && (parameter.holding == Holding::Row || role.is_written) {
        place.step = 1;
    }
    place
}

/// Makes one call, or those of one pack.
///
/// # Safety
/// The launch must be as [`run`] needs it, and the call must be the worker's.
#[inline(always)]
unsafe fn make<
    W: Work,
    V: Variant,
    const SCALARS: usize,
    const COUNT: usize,
    const PLACES: usize,
>(
    Arguments { cores, places, .. }: &Arguments<SCALARS, COUNT, PLACES>,
    scalars: &[ScalarValue],
    (worker, group): (Worker, Group),
    call: Call,
) {
    let interface = const { &W::INTERFACE };
    let is_pack = const { V::PACKS.is_some() && matches!(W::INTERFACE.kind, Kind::Values) };
    let mut registers = [const { [const { MaybeUninit::<Registers>::zeroed() }; PLACES] }; COUNT];
    let mut fetched = [const { [const { MaybeUninit::<Registers>::uninit() }; PLACES] }; COUNT];
    let mut tensors = [[Plane::ABSENT; PLACES]; COUNT];
    let mut lent = [[Plane::ABSENT; PLACES]; COUNT];
    let copy_core = {
        #[inline(always)]
        |at: usize, from: Plane, to: Plane| {
            let it = interface.parameters[at];
            // SAFETY: the tensor's plane holds the core or the pack, and so do the registers.
            with_unit!(it.unit, U => unsafe {
                if is_pack { copy_pack::<U>(from, to, group.width) } else { copy::<U>(from, to, it.units) }
            });
        }
    };

    for_each_place!(AT, PLACE where true => {
        let it = const { W::INTERFACE.parameters[AT] };
        let tensor = worker.plane(&known::<W, V>(places[AT][PLACE], AT, PLACE), it.unit, call);
        tensors[AT][PLACE] = tensor;
        lent[AT][PLACE] = match it.holding {
            Holding::Registers => Plane::of(registers[AT][PLACE].as_mut_ptr()),
            Holding::Borrowed if cores[AT].room.start != 0 => Plane::of(worker.room(cores[AT].room)),
            Holding::Borrowed => Plane::of(tensor.start),
            // The host has zeroed an accumulator's totals.
            Holding::Accumulator if tensor.is_present() => Plane { content: Content::Totals, ..tensor },
            _ => tensor,
        };
        if is_pack && !interface.use_of(AT, PLACE).is_written {
            let unit = it.stored_unit(tensor.format);
            // SAFETY: an input holds the pack or has a step of 0, and the registers have room for any pack.
            tensors[AT][PLACE] = unsafe { fetch_pack(tensor, fetched[AT][PLACE].as_mut_ptr().cast(), group.width, unit) };
        }
    });
    for_each_place!(AT, PLACE where matches!(W::INTERFACE.parameters[AT].holding, Holding::Registers)
        && !W::INTERFACE.use_of(AT, PLACE).is_written => {
        copy_core(AT, tensors[AT][PLACE], lent[AT][PLACE]);
    });

    let mut buffers = [core::ptr::null_mut(); COUNT];
    unrolled!(AT in 0..COUNT => if const { W::INTERFACE.parameters[AT].is_buffered } {
        buffers[AT] = worker.room(cores[AT].room);
    });

    for lane in 0..if is_pack { group.width } else { 1 } {
        let sources = {
            #[inline(always)]
            move |at: usize| {
                let it = interface.parameters[at];
                let plane = {
                    #[inline(always)]
                    |number: usize| {
                        let plane = lent[at][number];
                        Plane { start: plane.start.wrapping_add(lane * it.unit), ..plane }
                    }
                };
                let has_gradient = interface.use_of(at, PLACES - 1).is_gradient;
                let planes = PLACES - usize::from(has_gradient);
                Source {
                    is_present: cores[at].is_present || !it.is_optional,
                    planes: [
                        plane(0),
                        if planes > 1 { plane(1) } else { Plane::ABSENT },
                        if planes > 2 { plane(2) } else { Plane::ABSENT },
                    ],
                    gradient: if has_gradient { plane(PLACES - 1) } else { Plane::ABSENT },
                    buffer: buffers[at],
                    is_buffer_filled: false,
                    len: if it.holding == Holding::Registers { 1 } else { cores[at].len },
                    shape: &cores[at].shape,
                }
            }
        };
        // SAFETY: each source suits its parameter. The threads of a group write only their own registers,
        // and their own elements of a row.
        unsafe { W::call(scalars, sources, group) };
    }

    if group.member == 0 {
        for_each_place!(AT, PLACE where matches!(W::INTERFACE.parameters[AT].holding, Holding::Registers)
            && W::INTERFACE.use_of(AT, PLACE).is_written => {
            copy_core(AT, lent[AT][PLACE], tensors[AT][PLACE]);
        });
    }
}
