//! Which calls of an operator PyTorch has to see. `glue.py` serves those calls.

use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::{ExactTensor, Torch};
use crate::python::frameworks::spec::{Dispatch, GpuCopies, Object, Operators};

pub(super) const OPERATORS: Operators = Operators {
    dispatch,
    takes_numpy: false,
    pool: super::threads::pool,
    has_scalar_arrays: false,
    gpu: Some(GpuCopies {
        expand: |tensor, shape| tensor.call_method1("expand", (shape,))?.call_method0("contiguous"),
        store: |target, values| {
            let summed = values.call_method1("sum_to_size", (target.getattr("shape")?,))?;
            target.call_method1("copy_", (summed,)).map(drop)
        },
    }),
};

fn dispatch(
    inputs: &[Borrowed<'_, '_, PyAny>],
    arguments: &Bound<'_, PyTuple>,
    out: Option<&Object<'_>>,
) -> PyResult<Dispatch> {
    let py = arguments.py();
    let mut is_recorded = false;
    for input in inputs {
        match ExactTensor::of(input).filter(|tensor| tensor.has_plain_keys()) {
            Some(tensor) => is_recorded = is_recorded || tensor.is_followed_by_autograd()?,
            None => return Ok(Dispatch::Traced),
        }
    }
    Ok(if Torch::get(py)?.shortcuts.may_intercept(py)? || is_recorded && out.is_some() {
        Dispatch::Traced
    } else if is_recorded {
        Dispatch::Recorded
    } else {
        Dispatch::Direct
    })
}
