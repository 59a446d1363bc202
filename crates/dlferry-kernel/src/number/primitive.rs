//! The floats as numbers. Those of 16 bits compute in `f32`, and round after each step.

#![allow(unsafe_code)]

#[cfg(feature = "half")]
use half::{bf16, f16};

use super::{Arithmetic, Number};
#[cfg(feature = "half")]
use crate::cast::{self, HALF};
use crate::row::Reducible;

/// A float with no derivatives. dlferry's `Float` builds on this trait, and not on [`Number`], so that
/// it can have items of the same names.
pub trait Primitive: Arithmetic + Reducible + 'static {
    type Computed: Computed;
    const CONSTANTS: Constants<Self>;

    fn to_computed(value: Self) -> Self::Computed;
    fn from_computed(value: Self::Computed) -> Self;
    /// Rounds once.
    fn rounded_from(value: f64) -> Self;
}

/// Declares the table of constants, or makes it for a float and a function that rounds to it.
macro_rules! constants {
    ([] $($(#[$doc:meta])* const $name:ident = $value:tt;)*; $($functions:tt)*) => {
        #[expect(non_snake_case)]
        pub struct Constants<T> { $($name: T),* }
    };
    ([$float:tt] $($(#[$doc:meta])* const $name:ident = $value:tt;)*; $($functions:tt)*) => {
        Constants { $($name: constants!(@value $float $name $value)),* }
    };
    (@value ($float:ty, $round:expr) $name:ident own) => { <$float>::$name };
    (@value ($float:ty, $round:expr) $name:ident ($value:expr)) => { $round($value) };
}
crate::with_number_items!(constants);

macro_rules! take_constants {
    ([] $($(#[$doc:meta])* const $name:ident = $value:tt;)*; $($functions:tt)*) => {
        $(const $name: Self = T::CONSTANTS.$name;)*
    };
}

const fn nearest_single(value: f64) -> f32 {
    value as f32
}

macro_rules! primitives {
    ($($float:ty: $computed:ty, $constant:path, |$x:ident| $widen:expr, $narrow:expr, $round:expr;)*) => {$(
        impl Arithmetic for $float {}

        impl Primitive for $float {
            type Computed = $computed;
            const CONSTANTS: Constants<Self> = crate::with_number_items!(constants, ($float, $constant));

            #[inline(always)]
            fn to_computed($x: Self) -> $computed {
                $widen
            }

            #[inline(always)]
            fn from_computed($x: $computed) -> Self {
                $narrow
            }

            #[inline(always)]
            fn rounded_from($x: f64) -> Self {
                Self::from_computed($round)
            }
        }
    )*};
}

primitives! {
    f32: f32, nearest_single, |x| x, x, x as f32;
    f64: f64, core::convert::identity, |x| x, x, x;
}

// The conversions of the half crate branch, so a loop over them would not use vectors.
#[cfg(feature = "half")]
primitives! {
    f16: f32, f16::from_f64_const, |x| HALF.decode(x.to_bits().into()),
        f16::from_bits(HALF.encode(x) as u16), cast::round_to_odd(x);
    bf16: f32, bf16::from_f64_const, |x| cast::decode_bfloat16(x.to_bits()),
        bf16::from_bits(cast::encode_bfloat16(x)), cast::round_to_odd(x);
}

/// Defines [`Computed`] and [`Number`] for the functions that `maths` has.
macro_rules! numbers {
    ($($name:ident($($argument:ident),*))*) => {
        /// `f32` or `f64`. Each function is that of [`Number`].
        pub trait Computed: Primitive<Computed = Self> + Reducible<Base = Self> + Into<f64> {
            $(fn $name(x: Self, $($argument: Self),*) -> Self;)*
            fn abs(x: Self) -> Self;
            fn copysign(x: Self, sign: Self) -> Self;
            fn is_sign_negative(x: Self) -> bool;
            fn powi(x: Self, exponent: i32) -> Self;
            fn sin_cos(x: Self) -> (Self, Self);
            fn to_index(x: Self) -> usize;
            fn to_i32(x: Self) -> i32;
        }

        computed!(f32, single, $($name($($argument),*))*);
        computed!(f64, double, $($name($($argument),*))*);

        impl<T: Primitive> Number for T {
            type Wide = T::Computed;

            crate::with_number_items!(take_constants);

            $(
                #[inline(always)]
                fn $name(self, $($argument: Self),*) -> Self {
                    Self::narrow(Computed::$name(self.widen(), $($argument.widen()),*))
                }
            )*

            crate::inlined! {
                fn widen(self) -> Self::Wide { T::to_computed(self) }
                fn narrow(wide: Self::Wide) -> Self { T::from_computed(wide) }
                fn of(value: f64) -> Self { T::rounded_from(value) }
                fn from_f64(value: f64) -> Self { T::rounded_from(value) }
                fn constant(self) -> Self { self }
                fn constant_f64(self) -> f64 { self.widen().into() }
                fn to_index(self) -> usize { Computed::to_index(self.widen()) }
                fn to_i32(self) -> i32 { Computed::to_i32(self.widen()) }
                fn is_nan(self) -> bool { self.widen().ne(&self.widen()) }
                fn is_finite(self) -> bool { self.widen().abs() < Number::INFINITY }
                fn is_infinite(self) -> bool { self.widen().abs() == Number::INFINITY }
                fn is_sign_negative(self) -> bool { Computed::is_sign_negative(self.widen()) }
                fn abs(self) -> Self { Self::narrow(Computed::abs(self.widen())) }
                fn signum(self) -> Self { if self.is_nan() { self } else { Self::ONE.copysign(self) } }
                fn fract(self) -> Self { self - self.trunc() }
                fn recip(self) -> Self { Self::ONE / self }

                fn copysign(self, sign: Self) -> Self {
                    Self::narrow(Computed::copysign(self.widen(), sign.widen()))
                }

                // These are comparisons, because the sign that `f32::max` gives a zero depends on the
                // instructions that are chosen, and because it keeps a reduction from using vectors.
                fn max(self, other: Self) -> Self {
                    let greater = if other.widen() > self.widen() { other } else { self };
                    if self.is_nan() { other } else { greater }
                }

                fn min(self, other: Self) -> Self {
                    let lesser = if other.widen() < self.widen() { other } else { self };
                    if self.is_nan() { other } else { lesser }
                }

                fn clamp(self, least: Self, most: Self) -> Self {
                    let raised = if self.widen() < least.widen() { least } else { self };
                    if raised.widen() > most.widen() { most } else { raised }
                }

                fn powi(self, exponent: i32) -> Self {
                    Self::narrow(Computed::powi(self.widen(), exponent))
                }

                fn sin_cos(self) -> (Self, Self) {
                    let (sine, cosine) = Computed::sin_cos(self.widen());
                    (Self::narrow(sine), Self::narrow(cosine))
                }
            }
        }
    };
}

/// What `as` gives, from comparisons and a conversion that vector units have.
macro_rules! truncated {
    ($x:ident: $float:ty as $whole:ty, from $least:expr) => {{
        const END: $float = -(<$whole>::MIN as $float);
        let least: $float = $least;
        let is_inside = ($x >= least) & ($x < END);
        // SAFETY: the value that is converted is 0, or lies in the range of the integer.
        let inside = unsafe { if is_inside { $x } else { 0.0 }.to_int_unchecked::<$whole>() };
        let raised = if $x < least { least as $whole } else { inside };
        if $x >= END { <$whole>::MAX } else { raised }
    }};
}

macro_rules! computed {
    ($float:ty, $maths:ident, $($name:ident($($argument:ident),*))*) => {
        impl Computed for $float {
            crate::inlined! {
                $(fn $name(x: Self, $($argument: Self),*) -> Self {
                    crate::maths::$maths::$name(x, $($argument),*)
                })*
                fn abs(x: Self) -> Self { x.abs() }
                fn copysign(x: Self, sign: Self) -> Self { x.copysign(sign) }
                fn is_sign_negative(x: Self) -> bool { x.is_sign_negative() }
                fn powi(x: Self, exponent: i32) -> Self { crate::maths::$maths::powi(x, exponent) }
                fn sin_cos(x: Self) -> (Self, Self) { crate::maths::$maths::sin_cos(x) }
                fn to_index(x: Self) -> usize { truncated!(x: $float as isize, from 0.0) as usize }
                fn to_i32(x: Self) -> i32 { truncated!(x: $float as i32, from i32::MIN as $float) }
            }
        }
    };
}

numbers! {
    floor() ceil() trunc() round() round_ties_even() mul_add(factor, addend)
    sqrt() rsqrt() cbrt() hypot(other) powf(exponent)
    exp() exp2() exp_m1() ln() log2() log10() ln_1p() sigmoid() erf() erfc()
    sin() cos() tan() asin() acos() atan() atan2(other)
    sinh() cosh() tanh() asinh() acosh() atanh()
}
