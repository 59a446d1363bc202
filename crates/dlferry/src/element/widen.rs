//! The type in which each element is computed.

#[cfg(feature = "half")]
use half::{bf16, f16};
use num_complex::Complex;

use super::float8::*;
use super::{Bool, Element};
#[cfg(feature = "half")]
use dlferry_kernel::number::Primitive;

/// An element with a type that the processor computes it in: `f32` for the floats of 8 and 16
/// bits, and otherwise the element itself.
///
/// [`Zip::widened`](crate::Zip), [`widen_slice`](crate::widen_slice) and
/// [`narrow_slice`](crate::narrow_slice) convert many values at a time, which is several times
/// faster than these methods.
///
/// ```
/// use dlferry::{F8E4M3Fn, Widen};
///
/// assert_eq!(F8E4M3Fn::narrow(1.06).widen(), 1.0_f32);
/// assert_eq!(7_u8.widen(), 7_u8);
/// ```
pub trait Widen: Element + sealed::Sealed {
    /// The type to compute in.
    type Wide: Widen<Wide = Self::Wide>;

    /// The exact value.
    fn widen(self) -> Self::Wide;

    /// Rounds as [`Tensor::cast`](crate::Tensor::cast) does.
    fn narrow(wide: Self::Wide) -> Self;

    /// Returns `values` as they are, if this type is its own wide type.
    #[doc(hidden)]
    #[inline]
    fn already_wide(_values: &[Self]) -> Option<&[Self::Wide]> {
        None
    }
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! wide {
    ($($rust:ty),*) => {$(
        impl sealed::Sealed for $rust {}

        impl Widen for $rust {
            type Wide = Self;

            #[inline(always)]
            fn widen(self) -> Self {
                self
            }

            #[inline(always)]
            fn narrow(wide: Self) -> Self {
                wide
            }

            #[inline]
            fn already_wide(values: &[Self]) -> Option<&[Self]> {
                Some(values)
            }
        }
    )*};
}

macro_rules! narrow {
    ($($rust:ty),*: |$value:ident| $widen:expr, |$wide:ident| $narrow:expr) => {$(
        impl sealed::Sealed for $rust {}

        impl Widen for $rust {
            type Wide = f32;

            #[inline(always)]
            fn widen(self) -> f32 {
                let $value = self;
                $widen
            }

            #[inline(always)]
            fn narrow($wide: f32) -> Self {
                $narrow
            }
        }
    )*};
}

wide!(Bool, i8, i16, i32, i64, i128, u8, u16, u32, u64, u128, f32, f64, Complex<f32>, Complex<f64>);
narrow!(
    F8E3M4, F8E4M3, F8E4M3B11Fnuz, F8E4M3Fn, F8E4M3Fnuz, F8E5M2, F8E5M2Fnuz, F8E8M0Fnu:
    |value| value.to_f32(), |wide| Self::from_f32(wide)
);

#[cfg(feature = "half")]
narrow!(f16, bf16: |value| Primitive::to_computed(value), |wide| Primitive::from_computed(wide));
