//! The addresses of values that need not start or end on a byte.

use std::ops::Range;

use crate::engine::bounds::Cursor;

/// A bit in memory, counted from the lowest bit of the byte at `base`.
#[derive(Clone, Copy)]
pub struct BitPtr {
    pub(in crate::engine) base: Cursor,
    pub bit: isize,
}

impl BitPtr {
    #[inline]
    pub(in crate::engine) fn new(base: Cursor, bit: isize) -> Self {
        Self { base, bit }
    }

    pub fn offset(self, bits: isize) -> Self {
        Self { bit: self.bit + bits, ..self }
    }

    pub(in crate::engine) fn byte(self) -> Cursor {
        self.base.offset(self.bit >> 3)
    }

    /// The address of this bit's byte, for an access to the next `len` bits.
    #[inline(always)]
    #[track_caller]
    pub fn span(self, len: usize) -> *mut u8 {
        self.base.check_bits(self.bit as i128, len as i128);
        self.byte().address()
    }

    pub fn shift(self) -> usize {
        (self.bit & 7) as usize
    }
}

/// `len` values of `width` bits, fewer than 8, that lie `stride` bits apart.
#[derive(Clone, Copy)]
pub struct BitRow {
    pub first: BitPtr,
    pub width: usize,
    pub stride: isize,
    pub len: usize,
}

impl BitRow {
    pub fn value(self, index: usize) -> BitPtr {
        self.first.offset(index as isize * self.stride)
    }

    /// Finds the groups of values that fill whole bytes: two values of 4 bits, or four of 6.
    /// Returns the address of the first group, the number of groups, and the values in them.
    pub fn groups(self) -> (*mut u8, usize, Range<usize>) {
        let group = if self.width == 4 { 2 } else { 4 };
        let has_groups = matches!(self.width, 4 | 6) && self.stride == self.width as isize;
        let head =
            (0..group.min(self.len)).find(|&index| has_groups && self.value(index).shift() == 0);
        let groups = head.map_or(0, |head| (self.len - head) / group);
        let head = head.unwrap_or(0);
        let len = groups * group;
        (self.value(head).span(len * self.width), groups, head..head + len)
    }
}
