//! Pointers that know the memory they may reach, so that a wrong plan panics before it runs.
//!
//! The kernels trust the offsets that the planners give them. In debug, test and fuzzing builds,
//! each is first checked against the operand or buffer that it belongs to. In other builds a
//! [`Cursor`] is a bare pointer, and the checks compile to nothing.

use std::ops::Range;

use super::axes::{Axis, Offset};

/// Whether this build checks plans.
pub(super) const CHECKED: bool = cfg!(any(debug_assertions, test, fuzzing));

/// An address in an operand or a buffer.
#[derive(Clone, Copy)]
pub(super) struct Cursor {
    address: *mut u8,
    /// Where that memory starts and ends, in bits from address 0.
    #[cfg(any(debug_assertions, test, fuzzing))]
    bounds: (i128, i128),
}

impl Cursor {
    /// A cursor that may reach the given `bits`, counted from `address`.
    #[inline(always)]
    pub fn new(address: *mut u8, _bits: impl FnOnce() -> Range<i128>) -> Self {
        Self {
            address,
            #[cfg(any(debug_assertions, test, fuzzing))]
            bounds: {
                let base = 8 * address.addr() as i128;
                let bits = _bits();
                (base + bits.start, base + bits.end)
            },
        }
    }

    /// The start of a buffer of `len` items.
    #[inline(always)]
    pub fn of_buffer<T>(start: *mut T, len: usize) -> Self {
        Self::new(start.cast(), || 0..8 * (len * size_of::<T>()) as i128)
    }

    /// The same cursor, with that many bits fewer allowed at the start and at the end.
    #[cfg(test)]
    pub fn narrowed(self, [front, back]: [i128; 2]) -> Self {
        Self { bounds: (self.bounds.0 + front, self.bounds.1 - back), ..self }
    }

    #[inline(always)]
    pub fn offset(mut self, bytes: isize) -> Self {
        self.address = self.address.wrapping_offset(bytes);
        self
    }

    /// The address, for a prefetch or for an access that has been checked already.
    #[inline(always)]
    pub fn address(self) -> *mut u8 {
        self.address
    }

    /// The address, for an access to the next `len` bytes.
    #[inline(always)]
    #[track_caller]
    pub fn span(self, len: usize) -> *mut u8 {
        self.check_bits(0, 8 * len as i128);
        self.address
    }

    /// Checks an access to `len` bits that start `first` bits from here.
    #[inline(always)]
    #[track_caller]
    pub fn check_bits(self, _first: i128, _len: i128) {
        #[cfg(any(debug_assertions, test, fuzzing))]
        {
            let (low, high) = self.bounds;
            let start = 8 * self.address.addr() as i128 + _first - low;
            let end = start + _len;
            let size = high - low;
            assert!(
                _len == 0 || (start >= 0 && end <= size),
                "a copy plan reaches bits {start}..{end} of memory that has {size}"
            );
        }
    }
}

/// A position in the source, and its counterpart in the destination.
#[derive(Clone, Copy)]
pub(super) struct Ends {
    pub src: Cursor,
    pub dst: Cursor,
}

impl Ends {
    #[inline(always)]
    pub fn at(self, offset: Offset) -> Self {
        Self { src: self.src.offset(offset.src), dst: self.dst.offset(offset.dst) }
    }

    /// Checks a move of items of `size` bytes along `axis`.
    #[inline(always)]
    #[track_caller]
    pub fn check_row(self, axis: Axis, size: usize) {
        if CHECKED && axis.len > 0 {
            for item in [self, self.at(axis.offset(axis.len - 1))] {
                item.src.span(size);
                item.dst.span(size);
            }
        }
    }
}
