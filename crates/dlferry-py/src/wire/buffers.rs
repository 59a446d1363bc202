//! Python's buffers as input, and its `bytes` as output.

use dlferry::__private::new_bytes;
use dlferry::__wire::Message;
use dlferry::{DType, Error, ErrorKind, MAX_RANK, Result, Tensor};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyMemoryView};

/// Writes a message straight into a new `bytes`.
pub(super) fn to_bytes<'py>(py: Python<'py>, message: &Message) -> PyResult<Bound<'py, PyBytes>> {
    // SAFETY: `fill` sets every byte, or fails.
    unsafe { new_bytes(py, message.nbytes(), |fresh| message.fill(fresh)) }
}

/// The bytes of any contiguous buffer, as a flat `uint8` tensor that shares them.
pub(super) fn flat(buffer: &Bound<'_, PyAny>) -> PyResult<Tensor> {
    let tensor: Tensor = PyMemoryView::from(buffer)?.extract()?;
    if !tensor.is_contiguous() {
        let strides = tensor.strides();
        let message = format!("expected contiguous bytes, got {tensor} with strides {strides:?}");
        return Err(Error::new(ErrorKind::Layout, message).into());
    }
    Ok(tensor.reinterpret([tensor.nbytes()], DType::UINT8)?)
}

/// Owns a buffer on behalf of the tensors that [`decode`] makes over it.
pub(super) struct Lent(Tensor);

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        if self.0.is_empty() {
            return &[];
        }
        // SAFETY: the tensor is flat, and `decode` borrows it while slices are taken. Later it
        // is reached only through the decoded tensors, which take borrows of their own.
        unsafe { std::slice::from_raw_parts(self.0.data_ptr(), self.0.len()) }
    }
}

/// Runs a decoder on a buffer. The buffer is borrowed only meanwhile, so that it can be filled
/// with the next message while the results are idle.
pub(super) fn decode<T>(
    buffer: &Bound<'_, PyAny>,
    decoder: impl FnOnce(Lent) -> Result<T>,
) -> PyResult<T> {
    let bytes = flat(buffer)?;
    let _borrow = bytes.read::<u8>()?;
    Ok(decoder(Lent(bytes))?)
}

/// A shape from Python. One axis too many is enough to be refused, however many there are.
pub(super) fn lengths(shape: &Bound<'_, PyAny>) -> PyResult<Vec<usize>> {
    shape.try_iter()?.take(MAX_RANK + 1).map(|item| length(&item?)).collect()
}

/// A length or a count from Python, with ValueError for what PyO3 calls an overflow.
pub(super) fn length(length: &Bound<'_, PyAny>) -> PyResult<usize> {
    match length.extract::<usize>() {
        Err(error) if error.is_instance_of::<pyo3::exceptions::PyOverflowError>(length.py()) => {
            let fault = if length.lt(0)? { "is negative" } else { "overflows" };
            Err(PyValueError::new_err(format!("the dimension {length} {fault}")))
        }
        result => result,
    }
}
