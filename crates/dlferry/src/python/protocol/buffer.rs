//! The buffer protocol, as a consumer, and all memory that is described as it does: with strides
//! in bytes, and in either byte order.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_int};
use std::ptr::NonNull;
use std::slice;

use dlferry_sys::*;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use super::{Import, Unshareable};
use crate::error::{Result, bail};
use crate::number::real_part;
use crate::python::interp::detach;
use crate::python::interp::owners;
use crate::storage::Storage;
use crate::tensor::{Descriptor, Place, Strides, Writability};
use crate::{DType, Device, MAX_RANK, Packing, RawParts, Tensor};

const SWAPPED: Unshareable = Unshareable {
    reason: "its byte order is not the machine's (big-endian data)",
    remedy: "x.astype(x.dtype.newbyteorder('='))",
};
/// A field of a structured array has such strides.
const UNEVEN_STRIDES: Unshareable =
    Unshareable { reason: "its strides are not a multiple of the item size", remedy: "x.copy()" };

pub(crate) const ANY_LAYOUT: c_int = ffi::PyBUF_RECORDS_RO;
/// Spares the exporter working out strides; it refuses any other layout.
pub(crate) const ROW_MAJOR: c_int = ffi::PyBUF_ND | ffi::PyBUF_FORMAT;

/// An object's buffer, and the storage that releases it.
pub(crate) struct Exported {
    /// It points into what `storage` holds.
    descriptor: Descriptor<'static>,
    order: u8,
    storage: Storage,
}

impl Exported {
    /// The description and its storage, unless reading by the description would give wrong values.
    ///
    /// # Safety
    /// The description points into what the storage holds, and must not be used after that is dropped.
    #[inline(always)]
    pub(crate) unsafe fn into_plain(self) -> Option<(Descriptor<'static>, Storage)> {
        let Self { descriptor, order, storage } = self;
        let is_plain = !is_swapped(order, descriptor.dtype) && !has_uneven_strides(&descriptor);
        is_plain.then_some((descriptor, storage))
    }

    #[inline(always)]
    pub(crate) fn import(self) -> PyResult<Import> {
        // SAFETY: the exporter is trusted to describe memory that lasts as long as the buffer.
        Ok(unsafe { import_described(&self.descriptor, self.order, self.storage) }?)
    }
}

#[inline]
pub(crate) fn request(object: &Bound<'_, PyAny>, layouts: c_int) -> PyResult<Exported> {
    // Boxed, because exporters point from the struct into itself.
    let buffer = Box::into_raw(Box::new(ffi::Py_buffer::new()));
    // SAFETY: on failure the box is still ours. On success the storage takes it, and keeps
    // it and all that it points to in place.
    let storage = unsafe {
        if ffi::PyObject_GetBuffer(object.as_ptr(), buffer, layouts) != 0 {
            drop(Box::from_raw(buffer));
            return Err(PyErr::fetch(object.py()));
        }
        owners::storage::<ffi::Py_buffer>(NonNull::new_unchecked(buffer).cast())
    };
    // SAFETY: the storage holds the box, which nothing writes to until it is released.
    let buffer = unsafe { &*buffer };
    let ndim = buffer.ndim as usize;
    if ndim > MAX_RANK || (ndim > 0 && buffer.shape.is_null()) || !buffer.suboffsets.is_null() {
        bail!(Malformed, "expected a direct buffer with a shape of at most {MAX_RANK} axes");
    }
    let format = match buffer.format.is_null() {
        true => c"B",
        // SAFETY: by the protocol, a format that is not null is a string.
        false => unsafe { CStr::from_ptr(buffer.format) },
    };
    let shape = match ndim {
        0 => &[],
        // SAFETY: by the protocol, a shape has `ndim` entries. It was checked not to be null.
        _ => unsafe { slice::from_raw_parts(buffer.shape.cast(), ndim) },
    };
    let has_strides = ndim > 0 && !buffer.strides.is_null();
    // SAFETY: by the protocol, strides that are not null have `ndim` entries.
    let strides = has_strides.then(|| unsafe { slice::from_raw_parts(buffer.strides, ndim) });
    let (dtype, order) = parse_format(format, buffer.itemsize)?;
    let descriptor = Descriptor {
        place: Place::at(buffer.buf.cast()),
        device: Device::CPU,
        dtype,
        packing: Packing::Packed,
        writability: Writability::of(buffer.readonly == 0),
        shape,
        strides: strides.map_or(Strides::RowMajor, Strides::Bytes),
    };
    Ok(Exported { descriptor, order, storage })
}

/// Whether values of `dtype` need their bytes swapped. `order` is a prefix as NumPy and the
/// `struct` module write it.
#[inline]
pub(crate) fn is_swapped(order: u8, dtype: DType) -> bool {
    let is_foreign =
        if cfg!(target_endian = "little") { matches!(order, b'>' | b'!') } else { order == b'<' };
    is_foreign && dtype.itemsize() > 1
}

