//! Single numbers: how each dtype encodes them, and how they round.

mod loss;
mod scalar;

pub(crate) use dlferry_kernel::cast as narrow;
pub use scalar::Scalar;

use crate::dtype::{DType, FloatFormat, Kind};

/// The format of a real float dtype.
pub(crate) const fn float_format(dtype: DType) -> Option<FloatFormat> {
    match dtype.kind() {
        Some(Kind::Float(format)) => Some(format),
        _ => None,
    }
}

/// A number whose low `width` bits are set.
pub(crate) const fn ones(width: u32) -> u128 {
    u128::MAX >> (128 - width)
}

/// The least and the greatest value of an integer dtype, or of `bool`.
pub(crate) fn integer_range(dtype: DType) -> (i128, u128) {
    let all = if dtype.is_bool() { 1 } else { ones(dtype.bits().into()) };
    if dtype.is_signed_integer() { (-1 - (all >> 1) as i128, all >> 1) } else { (0, all) }
}

/// The dtype of each part of a complex dtype. Any other dtype is its own real part.
#[inline]
pub(crate) fn real_part(dtype: DType) -> DType {
    if let Some(Kind::Complex(part)) = dtype.kind() { part } else { dtype }
}
