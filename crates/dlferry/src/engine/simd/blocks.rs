//! The two kernels that rearrange bytes in registers, written once for every instruction set.

#![allow(unsafe_code)]
#![cfg_attr(
    any(miri, not(any(target_arch = "x86_64", target_arch = "aarch64"))),
    expect(dead_code, reason = "no instruction set here implements `Pair`")
)]

use std::mem::MaybeUninit;

use super::prefetch::{Ahead, LINE};
use super::tables::{BLOCK, CELLS, Form, Shuffle, Transposition};
use crate::engine::axes::windows;
use crate::engine::bounds::{CHECKED, Ends};

/// The kernels of one instruction set.
pub struct BlockKernels {
    /// For slots of 1, 2, 4, 8 and 16 bytes.
    pub(super) transpose: [unsafe fn(&Transposition, Ends, &mut Ahead); 5],
    pub(super) shuffle: unsafe fn(&Shuffle, Ends, &mut Ahead),
    pub(super) stream: unsafe fn(*const u8, *mut u8, usize),
    /// Orders what `stream` wrote before any later access.
    pub fence: fn(),
}

impl BlockKernels {
    /// # Safety
    /// Both sides must hold the planned items at `ends`, and be disjoint.
    #[inline]
    pub unsafe fn transpose(&self, plan: &Transposition, ends: Ends, ahead: &mut Ahead) {
        if CHECKED {
            plan.check(ends);
        }
        let slot = plan.item_size.next_power_of_two().ilog2() as usize;
        // SAFETY: both sides hold the planned items. This is the kernel for their size, and it
        // comes from a level that the processor has.
        unsafe { self.transpose[slot](plan, ends, ahead) }
    }

    /// # Safety
    /// Both sides must hold the planned items at `ends`, and be disjoint. The bytes between the
    /// source's items must be mapped.
    #[inline]
    pub unsafe fn shuffle(&self, plan: &Shuffle, ends: Ends, ahead: &mut Ahead) {
        if CHECKED {
            plan.check(ends);
        }
        // SAFETY: both sides hold the planned items, and the kernel's level is one that can run.
        unsafe { (self.shuffle)(plan, ends, ahead) }
    }

    /// Copies whole cache lines with non-temporal stores, which bypass the cache.
    ///
    /// # Safety
    /// Both sides must hold that many and be disjoint, and the destination must start on a line.
    /// `fence` must be called before those lines are touched again.
    #[inline]
    pub unsafe fn stream(&self, ends: Ends, lines: usize) {
        let src = ends.src.span(lines * LINE);
        let dst = ends.dst.span(lines * LINE);
        debug_assert!(dst.addr().is_multiple_of(LINE));
        // SAFETY: both sides hold the lines, and the kernel's level is one that can run.
        unsafe { (self.stream)(src, dst, lines) }
    }
}

/// Two blocks in registers, in their order in memory.
pub(super) trait Pair: Copy {
    /// # Safety
    /// The processor must have the implementation's features.
    unsafe fn zero() -> Self;
    /// # Safety
    /// The processor must have the implementation's features.
    /// A block must be readable at each address.
    unsafe fn load(first: *const u8, second: *const u8) -> Self;
    /// Loads the blocks `offset` after two addresses. They may include bytes between a
    /// tensor's elements, which another thread is free to write; so this is assembly, for
    /// which such a read is no data race. The caller discards those bytes.
    ///
    /// # Safety
    /// The processor must have the implementation's features.
    /// Both blocks must be mapped.
    unsafe fn load_with_gaps(first: *const u8, second: *const u8, offset: isize) -> Self;
    /// # Safety
    /// The processor must have the implementation's features.
    /// A block must be writable at each address.
    unsafe fn store(self, first: *mut u8, second: *mut u8);
    /// Makes each block of the first 8 and the last 8 of `len` bytes, which is 8 to 16.
    ///
    /// # Safety
    /// The processor must have the implementation's features.
    /// `len` bytes must be readable at each address.
    unsafe fn load_ends(first: *const u8, second: *const u8, len: usize) -> Self;
    /// Stores the halves of each block as the first 8 and the last 8 of `len` bytes.
    ///
    /// # Safety
    /// The processor must have the implementation's features.
    /// `len` bytes must be writable at each address.
    unsafe fn store_ends(self, first: *mut u8, second: *mut u8, len: usize);
    /// Interleaves items of `size` bytes in each block: the low halves, then the high halves.
    /// For the size of a block, gives the first blocks and then the second ones.
    ///
    /// # Safety
    /// The processor must have the implementation's features.
    unsafe fn zip(self, other: Self, size: usize) -> [Self; 2];
    /// Adds the picked bytes of each block of `source` to this one's.
    ///
    /// # Safety
    /// The processor must have the implementation's features.
    unsafe fn merge(self, source: Self, picks: &[u8; BLOCK]) -> Self;
}

