//! The functions of `f32`.

pub use libm::{
    acosf as acos, acoshf as acosh, asinf as asin, asinhf as asinh, atan2f as atan2, atanf as atan,
    atanhf as atanh, cbrtf as cbrt, cosf as cos, coshf as cosh, erfcf as erfc, erff as erf,
    exp2f as exp2, expf as exp, expm1f as exp_m1, hypotf as hypot, log1pf as ln_1p, log2f as log2,
    log10f as log10, logf as ln, powf, roundf as round, sinf as sin, sinhf as sinh, tanf as tan,
    tanhf as tanh,
};

pub use super::exact::single::*;

#[inline(always)]
pub fn rsqrt(x: f32) -> f32 {
    1.0 / sqrt(x)
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

#[inline(always)]
pub fn sin_cos(x: f32) -> (f32, f32) {
    (sin(x), cos(x))
}

#[inline(always)]
pub fn powi(x: f32, n: i32) -> f32 {
    powf(x, n as f32)
}
