//! What a sweep hands to its kernel, and the loops that visit it.

#![allow(unsafe_code)]

use std::array::from_fn;

use super::joint::{JointAxis, MAX_TRACKS, Offsets};
use crate::engine::axes::Stepping;

pub(super) type Kernel<'a> = &'a mut dyn FnMut(&Block);

/// Rows of elements of every operand, aligned and in the dtypes that the kernel sees.
#[derive(Clone, Copy)]
pub(crate) struct Block {
    pub(super) starts: [*mut u8; MAX_TRACKS],
    pub(super) row: JointAxis,
    pub(super) rows: JointAxis,
    /// Whether no operand has gaps along a row.
    pub(super) dense: bool,
}

/// One index of a [`Block`].
#[derive(Clone, Copy)]
pub struct Position<'a> {
    block: &'a Block,
    row: usize,
    column: usize,
    /// The block's flag, as a constant that the optimiser can see.
    dense: bool,
}

impl Position<'_> {
    /// The address of one operand's element.
    ///
    /// # Safety
    /// The sweep must have that operand, and `T` must be the size of the dtype that it is seen in.
    #[inline(always)]
    pub(crate) unsafe fn element<T>(self, track: usize) -> *mut T {
        let Block { starts, row, rows, .. } = self.block;
        // SAFETY: a position is only made inside its block.
        unsafe {
            let start = starts[track].offset(rows.strides[track] * self.row as isize);
            if self.dense {
                start.cast::<T>().add(self.column)
            } else {
                start.offset(row.strides[track] * self.column as isize).cast()
            }
        }
    }
}

// Plain `while` loops and inlined closures, so that nothing stands between the function that is
// compiled for a vector level and the user's closure.
impl Block {
    /// Visits each position, row by row.
    #[inline(always)]
    pub(super) fn for_each(&self, mut visit: impl FnMut(Position<'_>)) {
        let at = |row, column, dense| Position { block: self, row, column, dense };
        let mut row = 0;
        while row < self.rows.len && self.dense {
            let mut column = 0;
            while column < self.row.len {
                visit(at(row, column, true));
                column += 1;
            }
            row += 1;
        }
        // The compiler does not unroll a loop with unknown strides, and counting is much of its cost.
        const GROUP: usize = 4;
        while row < self.rows.len {
            let mut column = 0;
            while self.row.len - column >= GROUP {
                let mut step = 0;
                while step < GROUP {
                    visit(at(row, column + step, false));
                    step += 1;
                }
                column += GROUP;
            }
            while column < self.row.len {
                visit(at(row, column, false));
                column += 1;
            }
            row += 1;
        }
    }

    /// Folds each position into one of several accumulators, which do not wait for each other.
    #[inline(always)]
    pub fn fold<A: Copy, const LANES: usize>(
        &self,
        mut totals: [A; LANES],
        fold: &mut impl FnMut(A, Position<'_>) -> A,
    ) -> [A; LANES] {
        let at = |row, column| Position { block: self, row, column, dense: false };
        let in_groups = self.columns_in_runs(LANES);
        // First all the whole groups.
        let mut row = 0;
        while row < self.rows.len && in_groups > 0 {
            let mut group = 0;
            while group < in_groups {
                // SAFETY: `in_groups` counts only whole groups, and is 0 unless the block is dense.
                unsafe { self.fold_group(row, group, &mut totals, fold) };
                group += LANES;
                keep_groups_apart();
            }
            row += 1;
        }
        let mut rest = totals;
        let mut lane = 0;
        let mut row = 0;
        while row < self.rows.len && in_groups < self.row.len {
            let mut column = in_groups;
            while column < self.row.len {
                rest[lane] = fold(rest[lane], at(row, column));
                lane = (lane + 1) % LANES;
                column += 1;
            }
            row += 1;
        }
        rest
    }

    /// Folds one position into each accumulator. Constant indices let them stay in registers.
    ///
    /// # Safety
    /// The block must be dense, and have that row with `LANES` columns from `first` on.
    #[inline(always)]
    unsafe fn fold_group<A: Copy, const LANES: usize>(
        &self,
        row: usize,
        first: usize,
        totals: &mut [A; LANES],
        fold: &mut impl FnMut(A, Position<'_>) -> A,
    ) {
        let mut lane = 0;
        while lane < LANES {
            let at = Position { block: self, row, column: first + lane, dense: true };
            totals[lane] = fold(totals[lane], at);
            lane += 1;
        }
    }

    /// The number of positions.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.rows.len * self.row.len
    }

    /// The length of a row.
    #[inline(always)]
    pub fn columns(&self) -> usize {
        self.row.len
    }

    /// How many columns are in whole runs of `run` elements that have no gaps.
    #[inline(always)]
    pub fn columns_in_runs(&self, run: usize) -> usize {
        if self.dense { self.row.len / run * run } else { 0 }
    }

    /// Folds each whole run of `RUN` elements into its own copy of `start`, which then goes to
    /// `finish`.
    #[inline(always)]
    pub fn fold_runs<A: Copy, const LANES: usize, const RUN: usize>(
        &self,
        start: [A; LANES],
        fold: &mut impl FnMut(A, Position<'_>) -> A,
        mut finish: impl FnMut([A; LANES]),
    ) {
        const { assert!(RUN.is_multiple_of(2 * LANES)) };
        let columns = self.columns_in_runs(RUN);
        let mut row = 0;
        while row < self.rows.len {
            let mut first = 0;
            while first < columns {
                let mut totals = start;
                let mut group = 0;
                while group < RUN {
                    // Two groups in each turn halve the cost of counting the turns.
                    // SAFETY: the run is inside a dense row, and holds an even number of groups.
                    unsafe {
                        self.fold_group(row, first + group, &mut totals, fold);
                        self.fold_group(row, first + group + LANES, &mut totals, fold);
                    }
                    group += 2 * LANES;
                    keep_groups_apart();
                }
                finish(totals);
                first += RUN;
            }
            row += 1;
        }
    }

    /// Cuts the columns from `first` on into blocks of at most `most` positions.
    #[inline(never)]
    pub fn split(&self, first: usize, most: usize, visit: Kernel<'_>) {
        let mut part = *self;
        for column in (first..self.row.len).step_by(most) {
            part.row.len = most.min(self.row.len - column);
            part.starts = moved(self.starts, self.row.distance(column));
            let height = most / part.row.len;
            let step = self.rows.strides.map(|stride| stride.wrapping_mul(height as isize));
            let mut left = self.rows.len;
            while left > 0 {
                part.rows.len = height.min(left);
                visit(&part);
                left -= part.rows.len;
                part.starts = moved(part.starts, Offsets(step));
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

/// The addresses may pass the end of a block, as long as they are not used there.
#[inline(always)]
fn moved(starts: [*mut u8; MAX_TRACKS], offsets: Offsets) -> [*mut u8; MAX_TRACKS] {
    from_fn(|at| starts[at].wrapping_offset(offsets.0[at]))
}
