//! Buffers that give each packed value of a tile a byte.

use super::bits::{BitPtr, BitRow};
use crate::engine::axes::{Axes, Axis, Offset, split_inner, walk};
use crate::engine::bounds::Cursor;
use crate::engine::tiled::{Buffer, redirect};

/// The rows of one side of a tile, and a buffer with a byte for each of their values.
pub(super) struct Unpacked {
    width: usize,
    /// Source strides count bits of the packed side, destination strides bytes of the buffer.
    axes: Axes,
    pub buffer: Buffer,
}

impl Unpacked {
    /// Points one side of `tile` into a new buffer.
    pub fn new(width: usize, tile: &mut [Axis], side: fn(&mut Axis) -> &mut isize) -> Self {
        let (count, mut axes) = redirect(tile, side, 1);
        axes.iter_mut().for_each(|axis| (axis.src, axis.dst) = (axis.dst, axis.src));
        axes.simplify();
        Self { width, axes, buffer: Buffer::new(count) }
    }

    pub fn for_each_row(&mut self, start: BitPtr, mut visit: impl FnMut(BitRow, Cursor)) {
        let (Axis { len, src: stride, .. }, outer) = split_inner(&self.axes);
        let width = self.width;
        let bytes = self.buffer.start();
        walk(outer, Offset::default(), &mut |row| {
            let first = start.offset(row.src);
            visit(BitRow { first, width, stride, len }, bytes.offset(row.dst));
        });
    }
}
