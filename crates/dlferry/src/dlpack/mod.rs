//! Tensors to and from DLPack's managed tensors, legacy and versioned.

mod export;
mod managed;

pub(crate) use export::{Consumer, LEGACY_PADDED, LEGACY_READ_ONLY};
pub use managed::{LegacyManagedTensor, ManagedTensor};
pub(crate) use managed::{Raw, describe};

use crate::Tensor;
use crate::error::{Result, bail};

/// Whether an exchange may copy: Python's `copy=None`, `copy=True` and `copy=False`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum CopyMode {
    /// Share the memory if that is safe, and otherwise copy it.
    #[default]
    IfNeeded,
    /// Always copy.
    Always,
    /// Share the memory, or fail with [`ErrorKind::CopyNeeded`](crate::ErrorKind::CopyNeeded).
    Never,
}

impl From<Option<bool>> for CopyMode {
    fn from(copy: Option<bool>) -> Self {
        match copy {
            None => Self::IfNeeded,
            Some(true) => Self::Always,
            Some(false) => Self::Never,
        }
    }
}

impl CopyMode {
    /// Whether to copy `tensor`, given the reason, if any, that it cannot be shared.
    pub(crate) fn decide(self, tensor: &Tensor, obstacle: Option<&str>) -> Result<bool> {
        match (self, obstacle) {
            (Self::Never, Some(reason)) => {
                bail!(CopyNeeded, "{tensor} must be copied, but copy=False: {reason}")
            }
            _ => Ok(self == Self::Always || obstacle.is_some()),
        }
    }
}
