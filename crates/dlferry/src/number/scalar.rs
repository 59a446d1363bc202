//! One value of any dtype, and the cast rules in their plainest form.
//!
//! Every vector kernel is tested against this module.

use std::fmt;
use std::hint::black_box;

use num_complex::Complex;

use super::{float_format, integer_range, ones};
use crate::dtype::{DType, Kind};

/// One value of a dtype that is known only at run time. Every dtype's values fit exactly.
///
/// ```
/// use dlferry::{DType, Scalar, Tensor};
///
/// let tensor = Tensor::full([2], 0u8)?.cast(DType::FLOAT4_E2M1FN)?;
/// tensor.set_scalar(&[1], 2.9)?;
/// assert_eq!(tensor.scalar(&[1])?, Scalar::Float(3.0));
/// # Ok::<(), dlferry::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Scalar {
    /// A boolean.
    Bool(bool),
    /// A signed integer.
    Int(i128),
    /// An unsigned integer.
    UInt(u128),
    /// A real float.
    Float(f64),
    /// A complex number.
    Complex(Complex<f64>),
}

macro_rules! conversions {
    ($($variant:ident: $($rust:ty),*;)*) => {$($(
        impl From<$rust> for Scalar {
            fn from(value: $rust) -> Self {
                Self::$variant(value.into())
            }
        }
    )*)*};
}

conversions! {
    Bool: bool;
    Int: i8, i16, i32, i64, i128;
    UInt: u8, u16, u32, u64, u128;
    Float: f64;
    Complex: Complex<f64>;
}

/// Decodes a subnormal by hand, since the thread may be set to read it as zero.
fn widen(value: f32) -> f64 {
    let is_subnormal_or_zero = value.to_bits() & f32::INFINITY.to_bits() == 0;
    match float_format(DType::FLOAT32) {
        Some(format) if is_subnormal_or_zero => format.decode(value.to_bits().into()),
        _ => value.into(),
    }
}

impl From<f32> for Scalar {
    fn from(value: f32) -> Self {
        Self::Float(widen(value))
    }
}

impl From<Complex<f32>> for Scalar {
    fn from(value: Complex<f32>) -> Self {
        Self::Complex(Complex::new(widen(value.re), widen(value.im)))
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // `Debug` gives a large float an exponent, where `Display` would write 300 digits.
        match self {
            Self::Bool(value) => write!(f, "{value}"),
            Self::Int(value) => write!(f, "{value}"),
            Self::UInt(value) => write!(f, "{value}"),
            Self::Float(value) => write!(f, "{value:?}"),
            Self::Complex(Complex { re, im }) => write!(f, "{re:?}{im:+?}j"),
        }
    }
}

impl Scalar {
    /// The value in the low bits of `raw`, if the lanes of `dtype` are numbers.
    pub(crate) fn decode(raw: u128, dtype: DType) -> Option<Self> {
        let width = u32::from(dtype.bits());
        let kind = dtype.kind()?;
        let raw = raw & ones(width);
        Some(match kind {
            Kind::Bool => Self::Bool(raw != 0),
            Kind::Int => Self::Int((raw << (128 - width)) as i128 >> (128 - width)),
            Kind::UInt => Self::UInt(raw),
            Kind::Float(format) => Self::Float(format.decode(raw as u64)),
            Kind::Complex(part) => {
                let format = float_format(part)?;
                let re = format.decode((raw & ones(width / 2)) as u64);
                let im = format.decode((raw >> (width / 2)) as u64);
                Self::Complex(Complex::new(re, im))
            }
            Kind::Handle => return None,
        })
    }

    /// [`decode`](Self::decode) for the bytes of one lane, of which there are at most 16.
    #[inline]
    pub(crate) fn decode_bytes(lane: &[u8], dtype: DType) -> Option<Self> {
        let mut raw = [0; 16];
        raw[..lane.len()].copy_from_slice(lane);
        Self::decode(u128::from_le_bytes(raw), dtype)
    }

    /// The bits of this value cast to a lane of `dtype`, if that cast exists.
    pub(crate) fn encode(self, dtype: DType, saturate: bool) -> Option<u128> {
        let width = u32::from(dtype.bits());
        Some(match (self, dtype.kind()?) {
            (Self::Bool(value), _) => Self::UInt(value.into()).encode(dtype, saturate)?,
            (Self::Complex(value), Kind::Complex(part)) => {
                let encode = |value| Self::Float(value).encode(part, saturate);
                encode(value.re)? | encode(value.im)? << (width / 2)
            }
            (Self::Complex(_), _) | (_, Kind::Handle) => return None,
            (_, Kind::Complex(part)) => self.encode(part, saturate)?,

            (Self::Int(value), Kind::Bool) => (value != 0).into(),
            (Self::UInt(value), Kind::Bool) => (value != 0).into(),
            // Opaque bits, or the optimiser would compare floats, which may take a subnormal as 0.
            (Self::Float(value), Kind::Bool) => (black_box(value.to_bits()) << 1 != 0).into(),

            (Self::Int(value), Kind::Float(format)) => {
                format.round(value < 0, value.unsigned_abs(), 0, saturate).into()
            }
            (Self::UInt(value), Kind::Float(format)) => {
                format.round(false, value, 0, saturate).into()
            }
            (Self::Float(value), Kind::Float(format)) => format.encode(value, saturate).into(),

            (Self::Float(value), _) if value < 0.0 => {
                Self::Int(value as i128).encode(dtype, true)?
            }
            (Self::Float(value), _) => Self::UInt(value as u128).encode(dtype, true)?,
            (Self::Int(value), _) if saturate && value < 0 => {
                value.max(integer_range(dtype).0) as u128 & ones(width)
            }
            (Self::Int(value), _) => Self::UInt(value as u128).encode(dtype, saturate)?,
            (Self::UInt(value), _) if saturate => value.min(integer_range(dtype).1),
            (Self::UInt(value), _) => value & ones(width),
        })
    }
}
