//! Copies and casts between layouts whose items start on bytes.

#![allow(unsafe_code)]

use std::mem::MaybeUninit;

use super::axes::{Axes, Axis, Offset, split_inner, split_run, volume, walk};
use super::bounds::{Cursor, Ends};
use super::cast::Cast;
use super::kernels::Level;
use super::tiled::{self, Cached, Plan};
use super::{MINIATURE, items};

/// Below this many runs, planning tiles costs more than it saves.
const FEW_RUNS: usize = if MINIATURE { 32 } else { 2048 };
/// From this many bytes, a run is copied at full memory bandwidth without tiles.
const LONG_RUN: usize = 4096;

/// Copies along simplified `axes`. `whole` is the size in bytes of the result that this is
/// part of, which tells whether it can stay in the cache.
///
/// # Safety
/// As for [`super::Conversion::copy`].
#[inline]
pub(super) unsafe fn copy(axes: &[Axis], ends: Ends, cast: &Cast, whole: usize) {
    let (run, outer) = split_run(axes, cast.src_size, cast.dst_size);
    // SAFETY: every route touches the caller's items only.
    unsafe {
        if outer.is_empty() {
            cast.run(ends, run);
        } else if wants_tiles(axes, cast, FEW_RUNS) {
            tiled::copy(axes, ends, cast, whole);
        } else if cast.is_identity() {
            items::copy(axes, ends, cast.src_size);
        } else if run > 1 {
            walk(outer, Offset::default(), &mut |row| cast.run(ends.at(row), run));
        } else {
            cast_strided_rows(axes, ends, cast);
        }
    }
}

#[inline]
fn wants_tiles(axes: &[Axis], cast: &Cast, least_runs: usize) -> bool {
    let (run, outer) = split_run(axes, cast.src_size, cast.dst_size);
    volume(outer) >= least_runs && run * cast.src_size < LONG_RUN && cast.level() != Level::Scalar
}

/// A copy of one tile's worth of items, planned once and run at many places.
pub(super) struct Transfer {
    axes: Vec<Axis>,
    start: Offset,
    cast: Cast,
    plan: Option<Plan>,
}

impl Transfer {
    /// For `axes` in any order.
    pub fn new(mut axes: Axes, cast: Cast, prefetch: bool) -> Self {
        let start = axes.simplify();
        let cached = Cached { src: !prefetch, dst: true };
        // A plan that is used many times pays for itself on fewer runs.
        let plan = wants_tiles(&axes, &cast, FEW_RUNS / 8).then(|| Plan::new(&axes, &cast, cached));
        Self { axes: axes.to_vec(), start, cast, plan }
    }

    /// Copies the items at `ends`. `next` is where the source of the next run will be.
    ///
    /// # Safety
    /// As for [`copy`], along the axes given to [`Transfer::new`].
    pub unsafe fn run(&mut self, ends: Ends, next: Option<Cursor>) {
        let ends = ends.at(self.start);
        let next = next.map(|next| next.offset(self.start.src));
        // SAFETY: the caller's promise, for the same items in another order.
        unsafe {
            match &mut self.plan {
                Some(plan) => plan.run(ends, &self.cast, next),
                None => copy(&self.axes, ends, &self.cast, 0),
            }
        }
    }
}

/// Collects part of a row, casts it and spreads it out again.
///
/// # Safety
/// As for [`copy`].
#[inline(never)]
unsafe fn cast_strided_rows(axes: &[Axis], ends: Ends, cast: &Cast) {
    const CHUNK: usize = 128;
    let mut buffers = [[MaybeUninit::<u128>::uninit(); CHUNK]; 2];
    let [before, after] =
        buffers.each_mut().map(|buffer| Cursor::of_buffer(buffer.as_mut_ptr(), CHUNK));
    let (row, outer) = split_inner(axes);
    let src_size = cast.src_size;
    let dst_size = cast.dst_size;
    let collect = items::item_loop(src_size);
    let spread = items::item_loop(dst_size);
    walk(outer, Offset::default(), &mut |start| {
        for done in (0..row.len).step_by(CHUNK) {
            let Ends { src, dst } = ends.at(start + row.offset(done));
            let len = CHUNK.min(row.len - done);
            let inward = Axis { len, src: row.src, dst: src_size as isize };
            let outward = Axis { len, src: dst_size as isize, dst: row.dst };
            // SAFETY: the chunk is inside the row, and no lane that casts exceeds a `u128`.
            unsafe {
                collect(Ends { src, dst: before }, inward, src_size);
                cast.run(Ends { src: before, dst: after }, len);
                spread(Ends { src: after, dst }, outward, dst_size);
            }
        }
    });
}
