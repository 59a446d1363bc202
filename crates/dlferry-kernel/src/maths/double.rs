//! The functions of `f64`.

pub use libm::{
    acos, acosh, asin, asinh, atan, atan2, atanh, cbrt, cos, cosh, erf, erfc, exp, exp2,
    expm1 as exp_m1, hypot, log as ln, log1p as ln_1p, log2, log10, pow as powf, round, sin, sinh,
    tan, tanh,
};

pub use super::exact::double::*;

#[inline(always)]
pub fn rsqrt(x: f64) -> f64 {
    1.0 / sqrt(x)
}

#[inline(always)]
pub fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + exp(-x))
}

#[inline(always)]
pub fn sin_cos(x: f64) -> (f64, f64) {
    (sin(x), cos(x))
}

#[inline(always)]
pub fn powi(x: f64, n: i32) -> f64 {
    powf(x, n as f64)
}
