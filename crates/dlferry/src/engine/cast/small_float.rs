//! The loops between `f32` and each narrower float, which casts and walks share.

use crate::dtype::DType;
use crate::element::Element;
use crate::engine::Level;
use crate::engine::simd::elementwise::{DecodeBfloat16, DecodeScale, EncodeScale, Loop, Params};
use crate::number::float_format;
use crate::number::narrow::Narrow;

/// A float of 16 bits or fewer. It can be made at compile time, so that a loop over one short row
/// spends nothing on looking its dtype up.
pub struct SmallFloat {
    dtype: DType,
    pub(in crate::engine) params: Params,
}

impl SmallFloat {
    /// `None` for any other dtype. `saturate` clamps the signed formats of 8 bits or fewer.
    pub const fn of(dtype: DType, saturate: bool) -> Option<Self> {
        let params = match float_format(dtype) {
            Some(format) if dtype.bits() <= 16 && dtype.lanes() == 1 => match format.exponent {
                ..8 => Params::Narrow(Narrow::new(format, saturate)),
                _ => Params::None,
            },
            _ => return None,
        };
        Some(Self { dtype, params })
    }

    #[inline(always)]
    pub fn of_element<T: Element>() -> Option<&'static Self> {
        const { &Self::of(T::DTYPE, false) }.as_ref()
    }

    /// `None` for any dtype but float16 and bfloat16.
    #[cfg(feature = "op")]
    #[inline(always)]
    pub fn of_half(dtype: DType) -> Option<&'static Self> {
        match dtype {
            DType::FLOAT16 => Self::of_element::<half::f16>(),
            DType::BFLOAT16 => Self::of_element::<half::bf16>(),
            _ => None,
        }
    }

    /// The loop to `f32`.
    #[inline]
    pub(in crate::engine) fn decoder(&self, level: Level) -> Loop {
        match self.dtype {
            DType::FLOAT16 => level.kernels().decode_half,
            DType::BFLOAT16 => level.compile::<DecodeBfloat16>(),
            DType::FLOAT8_E8M0FNU => level.compile::<DecodeScale>(),
            _ => level.kernels().decode_byte,
        }
    }

    /// The loop from `f32`.
    #[inline]
    pub(in crate::engine) fn encoder(&self, level: Level) -> Loop {
        match self.dtype {
            DType::FLOAT16 => level.kernels().encode_half,
            DType::BFLOAT16 => level.kernels().encode_bfloat16,
            DType::FLOAT8_E8M0FNU => level.compile::<EncodeScale>(),
            _ => level.kernels().encode_byte,
        }
    }
}
