//! Arithmetic for code that is generic over the floats.

use std::fmt::{Debug, Display};
use std::iter::Sum;
use std::ops::{Add, AddAssign, Div, DivAssign, Mul, MulAssign, Neg, Sub, SubAssign};

#[cfg(feature = "half")]
use half::{bf16, f16};

use super::{Real, Widen};
#[cfg(feature = "half")]
use crate::number::narrow::round_to_odd;

/// Declares the trait's mathematical functions, or defines each by calling the wide type's own.
macro_rules! functions {
    ($mode:ident) => {
        functions! {
            $mode
            /// The absolute value.
            abs
            /// The square root.
            sqrt
            /// `e` to this power.
            exp
            /// The natural logarithm.
            ln
            /// The hyperbolic tangent.
            tanh
            /// The sine of radians.
            sin
            /// The cosine of radians.
            cos
            /// The largest whole number that is no greater.
            floor
            /// The greater of the two. If just one is NaN, the other.
            max(other)
            /// The lesser of the two. If just one is NaN, the other.
            min(other)
            /// This value to the power of `exponent`.
            powf(exponent)
        }
    };
    (declare $(#[$doc:meta] $name:ident $(($other:ident))?)*) => {$(
        #[$doc]
        #[must_use]
        fn $name(self $(, $other: Self)?) -> Self;
    )*};
    (define $(#[$doc:meta] $name:ident $(($other:ident))?)*) => {$(
        #[inline(always)]
        fn $name(self $(, $other: Self)?) -> Self {
            Self::narrow(self.widen().$name($($other.widen())?))
        }
    )*};
}

/// `f16`, `bf16`, `f32` or `f64`, so that one function serves all four.
///
/// Arithmetic on a 16-bit float rounds at every step, and is slow. Compute in
/// [`T::Wide`](Widen::Wide) instead, which is a `Float` too.
///
/// ```
/// use dlferry::{Float, Tensor, View, Zip};
///
/// fn axpy<T: Float>(a: f64, x: View<'_, T>, y: View<'_, T>) -> dlferry::Result<Tensor> {
///     let a = T::Wide::from_f64(a);
///     Zip::new((x, y))?.widened().map_narrowed::<T>(|x, y| a * x + y)
/// }
/// let x = Tensor::from_vec([2], vec![1.0_f32, 2.0])?.read::<f32>()?;
/// assert_eq!(axpy(2.0, x.view(), x.view())?.to_vec::<f32>()?, [3.0, 6.0]);
/// # Ok::<(), dlferry::Error>(())
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not one of `f16`, `bf16`, `f32` and `f64`",
    note = "in `dispatch!`, the group of those four is `Float`; `real` has other types too"
)]
pub trait Float:
    Real
    + Widen<Wide = <Self as Float>::WideFloat>
    + Default
    + Debug
    + Display
    + PartialOrd
    + Neg<Output = Self>
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + AddAssign
    + SubAssign
    + MulAssign
    + DivAssign
    + Sum
{
    /// Says that the wide type is a `Float` too, which a bound on `Wide` itself cannot.
    #[doc(hidden)]
    type WideFloat: Float<WideFloat = Self::WideFloat>;

    /// Positive zero.
    const ZERO: Self;
    /// One.
    const ONE: Self;
    /// Positive infinity.
    const INFINITY: Self;
    /// Negative infinity.
    const NEG_INFINITY: Self;
    /// The distance from one to the next larger value.
    const EPSILON: Self;

    /// Rounds once, as [`Tensor::cast`](crate::Tensor::cast) does.
    fn from_f64(value: f64) -> Self;

    /// Whether it is not a number.
    fn is_nan(self) -> bool;

    functions!(declare);
}

// In these bodies the wide type is known, so its inherent methods are the ones that are called.
macro_rules! floats {
    ($($rust:ty),*: $wide:ty, $zero:expr, $one:expr, |$value:ident| $to_wide:expr) => {$(
        impl Float for $rust {
            type WideFloat = $wide;

            const ZERO: Self = $zero;
            const ONE: Self = $one;
            const INFINITY: Self = Self::INFINITY;
            const NEG_INFINITY: Self = Self::NEG_INFINITY;
            const EPSILON: Self = Self::EPSILON;

            #[inline(always)]
            fn from_f64($value: f64) -> Self {
                Self::narrow($to_wide)
            }

            #[inline(always)]
            fn is_nan(self) -> bool {
                self.widen().is_nan()
            }




            functions!(define);
        }
    )*};
}

floats!(f32: f32, 0.0, 1.0, |value| value as f32);
floats!(f64: f64, 0.0, 1.0, |value| value);
#[cfg(feature = "half")]
floats!(f16, bf16: f32, Self::ZERO, Self::ONE, |value| round_to_odd(value));
