//! The element types of the 8-bit floats.

use std::cmp::Ordering;
use std::fmt;

use super::Element;
use crate::dtype::DType;
use crate::number::float_format;
use crate::number::narrow::{Narrow, decode_scale, encode_scale, round_to_odd};

/// The constants of a dtype, or `None` for the unsigned `float8_e8m0fnu`.
const fn narrow(dtype: DType) -> Option<Narrow> {
    match float_format(dtype) {
        Some(format) if format.mantissa > 0 => Some(Narrow::new(format, false)),
        _ => None,
    }
}

macro_rules! float8 {
    ($($name:ident $dtype:ident)*) => {$(
        #[doc = concat!("An element of [`DType::", stringify!($dtype), "`].")]
        ///
        /// It compares and prints as its `f32` value. The default has all bits zero.
        #[derive(Clone, Copy, Default)]
        #[repr(transparent)]
        pub struct $name(u8);

        impl $name {
            const FORMAT: Option<Narrow> = narrow(Self::DTYPE);

            /// The element that is stored as `bits`.
            #[inline]
            pub const fn from_bits(bits: u8) -> Self {
                Self(bits)
            }

            /// The byte that stores this element.
            #[inline]
            pub const fn to_bits(self) -> u8 {
                self.0
            }

            /// Rounds as [`Tensor::cast`](crate::Tensor::cast) does.
            #[inline]
            pub const fn from_f32(value: f32) -> Self {
                Self(match Self::FORMAT {
                    Some(format) => format.encode(value) as u8,
                    None => encode_scale(value, false),
                })
            }

            /// Rounds once, as [`Tensor::cast`](crate::Tensor::cast) does.
            #[inline]
            pub const fn from_f64(value: f64) -> Self {
                Self::from_f32(round_to_odd(value))
            }

            /// The exact value.
            #[inline]
            pub const fn to_f32(self) -> f32 {
                match Self::FORMAT {
                    Some(format) => format.decode(self.0 as u32),
                    None => decode_scale(self.0),
                }
            }
        }



        impl PartialEq for $name {
            #[inline]
            fn eq(&self, other: &Self) -> bool {
                self.to_f32() == other.to_f32()
            }
        }

        impl PartialOrd for $name {
            #[inline]
            fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
                self.to_f32().partial_cmp(&other.to_f32())
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Debug::fmt(&self.to_f32(), f)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(&self.to_f32(), f)
            }
        }
    )*};
}

float8! {
    F8E3M4 FLOAT8_E3M4
    F8E4M3 FLOAT8_E4M3
    F8E4M3B11Fnuz FLOAT8_E4M3B11FNUZ
    F8E4M3Fn FLOAT8_E4M3FN
    F8E4M3Fnuz FLOAT8_E4M3FNUZ
    F8E5M2 FLOAT8_E5M2
    F8E5M2Fnuz FLOAT8_E5M2FNUZ
    F8E8M0Fnu FLOAT8_E8M0FNU
}
