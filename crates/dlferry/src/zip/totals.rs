//! The partial results of a reduction.
//!
//! Adding many values to one running total loses accuracy, because the total outgrows each value
//! and rounds more and more of it away. So no total here takes more than a few dozen values. After
//! that, totals of equal weight are combined in pairs, and the error of a sum grows only with the
//! logarithm of its length.

use arrayvec::ArrayVec;

/// How many totals are kept side by side. They fill enough vectors of `f32` or `f64` to hide an
/// addition's latency.
pub(super) const LANES: usize = 32;
/// The most elements that are folded into one set of lanes, which is called a piece.
pub(super) const PIECE: usize = 32 * LANES;
/// How many pieces make a batch. Pieces are combined lane by lane, which is cheaper than in pairs.
const BATCH: usize = 16;

pub(super) struct Totals<S> {
    identity: S,
    /// The piece that is being filled, and how many more elements it can take.
    piece: [S; LANES],
    room: usize,
    /// The finished pieces of the batch that is being filled.
    lanes: [S; LANES],
    /// How many pieces have been finished in all.
    pieces: usize,
    /// One total for each bit that is set in the number of full batches, the heaviest first.
    batches: ArrayVec<S, { usize::BITS as usize }>,
}

impl<S: Copy> Totals<S> {
    #[inline(always)]
    pub fn new(identity: S) -> Self {
        let lanes = [identity; LANES];
        Self { identity, piece: lanes, room: PIECE, lanes, pieces: 0, batches: ArrayVec::new() }
    }

    /// The lanes into which to fold the next `count` elements, which are at most a piece.
    #[inline(always)]
    pub fn piece_with_room_for(
        &mut self,
        count: usize,
        combine: &impl Fn(S, S) -> S,
    ) -> &mut [S; LANES] {
        // Every fold starts at the first lane, so even a few elements use up a whole step.
        let needed = count.next_multiple_of(LANES);
        if needed > self.room {
            self.add(self.piece, combine);
            self.piece = [self.identity; LANES];
            self.room = PIECE;
        }
        self.room -= needed;
        &mut self.piece
    }

    /// Adds a finished piece.
    #[inline(always)]
    pub fn add(&mut self, piece: [S; LANES], combine: &impl Fn(S, S) -> S) {
        for (total, value) in self.lanes.iter_mut().zip(piece) {
            *total = combine(*total, value);
        }
        self.pieces += 1;
        if self.pieces.is_multiple_of(BATCH) {
            self.close_batch(combine);
        }
    }

    /// Merges the batch with earlier ones as a binary counter carries, so that only totals of
    /// equally many batches meet.
    #[cold]
    #[inline(never)]
    fn close_batch(&mut self, combine: &impl Fn(S, S) -> S) {
        let carries = (self.pieces / BATCH).trailing_zeros() as usize;
        let total = self.take_total(self.batches.len() - carries, combine);
        self.batches.push(total);
        self.lanes = [self.identity; LANES];
    }

    /// The total of everything that was added.
    #[inline(always)]
    pub fn finish(&mut self, combine: &impl Fn(S, S) -> S) -> S {
        let last = in_pairs(self.piece, combine);
        if self.pieces == 0 { last } else { combine(self.take_total(0, combine), last) }
    }

    /// Combines the lanes with all but the first `kept` batches, which it removes.
    #[inline(always)]
    fn take_total(&mut self, kept: usize, combine: &impl Fn(S, S) -> S) -> S {
        let mut total = in_pairs(self.lanes, combine);
        while self.batches.len() > kept
            && let Some(earlier) = self.batches.pop()
        {
            total = combine(earlier, total);
        }
        total
    }
}

/// Combines the values as a balanced tree.
#[inline(always)]
pub(super) fn in_pairs<S: Copy>(mut values: [S; LANES], combine: &impl Fn(S, S) -> S) -> S {
    let mut width = LANES;
    while width > 1 {
        width /= 2;
        for lane in 0..width {
            values[lane] = combine(values[lane], values[lane + width]);
        }
    }
    values[0]
}
