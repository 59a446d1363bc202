//! The gradients of a function's rows, from running it again for each element.

#![allow(unsafe_code)]

use core::cell::Cell;
use core::mem::MaybeUninit;

use super::journal::{Cells, Journal, Replay};
use super::reverse::written;
use super::{Replayed, Seeds, Slopes, Tracked};
use crate::Number;
use crate::lend::{Callable, List, Source, Sources, call_packed};
use crate::memory::{Chunk, LANES, Plane, Stored, Vectors};
use crate::row::{Context, for_each_chunk, for_each_lane, store_zeros};
use crate::unrolled::{MOST, unrolled};

/// Writes the gradient of each row. The journal and the single `values` are those of the first run.
///
/// # Safety
/// The sources must be as [`reverse`](super::reverse()) needs them, with each active result's gradient in
/// its planes. The other arguments must be those of `reverse`.
#[inline(always)]
pub(super) unsafe fn replay_rows<
    'a,
    N: Number,
    const ROWS: usize,
    C: Callable<Replayed<N, ROWS>>,
>(
    function: &C,
    sources: impl Sources<'a>,
    journal: Journal<'_>,
    values: &[Cell<N>; MOST],
    (vectors, has_one_length): (Vectors, bool),
) {
    // A call that has returned early has no gradient for its rows.
    if journal.reductions_seen.get() == 0 && !journal.has_assigned.get() {
        unrolled!(AT in 0..C::List::COUNT => if const { Seeds::is_row(&C::List::OUTLINES, AT) } {
            // SAFETY: the plane holds the row's gradient.
            unsafe { store_zeros::<N::Base>(sources(AT).gradient, sources(AT).len, Context::new(vectors)) };
        });
        return;
    }

    // The rows of each length are replayed together, from the shortest up.
    let mut done = 0;
    loop {
        let mut len = usize::MAX;
        unrolled!(AT in 0..C::List::COUNT => if const { Seeds::is_row(&C::List::OUTLINES, AT) } {
            let source = sources(AT);
            if source.gradient.is_present() && source.len > done {
                len = len.min(source.len);
            }
        });
        if len == usize::MAX {
            break;
        }
        for_each_chunk(
            0..len,
            len,
            vectors,
            // SAFETY: the chunk lies within the rows of that length, and the sources are the caller's.
            #[inline(always)]
            move |chunk| unsafe {
                replay(function, sources, journal, values, (len, has_one_length, chunk))
            },
        );
        done = len;
    }
}

/// Writes one chunk of the gradients of the rows that have the length `len`.
///
/// # Safety
/// The chunk must lie within that length. The sources must be as [`replay_rows`] needs them.
#[inline(always)]
unsafe fn replay<'a, N: Number, const ROWS: usize, C: Callable<Replayed<N, ROWS>>>(
    function: &C,
    sources: impl Sources<'a>,
    journal: Journal<'_>,
    values: &[Cell<N>; MOST],
    (len, has_one_length, chunk): (usize, bool, Chunk),
) {
    let outlines = const { &C::List::OUTLINES };
    let seeds = const { &Seeds::of(&C::List::OUTLINES) };
    let mut numbers = [const { MaybeUninit::<N::Loaded>::uninit() }; MOST];
    let mut constants = [const { MaybeUninit::<[u64; LANES]>::uninit() }; MOST];
    unrolled!(AT in 0..C::List::COUNT => if const { C::List::OUTLINES[AT].is_row() } {
        let source = sources(AT);
        let is_read = (has_one_length || source.len == len) && (outlines[AT].is_active() || !outlines[AT].is_written);
        let planes = if is_read { source.planes } else { Plane::ABSENT.alone() };
        // SAFETY: planes that are present hold the chunk. An element of a row has at most 8 bytes.
        // One of 4 bytes is read as an `f32`, which keeps an integer's bits and widens a narrow float.
        unsafe {
            let place = constants[AT].as_mut_ptr();
            if const { C::List::OUTLINES[AT].is_active() } {
                numbers[AT].write(N::load_lanes(planes, chunk));
            } else {
                match outlines[AT].size {
                    1 => place.cast::<[u8; LANES]>().write(u8::load_lanes(planes, chunk)),
                    2 => place.cast::<[u16; LANES]>().write(u16::load_lanes(planes, chunk)),
                    4 => place.cast::<[f32; LANES]>().write(f32::load_lanes(planes, chunk)),
                    _ => place.write(u64::load_lanes(planes, chunk)),
                }
            }
        }
    });

    let mut lanes = [N::Base::splat(Number::ZERO); ROWS];
    // On the CPU a group is replayed twice over. The compiler would write out a loop of so few steps, and
    // then often fail to make vector instructions of it.
    let replays = if cfg!(dlferry_gpu) { chunk.width } else { LANES };
    for_each_lane!(lane in 0..replays => {
        let mut elements = [const { MaybeUninit::<Replayed<N, ROWS>>::uninit() }; MOST];
        unrolled!(AT in 0..C::List::COUNT => {
            if const { C::List::OUTLINES[AT].is_row() && C::List::OUTLINES[AT].is_active() } {
                // SAFETY: the lanes of each active row have been loaded.
                let value = N::loaded_lane(unsafe { numbers[AT].assume_init_ref() }, lane);
                elements[AT].write(Tracked { value, slopes: Slopes::only(seeds.first[AT].unwrap_or(MOST), N::ONE) });
            }
        });
        let (elements, constants) = (&elements, &constants);
        let current = {
            #[inline(always)]
            move |at: usize| {
                let buffer = match outlines[at].is_active() {
                    true => elements[at].as_ptr().cast::<u8>(),
                    false => constants[at].as_ptr().cast::<u8>().wrapping_add(lane * outlines[at].size),
                };
                Source { buffer: buffer.cast_mut(), ..sources(at) }
            }
        };
        let gradients = const { [const { Cell::new(N::ABSENT) }; MOST] };
        let context = Context {
            journal: Some(Journal { reductions_seen: &Cell::new(0), constants_seen: &Cell::new(0), ..journal }),
            replay: Some(Replay { len: if has_one_length { None } else { Some(len) }, index: chunk.index(lane % chunk.width), gradients: Cells::new(&gradients) }),
            ..Context::new(chunk.vectors)
        };
        let value = {
            #[inline(always)]
            move |at: usize, index: usize| Tracked::fixed(values[seeds.first[at].unwrap_or(0) + index].get())
        };
        // The function has not failed in its first run, which had the same values.
        // SAFETY: each row's buffer has its current element, and each packed parameter has a local place.
        _ = unsafe { call_packed(function, current, context, value, #[inline(always)] |_, _, _| ()) };
        unrolled!(ROW in 0..ROWS => N::Base::set_lane(&mut lanes[ROW], lane, written(gradients[ROW].get())));
    });

    unrolled!(AT in 0..C::List::COUNT => if const { Seeds::is_row(&C::List::OUTLINES, AT) } {
        let source = sources(AT);
        if has_one_length || source.len == len {
            // SAFETY: the plane holds the row's gradient, and the chunk lies within the row.
            unsafe { N::Base::store_lanes(source.gradient, chunk, lanes[seeds.first[AT].unwrap_or(0)]) };
        }
    });
}