/// # Safety
/// If the description is valid, `storage` must keep that memory alive, and writable if it says so.
#[inline(always)]
pub(crate) unsafe fn import_described(
    given: &Descriptor<'_>,
    order: u8,
    storage: Storage,
) -> Result<Import> {
    let why = if is_swapped(order, given.dtype) {
        SWAPPED
    } else if has_uneven_strides(given) {
        UNEVEN_STRIDES
    } else {
        // SAFETY: the caller's storage keeps the described memory alive.
        return unsafe { given.with_storage(storage) }.map(Import::from);
    };
    // SAFETY: the caller's storage keeps the described memory alive.
    unsafe { import_as_bytes(given, why, storage) }
}

#[inline]
pub(crate) fn has_uneven_strides(given: &Descriptor<'_>) -> bool {
    let Strides::Bytes(strides) = given.strides else { return false };
    let mask = given.dtype.itemsize() as isize - 1;
    let is_uneven = |(&length, stride): (&i64, &isize)| length > 1 && stride & mask != 0;
    given.shape.iter().zip(strides).any(is_uneven) && !given.shape.contains(&0)
}

/// Seen as bytes, with an axis for the parts of an element and one for their bytes, any strides
/// are whole, and swapping is a flip of the last axis.
///
/// # Safety
/// If the description is valid, `storage` must keep that memory alive, and writable if it says so.
#[cold]
unsafe fn import_as_bytes(
    given: &Descriptor<'_>,
    why: Unshareable,
    storage: Storage,
) -> Result<Import> {
    let Descriptor { dtype, packing, .. } = *given;
    let ndim = given.shape.len();
    let part = real_part(dtype).itemsize();
    let shape = [given.shape, &[(dtype.itemsize() / part) as i64, part as i64]].concat();
    let strides = match given.strides {
        Strides::Bytes(strides) => Some([strides, &[part as isize, 1]].concat()),
        _ => None,
    };
    let as_bytes = Descriptor {
        dtype: DType::UINT8,
        packing: Packing::Packed,
        shape: &shape,
        strides: strides.as_deref().map_or(Strides::RowMajor, Strides::Elements),
        ..*given
    };
    // SAFETY: the same bytes as the caller's description.
    let mut bytes = unsafe { as_bytes.with_storage(storage) }?;
    if why == SWAPPED {
        bytes = bytes.flip(ndim + 1)?;
    }
    let outline = Tensor::zeros([], dtype)?.broadcast(&bytes.shape()[..ndim])?;
    Ok(Import::unshareable(outline, why, move |py| {
        let copy = detach::copy(py, &bytes)?;
        Ok(copy.reinterpret_as(&bytes.shape()[..ndim], dtype, packing)?)
    }))
}

/// The contents of a `bytes` as a writable tensor: in place if nobody else has the object, and
/// otherwise a copy.
pub(crate) fn take_bytes(bytes: Bound<'_, PyBytes>) -> Result<Tensor> {
    let shape = [bytes.as_bytes().len()];
    // SAFETY: the object is live.
    if unsafe { ffi::Py_REFCNT(bytes.as_ptr()) } != 1 {
        return Tensor::from_slice(shape, bytes.as_bytes());
    }
    // SAFETY: the object is a live `bytes`.
    let data = unsafe { ffi::PyBytes_AsString(bytes.as_ptr()) };
    let parts = RawParts::new(data.cast(), DType::UINT8, &shape).writable(true);
    // SAFETY: the storage holds the only reference, so nobody can see the bytes change.
    unsafe { Tensor::from_storage(parts, owners::of_object(bytes.into_any())) }
}

/// The dtype and the byte order. The width of an integer comes from `itemsize`, because a letter means
/// different widths on different platforms and with different prefixes.
fn parse_format(format: &CStr, itemsize: isize) -> Result<(DType, u8)> {
    let (order, letters) = match format.to_bytes() {
        [order @ (b'@' | b'=' | b'<' | b'>' | b'!'), letters @ ..] => (*order, letters),
        letters => (b'@', letters),
    };
    let code = match (letters, itemsize) {
        ([b'?'], 1) => kDLBool,
        ([b'b' | b'h' | b'i' | b'l' | b'q' | b'n'], 1 | 2 | 4 | 8) => kDLInt,
        ([b'B' | b'H' | b'I' | b'L' | b'Q' | b'N' | b'c'], 1 | 2 | 4 | 8) => kDLUInt,
        (b"e", 2) | (b"f", 4) | (b"d", 8) => kDLFloat,
        (b"Zf" | b"F", 8) | (b"Zd" | b"D", 16) => kDLComplex,
        _ => bail!(
            Unsupported,
            "a buffer of format {format:?} and item size {itemsize} has no DLPack dtype"
        ),
    };
    Ok((DType::new(code.0, itemsize as u8 * 8, 1)?, order))
}

/// How `__array_interface__` writes a dtype that NumPy has built in, such as `<f4`.
pub(crate) fn typestr(dtype: DType) -> String {
    let order = match dtype.itemsize() {
        1 => '|',
        _ if cfg!(target_endian = "little") => '<',
        _ => '>',
    };
    let kind = match dtype {
        DType::BOOL => 'b',
        _ if dtype.is_signed_integer() => 'i',
        _ if dtype.is_unsigned_integer() => 'u',
        _ if dtype.is_float() => 'f',
        _ => 'c',
    };
    format!("{order}{kind}{}", dtype.itemsize())
}
