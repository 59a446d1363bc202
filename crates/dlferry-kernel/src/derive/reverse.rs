//! The gradient of a function of single values, small arrays and rows, with no tape.
//!
//! The function first runs on numbers that have a slot for each of its reductions and each of its
//! single values. Going backwards through the reductions then gives the gradient of every slot, which
//! is called its *adjoint*. An element of a row reaches the results only through the reductions and
//! through its own place in a result. So the function is then *replayed* for each element, with a slot
//! for each row, and with the outcomes of the reductions taken from the first run.

#![allow(unsafe_code)]

use core::cell::Cell;
use core::mem::MaybeUninit;

use super::journal::{Cells, Journal, MOST_CONSTANTS, MOST_REDUCTIONS, NOTES};
use super::replay::replay_rows;
use super::storage::add_slopes;
use super::{Kind, Slopes, Slots, Tracked};
use crate::Number;
use crate::lend::{Callable, Container, List, Outline, Source, Sources, call_packed, local_places};
use crate::memory::{Plane, Stored, Vectors};
use crate::row::Context;
use crate::unrolled::{MOST, unrolled};

/// The numbers of the first run.
pub type Seeded<N, const SLOTS: usize> = Tracked<N, Slots<N, SLOTS, { Kind::Reductions as u8 }>>;
/// The numbers of a replay.
pub type Replayed<N, const ROWS: usize> = Tracked<N, Slots<N, ROWS, { Kind::Elements as u8 }>>;

/// Why a gradient could not be derived.
pub enum Failure<E> {
    Function(E),
    TooManyReductions,
}

/// How the slots are shared out between a function's inputs.
#[derive(Clone, Copy)]
pub struct Seeds {
    /// Whether the function can be differentiated in this way. If not, it needs a tape.
    pub is_possible: bool,
    /// The number of slots in the first run, and in a replay.
    pub slots: usize,
    pub rows: usize,
    has_rows: bool,
    /// The first slot of each input: in a replay for a row, and otherwise in the first run.
    pub(super) first: [Option<usize>; MOST],
}

impl Seeds {
    pub const fn of(outlines: &[Outline; MOST]) -> Self {
        let none =
            Self { is_possible: false, slots: 0, rows: 0, has_rows: false, first: [None; _] };
        let mut seeds = Self { is_possible: true, ..none };
        let mut at = 0;
        while at < MOST {
            seeds.has_rows |= outlines[at].is_row();
            at += 1;
        }
        seeds.slots = if seeds.has_rows { MOST_REDUCTIONS } else { 0 };
        let places = local_places(outlines);
        at = 0;
        while at < MOST {
            let outline = &outlines[at];
            seeds.is_possible &= match outline.container {
                Container::Row => true,
                Container::One => !outline.is_active() || places[at].is_some(),
                // A replay would write a whole slice again for each element.
                _ => !(outline.is_active() || outline.is_written && seeds.has_rows),
            };
            if outline.is_active() && !outline.is_written {
                let used = if outline.is_row() { &mut seeds.rows } else { &mut seeds.slots };
                seeds.first[at] = Some(*used);
                *used += outline.numbers;
            }
            at += 1;
        }
        if seeds.is_possible && seeds.slots <= MOST { seeds } else { none }
    }

    /// Whether a parameter is a row that gets a gradient.
    pub(super) const fn is_row(outlines: &[Outline; MOST], at: usize) -> bool {
        outlines[at].is_row() && Self::of(outlines).first[at].is_some()
    }
}

impl Outline {
    #[inline(always)]
    const fn is_small_constant(&self) -> bool {
        matches!(self.container, Container::One)
            && !self.is_active()
            && !self.is_written
            && self.size <= size_of::<u128>()
    }
}

