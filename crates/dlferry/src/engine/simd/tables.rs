//! The tables that the block kernels follow. Their constructors uphold what the kernels assume
//! of a table on its own, and `check` holds its offsets against the memory that it is run on.

#![cfg_attr(
    any(miri, not(any(target_arch = "x86_64", target_arch = "aarch64"))),
    allow(dead_code, reason = "no kernel here reads them")
)]

use super::prefetch::LINE;
use crate::engine::axes::Offset;
use crate::engine::bounds::{Cursor, Ends};

/// The bytes that every vector unit can shuffle freely.
pub const BLOCK: usize = 16;
/// The cells that a shuffle takes at once.
pub const CELLS: usize = 4;

/// Matrices whose rows are contiguous in the source and whose columns are contiguous in the
/// destination. The tables let either span several axes.
pub struct Transposition {
    pub(super) item_size: usize,
    pub(super) form: Form,
    /// Where each row starts in the source.
    pub(super) rows: Vec<isize>,
    /// Where each column starts in the destination.
    pub(super) columns: Vec<isize>,
    /// Where each matrix starts.
    pub(super) cells: Vec<Offset>,
    /// The columns that are finished before the next are begun: all, or at least two squares.
    pub(super) strip: usize,
}

impl Transposition {
    /// `None` if no kernel takes matrices of this size.
    pub fn new(
        item_size: usize,
        rows: Vec<isize>,
        columns: Vec<isize>,
        cells: Vec<Offset>,
    ) -> Option<Self> {
        let form = Form::of(item_size, rows.len(), columns.len())?;
        Some(Self { item_size, form, strip: columns.len(), rows, columns, cells })
    }

    /// This transposition, a cache line of each row at a time. So few columns are then written that
    /// they stay in L1, even if they compete for its sets. `None` if they would all want one set,
    /// or if the kernel for this form takes no strips.
    pub fn in_strips(self) -> Option<Self> {
        const SETS_REPEAT_AFTER: isize = 4096;
        let strip = (LINE / self.item_size).min(self.columns.len());
        let fits = self.form == Form::Large
            && self.item_size >= 4
            && (self.columns[1] - self.columns[0]) % SETS_REPEAT_AFTER != 0;
        fits.then_some(Self { strip, ..self })
    }

    pub fn shorter_side(&self) -> usize {
        self.rows.len().min(self.columns.len())
    }

    pub(super) fn check(&self, ends: Ends) {
        let rows = extremes(self.rows.iter().copied());
        let columns = extremes(self.columns.iter().copied());
        for &cell in &self.cells {
            check_runs(ends.at(cell).src, rows, self.columns.len() * self.item_size);
            check_runs(ends.at(cell).dst, columns, self.rows.len() * self.item_size);
        }
    }
}

/// How a matrix compares with a *square*, whose rows are one block each. An item takes a *slot*
/// in a block, which is its size rounded up to a power of two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// At least two squares each way.
    Large,
    /// At least one square each way.
    Whole,
    /// At least one square each way, with items of 3 bytes in slots of 4.
    Threes,
    /// Between half a square and one high, for items of 1 or 2 bytes.
    FewRows,
    /// Between half a square and one wide, for items of 1 or 2 bytes.
    FewColumns,
}

impl Form {
    pub fn of(item_size: usize, height: usize, width: usize) -> Option<Self> {
        let side = BLOCK / item_size.next_power_of_two();
        let shorter = height.min(width);
        let longer = height.max(width);
        Some(match item_size {
            _ if !Self::takes_items_of(item_size) || shorter < 2 || longer < side => return None,
            3 if shorter >= side => Self::Threes,
            _ if shorter >= 2 * side => Self::Large,
            _ if shorter >= side => Self::Whole,
            1 | 2 if 2 * shorter >= side && height < width => Self::FewRows,
            1 | 2 if 2 * shorter >= side => Self::FewColumns,
            _ => return None,
        })
    }

    pub fn takes_items_of(size: usize) -> bool {
        matches!(size, 1..=4 | 8 | 16)
    }
}

/// A program that assembles blocks of the destination from blocks of the source.
pub struct Shuffle {
    /// Where each block goes, and how many of the terms make it.
    pub(super) blocks: Vec<(isize, usize)>,
    pub(super) terms: Vec<Term>,
    /// Where the program runs.
    pub(super) cells: Vec<[Offset; CELLS]>,
    /// Whether each cell of a group moves straight through its own part of the source, which the
    /// hardware prefetcher can follow.
    pub is_sequential: bool,
}

impl Shuffle {
    /// # Panics
    /// Unless the blocks use up exactly the terms.
    pub fn new(
        blocks: Vec<(isize, usize)>,
        terms: Vec<Term>,
        cells: Vec<[Offset; CELLS]>,
        is_sequential: bool,
    ) -> Self {
        let unused = blocks.iter().try_fold(terms.len(), |left, block| left.checked_sub(block.1));
        assert_eq!(unused, Some(0), "a shuffle's blocks must use up its terms");
        Self { blocks, terms, cells, is_sequential }
    }

    /// The average number of loads that make a block, rounded down.
    pub fn loads_per_block(&self) -> usize {
        self.terms.len() / self.blocks.len()
    }

    pub(super) fn check(&self, ends: Ends) {
        let loads = extremes(self.terms.iter().map(|term| term.offset));
        let stores = extremes(self.blocks.iter().map(|block| block.0));
        for &cell in self.cells.as_flattened() {
            check_runs(ends.at(cell).src, loads, BLOCK);
            check_runs(ends.at(cell).dst, stores, BLOCK);
        }
    }
}

/// Some bytes of the source block at `offset`.
pub struct Term {
    /// For each byte of the result, its index in that block, or [`Term::NOTHING`].
    pub picks: [u8; BLOCK],
    pub offset: isize,
}

impl Term {
    pub const NOTHING: u8 = 0x80;
}

/// The least and the greatest of some offsets.
fn extremes(offsets: impl Iterator<Item = isize> + Clone) -> [Option<isize>; 2] {
    [offsets.clone().min(), offsets.max()]
}

#[track_caller]
fn check_runs(base: Cursor, starts: [Option<isize>; 2], len: usize) {
    for start in starts.into_iter().flatten() {
        base.offset(start).span(len);
    }
}
