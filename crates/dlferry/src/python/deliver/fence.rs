//! Handing device memory to a framework. Every framework releases such memory while its kernels are
//! still queued, and the memory's owner, who knows nothing of its streams, would reuse it at once.

use pyo3::prelude::*;

use crate::python::frameworks::ALL;
use crate::python::frameworks::spec::Spec;
use crate::storage::KeptStream;
use crate::{Stream, Tensor};

/// Makes a tensor safe for a framework to release with work queued on its stream.
pub(super) fn held_for(py: Python<'_>, tensor: Tensor, spec: &Spec) -> PyResult<Tensor> {
    let Some(work_stream) = spec.work_stream.filter(|_| tensor.can_fence()) else {
        return Ok(tensor);
    };
    let stream = work_stream(py, tensor.device())?;
    Ok(tensor.fenced(stream))
}

/// Serves a call of `__dlpack__` that asks for `waiter` to wait, made by `caller` if that is known.
pub(crate) fn ready_for_caller(
    py: Python<'_>,
    tensor: Tensor,
    waiter: Stream,
    caller: Option<&Spec>,
) -> PyResult<Tensor> {
    let tensor = match caller {
        _ if tensor.is_fenced() || !tensor.can_fence() => tensor,
        // A framework that has a current stream is found by that stream, since not every caller has a
        // Python frame to tell by.
        Some(spec) if spec.current_stream.is_none() => held_for(py, tensor, spec)?,
        _ => match current_stream_that_is(py, &tensor, waiter)? {
            Some(stream) => tensor.fenced(Some(stream)),
            None => tensor,
        },
    };
    if !tensor.is_fenced() {
        return Ok(tensor.handed_to(waiter)?);
    }
    tensor.order_with(waiter)?;
    Ok(tensor)
}

/// `stream` with what keeps it alive, if it is the current stream of some framework.
fn current_stream_that_is(
    py: Python<'_>,
    tensor: &Tensor,
    stream: Stream,
) -> PyResult<Option<KeptStream>> {
    for current_stream in ALL.iter().filter_map(|(_, spec)| spec.current_stream) {
        let current = current_stream(py, tensor.device())?;
        if current.0 == stream {
            return Ok(Some(current));
        }
    }
    Ok(None)
}
