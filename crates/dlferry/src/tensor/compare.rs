//! Equality of tensors, and of their shapes.

use super::{Tensor, Tied};
use crate::element::about_argument;
use crate::error::{Result, error};

/// Tensors are equal if their dtypes, their shapes and their row-major bytes are the same. Strides
/// and packing do not matter. Since bytes are compared, a NaN equals the same NaN, and -0.0 differs
/// from 0.0. Elements that are on a device or borrowed for writing cannot be read, and count as
/// different unless both tensors are the same view of them.
impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        let same_bytes = || -> Result<bool> {
            if self.dtype.is_subbyte() {
                return Ok(self.to_bytes()? == other.to_bytes()?);
            }
            self.contiguous()?
                .with_bytes(|ours| other.contiguous()?.with_bytes(|theirs| ours == theirs))?
        };
        self.dtype == other.dtype
            && self.shape() == other.shape()
            && (self.is_empty()
                || Tied::of(self) == Tied::of(other)
                || same_bytes().unwrap_or(false))
    }
}

impl Tensor {
    /// Checks the shape of the argument called `name`.
    ///
    /// ```
    /// let weights = dlferry::Tensor::full([4], 1.0_f32)?;
    /// let error = weights.expect_shape("w", [3]).unwrap_err();
    /// assert_eq!(
    ///     error.to_string(),
    ///     "argument 'w': the required and the given shape differ: [3] and [4]"
    /// );
    /// # Ok::<(), dlferry::Error>(())
    /// ```
    ///
    /// # Errors
    /// If it is not `shape`.
    #[inline]
    pub fn expect_shape(&self, name: &str, shape: impl AsRef<[usize]>) -> Result<()> {
        expect_shape(name, shape.as_ref(), self.shape())
    }
}

#[inline]
pub(crate) fn expect_shape(name: &str, required: &[usize], given: &[usize]) -> Result<()> {
    if required.iter().eq(given) {
        return Ok(());
    }
    let error =
        error!(Shape, "the required and the given shape differ: {required:?} and {given:?}");
    Err(about_argument(name, error))
}
