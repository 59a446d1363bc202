//! Finding tied tensors: those that are one view of one memory.

use std::hash::{Hash, Hasher};

use super::Tensor;

/// A key that is equal for tied tensors. It holds the memory, so its address cannot be reused.
pub(crate) struct Tied(Tensor);

impl Tied {
    /// `None` for an empty tensor, whose address means nothing.
    pub(crate) fn of(tensor: &Tensor) -> Option<Self> {
        (!tensor.is_empty()).then(|| Self(tensor.clone()))
    }
}

impl PartialEq for Tied {
    fn eq(&self, Self(other): &Self) -> bool {
        let key = |tensor: &Tensor| (tensor.place, tensor.device, tensor.dtype, tensor.packing);
        key(&self.0) == key(other) && self.0.layout.axes().eq(other.layout.axes())
    }
}

impl Eq for Tied {}

impl Hash for Tied {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.0.data_ptr(), self.0.shape()).hash(state);
    }
}
