//! The one validation that every description of foreign memory goes through.

use super::Writability;
use crate::borrow::{Access, Claim};
use crate::element::checked_dtype;
use crate::error::{Error, ErrorKind, Result, bail, error};
use crate::layout::{Extent, row_major};
use crate::{DType, Device, Element, Packing};

/// Nothing is mapped below this. An address there is a null pointer that a slice has moved.
const NULL_PAGE: usize = if cfg!(miri) { 1 } else { 4096 };

/// What a producer says about its memory. None of it has been checked.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Descriptor<'a> {
    pub place: Place,
    pub device: Device,
    pub dtype: DType,
    pub packing: Packing,
    pub writability: Writability,
    pub shape: &'a [i64],
    pub strides: Strides<'a>,
}

/// A producer's strides. A slice has one stride for each axis of the shape.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Strides<'a> {
    RowMajor,
    Elements(&'a [isize]),
    /// For the formats of NumPy and the buffer protocol, whose items are never packed.
    Bytes(&'a [isize]),
}

/// Where element `[0, 0, ...]` is. Once validated, an address has the offset folded in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Place {
    pub data: *mut u8,
    pub byte_offset: usize,
}

impl Place {
    #[inline]
    pub(crate) fn at(data: *mut u8) -> Self {
        Self { data, byte_offset: 0 }
    }
}

impl Descriptor<'_> {
    /// Copies the shape and strides out, to slices as long as `self.shape`, and checks that
    /// every element has an address that can be computed without overflow.
    #[inline(always)]
    pub(crate) fn validate(
        &self,
        shape: &mut [usize],
        strides: &mut [isize],
    ) -> Result<(Place, Extent)> {
        for (own, &given) in shape.iter_mut().zip(self.shape) {
            *own = usize::try_from(given).map_err(|_| negative_length(self.shape))?;
        }
        match self.strides {
            Strides::RowMajor => row_major(shape, strides),
            Strides::Elements(given) => {
                strides.iter_mut().zip(given).for_each(|(own, given)| *own = *given);
            }
            Strides::Bytes(given) => {
                let itemsize = self.dtype.itemsize() as isize;
                for ((own, &given), &length) in strides.iter_mut().zip(given).zip(&*shape) {
                    *own = given >> itemsize.trailing_zeros();
                    if own.wrapping_mul(itemsize) != given && length > 1 && !self.shape.contains(&0)
                    {
                        return Err(uneven_stride(given, itemsize));
                    }
                }
            }
        }
        let extent = match Extent::measure(shape, strides, self.dtype.item_bits(self.packing)) {
            Ok(extent) => extent,
            Err(overflow) => {
                // The error is given copies, so that the originals can live in registers.
                let shape = shape.to_vec();
                let strides = strides.to_vec();
                return Err(overflow.describe(ErrorKind::Malformed, &shape, &strides));
            }
        };
        Ok((locate(self.place, self.device, extent)?, extent))
    }

    /// Validates the description and borrows its elements, which must be aligned to `alignment`.
    /// Returns their address too.
    #[inline(always)]
    pub(crate) fn claim(
        &self,
        (shape, strides): (&mut [usize], &mut [isize]),
        alignment: usize,
        access: Access,
    ) -> Result<(*mut u8, Extent, Claim)> {
        let (Place { data, .. }, extent) = self.validate(shape, strides)?;
        self.writability.permit(access)?;
        if extent.len > 0 && !data.addr().is_multiple_of(alignment) {
            return Err(misaligned(data, self.dtype, alignment));
        }
        let item_bits = self.dtype.item_bits(self.packing);
        Ok((data, extent, Claim::new(data.addr(), (shape, strides), item_bits, extent, access)?))
    }

    /// Validates the description and borrows its elements as `T`. The caller has checked the dtype.
    #[inline(always)]
    pub(crate) fn claim_as<T: Element>(
        &self,
        axes: (&mut [usize], &mut [isize]),
        access: Access,
    ) -> Result<(*mut u8, Extent, Claim)> {
        let dtype = checked_dtype::<T>();
        if dtype.is_subbyte() && self.packing == Packing::Packed {
            bail!(Layout, "packed {dtype} elements have no address of their own");
        }
        // Restated as constants, which removes most of the arithmetic.
        Self { dtype, packing: Packing::Padded, ..*self }.claim(axes, align_of::<T>(), access)
    }
}

/// Drops a padding that changes nothing, so that equal formats compare equal.
#[inline]
pub(super) fn effective_packing(dtype: DType, packing: Packing) -> Packing {
    if dtype.is_subbyte() { packing } else { Packing::Packed }
}

/// Folds the offset into an address, and checks that the bytes reached all have one.
#[inline(always)]
fn locate(place: Place, device: Device, extent: Extent) -> Result<Place> {
    let Place { data, byte_offset } = place;
    let folded = Place::at(data.wrapping_add(byte_offset));
    if extent.len == 0 {
        return Ok(if device.is_addressable() { folded } else { place });
    }
    let fits = |first: usize, lowest: usize| {
        let start = first.checked_sub(extent.before).filter(|start| *start >= lowest);
        start.and_then(|start| start.checked_add(extent.span)).is_some()
    };
    if device.is_addressable() {
        let first =
            data.addr().checked_add(byte_offset).filter(|_| byte_offset <= isize::MAX as usize);
        if !data.is_null() && first.is_some_and(|first| fits(first, NULL_PAGE)) {
            return Ok(folded);
        }
    } else if !data.is_null() && fits(byte_offset, 0) {
        return Ok(place);
    }
    misplaced(data, byte_offset, extent.len)
}

#[cold]
fn misplaced(data: *mut u8, byte_offset: usize, len: usize) -> Result<Place> {
    if data.addr() < NULL_PAGE {
        bail!(
            Malformed,
            "the data pointer is null but the tensor has {len} elements; fake, meta and zero \
             tensors have no memory to share"
        );
    }
    bail!(
        Malformed,
        "the tensor's addresses wrap around or reach null: data pointer {data:p}, byte_offset {byte_offset}"
    )
}

#[cold]
fn misaligned(data: *mut u8, dtype: DType, alignment: usize) -> Error {
    error!(
        Layout,
        "the data at {data:p} is misaligned: {dtype} needs a multiple of {alignment}; pass a copy"
    )
}

#[cold]
fn negative_length(shape: &[i64]) -> Error {
    error!(Malformed, "expected no negative dimension, got shape {shape:?}")
}

#[cold]
fn uneven_stride(stride: isize, itemsize: isize) -> Error {
    error!(
        CopyNeeded,
        "a stride of {stride} bytes is not a multiple of the item size, {itemsize}, so the \
         memory cannot be shared; pass a contiguous copy"
    )
}
