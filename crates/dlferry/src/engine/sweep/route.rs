//! Decides which operands of a sweep are staged, and in what pieces.

use std::array::from_fn;

use super::joint::{JointAxis, MAX_TRACKS, Offsets, split_inner};
use super::{Order, Role, Sweep, Track};
use crate::engine::axes::{Axes, Axis, Stepping, volume};
use crate::engine::cast::Cast;
use crate::engine::kernels::prefetch::LINE;
use crate::engine::strided::Transfer;
use crate::engine::tiled::{Buffer, Tiling, is_cached};
use crate::engine::{Level, MINIATURE};
use crate::layout::dense_start;

/// Below this many elements, planning tiles costs more than it saves.
const FEW_ELEMENTS: usize = if MINIATURE { 48 } else { 4096 };
/// A shorter run hardly fills a vector loop.
const SHORT_RUN: usize = if MINIATURE { 4 } else { 16 };
/// A shorter run is not worth staging on its own.
const SHORT_STAGED_RUN: usize = if MINIATURE { 16 } else { 128 };
/// The staged bytes in a tile. With what the other operands stream through it, it fits in L2.
const TILE_BYTES: usize = if MINIATURE { 2 << 10 } else { 128 << 10 };
/// The same for L1.
const SMALL_TILE_BYTES: usize = TILE_BYTES / 8;
/// The same for each of up to two operands in row-major order, where a tile must hold whole rows.
const BAND_BYTES: usize = 2 * TILE_BYTES;

/// A flag for each operand.
pub(super) type Staged = [bool; MAX_TRACKS];

/// How a sweep reaches its operands.
pub(super) enum Route {
    /// All where they lie.
    Direct,
    /// Some through buffers that hold part of a row.
    Rows(Staged),
    /// Some through buffers that hold a tile with these lengths.
    Tiles(Staged, Vec<usize>),
}

