//! The two kernels that rearrange bytes in registers, written once for every instruction set.
#![cfg_attr(
    any(miri, not(any(target_arch = "x86_64", target_arch = "aarch64"))),
    expect(dead_code, reason = "no instruction set here implements `Pair`")
)]

use crate::convert::axes::{Ends, Offset, windows};
use crate::convert::prefetch::Ahead;

/// The bytes that every vector unit can shuffle freely.
pub(in crate::convert) const BLOCK: usize = 16;
/// The cells that [`shuffle`] takes at once.
pub(in crate::convert) const CELLS: usize = 4;

/// The kernels of one instruction set. Their plans must describe memory at the given ends.
pub(in crate::convert) struct BlockKernels {
    /// For items of 1, 2, 4, 8 and 16 bytes.
    pub transpose: [unsafe fn(&Transposition, Ends, &mut Ahead); 5],
    pub shuffle: unsafe fn(&Shuffle, Ends, &mut Ahead),
    /// Copies whole cache lines to an aligned destination, past the cache.
    pub stream: unsafe fn(Ends, usize),
    /// Orders what `stream` wrote before any later access.
    pub fence: fn(),
}

/// Matrices whose rows are contiguous in the source and whose columns are contiguous in the
/// destination. Both are at least a block long. The tables let either span several axes.
pub(in crate::convert) struct Transposition {
    /// Where each row starts in the source.
    pub rows: Vec<isize>,
    /// Where each column starts in the destination.
    pub columns: Vec<isize>,
    /// Where each matrix starts.
    pub cells: Vec<Offset>,
}

/// A program that assembles blocks of the destination from blocks of the source.
pub(in crate::convert) struct Shuffle {
    /// Where each block goes, and how many of the terms make it.
    pub blocks: Vec<(isize, usize)>,
    pub terms: Vec<Term>,
    /// Where the program runs.
    pub cells: Vec<[Offset; CELLS]>,
}

/// Some bytes of the source block at `offset`.
pub(in crate::convert) struct Term {
    /// For each byte of the result, its place in that block, or [`Term::NOTHING`].
    pub picks: [u8; BLOCK],
    pub offset: isize,
}

impl Term {
    pub const NOTHING: u8 = 0x80;
}

/// Two blocks in registers. Every method needs the implementation's processor features.
pub(super) trait Pair: Copy {
    unsafe fn zero() -> Self;
    unsafe fn load(first: *const u8, second: *const u8) -> Self;
    /// Loads the blocks `offset` after two addresses. They may include bytes between a
    /// tensor's elements, which another thread is free to write; so this is assembly, for
    /// which such a read is no data race. The caller discards those bytes.
    unsafe fn load_with_gaps(first: *const u8, second: *const u8, offset: isize) -> Self;
    unsafe fn store(self, first: *mut u8, second: *mut u8);
    /// Interleaves items of `size` bytes in each block: the low halves, then the high halves.
    unsafe fn zip(self, other: Self, size: usize) -> [Self; 2];
    /// Adds the picked bytes of each block of `source` to this one's.
    unsafe fn merge(self, source: Self, picks: &[u8; BLOCK]) -> Self;
}

/// Transposes squares of `N` by `N` items, two at a time.
#[inline(always)]
pub(super) unsafe fn transpose<P: Pair, const N: usize>(
    plan: &Transposition,
    ends: Ends,
    ahead: &mut Ahead,
) {
    let size = BLOCK / N;
    let last = plan.columns.len() - N;
    let pairs = plan.columns.len().div_ceil(2 * N);
    for &cell in &plan.cells {
        let Ends { src, dst } = ends.at(cell);
        for top in windows(plan.rows.len(), N) {
            // SAFETY: squares start at most `N` before the end of either table, and the
            // caller vouches for the plan and for the processor.
            unsafe {
                let rows = plan.rows.as_ptr().add(top).cast::<[isize; N]>().read();
                let dst = dst.add(top * size);
                for pair in 0..pairs {
                    ahead.fetch(2 * N * BLOCK);
                    let (left, right) = ((2 * pair * N).min(last), ((2 * pair + 1) * N).min(last));
                    let (first, second) = (src.add(left * size), src.add(right * size));
                    let mut square = [P::zero(); N];
                    for row in 0..N {
                        square[row] = P::load(first.offset(rows[row]), second.offset(rows[row]));
                    }
                    // Each perfect shuffle moves one bit of the row number into the column's.
                    for _ in 0..N.ilog2() {
                        let before = square;
                        for row in 0..N / 2 {
                            [square[2 * row], square[2 * row + 1]] =
                                before[row].zip(before[row + N / 2], size);
                        }
                    }
                    let column = |index| dst.offset(*plan.columns.get_unchecked(index));
                    for (index, blocks) in square.iter().enumerate() {
                        blocks.store(column(left + index), column(right + index));
                    }
                }
            }
        }
    }
}

#[inline(always)]
pub(super) unsafe fn shuffle<P: Pair>(plan: &Shuffle, ends: Ends, ahead: &mut Ahead) {
    for cells in &plan.cells {
        let [a, b, c, d] = [0, 1, 2, 3].map(|index| ends.at(cells[index]));
        let mut terms = plan.terms.as_slice();
        ahead.fetch(CELLS * BLOCK * plan.blocks.len());
        for &(at, count) in &plan.blocks {
            // SAFETY: the counts add up to the number of terms, and the caller vouches for
            // the plan and for the processor.
            unsafe {
                let (mut ab, mut cd) = (P::zero(), P::zero());
                let (own, later) = terms.split_at_unchecked(count);
                for term in own {
                    ab = ab.merge(P::load_with_gaps(a.src, b.src, term.offset), &term.picks);
                    cd = cd.merge(P::load_with_gaps(c.src, d.src, term.offset), &term.picks);
                }
                ab.store(a.dst.offset(at), b.dst.offset(at));
                cd.store(c.dst.offset(at), d.dst.offset(at));
                terms = later;
            }
        }
    }
}
