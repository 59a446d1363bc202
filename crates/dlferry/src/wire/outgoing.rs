//! A message that is laid out first and written afterwards, so that elements are copied once.

use std::mem::MaybeUninit;

use crate::borrow::Access;
use crate::engine::Mode;
use crate::error::{Result, error};
use crate::{DType, Packing, Tensor};

/// A sequence of tensors, each standing for its row-major, packed bytes.
#[derive(Default)]
pub struct Message {
    parts: Vec<Part>,
    nbytes: usize,
}

pub(super) struct Part {
    pub tensor: Tensor,
    /// Only a save casts, and it streams the parts itself.
    pub cast: Option<Cast>,
}

/// How a tensor gets another dtype as it is written.
#[cfg_attr(not(feature = "safetensors"), expect(dead_code))]
pub(super) struct Cast {
    pub dtype: DType,
    pub mode: Mode,
    /// The tensor's name, for the error if a value does not fit.
    pub name: String,
}

/// The bytes of a tensor's values, packed, in another dtype or its own.
pub(super) fn nbytes_as(tensor: &Tensor, dtype: DType) -> usize {
    if dtype == tensor.dtype() {
        return tensor.packed_nbytes();
    }
    let values = tensor.len().saturating_mul(tensor.dtype().lanes().into());
    dtype.lane().nbytes(values, Packing::Packed).unwrap_or(usize::MAX)
}

impl Message {
    /// Appends a tensor, and fails now if it cannot be read.
    pub(super) fn push(&mut self, tensor: Tensor) -> Result<()> {
        self.push_part(Part { tensor, cast: None })
    }

    /// Appends a tensor that may have to be cast, and fails now if it cannot be read.
    pub(super) fn push_part(&mut self, part: Part) -> Result<()> {
        let tensor = &part.tensor;
        let dtype = part.cast.as_ref().map_or(tensor.dtype(), |cast| cast.dtype);
        drop(tensor.borrow(Access::Read)?);
        let total = self.nbytes.checked_add(nbytes_as(tensor, dtype));
        self.nbytes = total.filter(|total| isize::try_from(*total).is_ok()).ok_or_else(|| {
            error!(Shape, "the size in bytes of the message overflows with {tensor}")
        })?;
        self.parts.push(part);
        Ok(())
    }

    pub(super) fn push_bytes(&mut self, bytes: Vec<u8>) -> Result<()> {
        self.push(Tensor::from_vec([bytes.len()], bytes)?)
    }

    #[cfg(feature = "safetensors")]
    pub(super) fn of_bytes(bytes: Vec<u8>) -> Result<Self> {
        let mut message = Self::default();
        message.push_bytes(bytes).map(|()| message)
    }

    #[cfg(feature = "safetensors")]
    pub(super) fn parts(&self) -> &[Part] {
        &self.parts
    }

    fn uncast_parts(&self) -> impl Iterator<Item = &Tensor> {
        debug_assert!(self.parts.iter().all(|part| part.cast.is_none()));
        self.parts.iter().map(|part| &part.tensor)
    }

    /// The length of the whole message.
    pub fn nbytes(&self) -> usize {
        self.nbytes
    }

    /// Sets every byte of newly allocated memory.
    ///
    /// # Panics
    /// If the memory's length is not [`nbytes`](Self::nbytes).
    pub fn fill(&self, mut fresh: &mut [MaybeUninit<u8>]) -> Result<()> {
        assert_eq!(fresh.len(), self.nbytes);
        for part in self.uncast_parts() {
            let (slot, rest) = fresh.split_at_mut(part.packed_nbytes());
            part.write_bytes(slot)?;
            fresh = rest;
        }
        Ok(())
    }

    pub(super) fn to_vec(&self) -> Result<Vec<u8>> {
        let mut bytes = Tensor::reserve_bytes(self.nbytes)?;
        self.uncast_parts().try_for_each(|part| part.append_bytes(&mut bytes))?;
        Ok(bytes)
    }
}
