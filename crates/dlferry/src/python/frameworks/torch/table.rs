//! Reading a tensor through PyTorch's exchange table, which is the quick way in.

#![allow(unsafe_code)]

use pyo3::prelude::*;

use super::checks::{autograd_refusal, check_room, examine, reach, shorten, tracing_refusal};
use super::holds::keep_memory;
use super::internals::Reading;
use super::version::loan;
use super::{TORCH, Torch, with_findings};
use crate::Error;
use crate::python::protocol::Import;
use crate::python::protocol::exchange::Exchange;
use crate::storage::Storage;
use crate::tensor::Descriptor;

/// A `Tensor` or a `Parameter`, of a PyTorch that has been met before and has a table.
#[derive(Clone, Copy)]
pub(in crate::python) struct Familiar<'a, 'py> {
    tensor: &'a Bound<'py, PyAny>,
    torch: &'static Torch,
    table: &'static Exchange,
}

impl<'a, 'py> Familiar<'a, 'py> {
    #[inline(always)]
    pub(in crate::python) fn of(tensor: &'a Bound<'py, PyAny>) -> Option<Self> {
        let torch = TORCH.get(tensor.py())?;
        let class = tensor.get_type_ptr().cast();
        let is_familiar = torch.familiar_types.iter().any(|known| known.as_ptr() == class);
        Some(Self { tensor, torch, table: torch.table.as_ref().filter(|_| is_familiar)? })
    }

    #[inline]
    pub(in crate::python) fn table(self) -> Exchange {
        *self.table
    }

    /// What `ask` finds in the C++ object, if that can be read.
    #[inline(always)]
    fn peek<R>(self, ask: fn(&Reading<'_>) -> R) -> Option<R> {
        // SAFETY: a `torch.Tensor`, and a reading's methods run no Python code.
        unsafe { self.torch.internals.as_ref()?.of(self.tensor) }.map(|reading| ask(&reading))
    }

    #[inline(always)]
    fn refusal(self) -> PyResult<Option<Error>> {
        if let Some(refusal) = tracing_refusal(self.tensor.py(), self.torch)? {
            return Ok(Some(refusal));
        }
        if self.peek(|it| it.is_known_to_autograd()) == Some(false) {
            return Ok(None);
        }
        autograd_refusal(self.torch.module.bind(self.tensor.py()), self.tensor)
    }

    /// Whether the C++ object shows that its memory holds its values.
    #[inline(always)]
    pub(super) fn has_plain_keys(self) -> bool {
        self.peek(|it| it.is_plain()) == Some(true)
    }

    #[cfg(feature = "op")]
    #[inline]
    pub(super) fn is_followed_by_autograd(self) -> PyResult<bool> {
        let is_unknown = self.peek(|it| it.is_known_to_autograd()) == Some(false);
        let torch = self.torch.module.bind(self.tensor.py());
        Ok(!is_unknown && super::checks::autograd_follows(torch, self.tensor)?.is_some())
    }

    /// Whether the C++ object shows that the tensor can be shared as it is.
    #[inline(always)]
    fn is_plain(self) -> PyResult<bool> {
        Ok(self.refusal()?.is_none() && self.has_plain_keys())
    }

    /// The description of a tensor that can be shared as it is.
    ///
    /// # Safety
    /// The result must be used before any Python code runs.
    #[inline(always)]
    pub(in crate::python) unsafe fn describe_plain(self) -> PyResult<Option<Descriptor<'a>>> {
        if !self.is_plain()? {
            return Ok(None);
        }
        // SAFETY: the caller's promise.
        unsafe { self.describe(true) }.map(Some)
    }

    /// # Safety
    /// The result must be used before any Python code runs.
    #[inline(always)]
    unsafe fn describe(self, is_plain: bool) -> PyResult<Descriptor<'a>> {
        // SAFETY: the table serves both familiar types, and the caller's promise.
        let descriptor = unsafe { self.table.describe(self.tensor) };
        let descriptor = descriptor.map_err(|error| shorten(self.tensor.py(), error))?;
        if is_plain && let Some(end) = self.peek(|it| it.storage_end()) {
            check_room(
                reach(&descriptor),
                end.wrapping_sub(descriptor.place.data.addr()) as isize,
            )?;
        }
        Ok(descriptor)
    }

    /// The tensor's description, and a storage that keeps it true.
    ///
    /// # Safety
    /// The description must be used before any Python code runs.
    #[inline(always)]
    unsafe fn share(self, is_plain: bool) -> PyResult<(Descriptor<'a>, Storage)> {
        // This comes first, since it can run Python code.
        let memory = keep_memory(self.torch, self.tensor)?;
        // SAFETY: making the loan runs no Python code, and the caller sees to the rest.
        let descriptor = unsafe { self.describe(is_plain) }?;
        let storage = loan(self.tensor, &descriptor, memory);
        Ok((descriptor, storage))
    }

    /// [`describe_plain`](Self::describe_plain) for a host tensor, with a storage that keeps the
    /// description true.
    ///
    /// # Safety
    /// The description must be used before any Python code runs.
    #[inline(always)]
    pub(in crate::python) unsafe fn share_plain(
        self,
    ) -> PyResult<Option<(Descriptor<'a>, Storage)>> {
        if !self.is_plain()? {
            return Ok(None);
        }
        // SAFETY: the caller uses the description before any Python code runs.
        let shared = unsafe { self.share(true) }?;
        Ok(shared.0.device.is_host().then_some(shared))
    }

    /// `None` on a device for which the table does not tell the stream.
    #[inline]
    pub(super) fn import(self) -> PyResult<Option<Import>> {
        let py = self.tensor.py();
        let tensor = self.tensor;
        let refusal = self.refusal()?;
        let is_plain = self.has_plain_keys();
        let flaw = if is_plain { None } else { examine(self.torch.module.bind(py), tensor)? };
        // SAFETY: the description is copied at once, and the storage holds the memory.
        let memory = unsafe {
            let (descriptor, storage) = self.share(is_plain)?;
            descriptor.with_storage(storage)
        }?;
        let memory = self.table.on_current_stream(py, memory)?;
        Ok(memory.map(|memory| with_findings(tensor, memory, refusal, flaw)))
    }
}

/// What `ask` finds in the C++ object of a tensor of any class, if that can be read.
#[inline]
pub(super) fn peek_at<R>(
    torch: &Torch,
    tensor: &Bound<'_, PyAny>,
    ask: fn(&Reading<'_>) -> R,
) -> Option<R> {
    // SAFETY: `internals_for` has checked the type, and a reading's methods run no Python code.
    unsafe { torch.internals_for(tensor)?.of(tensor) }.map(|reading| ask(&reading))
}
