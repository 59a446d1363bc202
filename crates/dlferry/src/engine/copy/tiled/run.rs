//! Carries out the plan of a tiled copy.

#![allow(unsafe_code)]

use super::gather::Gather;
use super::plan::{Cached, Plan, is_cached, tiling};
use super::staging::{Exit, Inbox, Outbox};
use crate::engine::axes::{Axis, Offset, for_each_offset, pieces};
use crate::engine::bounds::{Cursor, Ends};
use crate::engine::cast::Cast;
use crate::engine::copy::item_loop;
use crate::engine::simd::blocks::BlockKernels;
use crate::engine::simd::prefetch::{Ahead, LINE};
use crate::engine::simd::prefetch_line;

/// Copies the items along simplified `axes`, which are part of a result of `whole` bytes.
///
/// # Safety
/// Both sides must hold every item, and be disjoint. Each must lie in one allocation.
#[inline(never)]
pub unsafe fn copy(axes: &[Axis], ends: Ends, cast: &Cast, whole: usize) {
    let cached = is_cached(whole);
    let tiling = tiling(axes, cast, cached);
    let plan = Plan::new(&tiling.tile, cast, Cached { src: cached, dst: cached });
    let mut tiles = tiling.corners().map(|corner| ends.at(corner)).peekable();
    while let Some(tile) = tiles.next() {
        // SAFETY: each tile is inside the caller's layouts, and the plan is made for a tile.
        unsafe { plan.run(tile, cast, tiles.peek().map(|next| next.src)) }
    }
}

impl Plan {
    /// Copies one tile, and meanwhile prefetches the source of the `next`.
    ///
    /// # Safety
    /// The items along the planned axes must meet the conditions of [`copy`], and `cast` must be
    /// the one that was planned for.
    #[inline]
    pub unsafe fn run(&self, Ends { mut src, dst }: Ends, cast: &Cast, next: Option<Cursor>) {
        let lines = if next.is_some() { &self.lines[..] } else { &[] };
        let ahead = &mut Ahead::new(next.unwrap_or(src).address(), lines, self.work);
        // SAFETY: the caller vouches for the tile, and each part of the plan is made for the one
        // before.
        unsafe {
            if let Some(Inbox { buffer, gather }) = &self.inbox {
                gather.run(Ends { src, dst: buffer.start() }, ahead);
                src = buffer.start();
            }
            if let Some(outbox) = &self.outbox {
                self.gather.run(Ends { src, dst: outbox.buffer.start() }, ahead);
                outbox.flush(dst, cast, ahead);
            } else {
                self.gather.run(Ends { src, dst }, ahead);
            }
        }
    }
}

impl Gather {
    /// # Safety
    /// Both sides must hold the planned items at `ends`, and be disjoint. The bytes between
    /// the source's items must be mapped.
    unsafe fn run(&self, ends: Ends, ahead: &mut Ahead) {
        // SAFETY: the plans stay within those items and gaps, and came from a usable level.
        unsafe {
            match self {
                Self::Transpose(kernels, plan) => kernels.transpose(plan, ends, ahead),
                Self::Shuffle(kernels, plan) => kernels.shuffle(plan, ends, ahead),
                &Self::Items { size, row, ref outer } => {
                    let copy_items = item_loop(size);
                    let piece = (1024 / size).max(1);
                    for_each_offset(outer, Offset::ZERO, &mut |start| {
                        for (done, len) in pieces(row.len, piece) {
                            ahead.fetch(len * size);
                            copy_items(ends.at(start + row.offset(done)), row.with_len(len), size);
                        }
                    });
                }
            }
        }
    }
}

impl Outbox {
    /// # Safety
    /// The destination must hold a tile at `dst`, and `cast` must be the one that was planned for.
    unsafe fn flush(&self, dst: Cursor, cast: &Cast, ahead: &mut Ahead) {
        const PIECE: usize = 1024;
        let ends = Ends { src: self.buffer.start(), dst };
        // SAFETY: `new` laid the runs out inside the buffers and inside the tile.
        unsafe {
            match &self.exit {
                Exit::Cast(runs) => {
                    let item = Axis::run(1, cast.src_size, cast.dst_size);
                    for &start in &runs.starts {
                        for (done, len) in pieces(runs.len, PIECE) {
                            ahead.fetch(len * cast.src_size);
                            cast.run(ends.at(start + item.offset(done)), len);
                        }
                    }
                }
                Exit::Stream(kernels, runs) => {
                    let bytes = runs.len * cast.src_size;
                    for (index, &start) in runs.starts.iter().enumerate() {
                        if let Some(&later) = runs.starts.get(index + 8) {
                            prefetch_partial_lines(ends.at(later).dst.address(), bytes);
                        }
                        stream_run(kernels, ends.at(start), bytes, ahead);
                    }
                    // The next tile may write some of these bytes again.
                    (kernels.fence)();
                }
                Exit::Scatter { count, after, scatter } => {
                    cast.run(Ends { src: ends.src, dst: after.start() }, *count);
                    scatter.run(Ends { src: after.start(), dst }, ahead);
                }
            }
        }
    }
}

/// Lines that a run covers only in part must be read before they are written.
fn prefetch_partial_lines(run: *const u8, bytes: usize) {
    for edge in [run, run.wrapping_add(bytes)] {
        if !edge.addr().is_multiple_of(LINE) {
            prefetch_line(edge);
        }
    }
}

/// Copies a run. Its whole cache lines bypass the cache, and its edges do not.
///
/// # Safety
/// Both sides must hold `bytes`, which is at least a line, and be disjoint. The kernels' `fence`
/// must be called before the destination is touched again.
unsafe fn stream_run(kernels: &BlockKernels, run: Ends, bytes: usize, ahead: &mut Ahead) {
    const PIECE: usize = 16;
    let at = |byte: usize| run.at(Offset([byte as isize; 2]));
    let head = run.dst.address().addr().wrapping_neg() % LINE;
    let lines = (bytes - head) / LINE;
    let tail = (bytes - head) % LINE;
    // SAFETY: the head, the lines and the tail are the run.
    unsafe {
        for (done, count) in pieces(lines, PIECE) {
            ahead.fetch(count * LINE);
            kernels.stream(at(head + done * LINE), count);
        }
        for (edge, len) in [(run, head), (at(bytes - tail), tail)] {
            if len > 0 {
                edge.src.span(len).copy_to_nonoverlapping(edge.dst.span(len), len);
            }
        }
    }
}
