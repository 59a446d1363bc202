//! Buffers that hold one tile, and the plans for getting into and out of them.

use super::gather::Gather;
use crate::engine::axes::{Axes, Axis, Offset, positions, split_inner, split_run};
use crate::engine::bounds::Cursor;
use crate::engine::cast::Cast;
use crate::engine::kernels::Level;
use crate::engine::kernels::blocks::BlockKernels;
use crate::engine::kernels::prefetch::LINE;
use crate::layout::sort_axes;

/// Zeroed memory that starts on a cache line.
pub(in crate::engine) struct Buffer(Vec<Line>);

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Line(#[expect(dead_code, reason = "reached through pointers")] [u8; LINE]);

impl Buffer {
    pub fn new(bytes: usize) -> Self {
        Self(vec![Line([0; LINE]); bytes.div_ceil(LINE)])
    }

    pub fn start(&mut self) -> Cursor {
        Cursor::of_buffer(self.0.as_mut_ptr(), self.0.len())
    }
}

/// Moves one side of `tile` into a buffer of items of `size` bytes, in that side's own memory
/// order. Returns the length of the buffer in items, and the axes that link it to the real
/// side: their `src` counts items of the buffer, and their `dst` is the old stride.
pub(in crate::engine) fn redirect(
    tile: &mut [Axis],
    side: fn(&mut Axis) -> &mut isize,
    size: usize,
) -> (usize, Axes) {
    let mut order: Vec<(usize, &mut isize)> =
        tile.iter_mut().map(|axis| (axis.len, side(axis))).collect();
    order.retain(|(len, stride)| *len > 1 && **stride != 0);
    sort_axes(&mut order, |(_, stride)| stride.unsigned_abs());
    let mut link: Axes = Axes::new();
    let mut count = 1;
    let mut padded = !LINE.is_multiple_of(size);
    for (len, stride) in order {
        let continues = link.last().is_none_or(|inner| inner.offset(inner.len).dst == *stride);
        if !padded && !continues && count * size >= 2 * LINE {
            // An odd number of lines from run to run uses all of the cache's sets.
            count = ((count * size).div_ceil(LINE) | 1) * LINE / size;
            padded = true;
        }
        link.push(Axis { len, src: count as isize, dst: *stride });
        *stride = (count * size) as isize;
        count *= len;
    }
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
        let (count, mut link) = redirect(tile, |axis| &mut axis.src, size);
        for axis in link.iter_mut() {
            (axis.src, axis.dst) = (axis.dst, axis.src * size as isize);
        }
        link.simplify();
        Self { buffer: Buffer::new(count * size), gather: Gather::new(&link, size, level) }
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
    /// For short runs: all items are cast into a second buffer, and spread out from there.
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
        let (count, mut link) = redirect(tile, |axis| &mut axis.dst, src_size);
        link.simplify();
        let (len, _) = split_run(&link, 1, dst_size);
        let long = len > 1 && len * src_size.max(dst_size) >= 2 * LINE;
        let staged_size = if long { src_size } else { dst_size };
        link.iter_mut().for_each(|axis| axis.src *= staged_size as isize);

        let exit = if long {
            let runs = Runs { len, starts: positions(split_inner(&link).1) };
            match cast.level().block_kernels() {
                Some(kernels) if may_stream && cast.is_identity() => Exit::Stream(kernels, runs),
                _ => Exit::Cast(runs),
            }
        } else {
            let scatter = Gather::new(&link, dst_size, cast.level());
            Exit::Scatter { count, after: Buffer::new(count * dst_size), scatter }
        };
        Self { buffer: Buffer::new(count * src_size), exit }
    }
}
