//! The constants and functions that `Number` shares with dlferry's `Float`, listed once.

/// Passes the list to the macro `$then`. Each constant comes with its value as an `f64`, or with
/// `own` if every float has a constant of that name itself.
#[doc(hidden)]
#[macro_export]
macro_rules! with_number_items {
    ($($then:ident)::+ $(, $argument:tt)?) => {
        $($then)::+! {
            [$($argument)?]
            /// Positive zero.
            const ZERO = (0.0);
            /// One.
            const ONE = (1.0);
            /// Positive infinity.
            const INFINITY = own;
            /// Negative infinity.
            const NEG_INFINITY = own;
            /// Not a number.
            const NAN = own;
            /// The distance from one to the next larger value.
            const EPSILON = own;
            /// The most negative finite value.
            const MIN = own;
            /// The largest finite value.
            const MAX = own;
            /// The smallest positive value that is not subnormal.
            const MIN_POSITIVE = own;
            /// π.
            const PI = (core::f64::consts::PI);
            /// 2π.
            const TAU = (core::f64::consts::TAU);
            /// π / 2.
            const FRAC_PI_2 = (core::f64::consts::FRAC_PI_2);
            /// π / 4.
            const FRAC_PI_4 = (core::f64::consts::FRAC_PI_4);
            /// 1 / π.
            const FRAC_1_PI = (core::f64::consts::FRAC_1_PI);
            /// 2 / √π.
            const FRAC_2_SQRT_PI = (core::f64::consts::FRAC_2_SQRT_PI);
            /// √2.
            const SQRT_2 = (core::f64::consts::SQRT_2);
            /// 1 / √2.
            const FRAC_1_SQRT_2 = (core::f64::consts::FRAC_1_SQRT_2);
            /// Euler's number.
            const E = (core::f64::consts::E);
            /// The natural logarithm of 2.
            const LN_2 = (core::f64::consts::LN_2);
            /// The natural logarithm of 10.
            const LN_10 = (core::f64::consts::LN_10);
            /// The logarithm of e to base 2.
            const LOG2_E = (core::f64::consts::LOG2_E);
            /// The logarithm of e to base 10.
            const LOG10_E = (core::f64::consts::LOG10_E);
            ;
            /// The nearest value, as in `T::of(0.5)` or `T::of(len as f64)`.
            fn of(; value: f64) -> Self;
            /// The nearest value. [`of`](Self::of) is its shorter name.
            fn from_f64(; value: f64) -> Self;
            /// The same value, as a constant: no derivative passes through it.
            fn constant(self;) -> Self;
            /// The value as an `f64`, which has no derivative.
            fn constant_f64(self;) -> f64;
            /// The whole part, as an index. Negative values and NaN give 0, and the result saturates.
            /// Unlike a cast with `as`, it lets a loop use vectors.
            fn to_index(self;) -> usize;
            /// The whole part. NaN gives 0, and the result saturates. Unlike a cast with `as`, it lets
            /// a loop use vectors.
            fn to_i32(self;) -> i32;
            /// Whether it is not a number.
            fn is_nan(self;) -> bool;
            /// Whether it is neither infinite nor NaN.
            fn is_finite(self;) -> bool;
            /// Whether it is positive or negative infinity.
            fn is_infinite(self;) -> bool;
            /// Whether the sign bit is set, as it is for -0.0.
            fn is_sign_negative(self;) -> bool;
            /// The absolute value. Its derivative at 0 is 0.
            fn abs(self;) -> Self;
            /// 1 or -1, by the sign bit, as for `f32`. NaN stays NaN.
            fn signum(self;) -> Self;
            /// The magnitude of this value, with the sign of another.
            fn copysign(self; sign: Self) -> Self;
            /// The greater of the two. If just one is NaN, it is the other. At a tie, each gets half of
            /// the derivative.
            fn max(self; other: Self) -> Self;
            /// The lesser of the two. If just one is NaN, it is the other. At a tie, each gets half of
            /// the derivative.
            fn min(self; other: Self) -> Self;
            /// The nearest value from `least` to `most`, or `most` if that is the lesser. NaN stays NaN.
            /// On a bound, this value gets the whole derivative.
            fn clamp(self; least: Self, most: Self) -> Self;
            /// The largest whole number that is no greater.
            fn floor(self;) -> Self;
            /// The smallest whole number that is no less.
            fn ceil(self;) -> Self;
            /// The whole part.
            fn trunc(self;) -> Self;
            /// The value less its whole part.
            fn fract(self;) -> Self;
            /// The nearest whole number, with ties away from zero.
            fn round(self;) -> Self;
            /// The nearest whole number, with ties to the even one, as in NumPy, PyTorch and JAX.
            fn round_ties_even(self;) -> Self;
            /// `self * factor + addend`, rounded once.
            fn mul_add(self; factor: Self, addend: Self) -> Self;
            /// `1 / self`.
            fn recip(self;) -> Self;
            /// The square root. Its derivative at 0 is infinite.
            fn sqrt(self;) -> Self;
            /// One over the square root.
            fn rsqrt(self;) -> Self;
            /// The cube root.
            fn cbrt(self;) -> Self;
            /// The length of the vector `(self, other)`, with no needless overflow. Its derivative at
            /// the origin is 0.
            fn hypot(self; other: Self) -> Self;
            /// This value to a whole power.
            fn powi(self; exponent: i32) -> Self;
            /// This value to the power of `exponent`.
            fn powf(self; exponent: Self) -> Self;
            /// e to this power.
            fn exp(self;) -> Self;
            /// 2 to this power.
            fn exp2(self;) -> Self;
            /// `exp(self) - 1`, which is accurate near 0 too.
            fn exp_m1(self;) -> Self;
            /// The natural logarithm.
            fn ln(self;) -> Self;
            /// The logarithm to base 2.
            fn log2(self;) -> Self;
            /// The logarithm to base 10.
            fn log10(self;) -> Self;
            /// `ln(1 + self)`, which is accurate near 0 too.
            fn ln_1p(self;) -> Self;
            /// The logistic function, `1 / (1 + exp(-self))`.
            fn sigmoid(self;) -> Self;
            /// The error function.
            fn erf(self;) -> Self;
            /// `1 - erf(self)`, which is accurate for large values too.
            fn erfc(self;) -> Self;
            /// The sine of radians.
            fn sin(self;) -> Self;
            /// The cosine of radians.
            fn cos(self;) -> Self;
            /// The sine and the cosine, for less than the cost of both.
            fn sin_cos(self;) -> (Self, Self);
            /// The tangent of radians.
            fn tan(self;) -> Self;
            /// The inverse sine, in radians.
            fn asin(self;) -> Self;
            /// The inverse cosine, in radians.
            fn acos(self;) -> Self;
            /// The inverse tangent, in radians.
            fn atan(self;) -> Self;
            /// The angle of the point `(x, self)`, from -π to π. Its derivative at the origin is 0.
            fn atan2(self; x: Self) -> Self;
            /// The hyperbolic sine.
            fn sinh(self;) -> Self;
            /// The hyperbolic cosine.
            fn cosh(self;) -> Self;
            /// The hyperbolic tangent.
            fn tanh(self;) -> Self;
            /// The inverse hyperbolic sine.
            fn asinh(self;) -> Self;
            /// The inverse hyperbolic cosine.
            fn acosh(self;) -> Self;
            /// The inverse hyperbolic tangent.
            fn atanh(self;) -> Self;
        }
    };
}

/// Declares the items in a trait. Given the name of another trait, each is defined as that trait's.
#[doc(hidden)]
#[macro_export]
macro_rules! declare_number_items {
    (
        []
        $($(#[$about:meta])* const $constant:ident = $value:tt;)*;
        $($(#[$doc:meta])* fn $name:ident($($this:ident)?; $($argument:ident: $kind:ty),*) -> $result:ty;)*
    ) => {
        $($(#[$about])* const $constant: Self;)*
        $($(#[$doc])* #[must_use] fn $name($($this,)? $($argument: $kind),*) -> $result;)*
    };
    (
        [$other:ident]
        $($(#[$about:meta])* const $constant:ident = $value:tt;)*;
        $($(#[$doc:meta])* fn $name:ident($($this:ident)?; $($argument:ident: $kind:ty),*) -> $result:ty;)*
    ) => {
        $($(#[$about])* const $constant: Self = <Self as $other>::$constant;)*
        $(
            $(#[$doc])*
            #[must_use]
            #[inline(always)]
            fn $name($($this,)? $($argument: $kind),*) -> $result {
                <Self as $other>::$name($($this,)? $($argument),*)
            }
        )*
    };
}
