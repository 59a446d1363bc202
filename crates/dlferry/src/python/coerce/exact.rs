//! A cast that nobody spelled out may round to a float, but must not wrap, clamp or truncate.

use std::fmt::Display;

use crate::engine::Mode;
use crate::error::{Error, Result, error};
use crate::number::integer_range;
use crate::{DType, Packing, Scalar, Tensor};

/// The values of an integer dtype, or of `bool`.
#[derive(Clone, Copy)]
pub(super) struct Range {
    dtype: DType,
    least: i128,
    most: u128,
    /// The first value, and the one after the last. Both are exact, as zero or a power of two.
    floats: (f64, f64),
}

impl Range {
    /// `None` for a dtype of any other kind.
    pub(super) fn of(dtype: DType) -> Option<Self> {
        let (least, most) =
            (dtype.is_bool() || dtype.is_integer()).then(|| integer_range(dtype))?;
        Some(Self { dtype: dtype.lane(), least, most, floats: (least as f64, most as f64 + 1.0) })
    }

    #[inline(always)]
    fn holds(&self, value: Scalar) -> bool {
        match value {
            Scalar::Int(value) if value < 0 => value >= self.least,
            Scalar::Int(value) => value as u128 <= self.most,
            Scalar::UInt(value) => value <= self.most,
            Scalar::Float(value) => {
                let is_whole = value.abs() >= (1_u64 << 52) as f64 || value as i64 as f64 == value;
                is_whole && (self.floats.0..self.floats.1).contains(&value)
            }
            // The cast itself refuses a complex number.
            Scalar::Bool(_) | Scalar::Complex(_) => true,
        }
    }

    #[inline(always)]
    pub(super) fn check(&self, value: Scalar) -> Result<()> {
        if self.holds(value) { Ok(()) } else { Err(self.refusal(&value)) }
    }

    #[cold]
    pub(super) fn refusal(&self, value: &dyn Display) -> Error {
        let Self { dtype, least, most, .. } = *self;
        if dtype.is_bool() {
            return error!(Argument, "expected bools, or 0 and 1, got {value}; pass x != 0");
        }
        error!(
            Argument,
            "{value} does not fit in {dtype}, which holds whole numbers from {least} to {most}; \
             round or clip the values first"
        )
    }

    /// A checked cast would truncate a fraction, so floats are looked at here.
    fn check_floats(&self, tensor: &Tensor) -> Result<()> {
        let is_ready =
            tensor.dtype() == DType::FLOAT64 && tensor.data_ptr().cast::<f64>().is_aligned();
        let wide = if is_ready { tensor.clone() } else { tensor.cast(DType::FLOAT64)? };
        let values = wide.read::<f64>()?;
        let check = |value: &f64| self.check((*value).into());
        match values.as_slice_memory_order() {
            Some(values) => values.iter().try_for_each(check),
            None => values.iter().try_for_each(check),
        }
    }
}

/// A padded copy in `dtype`. It fails if that holds integers, and a value is not among them.
pub(super) fn cast(tensor: &Tensor, dtype: DType) -> Result<Tensor> {
    match Range::of(dtype) {
        Some(range) if !tensor.dtype().is_float() => {
            tensor.converted_or(dtype, Packing::Padded, Mode::Checked, &|lost| range.refusal(&lost))
        }
        range => {
            range.map_or(Ok(()), |range| range.check_floats(tensor))?;
            tensor.converted(dtype, Packing::Padded, Mode::Cast)
        }
    }
}
