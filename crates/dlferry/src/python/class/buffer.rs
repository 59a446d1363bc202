//! The buffer protocol, as an exporter.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_int};

use pyo3::ffi;
use pyo3::prelude::*;

use crate::error::{Result, bail};

use crate::DType;
use crate::python::interp::release::release_pending;
use crate::python::object::{PyTensor, address_for_python, byte_strides};

/// `l` where it has 64 bits, since NumPy takes `q` for a scalar type other than `int64`.
const LONG: bool = size_of::<std::ffi::c_long>() == 8;

const FORMATS: &[(DType, &CStr)] = &[
    (DType::FLOAT32, c"f"),
    (DType::FLOAT64, c"d"),
    (DType::FLOAT16, c"e"),
    (DType::BOOL, c"?"),
    (DType::INT8, c"b"),
    (DType::INT16, c"h"),
    (DType::INT32, c"i"),
    (DType::INT64, if LONG { c"l" } else { c"q" }),
    (DType::UINT8, c"B"),
    (DType::UINT16, c"H"),
    (DType::UINT32, c"I"),
    (DType::UINT64, if LONG { c"L" } else { c"Q" }),
    (DType::COMPLEX64, c"Zf"),
    (DType::COMPLEX128, c"Zd"),
];

/// The format, if the tensor can be given to a consumer that passed `flags`.
fn check(exporter: &PyTensor, flags: c_int) -> Result<&'static CStr> {
    let tensor = &exporter.tensor;
    let asks = |flag| flags & flag == flag;
    if !tensor.device().is_host() {
        bail!(Unsupported, "{tensor} is not on the host, so it has no buffer");
    }
    if asks(ffi::PyBUF_WRITABLE) && tensor.is_read_only() {
        bail!(ReadOnly, "expected a writable tensor, got a read-only one");
    }
    let column_major = || exporter.transposed().is_ok_and(|it| it.is_contiguous());
    let fits = if asks(ffi::PyBUF_F_CONTIGUOUS) {
        column_major()
    } else if asks(ffi::PyBUF_ANY_CONTIGUOUS) {
        tensor.is_contiguous() || column_major()
    } else {
        tensor.is_contiguous() || (asks(ffi::PyBUF_STRIDES) && !asks(ffi::PyBUF_C_CONTIGUOUS))
    };
    if !fits {
        bail!(
            Layout,
            "expected a contiguous tensor, got strides {:?}; pass x.contiguous()",
            tensor.strides()
        );
    }
    let dtype = tensor.dtype();
    match FORMATS.iter().find(|(known, _)| *known == dtype) {
        Some((_, format)) => Ok(format),
        // A consumer that asks for no format takes the memory as bytes.
        None if !asks(ffi::PyBUF_FORMAT) && !dtype.is_subbyte() => Ok(c"B"),
        None => bail!(
            Unsupported,
            "the buffer protocol has no format for {dtype}; use tobytes or __dlpack__"
        ),
    }
}

/// # Safety
/// `view` must point to a struct to fill.
pub(super) unsafe fn fill(
    exporter: Bound<'_, PyTensor>,
    view: *mut ffi::Py_buffer,
    flags: c_int,
) -> PyResult<()> {
    // SAFETY: `view` points to a struct to fill. A failure must leave the object null.
    unsafe { view.write(ffi::Py_buffer::new()) };
    release_pending(exporter.py());
    let tensor = &exporter.get().tensor;
    let format = check(exporter.get(), flags)?;
    let itemsize = tensor.dtype().itemsize() as isize;
    let ndim = tensor.ndim();
    let shape = tensor.shape().iter().map(|&length| length as isize);
    let axes: Vec<isize> = shape.chain(byte_strides(tensor)).collect();
    let axes = Box::into_raw(Box::new(axes));
    let asks = |flag| flags & flag == flag;
    // SAFETY: `view` points to the struct that was just initialised. `axes` lives until `release`,
    // and the memory as long as the exporter, which the struct holds.
    unsafe {
        let view = &mut *view;
        let first_axis = (*axes).as_mut_ptr();
        view.buf = address_for_python(tensor).cast();
        view.len = tensor.nbytes() as isize;
        view.itemsize = itemsize;
        view.readonly = tensor.is_read_only().into();
        view.ndim = if asks(ffi::PyBUF_ND) { ndim as c_int } else { 1 };
        // A field that is not asked for stays null.
        if asks(ffi::PyBUF_FORMAT) {
            view.format = format.as_ptr().cast_mut();
        }
        if asks(ffi::PyBUF_ND) && ndim > 0 {
            view.shape = first_axis;
        }
        if asks(ffi::PyBUF_STRIDES) && ndim > 0 {
            view.strides = first_axis.add(ndim);
        }
        view.internal = axes.cast();
        view.obj = exporter.into_ptr();
    }
    Ok(())
}

/// # Safety
/// `view` must have been filled by [`fill`], and not released before.
pub(super) unsafe fn release(view: *mut ffi::Py_buffer) {
    // SAFETY: `fill` left the box of axes there, and a buffer is released once.
    drop(unsafe { Box::from_raw((*view).internal.cast::<Vec<isize>>()) });
}
