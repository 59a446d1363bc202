//! The functions of `f32`.

mod erf;
mod exponential;
mod logarithm;
mod power;
mod trigonometry;

pub use libm::{
    acosf as acos, asinf as asin, asinhf as asinh, atan2f as atan2, atanf as atan, atanhf as atanh,
    cbrtf as cbrt, coshf as cosh, hypotf as hypot, sinhf as sinh, tanf as tan,
};

pub use super::exact::single::{ceil, floor, mul_add, round_ties_even, sqrt, trunc};
pub use erf::erf;
pub use exponential::{exp, exp_m1, exp2, sigmoid, tanh};
pub use logarithm::{ln, ln_1p, log2, log10};
pub use power::{powf, powi};
pub use trigonometry::{cos, sin, sin_cos};

#[inline]
pub fn acosh(x: f32) -> f32 {
    // `libm::acoshf` returns a number for some negative arguments, and is nearly 2 ULP off near 1.
    super::double::acosh(f64::from(x)) as f32
}

#[inline]
pub fn erfc(x: f32) -> f32 {
    // `libm::erfcf` is off by more than 2 ULP.
    libm::erfc(f64::from(x)) as f32
}

#[inline(always)]
pub fn rsqrt(x: f32) -> f32 {
    1.0 / sqrt(x)
}

#[inline(always)]
pub fn round(x: f32) -> f32 {
    // Adding a whole half would carry the float just below a half up to 1.
    trunc(x + const { 0.5f32.next_down() }.copysign(x))
}
