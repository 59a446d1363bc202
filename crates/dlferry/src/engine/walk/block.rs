//! What a walk hands to its kernel, and the loops that visit it.

#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr::null_mut;

use super::totals::{LANES, PIECE, Totals};
use super::{LOOP_OPERANDS, Operand, Walk};
use crate::engine::Level;
use crate::engine::axes::{Axis, pieces, split_inner};
use crate::engine::bounds::{CHECKED, Cursor};
use crate::error::Result;

pub type Kernel<'a, const N: usize = LOOP_OPERANDS> = &'a mut dyn FnMut(&Block<N>) -> Result<()>;

/// Rows of cores of every operand, aligned and in the dtypes that the kernel sees.
pub struct Block<const N: usize = LOOP_OPERANDS> {
    pub(super) starts: [*mut u8; N],
    pub(super) row: Axis<N>,
    pub(super) rows: Axis<N>,
    /// Whether each operand's elements follow each other along a row, with no gaps.
    pub(super) is_dense: bool,
}

impl<const N: usize> Block<N> {
    /// The block along the first two of `axes`, which is still to be placed, and the other axes.
    #[inline(always)]
    pub(super) fn new<'a>(walk: &Walk<'_>, axes: &'a [Axis<N>]) -> (Self, &'a [Axis<N>]) {
        let (row, outer) = split_inner(axes);
        let (rows, outer) = split_inner(outer);
        let mut strides = walk.operands.iter().zip(&row.strides);
        let is_dense = strides.all(|(operand, &stride)| stride == operand.seen.itemsize() as isize);
        (Self { starts: [null_mut(); N], row, rows, is_dense }, outer)
    }

    /// Puts an operand's first core at `start`. A checked build makes sure that the operand's
    /// corners of the block are in bounds.
    #[inline(always)]
    pub(super) fn place(&mut self, at: usize, operand: &Operand<'_>, start: Cursor) {
        self.starts[at] = start.address();
        if CHECKED {
            let [right, down] = [self.row, self.rows].map(|axis| axis.offset(axis.len - 1).0[at]);
            for corner in [0, right, down, right + down] {
                start.offset(corner).span(operand.core_bytes(operand.seen));
            }
        }
    }

    /// The number of rows, and their length.
    pub(crate) fn shape(&self) -> [usize; 2] {
        [self.rows.len, self.row.len]
    }

    /// Where an operand's first core in a row is, and the bytes from one core to the next.
    pub(crate) fn cores(&self, at: usize, row: usize) -> (*mut u8, isize) {
        let start = self.starts[at].wrapping_offset(self.rows.strides[at] * row as isize);
        (start, self.row.strides[at])
    }
}

/// One index of a [`Block`].
#[derive(Clone, Copy)]
pub struct Position<'a> {
    block: &'a Block,
    row: usize,
    column: usize,
    /// The block's flag, as a constant that the optimiser can see.
    is_dense: bool,
}

impl Position<'_> {
    /// The address of one operand's element.
    ///
    /// # Safety
    /// The position must come from one of the loops over a block. The walk must have that operand,
    /// and `T` must be the size of the dtype that the operand is seen in.
    #[inline(always)]
    pub(crate) unsafe fn element<T>(self, at: usize) -> *mut T {
        let Block { starts, row, rows, .. } = self.block;
        // SAFETY: those loops give only positions inside the block.
        unsafe {
            let start = starts[at].offset(rows.strides[at] * self.row as isize);
            if self.is_dense {
                start.cast::<T>().add(self.column)
            } else {
                start.offset(row.strides[at] * self.column as isize).cast()
            }
        }
    }
}

