//! Fetches the next tile's source while the current tile is worked on.
//!
//! A tile's runs are too short for the processor to see the pattern by itself.

use super::axes::{Axes, Axis, Offset, walk};
use super::kernels::prefetch;

/// The size of a cache line.
pub(super) const LINE: usize = 64;

/// An offset in each cache line that the source of `tile` touches, in address order.
pub(super) fn source_lines(tile: &[Axis], item_size: usize) -> Vec<isize> {
    let mut start = Offset::default();
    let mut axes = Axes::new();
    for &axis in tile.iter().filter(|axis| axis.src != 0) {
        start.src += axis.offset(axis.len - 1).src.min(0);
        axes.push(Axis { src: axis.src.abs(), ..axis });
    }
    axes.sort_unstable_by_key(|axis| axis.src);
    let (mut span, mut outer) = (item_size, &axes[..]);
    while let [axis, rest @ ..] = outer
        && axis.src as usize <= span + LINE
    {
        span += axis.offset(axis.len - 1).src as usize;
        outer = rest;
    }
    let mut lines = Vec::new();
    walk(outer, start, &mut |run| {
        let inside = (0..span - 1).step_by(LINE).chain([span - 1]);
        lines.extend(inside.map(|offset| run.src + offset as isize));
    });
    lines
}

/// Lines to fetch, at a pace set by the work done meanwhile.
pub(super) struct Ahead<'a> {
    base: *const u8,
    lines: &'a [isize],
    /// Lines for each byte of work, and lines owed, both in units of 1 / [`Self::WHOLE`].
    pace: usize,
    owed: usize,
}

impl<'a> Ahead<'a> {
    const WHOLE: usize = 1 << 12;

    /// Spreads `lines` after `base` over `work` bytes.
    pub fn new(base: *const u8, lines: &'a [isize], work: usize) -> Self {
        Self { base, lines, pace: (lines.len() * Self::WHOLE).div_ceil(work), owed: 0 }
    }

    /// Fetches the share of `work` bytes.
    #[inline(always)]
    pub fn fetch(&mut self, work: usize) {
        self.owed += work * self.pace;
        let (now, later) = self.lines.split_at((self.owed / Self::WHOLE).min(self.lines.len()));
        for &line in now {
            prefetch(self.base.wrapping_offset(line));
        }
        (self.lines, self.owed) = (later, self.owed % Self::WHOLE);
    }
}
