//! The functions of `f64`.

mod exponential;
mod logarithm;
mod power;

pub use libm::{
    acos, asin, asinh, atan, atan2, atanh, cbrt, cos, cosh, erf, erfc, exp2, hypot, log2, log10,
    sin, sincos as sin_cos, sinh, tan,
};

pub use super::exact::double::{ceil, floor, mul_add, round_ties_even, sqrt, trunc};
pub use exponential::{exp, exp_m1, sigmoid, tanh};
pub use logarithm::{ln, ln_1p};
pub(super) use power::unsigned_power;
pub use power::{powf, powi};

#[inline]
pub fn acosh(x: f64) -> f64 {
    // `libm` 0.2.16 returns a number for some negative arguments.
    if x < 1.0 { f64::NAN } else { libm::acosh(x) }
}

#[inline(always)]
pub fn rsqrt(x: f64) -> f64 {
    1.0 / sqrt(x)
}

#[inline(always)]
pub fn round(x: f64) -> f64 {
    // Adding a whole half would carry the float just below a half up to 1.
    trunc(x + const { 0.5f64.next_down() }.copysign(x))
}
