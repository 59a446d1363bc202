//! What is noted about a call's reductions, so that its function can be replayed for one element.

#![allow(unsafe_code)]

use core::cell::Cell;
use core::marker::PhantomData;

use crate::Number;
use crate::unrolled::MOST;

/// The most reductions of numbers with derivatives in one call. Each takes a slot.
pub const MOST_REDUCTIONS: usize = 8;
/// The most reductions of plain floats, which counts and searches are too.
pub const MOST_CONSTANTS: usize = 32;
/// The numbers of a journal: each reduction's value, each slot's adjoint, and each reduction's slopes.
pub(super) const NOTES: usize = MOST_REDUCTIONS + MOST + MOST_REDUCTIONS * MOST;

/// Cells of numbers whose type is left out, since a row's context is the same for every type.
#[derive(Clone, Copy)]
pub(super) struct Cells<'a, const LEN: usize> {
    start: *const (),
    size_and_alignment: [usize; 2],
    cells: PhantomData<&'a Cell<()>>,
}

impl<'a, const LEN: usize> Cells<'a, LEN> {
    #[inline(always)]
    pub fn new<N: Number>(cells: &'a [Cell<N>; LEN]) -> Self {
        let size_and_alignment = [size_of::<N>(), align_of::<N>()];
        Self { start: cells.as_ptr().cast(), size_and_alignment, cells: PhantomData }
    }

    #[inline(always)]
    pub fn get<N: Number>(self) -> &'a [Cell<N>; LEN] {
        let [size, alignment] = self.size_and_alignment;
        assert!(size == size_of::<N>() && alignment == align_of::<N>());
        // SAFETY: the cells live for `'a` and have the layout of these. Any bits are a valid number.
        unsafe { &*self.start.cast() }
    }
}

/// The notes of one call, and how far the present run of its function has come in them.
#[derive(Clone, Copy)]
pub struct Journal<'a> {
    pub(super) reductions_seen: &'a Cell<usize>,
    pub(super) constants_seen: &'a Cell<usize>,
    pub(super) has_assigned: &'a Cell<bool>,
    pub(super) constants: &'a [Cell<f64>; MOST_CONSTANTS],
    pub(super) notes: Cells<'a, NOTES>,
}

impl<'a> Journal<'a> {
    /// The place of the next plain reduction's outcome, unless there are too many.
    #[inline(always)]
    pub(crate) fn next_constant(self) -> Option<&'a Cell<f64>> {
        self.constants.get(self.constants_seen.replace(self.constants_seen.get() + 1))
    }

    #[cfg(dlferry_gpu)]
    #[inline(always)]
    pub(crate) fn reductions_so_far(self) -> usize {
        self.reductions_seen.get()
    }

    /// The slot of the next reduction, unless there are too many.
    #[inline(always)]
    pub(super) fn next_reduction(self) -> Option<usize> {
        let slot = self.reductions_seen.replace(self.reductions_seen.get() + 1);
        if slot < MOST_REDUCTIONS { Some(slot) } else { None }
    }

    #[inline(always)]
    pub(super) fn value<N: Number>(self, reduction: usize) -> &'a Cell<N> {
        &self.notes.get()[reduction]
    }

    /// The gradient of what a slot stands for.
    #[inline(always)]
    pub(super) fn adjoint<N: Number>(self, slot: usize) -> &'a Cell<N> {
        &self.notes.get()[MOST_REDUCTIONS + slot]
    }

    /// The slope of a reduction against a single value, or against an earlier reduction.
    #[inline(always)]
    pub(super) fn slope<N: Number>(self, reduction: usize, slot: usize) -> &'a Cell<N> {
        &self.notes.get()[MOST_REDUCTIONS + MOST * (1 + reduction) + slot]
    }
}

/// A run of the function for one element of each row that has some length.
#[derive(Clone, Copy)]
pub struct Replay<'a> {
    /// `None` if all the rows are known to have it.
    pub(super) len: Option<usize>,
    pub(crate) index: usize,
    /// The gradient of each row's element, so far.
    pub(super) gradients: Cells<'a, MOST>,
}

impl Replay<'_> {
    /// Whether a row of that length has an element in this run.
    #[inline(always)]
    pub(crate) fn covers(self, len: usize) -> bool {
        self.len.is_none() || self.len == Some(len)
    }
}
