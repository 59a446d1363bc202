//! Which calls of an operator PyTorch has to see. The package `glue` serves those calls.

use pyo3::exceptions::PyRuntimeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyFloat, PyInt, PyList, PyString, PyTuple};

use super::checks::autograd_refusal;
use super::{ExactTensor, Torch};
use crate::error::bail;
use crate::python::frameworks::spec::{Dispatch, GpuHooks, Object, Operators};

pub(super) const OPERATORS: Operators = Operators {
    dispatch,
    glue_modules: &[
        ("tensors", include_str!("glue/tensors.py")),
        ("arguments", include_str!("glue/arguments.py")),
        ("sharding", include_str!("glue/sharding.py")),
        ("recording", include_str!("glue/recording.py")),
        ("slots", include_str!("glue/slots.py")),
        ("autograd", include_str!("glue/autograd.py")),
        ("higher_orders", include_str!("glue/higher_orders.py")),
        ("dispatcher", include_str!("glue/dispatcher.py")),
        ("kernels", include_str!("glue/kernels.py")),
    ],
    is_pinned: None,
    takes_numpy: false,
    pool: super::threads::pool,
    check_scalar: Some(check_scalar),
    gpu: Some(GpuHooks {
        expand: |tensor, shape| tensor.call_method1("expand", (shape,))?.call_method0("contiguous"),
        store: |target, values| {
            let summed = values.call_method1("sum_to_size", (target.getattr("shape")?,))?;
            target.call_method1("copy_", (summed,)).map(drop)
        },
        is_deterministic: |py| {
            Torch::get(py)?
                .module
                .bind(py)
                .call_method0(intern!(py, "are_deterministic_algorithms_enabled"))?
                .is_truthy()
        },
    }),
};

fn dispatch(
    inputs: &[Borrowed<'_, '_, PyAny>],
    arguments: &Bound<'_, PyTuple>,
    out: Option<&Object<'_>>,
) -> PyResult<Dispatch> {
    let py = arguments.py();
    if let Some(out) = out {
        check_out(out)?;
    }
    let mut is_recorded = false;
    // The arguments that are objects of some kind: the inputs, and each scalar that is an array.
    let mut objects = 0;
    for argument in arguments.iter_borrowed().filter(|it| !is_constant(it)) {
        objects += 1;
        if let Some(tensor) = ExactTensor::of(&argument).filter(|tensor| tensor.has_plain_keys()) {
            is_recorded = is_recorded || tensor.is_followed_by_autograd()?;
        } else if argument.hasattr(intern!(py, "__torch_function__"))? {
            return Ok(Dispatch::Traced);
        }
    }
    let shortcuts = &Torch::get(py)?.shortcuts;
    // The glue's `record` takes no `out`, no scalar that could change or have a gradient, and no tangent.
    let is_simple = || out.is_none() && objects == inputs.len() && shortcuts.rule_out_tangents(py);
    Ok(if shortcuts.may_intercept(py)? || is_recorded && !is_simple() {
        Dispatch::Traced
    } else if is_recorded {
        Dispatch::Recorded
    } else {
        Dispatch::Direct
    })
}

#[inline(always)]
fn is_constant(value: &Object<'_>) -> bool {
    value.is_exact_instance_of::<PyFloat>()
        || value.is_instance_of::<PyInt>()
        || value.is_none()
        || value.is_instance_of::<PyString>()
}

/// PyTorch's own operators write a tensor from inference mode only inside that mode, since it has no
/// version by which autograd could notice the write.
fn check_out(out: &Object<'_>) -> PyResult<()> {
    let py = out.py();
    let is_listed = out.is_instance_of::<PyTuple>() || out.is_instance_of::<PyList>();
    let check = |place: &Object<'_>| {
        let says = |object: &Object<'_>, method| object.call_method0(method)?.is_truthy();
        if ExactTensor::of(place).is_some()
            && says(place, intern!(py, "is_inference"))?
            && !says(Torch::get(py)?.module.bind(py), intern!(py, "is_inference_mode_enabled"))?
        {
            return Err(PyRuntimeError::new_err(
                "argument 'out': an inference tensor cannot be written outside inference mode; \
                 pass its clone(), or call under torch.inference_mode()",
            ));
        }
        Ok(())
    };
    if is_listed { out.try_iter()?.try_for_each(|place| check(&place?)) } else { check(out) }
}

fn check_scalar(tensor: &Object<'_>) -> PyResult<()> {
    let py = tensor.py();
    if tensor.getattr(intern!(py, "ndim"))?.ne(0)? {
        let shape = tensor.getattr("shape")?;
        bail!(DType, "expected a number, or a tensor with no axes, got a tensor of {shape}");
    }
    if autograd_refusal(Torch::get(py)?, tensor)?.is_some() {
        bail!(
            DType,
            "expected a number, got a tensor whose gradient would be lost; pass its detach()"
        );
    }
    Ok(())
}
