//! How many elements a layout has and which bytes it reaches, in checked arithmetic.

use crate::error::{Error, ErrorKind, bail};

/// The measurements of a layout whose sizes and offsets all fit in an `isize`.
#[derive(Clone, Copy)]
pub(crate) struct Extent {
    /// The number of elements.
    pub len: usize,
    /// Bytes reached below the first element's address, through negative strides.
    pub before: usize,
    /// Bytes from the lowest one reached to the highest. 0 only if there are no elements.
    pub span: usize,
    /// Whether the elements are in row-major order with no gaps.
    pub contiguous: bool,
}

/// Which quantity of a layout does not fit in an `isize`.
#[derive(Debug)]
pub(crate) enum Overflow {
    Count,
    Bytes,
    Strides,
}

impl Extent {
    /// Measures a layout whose elements are `item_bits` wide.
    ///
    /// Producers put anything in strides that are never used: those of an axis of length 1
    /// and all those of an empty tensor. They are replaced with row-major ones, so that
    /// later arithmetic cannot overflow and no consumer trips over them.
    #[inline(always)]
    pub(crate) fn measure(
        shape: &[usize],
        strides: &mut [isize],
        item_bits: usize,
    ) -> Result<Self, Overflow> {
        let mut count = 1isize;
        let mut empty = false;
        let mut contiguous = true;
        for (&length, stride) in shape.iter().zip(strides.iter_mut()).rev() {
            if length <= 1 {
                empty |= length == 0;
                *stride = count;
            } else {
                contiguous &= *stride == count;
                let length = isize::try_from(length).map_err(|_| Overflow::Count)?;
                count = count.checked_mul(length).ok_or(Overflow::Count)?;
            }
        }
        let count = count as usize;
        let size = bytes(count, item_bits).ok_or(Overflow::Bytes)?;
        if empty {
            row_major(shape, strides);
            return Ok(Self { len: 0, before: 0, span: 0, contiguous: true });
        }
        if contiguous {
            return Ok(Self { len: count, before: 0, span: size, contiguous });
        }
        let (before, span) = reach(shape, strides, item_bits).ok_or(Overflow::Strides)?;
        Ok(Self { len: count, before, span, contiguous })
    }

    /// Measures a layout that a user has asked for, so that an overflow is an error of shape.
    #[inline]
    pub(crate) fn of(
        shape: &[usize],
        strides: &mut [isize],
        item_bits: usize,
    ) -> Result<Self, Error> {
        Self::measure(shape, strides, item_bits)
            .map_err(|overflow| overflow.describe(ErrorKind::Shape, shape, strides))
    }

    /// Checks that `shape`, which this measures, has room for exactly `len` values.
    #[inline(always)]
    pub(crate) fn expect_len(self, shape: &[usize], len: usize) -> Result<(), Error> {
        if self.len != len {
            bail!(Shape, "shape {shape:?} holds {} elements, got {len}", { self.len });
        }
        Ok(())
    }
}

/// The `before` and `span` of a layout that is not empty.
#[inline(always)]
fn reach(shape: &[usize], strides: &[isize], item_bits: usize) -> Option<(usize, usize)> {
    let mut below = 0usize;
    let mut above = 1usize;
    for (&length, &stride) in shape.iter().zip(strides) {
        let side = if stride < 0 { &mut below } else { &mut above };
        *side = side.checked_add(stride.unsigned_abs().checked_mul(length - 1)?)?;
    }
    // Packed elements can outnumber their bytes, and their offsets must fit as well.
    isize::try_from(below.checked_add(above)?).ok()?;
    let before = bytes(below, item_bits)?;
    let span = before + bytes(above, item_bits)?;
    isize::try_from(span).ok().map(|_| (before, span))
}

#[inline(always)]
fn bytes(count: usize, item_bits: usize) -> Option<usize> {
    let bytes = if item_bits.is_multiple_of(8) {
        count.checked_mul(item_bits / 8)?
    } else {
        count.checked_mul(item_bits)?.div_ceil(8)
    };
    (bytes <= isize::MAX as usize).then_some(bytes)
}

impl Overflow {
    #[cold]
    pub(crate) fn describe(self, kind: ErrorKind, shape: &[usize], strides: &[isize]) -> Error {
        let message = match self {
            Self::Count => format!("the element count of shape {shape:?} overflows"),
            Self::Bytes => format!("the size in bytes of shape {shape:?} overflows"),
            Self::Strides => {
                format!("the offsets of strides {strides:?} with shape {shape:?} overflow")
            }
        };
        Error::new(kind, message)
    }
}

/// Writes the row-major strides of `shape`. They wrap where [`Extent::measure`] would fail.
#[inline(always)]
pub(crate) fn row_major(shape: &[usize], strides: &mut [isize]) {
    let mut step = 1isize;
    for (&length, stride) in shape.iter().zip(strides).rev() {
        *stride = step;
        step = step.wrapping_mul(length.max(1) as isize);
    }
}

/// Whether a measured layout is in row-major order with no gaps.
#[inline]
pub(crate) fn is_contiguous(shape: &[usize], strides: &[isize]) -> bool {
    let mut step = 1;
    let mut contiguous = true;
    for (&length, &stride) in shape.iter().zip(strides).rev() {
        contiguous &= length == 1 || stride == step;
        step *= length as isize;
    }
    contiguous || step == 0
}

/// The offset of element number `index`, in row-major order, of the leading axes `shape`.
#[inline]
pub(crate) fn offset_at(shape: &[usize], strides: &[isize], mut index: usize) -> isize {
    let mut offset = 0;
    for (&length, &stride) in shape.iter().zip(strides).rev() {
        if index < length {
            return offset + index as isize * stride;
        }
        offset += (index % length) as isize * stride;
        index /= length;
    }
    offset
}