/// Transposes matrices in squares of `N` by `N` slots.
///
/// # Safety
/// The conditions of [`BlockKernels::transpose`] must hold. `N` slots of the plan's items must make
/// a block, and the processor must have the features of `P`.
#[inline(always)]
pub(super) unsafe fn transpose<P: Pair, const N: usize>(
    plan: &Transposition,
    ends: Ends,
    ahead: &mut Ahead,
) {
    for &cell in &plan.cells {
        let ends = ends.at(cell);
        // SAFETY: the caller vouches for the plan and for the processor.
        unsafe {
            match plan.form {
                Form::Large if N >= 8 => eight_rows_at_a_time::<P, N>(plan, ends, ahead),
                Form::Large => four_at_a_time::<P, N>(plan, ends, ahead),
                Form::Whole => two_at_a_time::<P, N>(Form::Whole, plan, ends, ahead),
                Form::Threes if N == 4 => two_at_a_time::<P, N>(Form::Threes, plan, ends, ahead),
                Form::FewRows if N >= 8 => two_at_a_time::<P, N>(Form::FewRows, plan, ends, ahead),
                Form::FewColumns if N >= 8 => {
                    two_at_a_time::<P, N>(Form::FewColumns, plan, ends, ahead)
                }
                _ => unreachable!("`Form::of` matches the form to the size"),
            }
        }
    }
}

/// Transposes the rows of items of `size` bytes in each half of the pairs.
///
/// # Safety
/// The processor must have the features of `P`.
#[inline(always)]
unsafe fn turn<P: Pair, const N: usize>(mut square: [P; N], size: usize) -> [P; N] {
    // Each perfect shuffle moves one bit of the row number into the column's.
    for _ in 0..N.ilog2() {
        let before = square;
        for row in 0..N / 2 {
            // SAFETY: the caller vouches for the processor.
            let zipped = unsafe { before[row].zip(before[row + N / 2], size) };
            [square[2 * row], square[2 * row + 1]] = zipped;
        }
    }
    square
}

/// Takes two whole squares by two, so that each load and each store moves a pair.
///
/// # Safety
/// The conditions of [`transpose`] must hold, with a plan of [`Form::Large`].
#[inline(always)]
unsafe fn four_at_a_time<P: Pair, const N: usize>(
    plan: &Transposition,
    ends: Ends,
    ahead: &mut Ahead,
) {
    let rows = &plan.rows[..];
    let columns = &plan.columns[..];
    for strip in windows(columns.len(), plan.strip) {
        for top in windows(rows.len(), 2 * N) {
            for left in windows(plan.strip, 2 * N).map(|left| strip + left) {
                ahead.fetch(4 * N * BLOCK);
                // SAFETY: the windows are inside the tables, which the caller vouches for.
                unsafe {
                    let src = ends.src.address().add(left * BLOCK / N);
                    let dst = ends.dst.address().add(top * BLOCK / N);
                    let load = |row| src.offset(*rows.get_unchecked(top + row)).cast::<P>();
                    let store =
                        |column| dst.offset(*columns.get_unchecked(left + column)).cast::<P>();
                    let upper = turn::<P, N>(
                        std::array::from_fn(|row| load(row).read_unaligned()),
                        BLOCK / N,
                    );
                    let lower = turn::<P, N>(
                        std::array::from_fn(|row| load(N + row).read_unaligned()),
                        BLOCK / N,
                    );
                    for column in 0..N {
                        let [first, second] = upper[column].zip(lower[column], BLOCK);
                        store(column).write_unaligned(first);
                        store(N + column).write_unaligned(second);
                    }
                }
            }
        }
    }
}

