//! PIL, which is only a source. Its images hand out a copy of their pixels as bytes.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use super::accepts::COMMON;
use super::spec::{Class, Object, Reader};
use crate::DType;
use crate::error::bail;
use crate::python::interp::values::per_axis;
use crate::python::protocol::{Import, buffer};

pub(crate) fn recognise(class: &Class<'_>) -> Option<Reader> {
    class.is_named("PIL.Image.Image").then_some(Reader::new(read))
}

/// Gives the shape and the values that `numpy.asarray` would.
fn read(image: &Object<'_>) -> PyResult<Import> {
    let interface = image.getattr(intern!(image.py(), "__array_interface__"))?;
    let shape: Vec<usize> = per_axis(&interface.get_item("shape")?)?;
    let format: String = interface.get_item("typestr")?.extract()?;
    let bytes = interface.get_item("data")?.cast_into::<PyBytes>()?;
    let is_it = |dtype: &DType| format.get(1..) == buffer::typestr(*dtype).get(1..);
    let Some(dtype) = COMMON.iter().copied().chain([DType::BOOL]).find(is_it) else {
        bail!(Unsupported, "an image of pixel type {format:?} has no DLPack dtype")
    };
    // The interface holds the other reference to the bytes.
    drop(interface);
    let mut bytes = buffer::take_bytes(bytes)?;
    let len = bytes.len();
    let itemsize = dtype.itemsize();
    if shape.iter().try_fold(itemsize, |size, &length| size.checked_mul(length)) != Some(len) {
        bail!(Malformed, "an image of {dtype}{shape:?} gave {len} bytes");
    }
    if buffer::is_swapped(format.as_bytes()[0], dtype) {
        bytes = bytes.reshape_view([len / itemsize, itemsize])?.flip(1)?.copy()?;
    }
    if dtype == DType::BOOL {
        // Mode "1" stores white as 255.
        bytes = bytes.cast(dtype)?;
    }
    Ok(Import::copied(bytes.reinterpret(shape, dtype)?, "PIL hands out its pixels only as a copy"))
}
