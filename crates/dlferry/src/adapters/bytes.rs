//! `Bytes` as a tensor's storage, and a tensor as the storage of `Bytes`.

use ::bytes::{Bytes, BytesMut};

use super::checks::expect_contiguous;
use crate::{DType, Fixed, ReadGuard, Rejected, Result, Tensor};

/// Shares the bytes as a read-only, 1-D `uint8` tensor, which
/// [`reinterpret`](Tensor::reinterpret) gives any shape and dtype.
///
/// ```
/// use dlferry::{DType, Tensor};
///
/// let message = bytes::Bytes::from(vec![0; 24]);
/// let matrix = Tensor::from(message.clone()).reinterpret([2, 3], DType::FLOAT32)?;
/// assert_eq!(bytes::Bytes::try_from(matrix)?.as_ptr(), message.as_ptr());
/// # Ok::<(), dlferry::Error>(())
/// ```
impl From<Bytes> for Tensor {
    fn from(bytes: Bytes) -> Self {
        Self::from_owner::<u8>([bytes.len()], bytes).expect("a slice's length is a valid shape")
    }
}

/// Takes over the bytes as a writable, 1-D `uint8` tensor.
impl From<BytesMut> for Tensor {
    fn from(bytes: BytesMut) -> Self {
        Self::from_owner_mut::<u8>([bytes.len()], bytes).expect("a slice's length is a valid shape")
    }
}

/// Shares the bytes of a contiguous host tensor of any dtype. The memory stays borrowed for
/// reading until the last `Bytes` over it is dropped. [`Tensor::to_bytes`] copies any layout.
impl TryFrom<Tensor> for Bytes {
    type Error = Rejected<Tensor>;

    fn try_from(tensor: Tensor) -> Result<Self, Self::Error> {
        Rejected::attempt(tensor, |tensor| {
            expect_contiguous(tensor, "Bytes", "use to_bytes")?;
            let bytes = tensor.reinterpret([tensor.nbytes()], DType::UINT8)?.read_fixed()?;
            Ok(Self::from_owner(BorrowedBytes(bytes)))
        })
    }
}

struct BorrowedBytes(ReadGuard<u8, Fixed<1>>);

impl AsRef<[u8]> for BorrowedBytes {
    fn as_ref(&self) -> &[u8] {
        self.0.as_slice().expect("checked to be contiguous")
    }
}
