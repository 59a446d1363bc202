//! Keeping PyTorch's CPU memory alive for as long as a `Tensor` points into it.
//!
//! Holding a tensor or its storage is not enough: `resize_`, an `out=` argument and `share_memory_`
//! give the storage new memory and free the old. So the block itself is held if that is possible.
//! Otherwise the storage is made unresizable, as `Tensor.numpy()` makes every storage.

use pyo3::intern;
use pyo3::prelude::*;

use super::Torch;
use super::private::{hold, hold_deleters};
use crate::error::error;
use crate::python::frameworks::spec::Object;
use crate::python::interp::aside::on_new_thread;
use crate::python::interp::owners;
use crate::python::interp::values::caused_by;
use crate::storage::Storage;

/// A storage that keeps the present memory of a `torch.Tensor`, or of a subclass, alive.
#[inline(always)]
pub(super) fn keep_memory(torch: &Torch, tensor: &Object<'_>) -> PyResult<Storage> {
    match torch.shortcuts.fields(tensor).and_then(|fields| hold(fields, None)) {
        Some(storage) => Ok(storage),
        None => keep_other_memory(torch, tensor),
    }
}

#[inline(never)]
fn keep_other_memory(torch: &Torch, tensor: &Object<'_>) -> PyResult<Storage> {
    let py = tensor.py();
    // `tensor.data = ...` and `set_` swap the storage, so the tensor is not enough.
    let storage = tensor.call_method0(intern!(py, "untyped_storage"))?;
    if tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()? {
        // Memory that is shared with a lazy clone becomes the storage's own when it is asked for.
        storage.call_method0(intern!(py, "data_ptr"))?;
        let fields = torch.shortcuts.fields(tensor);
        let deleters = hold_deleters(py)?;
        if let Some(hold) = fields.and_then(|fields| hold(fields, Some(&deleters))) {
            return Ok(hold);
        }
        let says = |question: &str| storage.call_method0(question)?.is_truthy();
        // An empty storage has nothing to lose, and may be waiting to be filled.
        if says("resizable")? && says("nbytes")? {
            match fields {
                Some(fields) => fields.forbid_resizing(),
                None => forbid_resizing_through_numpy(torch, &storage)?,
            }
        }
    }
    Ok(owners::of_object(storage))
}

/// `Tensor.numpy()` is the only public way to make a storage unresizable.
fn forbid_resizing_through_numpy(torch: &Torch, storage: &Object<'_>) -> PyResult<()> {
    let py = storage.py();
    let storage = storage.as_unbound();
    let export = |py: Python<'_>| {
        let bytes = torch.empty.bind(py).call_method1("new_empty", (0,))?;
        bytes.call_method1("set_", (storage,))?.call_method0("numpy").map(drop)
    };
    // The caller's modes must not see these operations.
    on_new_thread(py, export)?.unwrap_or_else(|| export(py)).map_err(|cause| {
        let error = error!(
            Unsupported,
            "cannot keep a tensor whose memory PyTorch could free by resizing it; install NumPy, \
             through which that is prevented"
        );
        caused_by(py, error.into(), cause)
    })
}
