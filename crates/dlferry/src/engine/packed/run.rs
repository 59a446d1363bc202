//! Reads and writes packed values: a whole copy, a row, or a single one.

#![allow(unsafe_code)]

use std::mem::MaybeUninit;

use super::bits::{BitPtr, BitRow};
use super::unpacked::Unpacked;
use crate::engine::axes::{Axes, Axis, split_inner};
use crate::engine::bounds::{Cursor, Ends};
use crate::engine::cast::Cast;
use crate::engine::kernels::Level;
use crate::engine::kernels::elementwise::Params;
use crate::engine::side::Origin;
use crate::engine::tiled::Tiling;
use crate::engine::{MINIATURE, strided};

const TILE_VALUES: usize = if MINIATURE { 512 } else { 128 << 10 };

/// Copies values narrower than a byte along simplified `axes`.
///
/// # Safety
/// As for [`crate::engine::Conversion::copy`].
pub(in crate::engine) unsafe fn copy(axes: &[Axis], dst: Origin, src: Origin, cast: &Cast) {
    // SAFETY: the caller's promise is the same.
    unsafe {
        if axes.len() <= 1 {
            copy_row(split_inner(axes).0, dst, src, cast)
        } else {
            copy_tiles(axes, dst, src, cast)
        }
    }
}

/// One axis needs no plan, and goes through buffers on the stack.
///
/// # Safety
/// As for [`copy`].
unsafe fn copy_row(axis: Axis, dst: Origin, src: Origin, cast: &Cast) {
    const CHUNK: usize = 4096;
    let mut buffers = [[MaybeUninit::<u8>::uninit(); CHUNK]; 2];
    let [before, after] =
        buffers.each_mut().map(|buffer| Cursor::of_buffer(buffer.as_mut_ptr(), CHUNK));
    for done in (0..axis.len).step_by(CHUNK) {
        let at = axis.offset(done);
        let len = CHUNK.min(axis.len - done);
        let from = src.at(at.src).start;
        let to = dst.at(at.dst).start;
        let mut ends = Ends { src: from.byte(), dst: to.byte() };
        let mut chunk = Axis { len, ..axis };
        // SAFETY: the chunk is inside the caller's layouts, and fits either buffer.
        unsafe {
            if let Some(width) = src.packed_width {
                BitRow { first: from, width, stride: axis.src, len }.unpack(before, cast.level());
                (ends.src, chunk.src) = (before, 1);
            }
            if dst.packed_width.is_some() {
                (ends.dst, chunk.dst) = (after, 1);
            }
            strided::copy(&[chunk], ends, cast, 0);
            if let Some(width) = dst.packed_width {
                BitRow { first: to, width, stride: axis.dst, len }.pack(after, cast.level());
            }
        }
    }
}

/// # Safety
/// As for [`copy`].
unsafe fn copy_tiles(axes: &[Axis], dst: Origin, src: Origin, cast: &Cast) {
    let level = cast.level();
    let tiling = Tiling::new(axes, TILE_VALUES, 1);
    let mut tile = tiling.tile.clone();
    let mut before = src.packed_width.map(|width| Unpacked::new(width, &mut tile, |a| &mut a.src));
    let mut after = dst.packed_width.map(|width| Unpacked::new(width, &mut tile, |a| &mut a.dst));
    let mut tile: Axes = tile.into_iter().collect();
    tile.simplify();

    tiling.for_each(&mut |at| {
        let src = src.at(at.src).start;
        let dst = dst.at(at.dst).start;
        let mut ends = Ends { src: src.byte(), dst: dst.byte() };
        // SAFETY: the tile is inside the caller's layouts, and fits each buffer.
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

impl BitRow {
    /// Gives each value a byte of its own.
    ///
    /// # Safety
    /// The row must be readable, and `bytes` writable for `len`.
    unsafe fn unpack(self, bytes: Cursor, level: Level) {
        let (head, groups, group) = self.groups();
        let packed = self.value(head).span(groups * group * self.width);
        let bytes = bytes.span(self.len);
        let done = head + groups * group;
        // SAFETY: the groups and the values on either side of them are the row.
        unsafe {
            level.group_loops(self.width)[0](&Params::None, packed, bytes.add(head), groups);
            for index in (0..head).chain(done..self.len) {
                bytes.add(index).write(self.value(index).read(self.width));
            }
        }
    }

    /// Stores the low bits of each of `bytes`.
    ///
    /// # Safety
    /// The row must be initialised and writable, and `bytes` readable for `len`.
    unsafe fn pack(self, bytes: Cursor, level: Level) {
        let (head, groups, group) = self.groups();
        let packed = self.value(head).span(groups * group * self.width);
        let bytes = bytes.span(self.len);
        let done = head + groups * group;
        // SAFETY: the groups and the values on either side of them are the row.
        unsafe {
            level.group_loops(self.width)[1](&Params::None, bytes.add(head), packed, groups);
            for index in (0..head).chain(done..self.len) {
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