// Plain `while` loops and inlined closures, so that nothing stands between the function that is
// compiled for a vector level and the user's closure.
impl Block {
    #[inline(always)]
    fn at(&self, row: usize, column: usize, is_dense: bool) -> Position<'_> {
        Position { block: self, row, column, is_dense }
    }

    /// Visits each position, row by row, in code that is compiled for `level`.
    ///
    /// `visit` should hold just one reference, to the user's closure. Behind a second reference,
    /// what that closure captures would seem to alias the elements, and rule out vectors.
    #[inline(always)]
    pub(crate) fn for_each(&self, level: Level, mut visit: impl FnMut(Position<'_>)) {
        // The compiler does not unroll a loop with unknown strides, and counting is much of its
        // cost.
        const GROUP: usize = 4;
        level.call(
            #[inline(always)]
            move || {
                let mut row = 0;
                while row < self.rows.len && self.is_dense {
                    let mut column = 0;
                    while column < self.row.len {
                        visit(self.at(row, column, true));
                        column += 1;
                    }
                    row += 1;
                }
                while row < self.rows.len {
                    let mut column = 0;
                    while self.row.len - column >= GROUP {
                        let mut step = 0;
                        while step < GROUP {
                            visit(self.at(row, column + step, false));
                            step += 1;
                        }
                        column += GROUP;
                    }
                    while column < self.row.len {
                        visit(self.at(row, column, false));
                        column += 1;
                    }
                    row += 1;
                }
            },
        );
    }

    /// Combines what `map` makes of each position into one of the lanes of `totals`. The lanes do
    /// not wait for each other.
    #[inline(always)]
    pub(crate) fn fold<S: Copy>(
        &self,
        totals: &mut Totals<S>,
        map: &mut impl FnMut(Position<'_>) -> S,
        combine: &impl Fn(S, S) -> S,
    ) {
        // Unlike the block itself, a copy cannot seem to alias the totals, so it is read only once.
        let block = Self { ..*self };
        let dense_len = if block.is_dense { block.row.len } else { 0 };
        let in_pieces = dense_len / PIECE * PIECE;
        let in_groups = dense_len / LANES * LANES;
        // Constant indices let the lanes stay in registers.
        let mut fold_group = {
            #[inline(always)]
            |piece: &mut [S; LANES], row, first| {
                let mut lane = 0;
                while lane < LANES {
                    piece[lane] = combine(piece[lane], map(block.at(row, first + lane, true)));
                    lane += 1;
                }
            }
        };

        // First come the whole pieces of long rows, whose loop costs the least.
        let mut row = 0;
        while row < block.rows.len && in_pieces > 0 {
            for first in (0..in_pieces).step_by(PIECE) {
                let mut piece = [totals.identity; LANES];
                // Two groups in each turn halve the cost of counting the turns.
                for turn in 0..PIECE / (2 * LANES) {
                    fold_group(&mut piece, row, first + 2 * turn * LANES);
                    fold_group(&mut piece, row, first + (2 * turn + 1) * LANES);
                    keep_groups_apart();
                }
                totals.add(piece, combine);
            }
            row += 1;
        }

        // Then come the other whole groups of `LANES` columns.
        let mut piece = totals.piece;
        block.for_each_piece(
            in_pieces..in_groups,
            #[inline(always)]
            |rows, columns| {
                totals.make_room(&mut piece, rows.len() * columns.len(), combine);
                for row in rows {
                    let mut column = columns.start;
                    while column < columns.end {
                        fold_group(&mut piece, row, column);
                        column += LANES;
                        keep_groups_apart();
                    }
                }
            },
        );

        // The other columns take the lanes in turn, in a copy that has to be in memory.
        let mut rest = piece;
        block.for_each_piece(
            in_groups..block.row.len,
            #[inline(always)]
            |rows, columns| {
                let mut lane = totals.make_room(&mut rest, rows.len() * columns.len(), combine);
                for row in rows {
                    for column in columns.clone() {
                        rest[lane] = combine(rest[lane], map(block.at(row, column, false)));
                        lane = (lane + 1) % LANES;
                    }
                }
            },
        );
        totals.piece = rest;
    }

    /// Cuts some columns into rectangles of at most [`PIECE`] positions, and visits the rows and
    /// the columns of each.
    #[inline(always)]
    fn for_each_piece(
        &self,
        columns: Range<usize>,
        mut visit: impl FnMut(Range<usize>, Range<usize>),
    ) {
        if columns.is_empty() {
            return;
        }
        for (top, height) in pieces(self.rows.len, (PIECE / columns.len()).max(1)) {
            for (done, width) in pieces(columns.len(), PIECE) {
                let left = columns.start + done;
                visit(top..top + height, left..left + width);
            }
        }
    }
}

/// Stops the compiler from making vectors across the groups of a fold. It would do so where the
/// order cannot matter, as for a maximum, and then gather each vector one element at a time.
#[inline(always)]
fn keep_groups_apart() {
    #[cfg(all(any(target_arch = "x86_64", target_arch = "aarch64"), not(miri)))]
    // SAFETY: there is no instruction, so nothing is read or changed.
    unsafe {
        std::arch::asm!("", options(nomem, nostack, preserves_flags));
    }
}
