//! MLX.
//!
//! It names no stream, so device memory is made ready on the default one, as for any consumer.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{IntoPyDict, PyCFunction};

use super::accepts::{Accepts, Alignment, COMMON, Layouts};
use super::spec::{Class, Object, Recognised, Spec, module_named};
use crate::error::bail;
use crate::python::object::PyTensor;
use crate::python::protocol::dlpack;
use crate::{DType, Tensor};

pub(super) const SPEC: Spec = Spec {
    aliases: &["mlx.core"],
    accepts: Accepts {
        title: "MLX",
        dtypes: Some(&[COMMON, &[DType::FLOAT64, DType::BOOL, DType::COMPLEX64, DType::BFLOAT16]]),
        layouts: Layouts::NoNegativeStrides,
        alignment: Alignment::Natural,
        copies_host: Some("MLX copies all host memory that it imports"),
        needs_clean_bools: true,
        ..Accepts::FRAMEWORK
    },
    recognise,
    #[cfg(feature = "op")]
    check_constant: Some(check_constant),
    ..Spec::new("mlx", module_named!("mlx.core"), export)
};

fn recognise(class: &Class<'_>) -> PyResult<Option<Recognised>> {
    Ok(class.is_from("mlx").then(|| Recognised::array(&SPEC, None)))
}

fn export<'py>(py: Python<'py>, tensor: Tensor, _: Option<&Object<'py>>) -> PyResult<Object<'py>> {
    let mlx = SPEC.import(py)?;
    let is_float64 = tensor.dtype() == DType::FLOAT64;
    let producer = PyTensor::for_reader(py, tensor)?;
    if is_float64 {
        // In MLX 0.32 `from_dlpack` narrows it, and the constructor does not if told.
        let dtype = [("dtype", mlx.getattr("float64")?)].into_py_dict(py)?;
        return mlx.call_method("array", (producer,), Some(&dtype));
    }
    dlpack::from_dlpack(mlx, &producer)
}

/// MLX has no way to ask whether an array is being traced. But it refuses to evaluate such an array
/// in the background, and that answers the question.
fn check_constant(array: &Object<'_>) -> PyResult<()> {
    static CAN_TELL: PyOnceLock<bool> = PyOnceLock::new();
    let py = array.py();
    let remedy = if !*CAN_TELL.get_or_init(py, || can_tell(py).unwrap_or(false)) {
        "this release does not tell whether one is being taken; pass NumPy arrays if the \
         results may be constants"
    } else if is_traced(array)? {
        "this array is inside grad, vmap, compile or the like; call the operator outside it, \
         or under grad pass mx.array(numpy.array(x)) if the results may be constants"
    } else {
        return Ok(());
    };
    bail!(Unsupported, "MLX cannot take an operator's gradient, and {remedy}")
}

fn is_traced(array: &Object<'_>) -> PyResult<bool> {
    let mlx = SPEC.import(array.py())?;
    // An array that already has its values is never refused, so ask about a new view of it.
    let view = mlx.call_method1("stop_gradient", (array,))?;
    match mlx.call_method1("async_eval", (view,)) {
        Err(error) if error.is_instance_of::<PyValueError>(array.py()) => Ok(true),
        outcome => outcome.map(|_| false),
    }
}

/// Whether `is_traced` notices a gradient being taken, as it does in MLX 0.32.
fn can_tell(py: Python<'_>) -> PyResult<bool> {
    let mlx = SPEC.import(py)?;
    // The gradient of this function is 1 if its argument was found to be traced, and else 0.
    let probe = PyCFunction::new_closure(py, None, None, |arguments, _| {
        let x = arguments.get_item(0)?;
        x.mul(u8::from(is_traced(&x)?)).map(Bound::unbind)
    })?;
    let one = mlx.call_method1("array", (1.0,))?;
    mlx.call_method1("grad", (probe,))?.call1((one,))?.is_truthy()
}
