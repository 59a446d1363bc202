//! Decides how large the tiles are, and which buffers they pass through.

use super::gather::Gather;
use super::staging::{Inbox, Outbox};
use crate::engine::MINIATURE;
use crate::engine::axes::{Axes, Axis, DST, Offset, SRC, for_each_offset, split_run, volume};
use crate::engine::cast::Cast;
use crate::engine::simd::prefetch::{GROUP, LINE};
use crate::engine::tiling::Tiling;

/// The source bytes in a tile. With the next tile and the outbox, it fits in L2.
const TILE_BYTES: usize = if MINIATURE { 8 << 10 } else { 128 << 10 };
/// A result of up to this many bytes is probably in the cache, and is wanted there.
const CACHED_BYTES: usize = if MINIATURE { 4 << 10 } else { 4 << 20 };
/// Rows that lie a multiple of this apart compete for a few sets of the L1 cache.
const CONFLICTING_STRIDE: isize = 512;

/// Whether a result of `whole` bytes is probably in the cache.
pub fn is_cached(whole: usize) -> bool {
    whole <= CACHED_BYTES
}

/// The tiles for simplified `axes`.
#[inline]
pub(super) fn tiling<'a>(axes: &'a [Axis], cast: &Cast, cached: bool) -> Tiling<'a> {
    // The gaps of a strided source share its cache lines, so they count towards the tile.
    let least_stride = axes.iter().map(|axis| axis.source_key()).min().unwrap_or(0);
    let footprint = least_stride.saturating_add(1).min(LINE);
    let footprint = footprint.max(cast.src_size).max(cast.dst_size / 4);
    let tile_bytes = if cached { TILE_BYTES / 4 } else { TILE_BYTES };
    Tiling::new(axes, (tile_bytes / footprint).max(1), cast.dst_size)
}

/// Which sides of a copy are probably in the cache.
#[derive(Clone, Copy)]
pub struct Cached {
    pub src: bool,
    pub dst: bool,
}

/// What is done to each tile of one copy.
pub struct Plan {
    pub(super) inbox: Option<Inbox>,
    pub(super) gather: Gather,
    pub(super) outbox: Option<Outbox>,
    /// The cache lines of a tile's source to prefetch.
    pub(super) lines: Vec<[isize; GROUP]>,
    /// The bytes that all the passes over one tile move.
    pub(super) work: usize,
}

impl Plan {
    /// Plans tiles along `axes`, which are sorted by the destination's strides.
    pub fn new(axes: &[Axis], cast: &Cast, cached: Cached) -> Self {
        let size = cast.src_size;
        let level = cast.level;
        let mut tile: Axes = axes.iter().copied().collect();

        let wants_outbox = wants_outbox(&tile, cast, cached.dst);
        if wants_outbox
            && cached.src
            && cached.dst
            && cast.is_identity()
            && let Some(gather) = Gather::in_strips(&tile, size, level)
        {
            let work = volume(&tile) * size;
            return Self { inbox: None, gather, outbox: None, lines: Vec::new(), work };
        }
        let outbox = wants_outbox.then(|| Outbox::new(&mut tile, cast, !cached.dst));
        tile.simplify(DST);
        let mut gather = Gather::new(&tile, size, level);
        let mut inbox = None;
        if wants_inbox(&tile, size, &gather) {
            inbox = Some(Inbox::new(&mut tile, size, level));
            tile.simplify(DST);
            gather = Gather::new(&tile, size, level);
        }
        let is_sequential =
            inbox.is_none() && matches!(&gather, Gather::Shuffle(_, plan) if plan.is_sequential);
        let lines = if cached.src || is_sequential { Vec::new() } else { source_lines(axes, size) };
        let passes = 1 + usize::from(inbox.is_some()) + usize::from(outbox.is_some());
        let work = passes * volume(&tile) * size;
        Self { inbox, gather, outbox, lines, work }
    }
}

/// Whether `gather` is held back by how the source of `tile` lies: with gaps that rule out a
/// transposition, or in many rows that compete for the cache and are each read bit by bit.
fn wants_inbox(tile: &[Axis], size: usize, gather: &Gather) -> bool {
    let (run, axes) = split_run(tile, size, size);
    let size = run * size;
    let Some(across) = axes.iter().min_by_key(|axis| axis.source_key()) else { return false };
    if *across == axes[0] || across.source_key() >= LINE / 2 {
        return false;
    }
    let gaps = across.src().unsigned_abs() > size;
    let rivals = axes.iter().filter(|axis| axis.src() != 0 && axis.src() % CONFLICTING_STRIDE == 0);
    let crowded = rivals.map(|axis| axis.len).product::<usize>() > 16;
    let scattered = gather.is_slow() || axes[0].src().unsigned_abs() >= LINE;
    (gaps && scattered) || (crowded && !matches!(gather, Gather::Transpose(..)))
}

fn wants_outbox(tile: &[Axis], cast: &Cast, cached: bool) -> bool {
    let (run, _) = split_run(tile, cast.src_size, cast.dst_size);
    let dense = tile.first().is_some_and(|axis| axis.dst() == cast.dst_size as isize);
    let conflicts = |axis: &Axis| {
        axis.len > 8 && axis.dst() % CONFLICTING_STRIDE == 0 && axis.source_key() < LINE / 2
    };
    let in_place = cached && (run * cast.src_size >= LINE || !tile.iter().any(conflicts));
    !cast.is_identity() || (dense && !in_place)
}

/// An offset in each cache line that the source of `tile` touches, in address order.
fn source_lines(tile: &[Axis], item_size: usize) -> Vec<[isize; GROUP]> {
    let mut axes: Axes = tile.iter().copied().filter(|axis| axis.src() != 0).collect();
    let start = axes.simplify(SRC);
    let mut span = item_size;
    let mut outer = &axes[..];
    while let [axis, rest @ ..] = outer
        && axis.src() as usize <= span + LINE
    {
        span += axis.offset(axis.len - 1).0[SRC] as usize;
        outer = rest;
    }
    let mut lines = Vec::new();
    for_each_offset(outer, start, &mut |Offset([run, _])| {
        let inside = (0..span - 1).step_by(LINE).chain([span - 1]);
        lines.extend(inside.map(|offset| run + offset as isize));
    });
    lines.resize(lines.len().next_multiple_of(GROUP), start.0[SRC]);
    lines.as_chunks().0.to_vec()
}
