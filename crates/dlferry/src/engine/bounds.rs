//! Pointers that know the memory they may reach, so that a wrong plan panics before it runs.
//!
//! The kernels trust the offsets that the planners give them. In debug, test and fuzzing builds,
//! each offset is first checked against the operand or buffer that it belongs to. In other builds
//! a [`Cursor`] is a bare pointer, and the checks compile to nothing.

use std::ops::Range;

use super::axes::{Axis, Offset};
use crate::error::Result;
use crate::storage::{Fill, Storage};

/// Whether this build checks plans.
pub const CHECKED: bool = cfg!(any(debug_assertions, test, fuzzing));

/// An address in an operand or a buffer. It is packed so that absent bounds add no padding.
#[derive(Clone, Copy)]
#[repr(Rust, packed(8))]
pub struct Cursor {
    address: *mut u8,
    /// The bits that may be reached, counted from address 0. Only a checked build has the entry.
    bounds: [[i128; 2]; CHECKED as usize],
}

impl Cursor {
    /// A cursor that may reach the given `bits`, counted from `address`.
    #[inline(always)]
    pub fn new(address: *mut u8, bits: impl Fn() -> Range<i128>) -> Self {
        let bounds = |_| [bits().start, bits().end].map(|bit| 8 * address.addr() as i128 + bit);
        Self { address, bounds: std::array::from_fn(bounds) }
    }

    /// The start of a buffer of `len` items.
    #[inline(always)]
    pub fn of_buffer<T>(start: *mut T, len: usize) -> Self {
        Self::new(start.cast(), || 0..8 * (len * size_of::<T>()) as i128)
    }

    /// This cursor, with that many bits fewer allowed at the start and at the end.
    #[cfg(test)]
    pub fn narrowed(self, [front, back]: [i128; 2]) -> Self {
        Self { bounds: self.bounds.map(|[low, high]| [low + front, high - back]), ..self }
    }

    #[inline(always)]
    pub fn offset(self, bytes: isize) -> Self {
        Self { address: self.address.wrapping_offset(bytes), ..self }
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
    pub fn check_bits(self, first: i128, len: i128) {
        if let Some([low, high]) = { self.bounds }.first() {
            let start = 8 * self.address.addr() as i128 + first - low;
            let end = start + len;
            let size = high - low;
            assert!(
                len == 0 || (start >= 0 && end <= size),
                "a copy plan reaches bits {start}..{end} of memory that has {size}"
            );
        }
    }
}

/// A position in the source, and its counterpart in the destination.
#[derive(Clone, Copy)]
pub struct Ends {
    pub src: Cursor,
    pub dst: Cursor,
}

impl Ends {
    #[inline(always)]
    pub fn at(self, Offset([src, dst]): Offset) -> Self {
        Self { src: self.src.offset(src), dst: self.dst.offset(dst) }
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

/// A staging buffer. It starts on a cache line and as zeros, so it is never uninitialised.
pub struct Buffer {
    start: Cursor,
    bytes: usize,
    _memory: Storage,
}

impl Buffer {
    pub fn new(bytes: usize) -> Result<Self> {
        let (_memory, start) = Storage::allocate(bytes, Fill::Zeros)?;
        Ok(Self { start: Cursor::of_buffer(start, bytes), bytes, _memory })
    }

    pub fn start(&self) -> Cursor {
        self.start
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// A buffer whose size the engine has chosen to fit the cache, so that no input can make it
    /// large. Like any small allocation, it is taken for granted.
    pub fn for_tile(bytes: usize) -> Self {
        Self::new(bytes).expect("there is memory for a tile")
    }
}
