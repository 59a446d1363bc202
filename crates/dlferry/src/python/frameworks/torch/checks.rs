//! The checks that PyTorch's exports leave out, made by asking from Python.

use std::cell::Cell;

use pyo3::exceptions::{PyBufferError, PyRuntimeError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyInt};

use super::tracing::is_tracing;
use super::{Torch, private};
use crate::error::{Error, bail, error};
use crate::python::interp::values::per_axis;
use crate::python::protocol::Flaw;
use crate::tensor::{Descriptor, Strides};

const USE_AN_OPERATOR: &str =
    "to trace a Rust function, make it a custom operator with #[dlferry::op]";

/// PyTorch 2.16's table exports such a tensor unconjugated.
pub(super) const CONJUGATED: Flaw =
    Flaw { reason: "PyTorch's conjugate bit is set", remedy: "x.resolve_conj()" };
/// PyTorch 2.6 to 2.16 export such a tensor with the wrong sign, by either route.
const NEGATED: Flaw = Flaw { reason: "PyTorch's negation bit is set", remedy: "x.resolve_neg()" };

/// The mode of autograd that follows a tensor.
pub(super) enum Mode {
    Reverse,
    Forward,
}

#[inline]
pub(super) fn autograd_follows(
    torch: &Bound<'_, PyModule>,
    tensor: &Bound<'_, PyAny>,
) -> PyResult<Option<Mode>> {
    let py = tensor.py();
    if tensor.getattr(intern!(py, "requires_grad"))?.is_truthy()?
        && torch.call_method0(intern!(py, "is_grad_enabled"))?.is_truthy()?
    {
        return Ok(Some(Mode::Reverse));
    }
    // `no_grad` does not turn forward mode off.
    Ok(has_tangent(tensor)?.then_some(Mode::Forward))
}

thread_local! {
    /// How many `NoGrad` arguments this thread is taking. A count, since greenlets can interleave them.
    static IGNORING: Cell<usize> = const { Cell::new(0) };
}

/// Runs `take`, during which this thread refuses no tensor for autograd's sake.
#[inline]
pub(in crate::python) fn ignoring_autograd<R>(take: impl FnOnce() -> R) -> R {
    struct Scope;
    impl Drop for Scope {
        fn drop(&mut self) {
            IGNORING.set(IGNORING.get() - 1);
        }
    }
    IGNORING.set(IGNORING.get() + 1);
    let _scope = Scope;
    take()
}

/// Why autograd would lose track of the tensor if it were shared, if it would.
#[inline]
pub(super) fn autograd_refusal(
    torch: &Bound<'_, PyModule>,
    tensor: &Bound<'_, PyAny>,
) -> PyResult<Option<Error>> {
    Ok(autograd_follows(torch, tensor)?.filter(|_| IGNORING.get() == 0).map(|mode| match mode {
        Mode::Reverse => error!(
            Unsupported,
            "cannot share a tensor that requires grad, since autograd would lose track of it; \
             pass x.detach(), or call under torch.no_grad(). To train through a Rust function, \
             make it an operator with #[dlferry::op]"
        ),
        Mode::Forward => error!(
            Unsupported,
            "cannot share a dual tensor, since forward-mode autograd would lose its tangent; pass \
             x.detach()"
        ),
    }))
}

/// Why a graph that is being traced would be wrong if a tensor were shared, if one is.
#[inline(always)]
pub(super) fn tracing_refusal(py: Python<'_>, torch: &Torch) -> PyResult<Option<Error>> {
    if torch.thread_keys.as_ref().is_some_and(|keys| keys.rule_out_tracing()) {
        return Ok(None);
    }
    Ok(is_tracing(torch.module.bind(py))?.then(|| {
        error!(
            Unsupported,
            "cannot share a tensor while PyTorch traces a graph, which would keep what is computed \
             from it as a constant; {USE_AN_OPERATOR}"
        )
    }))
}

#[inline]
fn has_tangent(tensor: &Bound<'_, PyAny>) -> PyResult<bool> {
    static FORWARD_AD: PyOnceLock<(Py<PyDict>, Py<PyInt>, bool)> = PyOnceLock::new();
    let py = tensor.py();
    let (forward_ad, outside, may_peek) = FORWARD_AD.get_or_try_init(py, || {
        let globals = py.import("torch.autograd.forward_ad")?.dict();
        PyResult::Ok((
            globals.unbind(),
            PyInt::new(py, -1).unbind(),
            private::lookup(py, private::FORWARD_AD_LEVEL).is_some(),
        ))
    })?;
    let forward_ad = forward_ad.bind(py);
    // Outside any `dual_level` this is -1, and `unpack_dual` would cost more than the import.
    let level = forward_ad.get_item(intern!(py, "_current_level"))?.filter(|_| *may_peek);
    if level.is_some_and(|level| level.is(outside)) {
        return Ok(false);
    }
    let unpack = forward_ad.as_any().get_item(intern!(py, "unpack_dual"))?;
    Ok(!unpack.call1((tensor,))?.get_item(1)?.is_none())
}

