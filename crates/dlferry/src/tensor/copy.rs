//! Copies of tensors.

use super::Tensor;
use crate::borrow::Access;
use crate::error::Result;
use crate::storage::Fill;
use crate::{Packing, convert};

impl Tensor {
    /// The tensor itself if it is contiguous, and otherwise a [copy](Self::copy).
    pub fn contiguous(&self) -> Result<Self> {
        if self.is_contiguous() { Ok(self.clone()) } else { self.copy() }
    }

    /// A writable, row-major copy in fresh memory.
    pub fn copy(&self) -> Result<Self> {
        self.repacked(self.packing)
    }

    /// A writable, row-major copy in fresh memory with the given packing.
    pub(crate) fn repacked(&self, packing: Packing) -> Result<Self> {
        let _borrow = self.borrow(Access::Read)?;
        // SAFETY: the copy is zeroed and ours alone, and the source is borrowed.
        unsafe {
            let copy = Self::allocate(self.shape(), self.dtype, packing, Fill::Zeros)?;
            let bits = (copy.item_bits(), self.item_bits());
            convert::gather(copy.data_ptr(), self.data_ptr(), self.shape(), self.strides(), bits);
            Ok(copy)
        }
    }

    /// The elements' bytes in row-major order, with sub-byte elements packed.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let packed = self.repacked(Packing::Packed)?;
        packed.reinterpret([packed.nbytes()], crate::DType::UINT8)?.to_vec()
    }
}
