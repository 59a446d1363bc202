//! What reading a Python object gives: a validated tensor, and any reason not to use it as it is.

use pyo3::prelude::*;

use crate::error::{Error, error};
use crate::{CopyMode, Tensor};

pub(crate) struct Import {
    tensor: Tensor,
    caveat: Option<Box<Caveat>>,
}

enum Caveat {
    /// The tensor is a private, writable copy, for this reason.
    Copied(&'static str),
    /// The tensor has the right dtype, shape and device, but only a copy has the right values.
    Unshareable(Unshareable, MakeCopy),
    /// The object must not leave its framework, for this reason.
    Refused(&'static str),
}

/// Makes a fresh, row-major tensor with the right values.
type MakeCopy = Box<dyn FnOnce(Python<'_>) -> PyResult<Tensor>>;

/// Why memory, read as DLPack would describe it, gives wrong values.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Unshareable {
    pub reason: &'static str,
    /// What to pass instead, as Python code.
    pub remedy: &'static str,
}

impl Unshareable {
    /// The one case that the array's own framework does not mind.
    pub(crate) const SHARDED: Self =
        Self { reason: "it is spread over several devices", remedy: "numpy.asarray(x)" };

    #[cold]
    fn refusal(self) -> Error {
        let Self { reason, remedy } = self;
        error!(CopyNeeded, "the tensor cannot be shared without a copy: {reason}; pass {remedy}")
    }
}

impl From<Tensor> for Import {
    #[inline(always)]
    fn from(tensor: Tensor) -> Self {
        Self { tensor, caveat: None }
    }
}

impl Import {
    pub(crate) fn copied(copy: Tensor, reason: &'static str) -> Self {
        Self { tensor: copy, caveat: Some(Box::new(Caveat::Copied(reason))) }
    }

    pub(crate) fn unshareable(
        outline: Tensor,
        why: Unshareable,
        make_copy: impl FnOnce(Python<'_>) -> PyResult<Tensor> + 'static,
    ) -> Self {
        Self {
            tensor: outline,
            caveat: Some(Box::new(Caveat::Unshareable(why, Box::new(make_copy)))),
        }
    }

    pub(crate) fn refused(outline: Tensor, refusal: &'static str) -> Self {
        Self { tensor: outline, caveat: Some(Box::new(Caveat::Refused(refusal))) }
    }

    /// A tensor of the right dtype, shape and device, whose values may be wrong.
    #[inline(always)]
    pub(crate) fn outline(&self) -> &Tensor {
        &self.tensor
    }

    /// Whether the tensor is the object's own memory, and can be used as it is.
    #[inline]
    pub(crate) fn is_plain(&self) -> bool {
        self.caveat.is_none()
    }

    pub(crate) fn is_unshareable(&self) -> bool {
        matches!(self.caveat.as_deref(), Some(Caveat::Unshareable(..)))
    }

    /// Whether the object can stand for itself in a conversion to its own framework.
    pub(crate) fn suits_own_framework(&self) -> bool {
        !matches!(self.caveat.as_deref(), Some(Caveat::Unshareable(why, _)) if *why != Unshareable::SHARDED)
    }

    /// Why [`into_values`](Self::into_values) gives a copy, if it does.
    ///
    /// # Errors
    /// If it would fail, or if it would copy and `copy` rules that out.
    pub(crate) fn reason_to_copy(&self, copy: CopyMode) -> crate::Result<Option<&'static str>> {
        match self.caveat.as_deref() {
            None => Ok(None),
            Some(Caveat::Copied(reason)) => Ok(Some(reason)),
            Some(Caveat::Unshareable(why, _)) if copy == CopyMode::Never => Err(why.refusal()),
            Some(Caveat::Unshareable(why, _)) => Ok(Some(why.reason)),
            Some(Caveat::Refused(refusal)) => Err(error!(Unsupported, "{refusal}")),
        }
    }

    /// Changes the tensor if it is the object's own memory.
    #[inline]
    pub(crate) fn map_shared(self, change: impl FnOnce(Tensor) -> Tensor) -> Self {
        if self.is_plain() { change(self.tensor).into() } else { self }
    }

    /// The object's own memory. A write to a copy would be lost, so one comes read-only.
    #[inline(always)]
    pub(crate) fn into_shared(self) -> crate::Result<Tensor> {
        match self.caveat.map(|caveat| *caveat) {
            None => Ok(self.tensor),
            Some(Caveat::Copied(_)) => Ok(self.tensor.into_read_only()),
            Some(Caveat::Unshareable(why, _)) => Err(why.refusal()),
            Some(Caveat::Refused(refusal)) => Err(error!(Unsupported, "{refusal}")),
        }
    }

    /// The right values: the object's own memory if that has them, and otherwise a copy.
    #[inline(always)]
    pub(crate) fn into_values(self, py: Python<'_>) -> PyResult<Tensor> {
        match self.caveat.map(|caveat| *caveat) {
            None | Some(Caveat::Copied(_)) => Ok(self.tensor),
            Some(Caveat::Unshareable(_, make_copy)) => make_copy(py),
            Some(Caveat::Refused(refusal)) => Err(error!(Unsupported, "{refusal}").into()),
        }
    }
}
