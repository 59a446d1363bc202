//! The checks that PyTorch's exports leave out, made by asking from Python through public names.

use std::cell::Cell;

use pyo3::exceptions::{PyBufferError, PyRuntimeError};
use pyo3::intern;
use pyo3::prelude::*;

use super::Torch;
use crate::error::bail;
use crate::python::frameworks::spec::Object;
use crate::python::interp::capi::loaded_module;
use crate::python::interp::values::per_axis;
use crate::python::protocol::{Import, Unshareable};
use crate::tensor::{Descriptor, Strides};

const USE_AN_OPERATOR: &str =
    "to trace a Rust function, make it a custom operator with #[dlferry::op]";

const TRACED: &str = "cannot share a tensor while PyTorch traces a graph, which would keep what is \
    computed from it as a constant; to trace a Rust function, make it a custom operator with \
    #[dlferry::op]";
const REQUIRES_GRAD: &str = "cannot share a tensor that requires grad, since autograd would lose \
    track of it; pass x.detach(), or call under torch.no_grad(). To train through a Rust function, \
    make it an operator with #[dlferry::op]";
const HAS_TANGENT: &str = "cannot share a dual tensor, since forward-mode autograd would lose its \
    tangent; pass x.detach()";

/// PyTorch 2.16's table exports such a tensor unconjugated.
pub(super) const CONJUGATED: Unshareable =
    Unshareable { reason: "PyTorch's conjugate bit is set", remedy: "x.resolve_conj()" };
/// PyTorch 2.6 to 2.16 export such a tensor with the wrong sign, by either route.
const NEGATED: Unshareable =
    Unshareable { reason: "PyTorch's negation bit is set", remedy: "x.resolve_neg()" };

thread_local! {
    /// How many `NoGrad` arguments this thread is taking. A count, since greenlets can interleave them.
    static IGNORING: Cell<usize> = const { Cell::new(0) };
}

/// Runs `take`, during which this thread refuses no tensor for autograd's sake.
#[inline]
pub(crate) fn ignoring_autograd<R>(take: impl FnOnce() -> R) -> R {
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

/// Why a traced graph or a gradient would be wrong if the tensor were shared, if one would.
#[inline(never)]
pub(super) fn refusal(torch: &Torch, tensor: &Object<'_>) -> PyResult<Option<&'static str>> {
    if !torch.shortcuts.rule_out_tracing() && is_tracing(torch.module.bind(tensor.py()))? {
        return Ok(Some(TRACED));
    }
    let is_exempt = IGNORING.get() > 0
        || torch.shortcuts.fields(tensor).is_some_and(|fields| !fields.is_known_to_autograd());
    if is_exempt { Ok(None) } else { autograd_refusal(torch, tensor) }
}

/// Why autograd would lose track of the tensor if it were shared, if it would.
#[inline]
pub(super) fn autograd_refusal(
    torch: &Torch,
    tensor: &Object<'_>,
) -> PyResult<Option<&'static str>> {
    let py = tensor.py();
    if tensor.getattr(intern!(py, "requires_grad"))?.is_truthy()?
        && torch.module.bind(py).call_method0(intern!(py, "is_grad_enabled"))?.is_truthy()?
    {
        return Ok(Some(REQUIRES_GRAD));
    }
    // `no_grad` does not turn forward mode off. `unpack_dual` costs more than the import.
    if torch.shortcuts.rule_out_tangents(py) {
        return Ok(None);
    }
    match py.import("torch.autograd.forward_ad")?.call_method1("unpack_dual", (tensor,)) {
        Ok(parts) => Ok((!parts.get_item(1)?.is_none()).then_some(HAS_TANGENT)),
        // PyTorch fails this assertion inside `__torch_dispatch__`, where autograd has had its turn.
        Err(error) if error.to_string().contains("self.is_inference()") => Ok(None),
        Err(error) => Err(error),
    }
}

/// Whether the calling thread is recording a graph from real tensors, as `make_fx` and
/// `torch.jit.trace` do.
#[cold]
fn is_tracing(torch: &Bound<'_, PyModule>) -> PyResult<bool> {
    let says = |module: Option<Object<'_>>, question: &str| {
        let function = module.map(|module| module.getattr_opt(question)).transpose()?.flatten();
        function.map_or(Ok(false), |function| function.call0()?.is_truthy())
    };
    // Only a program that has imported this module can be inside `make_fx`.
    let fx = loaded_module(torch.py(), "torch.fx.experimental.proxy_tensor")?;
    Ok(says(fx, "get_proxy_mode")? || says(Some(torch.getattr("jit")?), "is_tracing")?)
}

