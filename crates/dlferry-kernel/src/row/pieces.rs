//! Cuts a long row into pieces, for accuracy and for a team of threads.
//!
//! Adding many values to one total loses accuracy, because the total outgrows each value. In a piece no
//! lane takes more than a few dozen values, and the pieces' totals are added with compensation. A row is
//! cut by its length alone, so that a result depends neither on the vector level nor on the number of
//! threads. Most of this is not inlined, so that it costs a short row nothing.

use core::ops::ControlFlow::{self, Break, Continue};
use core::ops::Range;

use super::{Join, Joining, Task, Team};
use crate::Number;
use crate::memory::LANES;

/// The elements of a piece. The last piece also takes what is left over.
const PIECE: usize = 64 * LANES;

/// Whether a row has several pieces.
#[inline(always)]
pub fn is_cut(len: usize) -> bool {
    len >= 2 * PIECE
}

/// The pieces of a row that this thread works on.
pub struct Pieces<'a> {
    len: usize,
    count: usize,
    /// The number of the last piece that was given out, plus one.
    taken: usize,
    team: Option<&'a dyn Team>,
}

impl<'a> Pieces<'a> {
    #[cold]
    pub fn new(len: usize, team: Option<&'a dyn Team>, task: Task) -> Self {
        let count = (len / PIECE).max(1);
        if let Some(team) = team {
            team.begin(task, count);
        }
        Self { len, count, taken: 0, team }
    }

    #[cold]
    pub fn next(&mut self) -> Option<Range<usize>> {
        let piece = match self.team {
            Some(team) => team.claim()?,
            None => self.taken,
        };
        self.taken = piece + 1;
        let end = if self.taken == self.count { self.len } else { self.taken * PIECE };
        (piece < self.count).then_some(piece * PIECE..end)
    }
}

/// The total of the pieces so far. A sum keeps what each addition has rounded away.
pub struct Total<'a, T: Number> {
    pieces: Pieces<'a>,
    value: T,
    lost: T::Base,
}

impl<'a, T: Number> Total<'a, T> {
    /// Only plain floats can have a team.
    #[inline(always)]
    pub fn new<J: Join>(len: usize, team: Option<&'a dyn Team>) -> Self {
        Self {
            pieces: Pieces::new(len, team, Task::Reduction),
            value: J::identity(),
            lost: Number::ZERO,
        }
    }

    /// Takes the total of the last piece, and gives the next piece or else the total of the row.
    #[inline(always)]
    pub fn step<J: Join>(&mut self, piece: Option<T>) -> ControlFlow<T, Range<usize>> {
        #[cold]
        #[inline(never)]
        fn plainly<T: Number, J: Join>(
            total: &mut Total<'_, T>,
            piece: Option<T>,
        ) -> ControlFlow<T, Range<usize>> {
            let Some(team) = total.pieces.team else { return total.step_alone::<J>(piece) };
            if let Some(piece) = piece {
                team.publish(total.pieces.taken - 1, piece.constant_f64());
            }
            total.pieces.next().map(Continue).unwrap_or_else(|| {
                (0..total.pieces.count)
                    .for_each(|piece| total.add::<J>(T::of(team.wait_for(piece))));
                Break(total.finish())
            })
        }
        // The compiler must see all that happens to slopes, so that it can drop the absent ones.
        if const { T::IS_PLAIN } {
            plainly::<T, J>(self, piece)
        } else {
            self.step_alone::<J>(piece)
        }
    }

    #[inline(always)]
    fn step_alone<J: Join>(&mut self, piece: Option<T>) -> ControlFlow<T, Range<usize>> {
        if let Some(piece) = piece {
            self.add::<J>(piece);
        }
        // A copy is passed on, so that the address of the total goes nowhere.
        let mut pieces = Pieces { ..self.pieces };
        let next = pieces.next();
        self.pieces = pieces;
        match next {
            Some(range) => Continue(range),
            None => Break(self.finish()),
        }
    }

    #[inline(always)]
    fn add<J: Join>(&mut self, piece: T) {
        let before = T::primal(self.value);
        self.value = J::join(self.value, piece);
        if const { matches!(J::KIND, Joining::Sum) } {
            let after = T::primal(self.value);
            let taken = after - before;
            self.lost += (before - (after - taken)) + (T::primal(piece) - taken);
        }
    }

    #[inline(always)]
    fn finish(&self) -> T {
        let lost = if self.lost.is_finite() { self.lost } else { Number::ZERO };
        T::with_primal(self.value, T::primal(self.value) + lost)
    }
}
