//! Copies tile by tile, so that both sides are touched in long runs whatever their orders.
//!
//! A tile is gathered into a staging buffer in the destination's order, and leaves it in whole
//! runs, through the cast if there is one.

use super::axes::{Axes, Axis, Ends, Offset, positions, split_inner, split_run, volume};
use super::cast::Cast;
use super::gather::Gather;
use super::kernels::blocks::BlockKernels;
use super::kernels::prefetch;
use super::prefetch::{Ahead, LINE, source_lines};
use super::tiling::Tiling;

/// The source bytes in a tile. With the next tile and the staging buffer, it fits in L2.
const TILE_BYTES: usize = if cfg!(miri) { 256 } else { 64 << 10 };
/// A result of up to this many bytes is probably in the cache, and is wanted there.
const CACHED_BYTES: usize = if cfg!(miri) { 512 } else { 4 << 20 };

/// # Safety
/// As for [`super::strided::copy`].
#[inline(never)]
pub(super) unsafe fn copy(axes: &[Axis], ends: Ends, cast: &Cast, whole: usize) {
    let cached = whole <= CACHED_BYTES;
    // A source with gaps drags more than its items into the cache.
    let least_stride = axes.iter().map(|axis| axis.source_rank()).min().unwrap_or(0);
    let footprint = least_stride.saturating_add(1).min(LINE).max(cast.src_size);
    let footprint = footprint.max(cast.dst_size.div_ceil(4));
    let tiling = Tiling::new(axes, (TILE_BYTES / footprint).max(1));
    let mut tile: Axes = tiling.tile.iter().copied().collect();
    let lines = if cached { Vec::new() } else { source_lines(&tile, cast.src_size) };
    let tile_bytes = volume(&tile) * cast.src_size;

    let direct = cast.is_identity() && (cached || axes[0].dst != cast.dst_size as isize);
    let mut staging = (!direct).then(|| Staging::new(&mut tile, cast, cached));
    tile.simplify();
    let gather = Gather::new(&tile, cast.src_size, cast.level());

    let work = tile_bytes * if direct { 1 } else { 2 };
    let mut run = |at: Offset, next: Option<Offset>| {
        let ends_here = ends.at(at);
        let lines = if next.is_some() { &lines[..] } else { &[] };
        let mut ahead = Ahead::new(ends.at(next.unwrap_or(at)).src, lines, work);
        // SAFETY: each tile is inside the caller's layouts, and the plans are made for a tile.
        unsafe {
            match &mut staging {
                None => gather.run(ends_here, &mut ahead),
                Some(staging) => {
                    gather.run(Ends { dst: staging.input(), ..ends_here }, &mut ahead);
                    staging.flush(ends_here.dst, cast, &mut ahead);
                }
            }
        }
    };
    let mut waiting = None;
    tiling.for_each(&mut |next| {
        if let Some(at) = waiting.replace(next) {
            run(at, Some(next));
        }
    });
    if let Some(at) = waiting {
        run(at, None);
    }
    if let Some(Staging { exit: Exit::Stream(kernels, _), .. }) = staging {
        (kernels.fence)();
    }
}