impl Sweep<'_> {
    /// The number of elements, if each operand is just one run of them, in an order that they all
    /// share and that the sweep allows. That is the usual case, and it needs no plan.
    #[inline(always)]
    pub(super) fn flat_len(&self) -> Option<usize> {
        let ndim = self.shape.len();
        let strides = self.tracks[0].side.strides;
        let plain = |track: &Track<'_>| {
            !track.is_cast() && track.side.shape.len() == ndim && track.side.strides.len() == ndim
        };
        if !self.tracks.iter().all(plain) {
            return None;
        }
        let mut len = 1;
        let mut alike = true;
        let mut row_major = true;
        for axis in (0..ndim).rev() {
            for Track { side, .. } in self.tracks {
                alike &=
                    (side.shape[axis] == self.shape[axis]) & (side.strides[axis] == strides[axis]);
            }
            row_major &= strides[axis] == len as isize;
            len *= self.shape[axis];
        }
        let dense = || self.order == Order::Any && dense_start(self.shape, strides) == Some(0);
        (alike && (row_major || dense())).then_some(len)
    }

    #[inline]
    pub(super) fn route(&self, axes: &[JointAxis]) -> Route {
        let (row, outer) = split_inner(axes);
        // A value that repeats along the row is spread out, so that the kernel can use vectors.
        let repeats = |at: usize| row.strides[at] == 0 && row.len > 1;
        let dense =
            |at: usize, track: &Track<'_>| row.strides[at] == track.seen().itemsize() as isize;
        let mut tracks = self.tracks.iter().enumerate();
        let vectors = tracks.all(|(at, track)| track.is_cast() || repeats(at) || dense(at, track));
        let spread = vectors && row.len >= SHORT_RUN;
        let by_rows = self.stage(|at, track| track.is_cast() || (spread && repeats(at)));
        let stages_rows = by_rows.contains(&true);
        if !outer.is_empty() && volume(axes) >= FEW_ELEMENTS {
            let short = if stages_rows { SHORT_STAGED_RUN } else { SHORT_RUN };
            if let Some(tiles) = self.tiles(axes, row.len < short) {
                return tiles;
            }
        }
        if stages_rows { Route::Rows(by_rows) } else { Route::Direct }
    }

    /// Flags the operands that `wanted` picks. An element of over a cache line is best left.
    #[inline]
    fn stage(&self, wanted: impl Fn(usize, &Track<'_>) -> bool) -> Staged {
        let small = |track: &&Track<'_>| track.seen().itemsize() <= LINE;
        from_fn(|at| self.tracks.get(at).filter(small).is_some_and(|track| wanted(at, track)))
    }

    /// Tiles help an operand that lies across the rows, and join `short` rows into long runs.
    fn tiles(&self, axes: &[JointAxis], short: bool) -> Option<Route> {
        let crossed = self.stage(|at, _| closest_axis(axes, at) > 0);
        let across = crossed.iter().position(|&crossed| crossed);
        if across.is_none() && !short {
            return None;
        }
        let scattered = self.stage(|at, track| !starts_with_run(axes, at, track.seen().itemsize()));
        let staged = self.stage(|at, track| {
            track.is_cast() || crossed[at] || (scattered[at] && track.role == Role::Read)
        });
        let in_vain = (0..MAX_TRACKS).any(|at| scattered[at] && !staged[at]);
        if !staged.contains(&true) || (in_vain && across.is_none()) {
            return None;
        }
        // An operand's gaps share its cache lines, so they count towards the tile.
        let footprint = |at: usize| {
            let stride = axes[closest_axis(axes, at)].strides[at].unsigned_abs();
            stride.min(LINE).max(self.tracks[at].seen().itemsize())
        };
        let bytes: usize = (0..MAX_TRACKS).filter(|&at| staged[at]).map(footprint).sum();
        let lens = match across {
            Some(at) if self.order == Order::Any => {
                let pair = |axis: &JointAxis| Axis { len: axis.len, src: axis.strides[at], dst: 0 };
                let pairs: Axes = axes.iter().map(pair).collect();
                // A few channels are whole in any tile, so one that fits in L1 has long runs too.
                let channels = axes[closest_axis(axes, at)].len < SHORT_RUN;
                let room = if channels { SMALL_TILE_BYTES } else { TILE_BYTES };
                let tiling = Tiling::new(&pairs, (room / bytes).max(1), 1);
                tiling.tile.iter().map(|axis| axis.len).collect()
            }
            Some(at) => {
                let operands = staged.iter().filter(|&&staged| staged).count().min(2);
                let lens = band(axes, operands * BAND_BYTES / bytes);
                // If one row fills the band, copying it would gain nothing.
                (lens[closest_axis(axes, at)] > 1).then_some(lens)?
            }
            None => band(axes, SMALL_TILE_BYTES / bytes),
        };
        Some(Route::Tiles(staged, lens))
    }
}

/// The axis along which an operand's elements lie closest. 0 if it repeats along that axis.
fn closest_axis(axes: &[JointAxis], track: usize) -> usize {
    let distance = |&axis: &usize| axes[axis].strides[track].unsigned_abs();
    (0..axes.len())
        .filter(|axis| *axis == 0 || distance(axis) > 0)
        .min_by_key(distance)
        .unwrap_or(0)
}

/// Whether an operand's first elements, of `size` bytes, make a long run without gaps.
fn starts_with_run(axes: &[JointAxis], track: usize, size: usize) -> bool {
    let mut run = 1;
    for axis in axes {
        if axis.strides[track] != (run * size) as isize {
            return run >= SHORT_RUN;
        }
        run *= axis.len;
    }
    true
}

/// The lengths of a tile of at most `room` elements that follow each other in walking order.
fn band(axes: &[JointAxis], mut room: usize) -> Vec<usize> {
    let fit = |axis: &JointAxis| {
        // The transposing kernels take whole vectors.
        let most = if room > 16 && room < axis.len { room / 16 * 16 } else { room };
        let len = axis.len.min(most).max(1);
        room = if len == axis.len { room / len } else { 1 };
        len
    };
    axes.iter().map(fit).collect()
}

