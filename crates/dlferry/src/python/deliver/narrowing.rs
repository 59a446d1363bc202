//! 64-bit values for a framework that has only 32-bit ones.

use super::plan::Request;
use crate::error::{Error, Result, bail, error};
use crate::python::frameworks::accepts::Accepts;
use crate::{DType, Scalar};

/// The dtype of half the width, if the consumer lacks `wide` and has that one.
///
/// # Errors
/// If the values would have to be narrowed, and the request does not allow it.
#[inline]
pub(super) fn narrowed(wide: DType, accepts: &Accepts, request: &Request) -> Result<Option<DType>> {
    let half = match wide {
        DType::INT64 => DType::INT32,
        DType::UINT64 => DType::UINT32,
        DType::FLOAT64 => DType::FLOAT32,
        DType::COMPLEX128 => DType::COMPLEX64,
        _ => return Ok(None),
    };
    let Accepts { title, missing_64_bit_setting, .. } = *accepts;
    let remedy = if request.has_keywords { "pass narrow=True" } else { "cast it first" };
    match missing_64_bit_setting {
        None if accepts.has(wide) || !accepts.has(half) => Ok(None),
        _ if request.narrow => Ok(Some(half)),
        Some(setting) => bail!(
            Unsupported,
            "{title} would narrow {wide} to half its width; set {setting}, or {remedy}"
        ),
        None => bail!(Unsupported, "{title} has no dtype {wide} that it can import; {remedy}"),
    }
}

/// The error for a value that `wide` holds and `half` does not.
#[cold]
pub(super) fn refusal(value: Scalar, wide: DType, half: DType, accepts: &Accepts) -> Error {
    let remedy = accepts
        .missing_64_bit_setting
        .map(|setting| format!("; set {setting}"))
        .unwrap_or_default();
    error!(Argument, "{value} does not fit in {half}, and {} has no {wide}{remedy}", accepts.title)
}