/// Finds the tensors whose memory does not hold their values. PyTorch exports several of
/// them without complaint.
#[cold]
pub(super) fn examine(
    torch: &Bound<'_, PyModule>,
    tensor: &Bound<'_, PyAny>,
) -> PyResult<Option<Flaw>> {
    let says = |method: &str| tensor.call_method0(method)?.is_truthy();
    let has = |property: &str| tensor.getattr(property)?.is_truthy();
    let layout = tensor.getattr("layout")?;
    if has("is_nested")? {
        bail!(Unsupported, "a nested tensor has no strides; pass x.to_padded_tensor(value)");
    } else if !layout.is(torch.getattr("strided")?) {
        bail!(Unsupported, "a tensor of layout {layout} has no strides; pass x.to_dense()");
    } else if has("is_meta")? {
        bail!(Unsupported, "a meta or fake tensor has no memory to share; {USE_AN_OPERATOR}");
    } else if says("_is_zerotensor")? {
        bail!(Unsupported, "a zero tensor has no memory to share; pass x.clone()");
    } else if torch.call_method1("_is_functional_tensor", (tensor,))?.is_truthy()? {
        bail!(Unsupported, "a functionalized tensor has no memory to share; {USE_AN_OPERATOR}");
    }
    let storage =
        tensor.call_method0("untyped_storage").map_err(|error| shorten(tensor.py(), error))?;
    if storage.getattr("device")?.getattr("type")?.eq("meta")? {
        bail!(Unsupported, "a fake tensor has no memory to share; {USE_AN_OPERATOR}");
    }
    let number = |of: &Bound<'_, PyAny>, method| of.call_method0(method)?.extract::<isize>();
    let itemsize = number(tensor, "element_size")?;
    let skipped = number(tensor, "storage_offset")?.saturating_mul(itemsize);
    let room = number(&storage, "nbytes")?.saturating_sub(skipped);
    let shape: Vec<i64> = per_axis(&tensor.getattr("shape")?)?;
    let strides: Vec<isize> = per_axis(&tensor.call_method0("stride")?)?;
    check_room(reach_of(&shape, &strides, itemsize as usize), room)?;
    if says("is_conj")? {
        return Ok(Some(CONJUGATED));
    }
    Ok(says("is_neg")?.then_some(NEGATED))
}

/// The bytes from the start of a tensor's first element to the end of its last.
#[inline]
pub(super) fn reach(described: &Descriptor<'_>) -> isize {
    let strides = if let Strides::Elements(strides) = described.strides { strides } else { &[] };
    reach_of(described.shape, strides, described.dtype.itemsize())
}

/// PyTorch's strides are never negative.
#[inline]
fn reach_of(shape: &[i64], strides: &[isize], itemsize: usize) -> isize {
    let steps = shape
        .iter()
        .zip(strides)
        .map(|(&length, &stride)| (length as isize).wrapping_sub(1).wrapping_mul(stride));
    let reach = steps.fold(1, isize::wrapping_add).wrapping_mul(itemsize as isize);
    if shape.contains(&0) { 0 } else { reach }
}

/// Refuses a layout that reaches past the `room` bytes that its storage has from its first
/// element on. Sharded training frees storages under their tensors.
#[inline]
pub(super) fn check_room(reach: isize, room: isize) -> PyResult<()> {
    if reach > room.max(0) {
        bail!(Malformed, "the tensor's storage has been freed or shrunk, and no longer holds it");
    }
    Ok(())
}

/// PyTorch's refusals are `RuntimeError`s with a C++ trace of many lines.
#[cold]
pub(super) fn shorten(py: Python<'_>, error: PyErr) -> PyErr {
    if !error.is_instance_of::<PyRuntimeError>(py) {
        return error;
    }
    let message = error.value(py).to_string();
    PyBufferError::new_err(format!(
        "PyTorch cannot share this tensor: {}",
        message.lines().next().unwrap_or("")
    ))
}
