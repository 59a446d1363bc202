//! Buffers that hold one tile, and the plans for getting into and out of them.

use super::gather::Gather;
use crate::engine::axes::{Axes, Axis, DST, Offset, SRC, positions, split_inner, split_run};
use crate::engine::bounds::Buffer;
use crate::engine::cast::Cast;
use crate::engine::simd::Level;
use crate::engine::simd::blocks::BlockKernels;
use crate::engine::simd::prefetch::LINE;
use crate::layout::sort_axes;

/// Moves one side of `tile` into a buffer of items of `size` bytes, in that side's own memory
/// order. Returns the length of the buffer in items, and the joined axes of the copy from that
/// side to the buffer.
pub fn redirect(tile: &mut [Axis], side: usize, size: usize) -> (usize, Axes) {
    let mut order: Vec<_> =
        tile.iter_mut().filter(|it| it.len > 1 && it.strides[side] != 0).collect();
    sort_axes(&mut order, |axis| axis.strides[side].unsigned_abs());
    let mut link: Axes = Axes::new();
    let mut count = 1;
    let mut padded = !LINE.is_multiple_of(size);
    for Axis { len, strides } in order {
        let stride = &mut strides[side];
        let continues = link.last().is_none_or(|inner| inner.offset(inner.len).0[SRC] == *stride);
        if !padded && !continues && count * size >= 2 * LINE {
            // An odd number of lines from run to run uses all of the cache's sets.
            count = ((count * size).div_ceil(LINE) | 1) * LINE / size;
            padded = true;
        }
        link.push(Axis::new(*len, *stride, (count * size) as isize));
        *stride = (count * size) as isize;
        count *= *len;
    }
    link.join();
    (count, link)
}

/// Holds the source of a tile without its gaps, and with strides that suit the cache.
pub(super) struct Inbox {
    pub buffer: Buffer,
    pub gather: Gather,
}

impl Inbox {
    /// Points the source strides of `tile` into a new buffer.
    pub fn new(tile: &mut [Axis], size: usize, level: Level) -> Self {
        let (count, link) = redirect(tile, SRC, size);
        Self { buffer: Buffer::for_tile(count * size), gather: Gather::new(&link, size, level) }
    }
}

/// Holds a tile in the source's dtype and the destination's order.
pub(super) struct Outbox {
    pub buffer: Buffer,
    pub exit: Exit,
}

/// How a tile gets from the outbox to the destination.
pub(super) enum Exit {
    /// Run by run, through the cast.
    Cast(Runs),
    /// Run by run, with stores that bypass the cache.
    Stream(&'static BlockKernels, Runs),
    /// Through a second buffer, into which all the items are cast. It is the way for short runs.
    Scatter { count: usize, after: Buffer, scatter: Gather },
}

/// Runs of `len` items that are contiguous in the outbox and in the destination.
pub(super) struct Runs {
    pub len: usize,
    pub starts: Vec<Offset>,
}

impl Outbox {
    /// Points the destination strides of `tile` into a new buffer.
    pub fn new(tile: &mut [Axis], cast: &Cast, may_stream: bool) -> Self {
        let src_size = cast.src_size;
        let dst_size = cast.dst_size;
        let (count, mut link) = redirect(tile, DST, src_size);
        link.iter_mut().for_each(|axis| *axis = axis.backwards());
        let (len, _) = split_run(&link, src_size, dst_size);
        let long = len > 1 && len * src_size.max(dst_size) >= 2 * LINE;
        let exit = if long {
            let runs = Runs { len, starts: positions(split_inner(&link).1) };
            match cast.level.kernels().blocks {
                Some(kernels) if may_stream && cast.is_identity() => Exit::Stream(kernels, runs),
                _ => Exit::Cast(runs),
            }
        } else {
            for axis in link.iter_mut() {
                axis.strides[SRC] = axis.src() / src_size as isize * dst_size as isize;
            }
            let scatter = Gather::new(&link, dst_size, cast.level);
            Exit::Scatter { count, after: Buffer::for_tile(count * dst_size), scatter }
        };
        Self { buffer: Buffer::for_tile(count * src_size), exit }
    }
}
