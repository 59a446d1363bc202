//! The partial results of a reduction.
//!
//! Adding many values to one running total loses accuracy, because the total outgrows each value
//! and rounds more and more of it away. So no total here takes more than a few dozen values. After
//! that, totals of equal weight are combined in pairs, and the error of a sum grows only with the
//! logarithm of its length.

use arrayvec::ArrayVec;

/// How many totals are kept side by side. They fill enough vectors of `f32` or `f64` to hide an
/// addition's latency.
pub const LANES: usize = 32;
/// The most elements that are folded into one set of lanes, which is called a piece.
pub const PIECE: usize = 32 * LANES;
/// How many pieces make a batch. Pieces are combined lane by lane, which is cheaper than in pairs.
const BATCH: usize = 16;

pub struct Totals<S> {
    pub(super) identity: S,
    /// The piece that is being filled, and how many elements it has taken.
    pub(super) piece: [S; LANES],
    used: usize,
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
        Self { identity, piece: lanes, used: 0, lanes, pieces: 0, batches: ArrayVec::new() }
    }

    /// Counts `count` more elements, which are at most a piece, into `piece`. If they do not fit,
    /// the piece is first finished and begun again. Returns the lane whose turn it is.
    #[inline(always)]
    pub(super) fn make_room(
        &mut self,
        piece: &mut [S; LANES],
        count: usize,
        combine: &impl Fn(S, S) -> S,
    ) -> usize {
        let mut used = self.used;
        if used + count > PIECE {
            self.add(*piece, combine);
            *piece = [self.identity; LANES];
            used = 0;
        }
        self.used = used + count;
        used % LANES
    }

    /// Adds a finished piece.
    #[inline(always)]
    pub(super) fn add(&mut self, piece: [S; LANES], combine: &impl Fn(S, S) -> S) {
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
        if self.pieces == 0 {
            return in_pairs(self.piece, combine);
        }
        self.add(self.piece, combine);
        self.take_total(0, combine)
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
pub fn in_pairs<S: Copy>(mut values: [S; LANES], combine: &impl Fn(S, S) -> S) -> S {
    let mut width = LANES;
    while width > 1 {
        width /= 2;
        for lane in 0..width {
            values[lane] = combine(values[lane], values[lane + width]);
        }
    }
    values[0]
}
