//! Copies where one side or both pack several values into a byte.
//!
//! Tile by tile, packed values get a byte each, the byte engine moves and casts them, and they
//! are packed again.

use super::axes::{Axes, Axis, Ends, Offset, split_inner, volume, walk};
use super::bits::{BitPtr, BitRow};
use super::cast::Cast;
use super::side::Place;
use super::strided;
use super::tiled::Buffer;
use super::tiling::Tiling;

const TILE_VALUES: usize = if cfg!(miri) { 32 } else { 128 << 10 };

/// The rows of one side of a tile, and a buffer with a byte for each of their values.
struct Unpacked {
    width: usize,
    /// Source strides count bits of the packed side, destination strides bytes of the buffer.
    axes: Axes,
    buffer: Buffer,
}

impl Unpacked {
    /// Redirects one of the strides of each axis to a buffer laid out in `order`.
    fn new(
        width: usize,
        tile: &mut [Axis],
        order: impl Iterator<Item = usize>,
        side: fn(&mut Axis) -> &mut isize,
    ) -> Self {
        let mut axes = Axes::new();
        let mut count = 1;
        for index in order {
            let (len, stride) = (tile[index].len, side(&mut tile[index]));
            axes.push(Axis { len, src: std::mem::replace(stride, count), dst: count });
            count *= len as isize;
        }
        axes.simplify();
        Self { width, buffer: Buffer::new(volume(&axes)), axes }
    }

    fn for_each_row(&mut self, start: BitPtr, mut visit: impl FnMut(BitRow, *mut u8)) {
        let (Axis { len, src: stride, .. }, outer) = split_inner(&self.axes);
        let (width, bytes) = (self.width, self.buffer.start());
        walk(outer, Offset::default(), &mut |row| {
            let first = start.offset(row.src);
            visit(BitRow { first, width, stride, len }, bytes.wrapping_offset(row.dst));
        });
    }
}

/// Copies values narrower than a byte along simplified `axes`.
///
/// # Safety
/// As for [`super::Conversion::copy`].
pub(super) unsafe fn copy(axes: &[Axis], dst: Place, src: Place, cast: &Cast) {
    let level = cast.level();
    let tiling = Tiling::new(axes, TILE_VALUES);
    let mut tile = tiling.tile.clone();
    let source_order = tiling.source_order.iter().copied();
    let mut before =
        src.packed_width.map(|width| Unpacked::new(width, &mut tile, source_order, |a| &mut a.src));
    let mut after = dst
        .packed_width
        .map(|width| Unpacked::new(width, &mut tile, 0..axes.len(), |a| &mut a.dst));
    let mut tile: Axes = tile.into_iter().collect();
    tile.simplify();

    tiling.for_each(&mut |at| {
        let (src, dst) = (src.at(at.src).start, dst.at(at.dst).start);
        let mut ends = Ends { src: src.byte(), dst: dst.byte() };
        // SAFETY: the tile is inside the caller's layouts, and fits each buffer exactly.
        unsafe {
            if let Some(before) = &mut before {
                before.for_each_row(src, |row, bytes| row.unpack(bytes, level));
                ends.src = before.buffer.start();
            }
            if let Some(after) = &mut after {
                ends.dst = after.buffer.start();
            }
            strided::copy(&tile, ends, cast, 0);
            if let Some(after) = &mut after {
                after.for_each_row(dst, |row, bytes| row.pack(bytes, level));
            }
        }
    });
}
