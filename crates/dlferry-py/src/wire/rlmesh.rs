//! The native part of `dlferry.rlmesh`.

use dlferry::__private::{length_of, shape_of};
use dlferry::__wire::Message;
use dlferry::rlmesh::{self, DataType, Numbering};
use dlferry::{DType, Tensor};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyInt, PyTuple};

use super::buffers;
use crate::nested::Object;
use crate::value_error;

fn named(name: &str) -> PyResult<Numbering> {
    let known @ [release, beta] = [Numbering::V0_1_0, Numbering::Beta3];
    known.into_iter().find(|numbering| numbering.to_string() == name).ok_or_else(|| {
        value_error(format_args!(
            "expected the numbering \"{release}\" or \"{beta}\", got {name:?}"
        ))
    })
}

/// Returns the number that stands for `dtype`, or raises TypeError if there is none.
#[pyfunction]
pub fn dtype_to_number(dtype: &Object<'_>, numbering: &str) -> PyResult<i32> {
    let data_type = match dtype.extract::<&str>().map(str::parse) {
        Ok(Ok(data_type)) => data_type,
        _ => DataType::try_from(dtype.extract::<DType>()?)?,
    };
    Ok(data_type.number(named(numbering)?)?)
}

#[pyfunction]
pub fn dtype_from_number(number: &Bound<'_, PyInt>, numbering: &str) -> PyResult<&'static str> {
    let unknown = |_| value_error(format_args!("unknown dtype number {number}"));
    Ok(DataType::from_number(number.extract().map_err(unknown)?, named(numbering)?)?.name())
}

#[pyfunction]
pub fn encode_batch(py: Python<'_>, members: Vec<Tensor>) -> PyResult<Bound<'_, PyBytes>> {
    buffers::to_bytes(py, &Message::rlmesh_batch(members)?)
}

#[pyfunction]
pub fn encode_value(py: Python<'_>, leaves: Vec<Tensor>) -> PyResult<Bound<'_, PyBytes>> {
    buffers::to_bytes(py, &Message::rlmesh_value(leaves)?)
}

/// Decodes one tensor, from exactly the bytes that `spec` needs.
#[pyfunction]
pub fn decode_leaf(leaf: &Object<'_>, spec: &Spec) -> PyResult<Tensor> {
    Ok(spec.0.tensor_in(&buffers::flat(leaf)?, &[])?)
}

/// Decodes `count` members as one tensor with a new first axis.
#[pyfunction]
pub fn decode_batch(batch: &Object<'_>, spec: &Spec, count: &Object<'_>) -> PyResult<Tensor> {
    Ok(spec.0.tensor_in(&buffers::flat(batch)?, &[length_of(count)?])?)
}

#[pyfunction]
pub fn decode_value(message: &Object<'_>, specs: Vec<Bound<Spec>>) -> PyResult<Vec<Tensor>> {
    let specs: Vec<_> = specs.iter().map(|spec| spec.get().0.clone()).collect();
    Ok(rlmesh::decode_value_in(&buffers::flat(message)?, &specs)?)
}

#[pyfunction]
pub fn decode_spec(message: &Object<'_>, numbering: &str) -> PyResult<Spec> {
    let message = buffers::flat(message)?;
    let bytes = message.read()?;
    Ok(Spec(rlmesh::Spec::decode(bytes.as_slice().unwrap_or_default(), named(numbering)?)?))
}

/// A number as a bound. It is rounded for a float dtype, and must fit any other dtype exactly.
#[pyfunction]
pub fn scalar(value: &Object<'_>, dtype: DType) -> PyResult<Tensor> {
    let given = match value.extract::<i128>() {
        Ok(integer) => Tensor::full([], integer)?,
        Err(_) => Tensor::full([], value.extract::<f64>()?)?,
    };
    let bound = given.cast(dtype)?;
    if !dtype.is_float() && bound.cast(given.dtype())? != given {
        return Err(value_error(format_args!("{dtype} cannot hold the bound {value}")));
    }
    Ok(bound)
}

/// The base class of `dlferry.rlmesh.Spec`.
#[pyclass(frozen, subclass, eq, module = "dlferry._wire_native")]
#[derive(PartialEq)]
pub struct Spec(rlmesh::Spec);

#[pymethods]
impl Spec {
    #[new]
    fn new(shape: &Object<'_>, dtype: DType, bounds: Vec<Tensor>) -> PyResult<Self> {
        let spec = rlmesh::Spec::new(shape_of(shape)?, dtype.try_into()?)?;
        let [low, high] = &bounds[..] else { return Ok(Self(spec)) };
        // The bounds are copied, so that the spec cannot change.
        Ok(Self(spec.with_bounds(low.copy()?.into_read_only(), high.copy()?.into_read_only())?))
    }

    /// The length of each axis.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.shape())
    }

    /// The name of the dtype.
    #[getter]
    fn dtype(&self) -> &'static str {
        self.0.data_type().name()
    }

    /// The lowest values, of rank 0 if they are uniform, or None if the box is unbounded.
    #[getter]
    fn low(&self) -> Option<Tensor> {
        Some(self.0.bounds()?.0.clone())
    }

    /// The highest values, of rank 0 if they are uniform, or None if the box is unbounded.
    #[getter]
    fn high(&self) -> Option<Tensor> {
        Some(self.0.bounds()?.1.clone())
    }

    /// Encodes the `SpaceSpec` message.
    fn encode<'py>(&self, py: Python<'py>, numbering: &str) -> PyResult<Bound<'py, PyBytes>> {
        Ok(PyBytes::new(py, &self.0.encode(named(numbering)?)?))
    }
}
