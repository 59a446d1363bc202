//! Reading an `ndarray`'s own struct, of which the start is the same in NumPy 1.x and 2.x.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ptr::null_mut;
use std::slice::from_raw_parts;
use std::sync::atomic::{AtomicPtr, Ordering};

use pyo3::ffi::PyObject;
use pyo3::prelude::*;

use super::dtypes;
use crate::python::interp::capi::{derives_from, header_size};
use crate::python::interp::owners;
use crate::python::protocol::Import;
use crate::python::protocol::buffer::{import_described, is_swapped};
use crate::tensor::{Descriptor, Place, Strides, Writability};
use crate::{DType, Device, Packing};

const C_CONTIGUOUS: c_int = 0x0001;
pub(super) const WRITEABLE: c_int = 0x0400;
/// On the results of `broadcast_arrays`, which NumPy's own buffer export counts as read-only.
const WARN_ON_WRITE: c_int = 1 << 31;

/// What follows the header of a `PyArrayObject`.
#[repr(C)]
struct Fields {
    data: *mut u8,
    ndim: c_int,
    shape: *const i64,
    strides: *const isize,
    base: *mut PyObject,
    descr: *const PyObject,
    flags: c_int,
}

/// What follows the header of a `PyArray_Descr`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Descr {
    scalar_type: *mut PyObject,
    kind: u8,
    letter: u8,
    byte_order: u8,
    flags: u8,
    number: c_int,
}

/// `numpy.ndarray`, once it is known to have these fields.
static ARRAY_TYPE: AtomicPtr<PyObject> = AtomicPtr::new(null_mut());

/// # Safety
/// `class` must be the `ndarray` of a NumPy whose ABI has the fields above.
pub(super) unsafe fn trust_type(class: *mut PyObject) {
    ARRAY_TYPE.store(class, Ordering::Release);
}

/// An array whose struct can be read. Python code can change the fields, so none is kept.
#[derive(Clone, Copy)]
pub(crate) struct Array<'a, 'py>(&'a Bound<'py, PyAny>);

impl<'a, 'py> Array<'a, 'py> {
    /// An object whose type is exactly `ndarray`.
    #[inline(always)]
    pub(crate) fn exact(object: &'a Bound<'py, PyAny>) -> Option<Self> {
        (object.get_type_ptr().cast() == ARRAY_TYPE.load(Ordering::Acquire)).then_some(Self(object))
    }

    /// An `ndarray` or an instance of a subclass.
    #[inline]
    pub(super) fn of(object: &'a Bound<'py, PyAny>) -> Option<Self> {
        let is_subclass = || derives_from(&object.get_type(), ARRAY_TYPE.load(Ordering::Acquire));
        Self::exact(object).or_else(|| is_subclass().then_some(Self(object)))
    }

    #[inline(always)]
    fn fields(self) -> Fields {
        // SAFETY: a live object of the trusted type.
        unsafe { self.0.as_ptr().byte_add(header_size()).cast::<Fields>().read() }
    }

    #[inline(always)]
    fn descr(self) -> Descr {
        // SAFETY: an array holds its dtype.
        unsafe { self.fields().descr.byte_add(header_size()).cast::<Descr>().read() }
    }

    pub(super) fn is_writable(self) -> bool {
        is_writable(self.fields().flags)
    }

    pub(super) fn scalar_type(self) -> Bound<'py, PyAny> {
        // SAFETY: a dtype holds its scalar type.
        unsafe { Bound::from_borrowed_ptr(self.0.py(), self.descr().scalar_type) }
    }

    /// The dtype, if it is built in or has been met before.
    #[inline(always)]
    fn known_dtype(self) -> Option<DType> {
        let Descr { number, scalar_type, .. } = self.descr();
        dtypes::built_in(number).or_else(|| dtypes::known_extension(scalar_type))
    }

    /// The dtype of an array that is built-in, native, aligned, row-major and writable.
    #[inline]
    pub(crate) fn dtype_if_ordinary(self) -> Option<DType> {
        let Fields { data, flags, .. } = self.fields();
        let descr = self.descr();
        dtypes::built_in(descr.number).filter(|dtype| {
            !is_swapped(descr.byte_order, *dtype)
                && data.addr() & (dtype.itemsize() - 1) == 0
                && flags & C_CONTIGUOUS != 0
                && is_writable(flags)
        })
    }

    /// The description of an array in native byte order whose dtype is `wanted` and built in.
    ///
    /// # Safety
    /// The result must be used before any Python code runs.
    #[inline(always)]
    pub(crate) unsafe fn describe_as(self, wanted: DType) -> Option<Descriptor<'a>> {
        let Descr { number, byte_order, .. } = self.descr();
        let is_plain = dtypes::is_built_in_as(number, wanted) && !is_swapped(byte_order, wanted);
        // SAFETY: the dtype is the array's, and the caller uses the result before Python code runs.
        is_plain.then(|| unsafe { self.describe_unchecked(wanted) })
    }

    /// The description of an array in native byte order, of any dtype that has been met before.
    ///
    /// # Safety
    /// The result must be used before any Python code runs.
    #[inline(always)]
    pub(crate) unsafe fn describe(self) -> Option<Descriptor<'a>> {
        let dtype =
            self.known_dtype().filter(|dtype| !is_swapped(self.descr().byte_order, *dtype))?;
        // SAFETY: the dtype is the array's, and the caller uses the result before Python code runs.
        Some(unsafe { self.describe_unchecked(dtype) })
    }

    /// `None` if the dtype has not been met before.
    #[inline]
    pub(super) fn import(self) -> Option<crate::Result<Import>> {
        let dtype = self.known_dtype()?;
        let storage = owners::of_object(self.0.clone());
        // SAFETY: the dtype is the array's, the storage holds the array, and no Python code runs
        // before the description has been copied.
        Some(unsafe {
            import_described(&self.describe_unchecked(dtype), self.descr().byte_order, storage)
        })
    }

    /// # Safety
    /// `dtype` must be the array's, and the result be used before any Python code runs.
    #[inline(always)]
    unsafe fn describe_unchecked(self, dtype: DType) -> Descriptor<'a> {
        let Fields { data, ndim, shape, strides, flags, .. } = self.fields();
        let ndim = ndim as usize;
        // SAFETY: the shape has `ndim` entries, and is null only if there are none.
        let shape = if ndim == 0 { &[] } else { unsafe { from_raw_parts(shape, ndim) } };
        // SAFETY: the strides have `ndim` entries, and are null only if there are none.
        let strides = if ndim == 0 { &[] } else { unsafe { from_raw_parts(strides, ndim) } };
        Descriptor {
            place: Place::at(data),
            device: Device::CPU,
            dtype,
            // ml_dtypes gives each sub-byte value a byte.
            packing: Packing::Padded,
            writability: Writability::of(is_writable(flags)),
            shape,
            strides: Strides::Bytes(strides),
        }
    }
}

#[inline(always)]
fn is_writable(flags: c_int) -> bool {
    flags & (WRITEABLE | WARN_ON_WRITE) == WRITEABLE
}
