//! Giving PyTorch a tensor's memory, and telling autograd of Rust's later writes to it.

use std::sync::{Arc, OnceLock};

use pyo3::prelude::*;

use super::table::wrap;
use super::version::bumper_of;
use crate::Tensor;
use crate::borrow::Footprint;
use crate::python::frameworks::spec::Object;
use crate::python::interp::siblings::watch;

/// Shares a tensor that PyTorch accepts.
#[inline(always)]
pub(crate) fn export(py: Python<'_>, tensor: Tensor) -> PyResult<Object<'_>> {
    // A fresh result is told apart first, in a way that lets the compiler build it in place.
    if !tensor.storage().is_sole_handle() || tensor.storage().has_foreign_owner() {
        return export_watched(py, tensor);
    }
    wrap(py, tensor)
}

/// If other code can reach the memory, every later write by Rust bumps the result's version.
#[inline(never)]
fn export_watched(py: Python<'_>, mut tensor: Tensor) -> PyResult<Object<'_>> {
    let axes = (tensor.shape(), tensor.strides());
    let watched = Footprint::of(tensor.data_ptr().addr(), axes, tensor.item_bits())
        .filter(|_| !tensor.storage().is_private() && tensor.device().is_addressable())
        .map(|footprint| (footprint, Arc::new(OnceLock::new())));
    // The watch lasts for as long as PyTorch holds the memory.
    if let Some((_, slot)) = &watched {
        tensor = tensor.also_holding(slot.clone());
    }
    let result = wrap(py, tensor)?;
    if let Some((footprint, slot)) = watched
        && let Some(bumper) = bumper_of(&result)
    {
        slot.get_or_init(|| watch(&footprint, &bumper));
    }
    Ok(result)
}