/// Writes the gradient of each input, given that of each result. `has_one_length` is a constant, which
/// spares each replay a comparison that would keep it from using vectors.
///
/// # Safety
/// Both functions must have lists with the same outlines, apart from the sizes of their numbers, and
/// the slots must be as [`Seeds::of`] counts them. A source that is not active must suit its
/// parameter. The planes of an active input must hold its core as numbers `N`, and the gradient plane of
/// any active source must hold its core as floats. Only an optional source can be missing, and then its
/// planes must be absent. The processor must have the vectors. If `has_one_length` is true, all the rows
/// that are present must be as long as each other.
#[inline(always)]
pub unsafe fn reverse<'a, N: Number, const SLOTS: usize, const ROWS: usize, First, Again>(
    (first, again): (&First, &Again),
    sources: impl Sources<'a>,
    vectors: Vectors,
    has_one_length: bool,
) -> Result<(), Failure<First::Error>>
where
    First: Callable<Seeded<N, SLOTS>>,
    Again: Callable<Replayed<N, ROWS>>,
{
    let outlines = const { &First::List::OUTLINES };
    let seeds = const { &Seeds::of(&First::List::OUTLINES) };
    let notes = const { [const { Cell::new(N::ABSENT) }; NOTES] };
    let journal = Journal {
        reductions_seen: &Cell::new(0),
        constants_seen: &Cell::new(0),
        has_assigned: &Cell::new(false),
        constants: &[const { Cell::new(0.0) }; MOST_CONSTANTS],
        notes: Cells::new(&notes),
    };
    let context = Context { journal: Some(journal), ..Context::new(vectors) };
    // With a copy of each small constant, the compiler sees that it is the same in every replay. It can
    // then lift a check of it out of the loop, which would otherwise not use vectors.
    let mut copies = [const { MaybeUninit::<u128>::uninit() }; MOST];
    unrolled!(AT in 0..First::List::COUNT => if const { First::List::OUTLINES[AT].is_small_constant() } {
        let source = sources(AT);
        if source.is_present {
            // SAFETY: the plane holds one element, for which the copy has room.
            unsafe { source.planes[0].start.copy_to_nonoverlapping(copies[AT].as_mut_ptr().cast(), outlines[AT].size) };
        }
    });
    let copies = &copies;
    // An active row result is lent its gradient.
    let lent = {
        #[inline(always)]
        move |at: usize| {
            let source = sources(at);
            let is_result = outlines[at].is_active() && outlines[at].is_written;
            match outlines[at].is_small_constant() {
                true => {
                    Source { planes: Plane::of(copies[at].as_ptr().cast_mut()).alone(), ..source }
                }
                false if is_result => Source { planes: source.gradient.alone(), ..source },
                false => source,
            }
        }
    };
    let values = [const { Cell::new(N::ZERO) }; MOST];
    // SAFETY: every packed parameter has a local place, and the planes hold each number that is read.
    unsafe {
        call_packed(
            first,
            lent,
            context,
            #[inline(always)]
            |at, index| {
                let slot = seeds.first[at].unwrap_or(0) + index;
                let value = N::read_at(sources(at).planes, index);
                values[slot].set(value);
                Tracked { value, slopes: Slopes::only(slot, N::ONE) }
            },
            #[inline(always)]
            |at, index, result| {
                let gradient = N::read_at(sources(at).gradient.alone(), index);
                add_slopes(
                    result.slopes.scaled(gradient),
                    #[inline(always)]
                    |slot| journal.adjoint(slot),
                );
            },
        )
    }
    .map_err(Failure::Function)?;

    if const { Seeds::of(&First::List::OUTLINES).has_rows } {
        if journal.reductions_seen.get() > MOST_REDUCTIONS
            || journal.constants_seen.get() > MOST_CONSTANTS
        {
            return Err(Failure::TooManyReductions);
        }
        unrolled!(STEP in 0..MOST_REDUCTIONS => {
            pull_back::<N, SLOTS>(journal, const { MOST_REDUCTIONS.saturating_sub(STEP + 1) });
        });
    }
    unrolled!(AT in 0..First::List::COUNT => {
        if const { Seeds::of(&First::List::OUTLINES).first[AT].is_some() && !First::List::OUTLINES[AT].is_row() } {
            for index in 0..outlines[AT].numbers {
                let adjoint: N = journal.adjoint(seeds.first[AT].unwrap_or(0) + index).get();
                // SAFETY: the plane holds the core's gradient.
                unsafe { Stored::write_at(sources(AT).gradient, index, written(adjoint)) };
            }
        }
    });

    if const { ROWS > 0 } {
        // SAFETY: the sources are the caller's, with each active result's gradient in its planes.
        unsafe { replay_rows(again, lent, journal, &values, (vectors, has_one_length)) };
    }
    Ok(())
}

/// What a gradient's plane gets. Adding zero takes the sign off an absent derivative.
#[inline(always)]
pub(super) fn written<N: Number>(gradient: N) -> N::Base {
    N::last_part(gradient) + Number::ZERO
}

/// Passes a reduction's adjoint on to the slots that it depends on.
#[inline(always)]
fn pull_back<N: Number, const SLOTS: usize>(journal: Journal<'_>, reduction: usize) {
    let adjoint: N = journal.adjoint(reduction).get();
    unrolled!(SLOT in 0..SLOTS => if !(reduction..MOST_REDUCTIONS).contains(&SLOT) {
        let cause = journal.adjoint::<N>(SLOT);
        cause.set(cause.get() + N::scaled(journal.slope(reduction, SLOT).get(), adjoint));
    });
}
