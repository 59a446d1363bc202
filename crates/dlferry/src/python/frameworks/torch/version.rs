//! Making autograd notice Rust's writes.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::Torch;
use super::checks::reach;
use crate::borrow::Footprint;
use crate::python::frameworks::spec::Object;
use crate::python::interp::capi::call_method;
use crate::python::interp::loans::{Lender, lent_by};
use crate::storage::Storage;
use crate::tensor::{Descriptor, Strides};

static LENDER: Lender = Lender {
    notify: |tensor| {
        let py = tensor.py();
        let graph = Torch::get(py)?.autograd_graph.bind(py);
        call_method(graph, intern!(py, "increment_version"), Some(tensor), None).map(drop)
    },
    notifier: bumper_of,
};

/// Bumps a tensor's version counter, as PyTorch's own in-place operations do.
pub(crate) fn bump_version(tensor: &Object<'_>) {
    LENDER.tell(tensor);
}

/// A storage for the elements of `tensor`, whose version it bumps when Rust writes to them.
#[inline]
pub(super) fn loan(tensor: &Object<'_>, described: &Descriptor<'_>, memory: Storage) -> Storage {
    lent_by(tensor, &LENDER, footprint_of(described), Some(memory))
}

/// The bytes of a tensor's elements, if Rust can write to any.
#[inline]
fn footprint_of(described: &Descriptor<'_>) -> Option<Footprint> {
    let Descriptor { shape, strides: Strides::Elements(strides), dtype, .. } = *described else {
        return None;
    };
    let start = Some(described.place.data.addr()).filter(|_| described.device.is_addressable())?;
    let len = shape.iter().fold(dtype.itemsize(), |len, &axis| len.wrapping_mul(axis as usize));
    if len == 0 || reach(described) as usize == len {
        return Footprint::of_bytes(start, len);
    }
    let shape: Vec<_> = shape.iter().map(|&axis| axis as usize).collect();
    Footprint::of(start, (&shape, strides), 8 * dtype.itemsize())
}

/// Another tensor with the same memory and version counter. Under a `torch.func` transform there is
/// none, since each new tensor is then a wrapper with a counter of its own and no storage.
pub(super) fn alias_of<'py>(tensor: &Object<'py>) -> Option<Object<'py>> {
    let py = tensor.py();
    let alias = call_method(tensor, intern!(py, "detach"), None, None).ok()?;
    alias.call_method0(intern!(py, "untyped_storage")).is_ok().then_some(alias)
}

/// A function of no arguments that bumps the version of `tensor`, and of all its views and detached
/// aliases. It holds neither the tensor nor its memory, which would then never be released.
pub(super) fn bumper_of<'py>(tensor: &Object<'py>) -> Option<Object<'py>> {
    let py = tensor.py();
    let torch = Torch::get(py).ok()?;
    match torch.shortcuts.fields(tensor).and_then(|fields| fields.version_counter()) {
        Some(counter) => Some(Bound::new(py, counter).ok()?.into_any()),
        None => bumper_through_alias(torch, tensor).ok()?,
    }
}

/// Makes the function of [`bumper_of`] by public means: an alias keeps its version counter when it is
/// given other data.
#[cold]
fn bumper_through_alias<'py>(torch: &Torch, tensor: &Object<'py>) -> PyResult<Option<Object<'py>>> {
    let py = tensor.py();
    let Some(alias) = alias_of(tensor) else { return Ok(None) };
    let partial = py.import("functools")?.getattr("partial")?;
    // A tensor from inference mode has no counter, so its function bumps an empty list of tensors.
    let target = if alias.call_method0("is_inference")?.is_truthy()? {
        PyTuple::empty(py).into_any()
    } else {
        alias.setattr("data", &torch.empty)?;
        alias
    };
    let bump = torch.autograd_graph.getattr(py, "increment_version")?;
    partial.call1((bump, target)).map(Some)
}
