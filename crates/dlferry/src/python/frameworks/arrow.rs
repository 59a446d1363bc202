//! PyArrow, which has two kinds of array. Releases that cannot import DLPack go through NumPy.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use super::accepts::{Accepts, Alignment, COMMON, Devices, Layouts};
use super::numpy;
use super::spec::{Class, Object, Reader, Recognised, Spec, module_named};
use crate::error::error;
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
    ..Spec::new("pyarrow", module_named!("pyarrow"), export)
};

/// Makes a `pyarrow.Array` of a tensor with one axis.
const COLUMN: Spec = Spec {
    array_type: "pyarrow.Array",
    accepts: Accepts { layouts: Layouts::DenseColumns, ..SPEC.accepts },
    export: export_column,
    from_numpy: None,
    ..SPEC
};

fn recognise(class: &Class<'_>) -> PyResult<Option<Recognised>> {
    Ok(if class.base("pyarrow", "FixedShapeTensorArray")?.is_some() {
        Some(Recognised::array(&COLUMN, Some(Reader::new(read_tensor_column))))
    } else if class.base("pyarrow.lib", "FixedShapeTensorScalar")?.is_some() {
        Some(Recognised {
            spec: &SPEC,
            reader: Some(Reader::new(read_tensor_row)),
            is_array: false,
        })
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
    if rows.getattr("null_count")?.is_truthy()? {
        return Err(null_tensor());
    }
    unflatten(&rows.call_method0("flatten")?, &column.getattr("type")?, &[column.len()?])
}

fn read_tensor_row(row: &Object<'_>) -> PyResult<Import> {
    if !row.getattr("is_valid")?.is_truthy()? {
        return Err(null_tensor());
    }
    unflatten(&row.getattr("value")?.getattr("values")?, &row.getattr("type")?, &[])
}

/// PyArrow's own refusal of a null row is a `ValueError` too.
fn null_tensor() -> PyErr {
    error!(Data, "a null has no value to share; drop the nulls or fill them first").into()
}

/// Gives `values` the `outer` axes, then those of an `arrow.fixed_shape_tensor` type.
fn unflatten(values: &Object<'_>, tensor_type: &Object<'_>, outer: &[usize]) -> PyResult<Import> {
    if values.getattr("null_count")?.is_truthy()? {
        return Err(null_tensor());
    }
    let shape = [outer, &shape_of(&tensor_type.getattr("shape")?)?].concat();
    let stored = dlpack::import(values)?.reshape_view(shape)?;
    let permutation = tensor_type.getattr("permutation")?;
    if permutation.is_none() {
        return Ok(stored.into());
    }
    let inner = shape_of(&permutation)?.into_iter().map(|axis| axis.saturating_add(outer.len()));
    Ok(stored.permute((0..outer.len()).chain(inner).collect::<Vec<_>>())?.into())
}

struct Arrow {
    tensor: Constructors,
    array: Constructors,
}

struct Constructors {
    from_dlpack: Option<Py<PyAny>>,
    from_numpy: Py<PyAny>,
}

impl Arrow {
    #[inline]
    fn get(py: Python<'_>) -> PyResult<&'static Self> {
        static ARROW: PyOnceLock<Arrow> = PyOnceLock::new();
        ARROW.get_or_try_init(py, || {
            let module = SPEC.import(py)?;
            let tensor = module.getattr("Tensor")?;
            let array = module.getattr("Array")?;
            Ok(Self {
                tensor: Constructors::of(&tensor, tensor.getattr("from_numpy")?)?,
                array: Constructors::of(&array, module.getattr("array")?)?,
            })
        })
    }
}

impl Constructors {
    fn of(class: &Object<'_>, from_numpy: Object<'_>) -> PyResult<Self> {
        let from_dlpack = class.getattr_opt("from_dlpack")?.map(Bound::unbind);
        Ok(Self { from_dlpack, from_numpy: from_numpy.unbind() })
    }

    fn call<'py>(&self, py: Python<'py>, tensor: Tensor) -> PyResult<Object<'py>> {
        match &self.from_dlpack {
            Some(from_dlpack) => from_dlpack.bind(py).call1((tensor,)),
            None => self.from_numpy.bind(py).call1((numpy::export(py, tensor, None)?,)),
        }
    }
}

fn from_numpy(py: Python<'_>) -> PyResult<&Object<'_>> {
    Ok(Arrow::get(py)?.tensor.from_numpy.bind(py))
}

fn export<'py>(py: Python<'py>, tensor: Tensor, _: Option<&Object<'py>>) -> PyResult<Object<'py>> {
    Arrow::get(py)?.tensor.call(py, tensor)
}

fn export_column<'py>(
    py: Python<'py>,
    tensor: Tensor,
    _: Option<&Object<'py>>,
) -> PyResult<Object<'py>> {
    let arrow = Arrow::get(py)?;
    if tensor.ndim() == 1 { arrow.array.call(py, tensor) } else { arrow.tensor.call(py, tensor) }
}
