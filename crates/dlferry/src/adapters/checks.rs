//! What other crates ask of a tensor, and the errors for when it falls short.

use crate::error::{Error, Result, bail, error};
use crate::tensor::{expect_host, measure, mismatch};
use crate::{Bool, DType, Element, Packing, Tensor};

/// A host tensor of `T`, and of rank `ndim` if that is given.
#[inline]
pub(super) fn expect_typed<T: Element>(tensor: &Tensor, ndim: Option<usize>) -> Result<()> {
    let fits = tensor.dtype().is::<T>() && ndim.is_none_or(|ndim| ndim == tensor.ndim());
    if !fits || !tensor.device().is_host() {
        return Err(mismatch(Some(T::DTYPE), ndim, &tensor.descriptor()));
    }
    Ok(())
}

/// A shape that a tensor can have.
pub(super) fn expect_shape(shape: &[usize], dtype: DType) -> Result<()> {
    measure(shape, dtype, Packing::Packed).map(drop)
}

/// A host tensor that the crate `taker` can use as a slice of its elements.
pub(super) fn expect_slice(tensor: &Tensor, taker: &str) -> Result<()> {
    expect_host(&tensor.descriptor())?;
    if !tensor.is_contiguous() || tensor.packing() == Packing::Padded {
        let strides = tensor.strides();
        let packing = tensor.packing();
        bail!(
            CopyNeeded,
            "{taker} can share only a contiguous, packed tensor, got {tensor} with strides \
             {strides:?}, {packing:?}; pass a copy"
        );
    }
    let dtype = tensor.dtype();
    let alignment = dtype.itemsize() / if dtype.is_complex() { 2 } else { 1 };
    if !tensor.is_empty() && !tensor.data_ptr().addr().is_multiple_of(alignment) {
        bail!(
            CopyNeeded,
            "{taker} needs {dtype} data aligned to {alignment} bytes, got the address {:p}; pass \
             a copy",
            tensor.data_ptr()
        );
    }
    Ok(())
}

/// For a `taker` that reads booleans as Rust's `bool`. Hold a borrow, or they may change.
pub(super) fn expect_plain_bools(tensor: &Tensor, taker: &str) -> Result<()> {
    if tensor.dtype().is::<Bool>() {
        let bytes = tensor.reinterpret([tensor.len()], DType::UINT8)?.read_fixed::<u8, 1>()?;
        if bytes.iter().fold(0, |bits, byte| bits | byte) > 1 {
            bail!(
                CopyNeeded,
                "{taker} needs each bool to be the byte 0 or 1, but {tensor} holds others; cast \
                 it to uint8 and back"
            );
        }
    }
    Ok(())
}

/// The error for a dtype that is not among those that `taker` has.
#[cold]
pub(super) fn no_such_dtype(
    tensor: &Tensor,
    taker: &str,
    dtypes: impl IntoIterator<Item = DType>,
) -> Error {
    let names: Vec<_> = dtypes.into_iter().map(|dtype| dtype.to_string()).collect();
    error!(DType, "{taker} takes one of {}, got {tensor}; cast it first", names.join(", "))
}
