//! Which calls of an operator PyTorch has to see. `glue.py` serves those.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyTuple;

use super::{ExactTensor, SPEC};
use crate::python::frameworks::spec::{GpuCopies, Object, Operators, Way};

pub(super) const OPERATORS: Operators = Operators {
    glue: include_str!("glue.py"),
    way,
    is_casting: |py| native(py)?.call_method0("_is_any_autocast_enabled")?.is_truthy(),
    most_threads: |py| SPEC.import(py).ok()?.call_method0("get_num_threads").ok()?.extract().ok(),
    has_scalar_arrays: false,
    gpu: Some(GpuCopies {
        is_on_gpu: |tensor| tensor.getattr(intern!(tensor.py(), "is_cuda"))?.is_truthy(),
        expand: |tensor, shape| tensor.call_method1("expand", (shape,))?.call_method0("contiguous"),
        store: |target, values| {
            let summed = values.call_method1("sum_to_size", (target.getattr("shape")?,))?;
            target.call_method1("copy_", (summed,)).map(drop)
        },
    }),
};

fn native(py: Python<'_>) -> PyResult<Object<'_>> {
    SPEC.import(py)?.getattr("_C")
}

/// Functions that each say whether something on this thread intercepts operations on plain tensors.
struct Questions {
    modes: Vec<Py<PyAny>>,
    transforms: Py<PyAny>,
}

fn questions(py: Python<'_>) -> PyResult<&'static Questions> {
    static QUESTIONS: PyOnceLock<Questions> = PyOnceLock::new();
    QUESTIONS.get_or_try_init(py, || {
        let native = native(py)?;
        let find = |name: &str| native.getattr(name).map(Bound::unbind);
        let mut modes =
            vec![find("_len_torch_dispatch_stack")?, find("_is_torch_function_mode_enabled")?];
        // PyTorch 2.16 has dropped `torch.jit.trace`.
        if SPEC.import(py)?.getattr("jit")?.hasattr("trace")? {
            modes.push(find("_is_tracing")?);
        }
        Ok(Questions { modes, transforms: find("_are_functorch_transforms_active")? })
    })
}

fn way(
    inputs: &[Borrowed<'_, '_, PyAny>],
    arguments: &Bound<'_, PyTuple>,
    out: Option<&Object<'_>>,
) -> PyResult<Way> {
    let py = arguments.py();
    let mut is_recorded = false;
    for input in inputs {
        match ExactTensor::of(input).filter(|tensor| tensor.has_plain_keys()) {
            Some(tensor) => is_recorded = is_recorded || tensor.is_followed_by_autograd()?,
            None => return Ok(Way::Traced),
        }
    }
    let questions = questions(py)?;
    let says = |it: &Py<PyAny>| it.bind(py).call0()?.is_truthy();
    for question in &questions.modes {
        if says(question)? {
            return Ok(Way::Traced);
        }
    }
    Ok(match is_recorded {
        false => Way::Direct,
        true if out.is_some() || says(&questions.transforms)? => Way::Traced,
        true => Way::Recorded,
    })
}