/// Takes two squares by two, for items of 1 or 2 bytes. Those squares have more rows than there
/// are registers, or lines in a set of the cache. Eight rows are turned along their length into
/// a buffer, then the next eight, and a second pass joins the pieces of each column.
///
/// # Safety
/// The conditions of [`transpose`] must hold, with a plan of [`Form::Large`] and an `N` of 8 or 16.
#[inline(always)]
unsafe fn eight_rows_at_a_time<P: Pair, const N: usize>(
    plan: &Transposition,
    ends: Ends,
    ahead: &mut Ahead,
) {
    const STRETCH: usize = 8;
    let rows = &plan.rows[..];
    let columns = &plan.columns[..];
    let size = BLOCK / N;
    let count = columns.len().div_ceil(2 * N);
    let last = columns.len() - 2 * N;
    let mut turned = [[MaybeUninit::<[P; 8]>::uninit(); 4]; STRETCH];
    for top in windows(rows.len(), 2 * N) {
        for first in (0..count).step_by(STRETCH) {
            let turned = &mut turned[..STRETCH.min(count - first)];
            let left = |index: usize| ((first + index) * 2 * N).min(last);
            // SAFETY: the windows are inside the tables, which the caller vouches for. The
            // second pass reads just what the first wrote.
            unsafe {
                for group in 0..N / 4 {
                    let starts = rows.as_ptr().add(top + 8 * group).cast::<[isize; 8]>().read();
                    for (index, groups) in turned.iter_mut().enumerate() {
                        ahead.fetch(8 * BLOCK);
                        let src = ends.src.address().add(left(index) * size);
                        let load =
                            |row: usize| src.offset(starts[row]).cast::<P>().read_unaligned();
                        groups[group].write(turn(std::array::from_fn(load), size));
                    }
                }
                let dst = ends.dst.address().add(top * size);
                for (index, groups) in turned.iter().enumerate() {
                    ahead.fetch(2 * N * BLOCK);
                    let starts = columns.as_ptr().add(left(index));
                    for piece in 0..8 {
                        let of = |group: usize| groups[group].assume_init_ref()[piece];
                        let (upper, lower) = match size {
                            1 => (of(0).zip(of(1), 8), of(2).zip(of(3), 8)),
                            _ => ([of(0); 2], [of(1); 2]),
                        };
                        for part in 0..N / 8 {
                            let column = piece * (N / 8) + part;
                            let store = |column| dst.offset(*starts.add(column)).cast::<P>();
                            let [first, second] = upper[part].zip(lower[part], BLOCK);
                            store(column).write_unaligned(first);
                            store(N + column).write_unaligned(second);
                        }
                    }
                }
            }
        }
    }
}