/// The reader for a proxy of `torch.fx.symbolic_trace`, and for a symbolic number.
pub(super) fn refuse_symbol(_: &Object<'_>) -> PyResult<Import> {
    bail!(
        Unsupported,
        "a proxy or a symbol of torch.fx has no memory to share; under symbolic_trace, make the call \
         in a function that has @torch.fx.wrap on it, or {USE_AN_OPERATOR}"
    )
}

/// Finds the tensors whose memory does not hold their values. PyTorch exports several of
/// them without complaint.
#[cold]
pub(super) fn examine(torch: &Torch, tensor: &Object<'_>) -> PyResult<Option<Unshareable>> {
    let py = tensor.py();
    let says = |method: &str| tensor.call_method0(method)?.is_truthy();
    let has = |property: &str| tensor.getattr(property)?.is_truthy();
    let number = |of: &Object<'_>, method| of.call_method0(method)?.extract::<isize>();
    let layout = tensor.getattr("layout")?;
    if has("is_nested")? {
        bail!(Unsupported, "a nested tensor has no strides; pass x.to_padded_tensor(value)");
    } else if !layout.is(torch.module.getattr(py, "strided")?) {
        bail!(Unsupported, "a tensor of layout {layout} has no strides; pass x.to_dense()");
    } else if tensor.hasattr("device_mesh")? && tensor.hasattr("full_tensor")? {
        bail!(
            Unsupported,
            "a DTensor's values are spread over several processes; pass x.full_tensor() for all of \
             them, or x.to_local() for this process's part"
        );
    }
    let storage = tensor.call_method0("untyped_storage").map_err(|error| shorten(py, error))?;
    if storage.getattr("device")?.getattr("type")?.eq("meta")? {
        bail!(Unsupported, "a meta or fake tensor has no memory to share; {USE_AN_OPERATOR}");
    }
    let nbytes = number(&storage, "nbytes")?;
    if nbytes > 0 && number(&storage, "data_ptr").unwrap_or(0) == 0 {
        bail!(
            Unsupported,
            "a zero tensor, a functionalized tensor or a wrapper has no memory to share; pass \
             x.clone(), or {USE_AN_OPERATOR}"
        );
    }
    let itemsize = number(tensor, "element_size")?;
    let skipped = number(tensor, "storage_offset")?.saturating_mul(itemsize);
    let shape: Vec<i64> = per_axis(&tensor.getattr("shape")?)?;
    let strides: Vec<isize> = per_axis(&tensor.call_method0("stride")?)?;
    check_room(&shape, reach_of(&shape, &strides, itemsize), nbytes.saturating_sub(skipped))?;
    if says("is_conj")? {
        return Ok(Some(CONJUGATED));
    }
    Ok(says("is_neg")?.then_some(NEGATED))
}

/// The bytes from the start of a tensor's first element to the end of its last, unless it is empty.
#[inline(always)]
pub(super) fn reach(described: &Descriptor<'_>) -> isize {
    let strides = if let Strides::Elements(strides) = described.strides { strides } else { &[] };
    reach_of(described.shape, strides, described.dtype.itemsize() as isize)
}

/// PyTorch's strides are never negative.
#[inline(always)]
fn reach_of(shape: &[i64], strides: &[isize], itemsize: isize) -> isize {
    let steps = shape
        .iter()
        .zip(strides)
        .map(|(&length, &stride)| (length as isize).wrapping_sub(1).wrapping_mul(stride));
    steps.fold(1, isize::wrapping_add).wrapping_mul(itemsize)
}

/// Refuses a layout that reaches past the `room` bytes that its storage has from its first
/// element on. Sharded training frees storages under their tensors.
#[inline(always)]
pub(super) fn check_room(shape: &[i64], reach: isize, room: isize) -> PyResult<()> {
    if reach > room && !shape.contains(&0) {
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