/// Zeroed memory that starts on a cache line.
pub(super) struct Buffer(Vec<Line>);

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Line(#[expect(dead_code, reason = "reached through pointers")] [u8; LINE]);

impl Buffer {
    pub fn new(bytes: usize) -> Self {
        Self(vec![Line([0; LINE]); bytes.div_ceil(LINE)])
    }

    pub fn start(&mut self) -> *mut u8 {
        self.0.as_mut_ptr().cast()
    }
}

/// Holds one tile, in the source's dtype and the destination's order.
struct Staging {
    buffer: Buffer,
    exit: Exit,
}

/// How a tile gets from the staging buffer to the destination.
enum Exit {
    /// Run by run, through the cast.
    Cast(Runs),
    /// Run by run, past the cache.
    Stream(&'static BlockKernels, Runs),
    /// For short runs: all items are cast into a second buffer, and spread out from there.
    Scatter { count: usize, after: Buffer, scatter: Gather },
}

/// Runs of `len` items that are contiguous in the staging buffer and in the destination.
struct Runs {
    len: usize,
    starts: Vec<Offset>,
}

impl Staging {
    /// Points the destination strides of `tile` into a new buffer.
    fn new(tile: &mut [Axis], cast: &Cast, cached: bool) -> Self {
        let (src_size, dst_size) = (cast.src_size, cast.dst_size);
        // The way out, with its source strides in items.
        let mut outward = Axes::new();
        let (mut count, mut contiguous) = (1, true);
        for axis in tile {
            if contiguous && axis.dst != (count * dst_size) as isize {
                contiguous = false;
                // An odd number of lines from run to run uses all of the cache's sets.
                if count * src_size >= 2 * LINE && LINE.is_multiple_of(src_size) {
                    count = ((count * src_size).div_ceil(LINE) | 1) * LINE / src_size;
                }
            }
            outward.push(Axis { src: count as isize, ..*axis });
            axis.dst = (count * src_size) as isize;
            count *= axis.len;
        }
        outward.simplify();
        let (len, _) = split_run(&outward, 1, dst_size);
        let long = len > 1 && len * src_size.max(dst_size) >= 2 * LINE;
        let staged_size = if long { src_size } else { dst_size };
        outward.iter_mut().for_each(|axis| axis.src *= staged_size as isize);

        let exit = if long {
            let runs = Runs { len, starts: positions(split_inner(&outward).1) };
            match cast.level().block_kernels() {
                Some(kernels) if cast.is_identity() && !cached => Exit::Stream(kernels, runs),
                _ => Exit::Cast(runs),
            }
        } else {
            let scatter = Gather::new(&outward, dst_size, cast.level());
            Exit::Scatter { count, after: Buffer::new(count * dst_size), scatter }
        };
        Self { buffer: Buffer::new(count * src_size), exit }
    }

    fn input(&mut self) -> *mut u8 {
        self.buffer.start()
    }

    /// # Safety
    /// The destination must hold a tile at `dst`.
    unsafe fn flush(&mut self, dst: *mut u8, cast: &Cast, ahead: &mut Ahead) {
        const PIECE: usize = 1024;
        let ends = Ends { src: self.buffer.start(), dst };
        // SAFETY: `new` laid the runs out inside the buffers and inside the tile.
        unsafe {
            match &mut self.exit {
                Exit::Cast(runs) => {
                    let item =
                        Axis { len: 1, src: cast.src_size as isize, dst: cast.dst_size as isize };
                    for &start in &runs.starts {
                        for done in (0..runs.len).step_by(PIECE) {
                            let piece = ends.at(start + item.offset(done));
                            let len = PIECE.min(runs.len - done);
                            ahead.fetch(len * cast.src_size);
                            cast.run(piece.src, piece.dst, len);
                        }
                    }
                }
                Exit::Stream(kernels, runs) => {
                    let bytes = runs.len * cast.src_size;
                    for (index, &start) in runs.starts.iter().enumerate() {
                        if let Some(&later) = runs.starts.get(index + 8) {
                            prefetch_partial_lines(ends.at(later).dst, bytes);
                        }
                        stream_run(kernels, ends.at(start), bytes, ahead);
                    }
                }
                Exit::Scatter { count, after, scatter } => {
                    cast.run(ends.src, after.start(), *count);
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
            prefetch(edge);
        }
    }
}

/// Copies a run of at least a line: the whole lines past the cache, the edges through it.
unsafe fn stream_run(kernels: &BlockKernels, run: Ends, bytes: usize, ahead: &mut Ahead) {
    const PIECE: usize = 16;
    let at = |byte: usize| run.at(Offset { src: byte as isize, dst: byte as isize });
    let head = run.dst.addr().wrapping_neg() % LINE;
    let (lines, tail) = ((bytes - head) / LINE, (bytes - head) % LINE);
    // SAFETY: the head, the lines and the tail are the run.
    unsafe {
        for done in (0..lines).step_by(PIECE) {
            let count = PIECE.min(lines - done);
            ahead.fetch(count * LINE);
            (kernels.stream)(at(head + done * LINE), count);
        }
        for (edge, len) in [(run, head), (at(bytes - tail), tail)] {
            if len > 0 {
                edge.src.copy_to_nonoverlapping(edge.dst, len);
            }
        }
    }
}
