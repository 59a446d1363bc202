//! What other crates ask of a tensor, and the errors for when it falls short.

use crate::error::{Error, Result, bail, error};
use crate::number::real_part;
use crate::tensor::expect_host;
use crate::{DType, Packing, Tensor};

/// Fails unless the tensor is one run of bytes on the host. `consumer` names the crate that needs it.
pub(super) fn expect_contiguous(tensor: &Tensor, consumer: &str, remedy: &str) -> Result<()> {
    expect_host(&tensor.descriptor())?;
    if !tensor.is_contiguous() || tensor.packing() == Packing::Padded {
        let strides = tensor.strides();
        let packing = tensor.packing();
        bail!(
            CopyNeeded,
            "{consumer} can share only a contiguous, packed tensor, got {tensor} with strides \
             {strides:?}, {packing:?}; {remedy}"
        );
    }
    Ok(())
}

/// Fails unless the crate `consumer` can use the tensor as a slice of its elements.
pub(super) fn expect_slice(tensor: &Tensor, consumer: &str) -> Result<()> {
    expect_contiguous(tensor, consumer, "pass a copy")?;
    let dtype = tensor.dtype();
    let alignment = real_part(dtype).itemsize();
    if !tensor.is_empty() && !tensor.data_ptr().addr().is_multiple_of(alignment) {
        bail!(
            CopyNeeded,
            "{consumer} needs {dtype} data aligned to {alignment} bytes, got the address {:p}; pass \
             a copy",
            tensor.data_ptr()
        );
    }
    Ok(())
}

/// Fails if a `bool` tensor holds bytes other than 0 and 1, for a `consumer` that reads them as Rust's
/// `bool`. The caller must hold a borrow, or the bytes may change afterwards.
#[cfg(any(feature = "burn", feature = "ort"))]
pub(super) fn expect_plain_bools(tensor: &Tensor, consumer: &str) -> Result<()> {
    if tensor.dtype() == DType::BOOL {
        let bytes = tensor.reinterpret([tensor.len()], DType::UINT8)?.read_fixed::<u8, 1>()?;
        if bytes.iter().fold(0, |bits, byte| bits | byte) > 1 {
            bail!(
                CopyNeeded,
                "{consumer} needs each bool to be the byte 0 or 1, but {tensor} holds others; cast \
                 it to uint8 and back"
            );
        }
    }
    Ok(())
}

/// Looks the tensor's dtype up in a table of the dtypes that `consumer` has.
pub(super) fn their_dtype<T: Copy>(
    tensor: &Tensor,
    consumer: &str,
    table: &[(DType, T)],
) -> Result<T> {
    let row = table.iter().find(|row| row.0 == tensor.dtype());
    row.map(|row| row.1)
        .ok_or_else(|| no_such_dtype(tensor, consumer, table.iter().map(|row| row.0)))
}

/// The error for a dtype that is not among those that `consumer` has.
#[cold]
pub(super) fn no_such_dtype(
    tensor: &Tensor,
    consumer: &str,
    dtypes: impl IntoIterator<Item = DType>,
) -> Error {
    let names: Vec<_> = dtypes.into_iter().map(|dtype| dtype.to_string()).collect();
    error!(DType, "{consumer} takes one of {}, got {tensor}; cast it first", names.join(", "))
}
