//! NumPy's dtypes, and those that ml_dtypes adds to it.

use std::ffi::{c_int, c_long};
use std::sync::OnceLock;

use pyo3::exceptions::PyImportError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::DType;
use crate::error::{bail, error};
use crate::python::interp::capi::loaded_module;
use crate::python::interp::values::caused_by;

const COUNT: usize = DType::ALL.len();

/// By NumPy's type number.
const BUILT_IN: [Option<DType>; 24] = {
    let long = size_of::<c_long>() == 8;
    let mut table = [None; 24];
    table[0] = Some(DType::BOOL);
    table[1] = Some(DType::INT8);
    table[2] = Some(DType::UINT8);
    table[3] = Some(DType::INT16);
    table[4] = Some(DType::UINT16);
    table[5] = Some(DType::INT32);
    table[6] = Some(DType::UINT32);
    table[7] = Some(if long { DType::INT64 } else { DType::INT32 });
    table[8] = Some(if long { DType::UINT64 } else { DType::UINT32 });
    table[9] = Some(DType::INT64);
    table[10] = Some(DType::UINT64);
    table[11] = Some(DType::FLOAT32);
    table[12] = Some(DType::FLOAT64);
    table[14] = Some(DType::COMPLEX64);
    table[15] = Some(DType::COMPLEX128);
    table[23] = Some(DType::FLOAT16);
    table
};

/// The scalar types of ml_dtypes that have been seen, by their place in `DType::ALL`.
static EXTENSIONS: [OnceLock<Py<PyAny>>; COUNT] = [const { OnceLock::new() }; COUNT];

#[inline(always)]
pub(super) fn built_in(number: c_int) -> Option<DType> {
    *BUILT_IN.get(number as usize)?
}

/// For a `dtype` known at compile time, this is a comparison and no look-up.
#[inline(always)]
pub(super) fn is_built_in_as(number: c_int, dtype: DType) -> bool {
    let numbers = (0..).zip(BUILT_IN).fold(0_u32, |numbers, (number, built_in)| {
        numbers | u32::from(built_in == Some(dtype)) << number
    });
    numbers.checked_shr(number as u32).is_some_and(|rest| rest & 1 == 1)
}

pub(super) fn known_extension(scalar_type: *mut ffi::PyObject) -> Option<DType> {
    let is_it =
        |slot: &OnceLock<Py<PyAny>>| slot.get().is_some_and(|known| known.as_ptr() == scalar_type);
    EXTENSIONS.iter().position(is_it).map(|index| DType::ALL[index])
}

/// Records a scalar type if it is one of ml_dtypes' that DLPack has, and says whether it is.
#[cold]
pub(super) fn learn_extension(scalar_type: &Bound<'_, PyAny>) -> PyResult<bool> {
    let Some(module) = loaded_module(scalar_type.py(), "ml_dtypes")? else { return Ok(false) };
    let name: String = scalar_type.getattr("__name__")?.extract()?;
    if let Some(index) = DType::from_name(&name).and_then(DType::index)
        && module.getattr_opt(name)?.is_some_and(|own| own.is(scalar_type))
    {
        let _ = EXTENSIONS[index].set(scalar_type.clone().unbind());
    }
    Ok(known_extension(scalar_type.as_ptr()).is_some())
}

/// The `numpy.dtype` of a known dtype of one lane.
#[inline(always)]
pub(super) fn object(py: Python<'_>, dtype: DType) -> PyResult<&Bound<'_, PyAny>> {
    static OBJECTS: [PyOnceLock<Py<PyAny>>; COUNT] = [const { PyOnceLock::new() }; COUNT];
    let index = dtype.index().filter(|_| dtype.lanes() == 1);
    let index = index.ok_or_else(|| error!(Unsupported, "NumPy has no dtype {dtype}"))?;
    Ok(OBJECTS[index].get_or_try_init(py, || look_up(py, dtype))?.bind(py))
}

#[cold]
fn look_up(py: Python<'_>, dtype: DType) -> PyResult<Py<PyAny>> {
    let numpy = py.import("numpy")?;
    let name = dtype.to_string();
    let scalar = if BUILT_IN.contains(&Some(dtype)) {
        name.into_pyobject(py)?.into_any()
    } else {
        py.import("ml_dtypes").and_then(|module| module.getattr(name)).map_err(|cause| {
            let error = PyImportError::new_err(format!(
                "NumPy needs a recent ml_dtypes for {dtype}: pip install --upgrade ml_dtypes"
            ));
            caused_by(py, error, cause)
        })?
    };
    let object = numpy.call_method1("dtype", (scalar,))?;
    if object.getattr("itemsize")?.extract::<usize>()? != dtype.itemsize() {
        bail!(Unsupported, "NumPy's {object} is not the size of {dtype}");
    }
    Ok(object.unbind())
}
