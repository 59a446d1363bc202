//! The element types of the 8-bit floats.

use super::{Element, Real};
use crate::DType;
use crate::dtype::{FloatFormat, Kind, Specials};

fn decode(dtype: DType, bits: u8) -> f64 {
    let Some(Kind::Float(FloatFormat { exponent, mantissa, bias, specials })) = dtype.kind() else {
        return f64::NAN;
    };
    let (bits, ones) = (u32::from(bits), (1 << (exponent + mantissa)) - 1);
    let (power, fraction) = ((bits & ones) >> mantissa, bits & ((1 << mantissa) - 1));
    let magnitude = match specials {
        Specials::Ieee if power == ones >> mantissa && fraction == 0 => f64::INFINITY,
        Specials::Ieee if power == ones >> mantissa => f64::NAN,
        Specials::NanAllOnes if bits & ones == ones => f64::NAN,
        Specials::NanNegativeZero if bits == ones + 1 => f64::NAN,
        _ if power == 0 && mantissa > 0 => {
            f64::from(fraction) * 2f64.powi(1 - bias - mantissa as i32)
        }
        _ => f64::from(1 << mantissa | fraction) * 2f64.powi(power as i32 - bias - mantissa as i32),
    };
    if bits > ones { -magnitude } else { magnitude }
}

macro_rules! float8 {
    ($($name:ident $dtype:ident)*) => {$(
        #[doc = concat!("An element of [`DType::", stringify!($dtype), "`].")]
        #[derive(Clone, Copy, Debug, Default)]
        #[repr(transparent)]
        pub struct $name(u8);

        // SAFETY: one byte, of which every pattern is a value.
        unsafe impl Element for $name {
            const DTYPE: DType = DType::$dtype;
        }

        impl Real for $name {
            fn to_f64(self) -> f64 {
                decode(DType::$dtype, self.0)
            }
        }
    )*};
}

float8! {
    F8E3M4 FLOAT8_E3M4 F8E4M3 FLOAT8_E4M3 F8E4M3B11Fnuz FLOAT8_E4M3B11FNUZ F8E4M3Fn FLOAT8_E4M3FN
    F8E4M3Fnuz FLOAT8_E4M3FNUZ F8E5M2 FLOAT8_E5M2 F8E5M2Fnuz FLOAT8_E5M2FNUZ F8E8M0Fnu FLOAT8_E8M0FNU
}
