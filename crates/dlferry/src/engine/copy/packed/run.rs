//! Reads and writes packed values: a whole copy, a row, or a single one.

#![allow(unsafe_code)]

use std::mem::MaybeUninit;

use super::bits::{BitPtr, BitRow};
use crate::engine::axes::{Axes, Axis, DST, Offset, SRC, for_each_offset, pieces, split_inner};
use crate::engine::bounds::{Buffer, Cursor, Ends};
use crate::engine::cast::Cast;
use crate::engine::copy::run::copy_bytes;
use crate::engine::copy::tiled::redirect;
use crate::engine::side::Origin;
use crate::engine::simd::elementwise::{PackFours, Params, UnpackFours};
use crate::engine::tiling::Tiling;
use crate::engine::{Level, MINIATURE};

const TILE_VALUES: usize = if MINIATURE { 512 } else { 128 << 10 };

/// A buffer that gives each packed value of one side a byte, and the axes from that side to it.
type Unpacked<'a> = Option<(Cursor, &'a [Axis])>;

/// Copies values narrower than a byte along simplified `axes`.
///
/// # Safety
/// The values must meet the conditions of [`crate::engine::Conversion::copy`].
pub unsafe fn copy(axes: &[Axis], dst: Origin, src: Origin, cast: &Cast) {
    let copy_tile =
        |tile: &[Axis], Offset([from, to]), before: Unpacked<'_>, after: Unpacked<'_>| {
            let src = src.at(from);
            let dst = dst.at(to);
            let bytes =
                |side: Origin, buffer: Unpacked<'_>| buffer.map_or(side.start.byte(), |it| it.0);
            // SAFETY: the tile is inside the caller's layouts, and fits each buffer.
            unsafe {
                for_each_row(src, before, |row, bytes| row.unpack(bytes, cast.level));
                copy_bytes(tile, Ends { src: bytes(src, before), dst: bytes(dst, after) }, cast, 0);
                for_each_row(dst, after, |row, bytes| row.pack(bytes, cast.level));
            }
        };
    let is_packed = [src, dst].map(|side| side.packed_width.is_some());
    if let (axis, []) = split_inner(axes) {
        // One axis needs no plan, and goes through buffers on the stack.
        const CHUNK: usize = 4096;
        let mut buffers = [MaybeUninit::<[u8; CHUNK]>::uninit(); 2];
        let buffers = buffers.each_mut().map(|buffer| Cursor::of_buffer(buffer.as_mut_ptr(), 1));
        for (done, len) in pieces(axis.len, CHUNK) {
            let links = axis.strides.map(|stride| [Axis::new(len, stride, 1)]);
            let unpacked =
                |side: usize| is_packed[side].then_some((buffers[side], &links[side][..]));
            let stride = |side: usize| if is_packed[side] { 1 } else { axis.strides[side] };
            let chunk = Axis::new(len, stride(SRC), stride(DST));
            copy_tile(&[chunk], axis.offset(done), unpacked(SRC), unpacked(DST));
        }
        return;
    }
    let tiling = Tiling::new(axes, TILE_VALUES, 1);
    let mut tile: Axes = tiling.tile.iter().copied().collect();
    let links = [SRC, DST].map(|side| {
        let (count, link) = is_packed[side].then(|| redirect(&mut tile, side, 1))?;
        Some((Buffer::for_tile(count), link.to_vec()))
    });
    tile.simplify(DST);
    let unpacked =
        |side: usize| links[side].as_ref().map(|(buffer, link)| (buffer.start(), &link[..]));
    tiling.corners().for_each(|at| copy_tile(&tile, at, unpacked(SRC), unpacked(DST)));
}

/// If `side` is packed, visits each row of its tile, and the row's place in the buffer.
#[inline(always)]
fn for_each_row(side: Origin, unpacked: Unpacked<'_>, visit: impl Fn(BitRow, Cursor)) {
    let Some((width, (bytes, link))) = side.packed_width.zip(unpacked) else { return };
    let (Axis { len, strides: [stride, _] }, outer) = split_inner(link);
    for_each_offset(outer, Offset::ZERO, &mut |Offset([bit, byte])| {
        visit(BitRow { first: side.start.offset(bit), width, stride, len }, bytes.offset(byte));
    });
}

impl BitRow {
    /// Gives each value a byte of its own.
    ///
    /// # Safety
    /// The row must be readable, and `bytes` writable for `len`.
    unsafe fn unpack(self, bytes: Cursor, level: Level) {
        let (packed, groups, middle) = self.groups();
        let bytes = bytes.span(self.len);
        let unpack =
            if self.width == 4 { level.compile::<UnpackFours>() } else { level.kernels().sixes[0] };
        // SAFETY: the groups and the values on either side of them are the row.
        unsafe {
            unpack(&Params::None, packed, bytes.add(middle.start), groups);
            for index in (0..middle.start).chain(middle.end..self.len) {
                bytes.add(index).write(self.value(index).read(self.width));
            }
        }
    }

    /// Stores the low bits of each of `bytes`.
    ///
    /// # Safety
    /// The row must be initialised and writable, and `bytes` readable for `len`.
    unsafe fn pack(self, bytes: Cursor, level: Level) {
        let (packed, groups, middle) = self.groups();
        let bytes = bytes.span(self.len);
        let pack =
            if self.width == 4 { level.compile::<PackFours>() } else { level.kernels().sixes[1] };
        // SAFETY: the groups and the values on either side of them are the row.
        unsafe {
            pack(&Params::None, bytes.add(middle.start), packed, groups);
            for index in (0..middle.start).chain(middle.end..self.len) {
                self.value(index).write(self.width, *bytes.add(index));
            }
        }
    }
}

impl BitPtr {
    /// # Safety
    /// The bytes that hold the `width` bits, at most 8, must be readable.
    #[inline]
    pub(crate) unsafe fn read(self, width: usize) -> u8 {
        let byte = self.span(width);
        let crosses = self.shift() + width > 8;
        // SAFETY: the second byte is touched only if it holds some of the bits.
        let bytes = unsafe { [*byte, if crosses { *byte.add(1) } else { 0 }] };
        (u16::from_le_bytes(bytes) >> self.shift() & ((1 << width) - 1)) as u8
    }

    /// Keeps the neighbouring bits.
    ///
    /// # Safety
    /// The bytes that hold the `width` bits, at most 8, must be initialised and writable.
    #[inline]
    pub(crate) unsafe fn write(self, width: usize, value: u8) {
        let mask = ((1u16 << width) - 1) << self.shift();
        let [low, high] = (u16::from(value) << self.shift() & mask).to_le_bytes();
        let [low_mask, high_mask] = mask.to_le_bytes();
        let byte = self.span(width);
        // SAFETY: the second byte is touched only if it holds some of the bits.
        unsafe {
            *byte = *byte & !low_mask | low;
            if high_mask != 0 {
                *byte.add(1) = *byte.add(1) & !high_mask | high;
            }
        }
    }
}
