//! The addresses of values that need not start or end on a byte.

use crate::engine::bounds::Cursor;

/// A bit in memory, counted from the lowest bit of the byte at `base`.
#[derive(Clone, Copy)]
pub(crate) struct BitPtr {
    pub(in crate::engine) base: Cursor,
    pub(in crate::engine) bit: isize,
}

impl BitPtr {
    #[inline]
    pub(in crate::engine) fn new(base: Cursor, bit: isize) -> Self {
        Self { base, bit }
    }

    pub(in crate::engine) fn offset(self, bits: isize) -> Self {
        Self { bit: self.bit + bits, ..self }
    }

    pub(in crate::engine) fn byte(self) -> Cursor {
        self.base.offset(self.bit >> 3)
    }

    /// The address of this bit's byte, for an access to the next `len` bits.
    #[inline(always)]
    #[track_caller]
    pub(super) fn span(self, len: usize) -> *mut u8 {
        self.base.check_bits(self.bit as i128, len as i128);
        self.byte().address()
    }

    pub(super) fn shift(self) -> usize {
        (self.bit & 7) as usize
    }
}

/// `len` values of `width` bits, fewer than 8, that lie `stride` bits apart.
#[derive(Clone, Copy)]
pub(super) struct BitRow {
    pub first: BitPtr,
    pub width: usize,
    pub stride: isize,
    pub len: usize,
}

impl BitRow {
    pub fn value(self, index: usize) -> BitPtr {
        self.first.offset(index as isize * self.stride)
    }

    /// Where the groups of values that fill whole bytes start, their number, and their size.
    pub fn groups(self) -> (usize, usize, usize) {
        let group = if self.width == 4 { 2 } else { 4 };
        let aligned = (0..group.min(self.len)).find(|&index| self.value(index).shift() == 0);
        match aligned {
            Some(head) if matches!(self.width, 4 | 6) && self.stride == self.width as isize => {
                (head, (self.len - head) / group, group)
            }
            _ => (0, 0, group),
        }
    }
}
