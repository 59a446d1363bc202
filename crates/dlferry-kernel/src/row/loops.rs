//! The two loops over a row on the CPU: one combines its elements, and the other stores them.

#![allow(unsafe_code)]

use core::mem::MaybeUninit;
use core::ops::ControlFlow::{Break, Continue};
use core::ops::Range;

use super::pieces::{Pieces, Total, is_cut};
use super::{Context, Elements, Join, Row, Sum, Task, Team};
use crate::Number;
use crate::derive::{Slopes, Tracked};
use crate::memory::{Chunk, Content, GROUP, LANES, Plane, Stored, Vectors};

/// Calls `visit` with the chunks of all the lanes in a range, and gives the range that is left.
#[inline(always)]
fn for_each_whole_chunk(
    Range { mut start, end }: Range<usize>,
    vectors: Vectors,
    ahead: Option<usize>,
    mut visit: impl FnMut(Chunk),
) -> Range<usize> {
    while end - start >= LANES {
        visit(Chunk { start, width: LANES, skipped: 0, count: LANES, vectors, ahead });
        start += LANES;
    }
    start..end
}

/// Calls `visit` with groups that cover the end of a row, or of a piece that is at least a group long.
#[inline(always)]
fn for_each_group(
    Range { start: mut next, end }: Range<usize>,
    vectors: Vectors,
    mut visit: impl FnMut(Chunk),
) {
    while next < end {
        let start = next.min(end.saturating_sub(GROUP));
        visit(Chunk {
            start,
            width: GROUP,
            skipped: next - start,
            count: end.min(GROUP),
            vectors,
            ahead: None,
        });
        next += GROUP;
    }
}

/// The longest row whose successor is prefetched. A longer one would not stay in the cache.
const MOST_PREFETCHED: usize = 1 << 15;

/// Calls `visit` with chunks that cover a row of `len` values, or a piece of one.
///
/// This is a call's last loop, and it computes much from values that are already in the cache. Memory
/// would be idle, so the chunks prefetch what follows the row, which is usually the next call's.
#[inline(always)]
#[expect(clippy::redundant_closure, reason = "a call through `&mut` is not always inlined")]
pub(crate) fn for_each_chunk(
    range: Range<usize>,
    len: usize,
    vectors: Vectors,
    mut visit: impl FnMut(Chunk),
) {
    let range = for_each_whole_chunk(
        range,
        vectors,
        Some(if len <= MOST_PREFETCHED { len } else { 0 }),
        #[inline(always)]
        |chunk| visit(chunk),
    );
    for_each_group(range, vectors, visit);
}

impl<T, S: Elements<T>> Row<'_, T, S> {
    /// Combines all the elements.
    #[inline(always)]
    pub(crate) fn fold<J: Join>(self) -> T
    where
        T: Number,
    {
        let team = self.context.team.filter(|_| T::IS_PLAIN);
        // Every thread of a team reduces a short row for itself.
        let is_cut = is_cut(self.len);
        let mut total = MaybeUninit::uninit();
        let mut step = Continue(0..self.len);
        if is_cut {
            step = total.write(Total::new::<J>(self.len, team)).step::<J>(None);
        }
        loop {
            let piece = match step {
                Continue(range) => self.fold_piece::<J>(range),
                Break(total) => return total,
            };
            if !is_cut {
                return piece;
            }
            // SAFETY: a row that is cut has a total.
            step = unsafe { total.assume_init_mut() }.step::<J>(Some(piece));
        }
    }

    #[inline(always)]
    fn fold_piece<J: Join>(self, range: Range<usize>) -> T
    where
        T: Number,
    {
        let vectors = self.context.vectors;
        let mut totals = T::splat(J::identity());
        let rest = for_each_whole_chunk(
            range,
            vectors,
            None,
            #[inline(always)]
            |chunk| self.fold_chunk::<J>(&mut totals, chunk),
        );
        // SAFETY: the processor has the context's vectors.
        totals = unsafe { T::joined_groups::<J>(totals, vectors) };
        for_each_group(
            rest,
            vectors,
            #[inline(always)]
            |chunk| self.fold_chunk::<J>(&mut totals, chunk),
        );
        // SAFETY: the processor has the context's vectors.
        unsafe { T::joined_lanes::<J>(totals, vectors) }
    }

    #[inline(always)]
    fn fold_chunk<J: Join>(self, totals: &mut T::Lanes, chunk: Chunk)
    where
        T: Number,
    {
        // SAFETY: the chunk lies within a piece of the row, and has the context's vectors.
        *totals = unsafe { T::joined_chunk::<J>(*totals, self.computed(chunk, T::ABSENT), chunk) };
    }

    /// # Safety
    /// The plane must hold as many values as the row has, to be written by this call alone.
    #[inline(always)]
    pub(crate) unsafe fn store(self, plane: Plane, zero: T)
    where
        T: Stored,
    {
        let mut pieces = None;
        let mut next = Some(0..self.len);
        if let Some(team) = self.context.team {
            next = pieces
                .insert(Pieces::new(self.len, Some(team), Task::Result(plane.start.addr())))
                .next();
        }
        while let Some(range) = next {
            for_each_chunk(
                range,
                self.len,
                self.context.vectors,
                // SAFETY: the chunk lies within the row, and has the context's vectors. The plane holds
                // the row, and no other thread of the team has this piece.
                #[inline(always)]
                |chunk| unsafe { T::store_lanes(plane, chunk, self.computed(chunk, zero)) },
            );
            next = pieces.as_mut().and_then(Pieces::next);
        }
    }
}

impl<N: Number, D: Slopes<N>, S: Elements<Tracked<N, D>>> Row<'_, Tracked<N, D>, S> {
    /// The slopes of the sum of all the elements.
    #[inline(always)]
    pub(crate) fn sum_of_slopes(self) -> D {
        self.fold::<Sum>().slopes
    }
}

/// Sets a result that the function has not assigned, or the gradient of a row that it has not used.
///
/// # Safety
/// The plane must hold `len` values, to be written by this call alone.
#[inline(always)]
pub(crate) unsafe fn store_zeros<T: Stored + Default>(
    plane: Plane,
    len: usize,
    context: Context<'_>,
) {
    // SAFETY: the two functions have one contract.
    unsafe { store_zeros_in_pieces::<T>(plane, len, context.team) }
}

/// # Safety
/// The plane must hold `len` values, to be written by this call alone.
#[cold]
#[inline(never)]
unsafe fn store_zeros_in_pieces<T: Stored + Default>(
    plane: Plane,
    len: usize,
    team: Option<&dyn Team>,
) {
    if plane.content != Content::Values {
        return;
    }
    let mut pieces = Pieces::new(len, team, Task::Result(plane.start.addr()));
    while let Some(range) = pieces.next() {
        // SAFETY: the plane holds the row, and no other thread of the team has this piece.
        range.for_each(|index| unsafe { T::write_at(plane, index, T::default()) });
    }
}
