//! PyArrow, which has two kinds of array. Releases that cannot import DLPack go through NumPy.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use super::accepts::{Accepts, Alignment, COMMON, Devices, Layouts};
use super::numpy;
use super::spec::{Class, Object, Reader, Recognised, Spec, module_named};
use crate::error::bail;
use crate::python::interp::capi::call_with;
use crate::python::interp::values::shape_of;
use crate::python::protocol::{Import, dlpack};
use crate::{DType, Tensor};

/// Makes a `pyarrow.Tensor`.
pub(super) const SPEC: Spec = Spec {
    aliases: &["arrow"],
    array_type: "pyarrow.Tensor",
    accepts: Accepts {
        title: "PyArrow",
        dtypes: Some(&[COMMON, &[DType::FLOAT64]]),
        layouts: Layouts::NoNegativeStrides,
        alignment: Alignment::Natural,
        devices: Devices::CpuOnly,
        ..Accepts::FRAMEWORK
    },
    recognise,
    // Quicker than its DLPack import.
    from_numpy: Some(from_numpy),
    ..Spec::new("pyarrow", module_named!("pyarrow"), export::<false>)
};

/// Makes a `pyarrow.Array` of a tensor with one axis.
const COLUMN: Spec = Spec {
    array_type: "pyarrow.Array",
    accepts: Accepts { layouts: Layouts::DenseColumns, ..SPEC.accepts },
    export: export::<true>,
    from_numpy: None,
    ..SPEC
};

fn recognise(class: &Class<'_>) -> PyResult<Option<Recognised>> {
    Ok(if class.base("pyarrow", "FixedShapeTensorArray")?.is_some() {
        Some(Recognised::array(&COLUMN, Some(Reader::new(read_tensor_column))))
    } else if class.base("pyarrow.lib", "FixedShapeTensorScalar")?.is_some() {
        Some(Recognised::scalar(&SPEC, read_tensor_row))
    } else if class.base("pyarrow", "Array")?.is_some() {
        Some(Recognised::array(&COLUMN, None))
    } else if class.is_from("pyarrow") {
        // Quicker than DLPack, through which PyArrow 21 exports a read-only tensor without its data.
        let is_tensor = class.has_buffer && class.name() == "pyarrow.lib.Tensor";
        Some(Recognised::array(&SPEC, is_tensor.then_some(Reader::BUFFER)))
    } else {
        None
    })
}

// PyArrow 27 exports a column of tensors, or a row of one, with the wrong strides unless its
// permutation is its own inverse, and a column without looking for nulls within its rows. So both
// are read from their flat values.

fn read_tensor_column(column: &Object<'_>) -> PyResult<Import> {
    let rows = column.getattr("storage")?;
    refuse_nulls(rows.getattr("null_count")?.is_truthy()?)?;
    unflatten(&rows.call_method0("flatten")?, &column.getattr("type")?, &[column.len()?])
}

fn read_tensor_row(row: &Object<'_>) -> PyResult<Import> {
    refuse_nulls(!row.getattr("is_valid")?.is_truthy()?)?;
    unflatten(&row.getattr("value")?.getattr("values")?, &row.getattr("type")?, &[])
}

/// PyArrow's own refusal of a null row is a `ValueError` too.
fn refuse_nulls(has_nulls: bool) -> PyResult<()> {
    if has_nulls {
        bail!(Data, "a null has no value to share; drop the nulls or fill them first");
    }
    Ok(())
}

/// Gives `values` the `outer` axes, then those of an `arrow.fixed_shape_tensor` type.
fn unflatten(values: &Object<'_>, tensor_type: &Object<'_>, outer: &[usize]) -> PyResult<Import> {
    refuse_nulls(values.getattr("null_count")?.is_truthy()?)?;
    let shape = [outer, &shape_of(&tensor_type.getattr("shape")?)?].concat();
    let stored = dlpack::import(values)?.reshape_view(shape)?;
    let permutation = tensor_type.getattr("permutation")?;
    if permutation.is_none() {
        return Ok(stored.into());
    }
    let inner = shape_of(&permutation)?.into_iter().map(|axis| axis.saturating_add(outer.len()));
    Ok(stored.permute((0..outer.len()).chain(inner).collect::<Vec<_>>())?.into())
}

fn from_numpy(py: Python<'_>) -> PyResult<&Object<'_>> {
    static FUNCTION: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let find = || SPEC.import(py)?.getattr("Tensor")?.getattr("from_numpy").map(Bound::unbind);
    Ok(FUNCTION.get_or_try_init(py, find)?.bind(py))
}

/// Makes a `pyarrow.Array` if `COLUMNS` and the tensor has one axis, and else a `pyarrow.Tensor`.
fn export<'py, const COLUMNS: bool>(
    py: Python<'py>,
    tensor: Tensor,
    _: Option<&Object<'py>>,
) -> PyResult<Object<'py>> {
    let arrow = SPEC.import(py)?;
    let is_column = COLUMNS && tensor.ndim() == 1;
    let class =
        arrow.getattr(if is_column { intern!(py, "Array") } else { intern!(py, "Tensor") })?;
    if let Some(from_dlpack) = class.getattr_opt(intern!(py, "from_dlpack"))? {
        return call_with(&from_dlpack, &tensor.into_pyobject(py)?);
    }
    let array = numpy::export(py, tensor, None)?;
    if is_column {
        arrow.call_method1("array", (array,))
    } else {
        call_with(from_numpy(py)?, &array)
    }
}
