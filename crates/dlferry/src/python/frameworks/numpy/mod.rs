//! NumPy, through its own structs and C API.

mod array;
mod capi;
mod dtypes;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use super::accepts::{Accepts, COMMON, Devices, OTHER_FLOAT8, POPULAR_FLOAT8, STANDARD};
use super::spec::{Class, Delivery, Object, Reader, Recognised, Spec, module_named};
use crate::error::{bail, error};
use crate::python::interp::values::{caused_by, qualified_name};
use crate::python::protocol::{Import, dlpack};
use crate::{DType as D, Packing, Tensor};
pub(crate) use array::Array;
use capi::{Api, Unowned};

pub(crate) const SPEC: Spec = Spec {
    aliases: &["np"],
    accepts: Accepts {
        title: "NumPy",
        dtypes: Some(&[
            COMMON,
            STANDARD,
            // These through ml_dtypes.
            &[D::BFLOAT16, D::COMPLEX32, D::BCOMPLEX32, D::INT4, D::UINT4],
            POPULAR_FLOAT8,
            OTHER_FLOAT8,
            &[D::FLOAT6_E2M3FN, D::FLOAT6_E3M2FN, D::FLOAT4_E2M1FN],
        ]),
        packing: Some(Packing::Padded),
        keeps_given_strides: true,
        devices: Devices::CpuOnly,
        ..Accepts::FRAMEWORK
    },
    refine: Some(accept_if_registered),
    recognise,
    #[cfg(feature = "op")]
    glue: Some(include_str!("glue.py")),
    ..Spec::new("numpy", module_named!("numpy"), export)
};

/// Imports NumPy. Gives `None` if its ABI is unknown.
#[inline]
fn api(py: Python<'_>) -> PyResult<Option<&'static Api>> {
    static API: PyOnceLock<Option<Api>> = PyOnceLock::new();
    let load = || SPEC.import(py).and_then(|_| Api::load(py));
    Ok(API.get_or_try_init(py, load)?.as_ref())
}

fn recognise(class: &Class<'_>) -> PyResult<Option<Recognised>> {
    if class.base("numpy", "generic")?.is_some() {
        return Ok(Some(Recognised::scalar(&SPEC, read_scalar)));
    }
    let Some(ndarray) = class.base("numpy", "ndarray")? else { return Ok(None) };
    api(class.class.py())?;
    let read = if !inherits(&class.class, &ndarray, "__array_ufunc__")? {
        refuse_own_arithmetic
    } else if class.base("numpy.ma", "MaskedArray")?.is_some() {
        read_masked
    } else if inherits(&class.class, &ndarray, "__dlpack__")? {
        // Also for a subclass that leaves `__dlpack__` alone, such as `memmap`.
        read
    } else {
        read_capsule
    };
    Ok(Some(Recognised::array(&SPEC, Some(Reader::new(read)))))
}

fn inherits(class: &Object<'_>, base: &Object<'_>, method: &str) -> PyResult<bool> {
    Ok(class.getattr(method)?.is(base.getattr(method)?))
}

pub(super) fn read(object: &Object<'_>) -> PyResult<Import> {
    api(object.py())?;
    let Some(array) = Array::of(object) else { return read_capsule(object) };
    loop {
        if let Some(import) = array.import() {
            return Ok(import?);
        }
        // This runs Python code, which may change the array, so it is read afresh.
        if !dtypes::learn_extension(&array.scalar_type())? {
            return read_registered(object);
        }
    }
}

/// NumPy 2.5 exports the dtypes given to `numpy.dtypes.register_dlpack_dtype` too.
#[cold]
fn read_registered(array: &Object<'_>) -> PyResult<Import> {
    let py = array.py();
    let dtype = array.getattr("dtype")?;
    let error = || error!(Unsupported, "NumPy's dtype {dtype} has no DLPack equivalent").into();
    read_capsule(array).map_err(|cause| caused_by(py, error(), cause))
}

fn read_capsule(object: &Object<'_>) -> PyResult<Import> {
    let tensor = dlpack::import(object)?;
    let is_read_only = Array::of(object).is_some_and(|array| !array.is_writable());
    Ok(if is_read_only { tensor.into_read_only() } else { tensor }.into())
}

/// Accepts a dtype that has been registered with NumPy, which only an attempt shows.
fn accept_if_registered(
    &Delivery { py, dtype, .. }: &Delivery<'_, '_>,
    accepts: &mut Accepts,
) -> PyResult<()> {
    if !accepts.has(dtype)
        && dtype.bits() >= 8
        && Tensor::zeros([0], dtype).is_ok_and(|nothing| export_by_capsule(py, nothing).is_ok())
    {
        accepts.dtypes = None;
    }
    Ok(())
}

/// A scalar's buffer misstates dates as bytes, so it is read as an array.
fn read_scalar(scalar: &Object<'_>) -> PyResult<Import> {
    let array = scalar.call_method0(intern!(scalar.py(), "__array__"))?;
    Ok(read(&array)?.map_shared(Tensor::into_read_only))
}

/// The data of a masked array in which nothing is masked.
fn read_masked(array: &Object<'_>) -> PyResult<Import> {
    let numpy = SPEC.import(array.py())?;
    if numpy.getattr("ma")?.call_method1("is_masked", (array,))?.is_truthy()? {
        bail!(
            Unsupported,
            "a masked array's mask cannot be exchanged; pass x.filled(value), or x.data to ignore it"
        );
    }
    // The data has the class of the array that was masked, which may have units.
    let data = array.getattr("data")?;
    match inherits(&data.get_type(), &numpy.getattr("ndarray")?, "__array_ufunc__")? {
        true => read(&data),
        false => refuse_own_arithmetic(&data),
    }
}

/// A subclass that changes NumPy's arithmetic has more to it than its elements.
fn refuse_own_arithmetic(array: &Object<'_>) -> PyResult<Import> {
    bail!(
        Unsupported,
        "{} overrides __array_ufunc__, so it may have a mask or units that cannot be exchanged; \
         pass np.asarray(x) to take the bare numbers",
        qualified_name(&array.get_type())
    )
}

/// The first half of [`export`], for a listed dtype. `None` for a NumPy whose ABI is unknown.
#[inline(always)]
pub(crate) fn start_export<'py>(
    py: Python<'py>,
    tensor: &Tensor,
) -> PyResult<Option<Unowned<'py>>> {
    api(py)?.map(|api| api.start_array(py, tensor)).transpose()
}

/// Shares a tensor that NumPy accepts.
pub(super) fn export<'py>(
    py: Python<'py>,
    tensor: Tensor,
    _: Option<&Object<'py>>,
) -> PyResult<Object<'py>> {
    if SPEC.accepts.has(tensor.dtype())
        && let Some(array) = start_export(py, &tensor)?
    {
        return array.holding(tensor.into_storage());
    }
    export_by_capsule(py, tensor)
}

#[cold]
fn export_by_capsule(py: Python<'_>, tensor: Tensor) -> PyResult<Object<'_>> {
    dlpack::from_dlpack(SPEC.import(py)?, &tensor.into_pyobject(py)?)
}