/// Takes two neighbouring squares. `form` is a constant at each call, so its branches vanish.
///
/// # Safety
/// The conditions of [`transpose`] must hold, with a plan of that form.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "the index also names the row or the column")]
unsafe fn two_at_a_time<P: Pair, const N: usize>(
    form: Form,
    plan: &Transposition,
    ends: Ends,
    ahead: &mut Ahead,
) {
    const TO_SLOTS: [u8; BLOCK] = [0, 1, 2, 0, 3, 4, 5, 0, 6, 7, 12, 0, 13, 14, 15, 0];
    const TO_ENDS: [u8; BLOCK] = [0, 1, 2, 4, 5, 6, 8, 9, 5, 6, 8, 9, 10, 12, 13, 14];
    let rows = &plan.rows[..];
    let columns = &plan.columns[..];
    let size = if form == Form::Threes { 3 } else { BLOCK / N };
    let height = if form == Form::FewRows { rows.len() } else { N };
    let width = if form == Form::FewColumns { columns.len() } else { N };
    // The squares follow each other along the rows, unless those are short.
    let stacked = form == Form::FewColumns;
    let last = if stacked { rows.len() } else { columns.len() } - N;
    let bands = if stacked { windows(width, width) } else { windows(rows.len(), height) };
    for band in bands {
        // A square of `len` lines takes the first and the last `N / 2`, as `load_ends` does.
        let line = |index: usize, len: usize| if index < N / 2 { index } else { index + len - N };
        let mut along = 0;
        while along < last + N {
            ahead.fetch(2 * height * width * size);
            let first = along.min(last);
            let second = (along + N).min(last);
            let [first, second] =
                if stacked { [(first, 0), (second, 0)] } else { [(band, first), (band, second)] };
            // SAFETY: both squares are inside the tables, which the caller vouches for.
            unsafe {
                let row = |(top, left): (usize, usize), index| {
                    ends.src
                        .address()
                        .add(left * size)
                        .offset(*rows.get_unchecked(top + line(index, height)))
                };
                let column = |(top, left): (usize, usize), index| {
                    ends.dst
                        .address()
                        .add(top * size)
                        .offset(*columns.get_unchecked(left + line(index, width)))
                };
                let mut square = [P::zero(); N];
                for index in 0..N {
                    let a = row(first, index);
                    let b = row(second, index);
                    square[index] = match form {
                        Form::FewColumns => P::load_ends(a, b, width * size),
                        Form::Threes => P::zero().merge(P::load_ends(a, b, 12), &TO_SLOTS),
                        _ => P::load(a, b),
                    };
                }
                let square = turn(square, BLOCK / N);
                for index in 0..N {
                    let a = column(first, index);
                    let b = column(second, index);
                    match form {
                        Form::FewRows => square[index].store_ends(a, b, height * size),
                        Form::Threes => {
                            P::zero().merge(square[index], &TO_ENDS).store_ends(a, b, 12)
                        }
                        _ => square[index].store(a, b),
                    }
                }
            }
            along += 2 * N;
        }
    }
}

/// # Safety
/// The conditions of [`BlockKernels::shuffle`] must hold, on a processor with the features of `P`.
#[inline(always)]
pub(super) unsafe fn shuffle<P: Pair>(plan: &Shuffle, ends: Ends, ahead: &mut Ahead) {
    for cells in &plan.cells {
        let src = cells.map(|cell| ends.at(cell).src.address());
        let dst = cells.map(|cell| ends.at(cell).dst.address());
        let mut terms = plan.terms.as_slice();
        ahead.fetch(CELLS * BLOCK * plan.blocks.len());
        for &(at, count) in &plan.blocks {
            // SAFETY: `Shuffle::new` made sure that the counts add up to the number of terms, and
            // the caller vouches for the plan and for the processor.
            unsafe {
                let mut ab = P::zero();
                let mut cd = P::zero();
                let (own, later) = terms.split_at_unchecked(count);
                for term in own {
                    ab = ab.merge(P::load_with_gaps(src[0], src[1], term.offset), &term.picks);
                    cd = cd.merge(P::load_with_gaps(src[2], src[3], term.offset), &term.picks);
                }
                ab.store(dst[0].offset(at), dst[1].offset(at));
                cd.store(dst[2].offset(at), dst[3].offset(at));
                terms = later;
            }
        }
    }
}
