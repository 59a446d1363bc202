//! A tensor as the parts of its pickled state, and back.

use dlferry::__private::{detach_if_large, shape_of};
use dlferry::__wire::typed;
use dlferry::{DType, Packing, Tensor};
use pyo3::prelude::*;

use super::buffers;
use crate::value_error;

/// The tensor's dtype, whether it is padded, and its row-major bytes, shared if that is possible.
#[pyfunction]
pub fn flatten(py: Python<'_>, tensor: Tensor) -> PyResult<((u8, u8, u16), bool, Tensor)> {
    let dtype = tensor.dtype();
    let padded = tensor.packing() == Packing::Padded;
    // The spare bits of a last byte are no part of the tensor, and a copy clears them.
    let spare_bits = dtype.is_subbyte() && !padded && !tensor.len().is_multiple_of(8);
    let dense = if tensor.is_contiguous() && tensor.device().is_host() && !spare_bits {
        tensor
    } else {
        let copy = detach_if_large(py, tensor.nbytes(), || tensor.copy())?;
        if tensor.is_read_only() { copy.into_read_only() } else { copy }
    };
    let bytes = dense.reinterpret([dense.nbytes()], DType::UINT8)?;
    // This fails if Rust is writing to the bytes.
    drop(bytes.read::<u8>()?);
    Ok((dtype.parts(), padded, bytes))
}

/// The tensor of the parts that [`flatten`] gave.
#[pyfunction]
pub fn unflatten(
    data: &Bound<'_, PyAny>,
    dtype: &Bound<'_, PyAny>,
    shape: &Bound<'_, PyAny>,
    padded: bool,
    copy: bool,
) -> PyResult<Tensor> {
    let parts = dtype.extract().ok();
    let Some(Ok(dtype)) = parts.map(|(code, bits, lanes)| DType::new(code, bits, lanes)) else {
        return Err(value_error(format_args!("a pickled Tensor has the invalid dtype {dtype}")));
    };
    let packing = if padded { Packing::Padded } else { Packing::Packed };
    let tensor = typed(&buffers::flat(data)?, &shape_of(shape)?, dtype, packing)?;
    Ok(if copy { detach_if_large(data.py(), tensor.nbytes(), || tensor.copy())? } else { tensor })
}