/// The casts from what an operand holds to what the kernel sees, and back, as its role needs.
fn casts(track: &Track<'_>, level: Level) -> [Option<Cast>; 2] {
    let held = track.side.dtype;
    let seen = track.seen();
    [
        (track.role != Role::Create).then(|| Cast::between(held, seen, level)),
        (track.role != Role::Read).then(|| Cast::between(seen, held, level)),
    ]
}

/// One operand's buffer for a tile, and the copies that fill and empty it.
pub(super) struct Stage {
    pub track: usize,
    pub buffer: Buffer,
    pub load: Option<Transfer>,
    pub store: Option<Transfer>,
    /// The offset of the tile that was last loaded.
    pub holds: Option<isize>,
}

/// What is done to each tile of one shape.
pub(super) struct TilePlan {
    pub lens: Vec<usize>,
    pub stages: Vec<Stage>,
    /// The tile's axes as the kernel walks them, through the buffers.
    pub axes: Vec<JointAxis>,
}

impl TilePlan {
    pub fn new(sweep: &Sweep<'_>, axes: &[JointAxis], staged: Staged, lens: &[usize]) -> Self {
        let mut tile: Axes<JointAxis> =
            axes.iter().zip(lens).map(|(axis, &len)| axis.with_len(len)).collect();
        let mut stages = Vec::new();
        for (at, track) in sweep.tracks.iter().enumerate().filter(|(at, _)| staged[*at]) {
            let mut inward = Axes::new();
            let mut bytes = track.seen().itemsize();
            for axis in tile.iter_mut() {
                // Rows that lie a multiple of 512 bytes apart compete for a few sets of the cache.
                if bytes.is_multiple_of(512) {
                    bytes += LINE;
                }
                inward.push(Axis { len: axis.len, src: axis.strides[at], dst: bytes as isize });
                axis.strides[at] = bytes as isize;
                bytes *= axis.len;
            }
            let outward = inward.iter().copied().map(Axis::backwards).collect();
            let held = track.side.shape.iter().product::<usize>();
            let cached = is_cached(held.saturating_mul(track.side.dtype.itemsize()));
            // A tile that is cut for another operand may take a few bytes from each of very many
            // lines, and a list of those would be larger than the tile.
            let closest = closest_axis(axes, at);
            let whole_lines = lens[closest] * axes[closest].strides[at].unsigned_abs() >= LINE;
            let prefetch = whole_lines && !cached;
            let [load, store] = casts(track, sweep.level);
            stages.push(Stage {
                track: at,
                buffer: Buffer::new(bytes),
                load: load.map(|cast| Transfer::new(inward, cast, prefetch)),
                store: store.map(|cast| Transfer::new(outward, cast, false)),
                holds: None,
            });
        }
        tile.join();
        Self { lens: lens.to_vec(), stages, axes: tile.to_vec() }
    }
}

/// Steps through tiles that cover some axes once, the first axis fastest. Those at the far
/// edges are smaller.
pub(super) struct Tiles<'a> {
    axes: &'a [JointAxis],
    full: &'a [usize],
    corner: Vec<usize>,
    /// The lengths of the current tile.
    pub lens: Vec<usize>,
}

impl<'a> Tiles<'a> {
    /// Starts on the first tile, whose offsets are zero.
    pub fn new(axes: &'a [JointAxis], full: &'a [usize]) -> Self {
        Self { axes, full, corner: vec![0; axes.len()], lens: full.to_vec() }
    }

    /// Moves to the next tile, if there is one, and returns its offsets.
    pub fn advance(&mut self) -> Option<Offsets> {
        for (at, axis) in self.axes.iter().enumerate() {
            let further = self.corner[at] + self.full[at];
            self.corner[at] = if further < axis.len { further } else { 0 };
            self.lens[at] = self.full[at].min(axis.len - self.corner[at]);
            if further < axis.len {
                let parts = self.axes.iter().zip(&self.corner);
                return parts.map(|(axis, &steps)| axis.distance(steps)).reduce(|a, b| a + b);
            }
        }
        None
    }
}
