//! The logarithms of `f32`.
//!
//! Each writes its argument as `2^n (1 + f)`, with `1 + f` between the square roots of 1/2 and 2,
//! and takes `ln(1 + f)` from a polynomial. A special argument passes its logarithm through `n`,
//! which keeps the choice off the longest chain of operations.

use core::f32::consts::{FRAC_1_SQRT_2, LN_2, LOG2_E, LOG10_2, LOG10_E};

use super::mul_add;
use crate::maths::coefficients::LN;
use crate::maths::steps::single::{or_special_logarithm, polynomial_in_pairs};

/// Returns `n` for a normal `x`, in the position of an exponent field.
#[inline(always)]
fn exponent_field(x: f32) -> u32 {
    x.to_bits().wrapping_sub(FRAC_1_SQRT_2.to_bits()) & 0xff80_0000
}

/// Returns `n` and `f`. Whatever `x` is, `f` is finite.
#[inline(always)]
pub(super) fn split(x: f32) -> (f32, f32) {
    let subnormal = x < f32::MIN_POSITIVE;
    let normal = if subnormal { x * (1 << 23) as f32 } else { x };
    let field = exponent_field(normal);
    let n = (field as i32 >> 23) - if subnormal { 23 } else { 0 };
    let f = f32::from_bits(normal.to_bits().wrapping_sub(field)) - 1.0;
    (or_special_logarithm(n as f32, x), f)
}

/// Returns `ln(1 + f) - f`.
#[inline(always)]
fn curve(f: f32) -> f32 {
    f * f * polynomial_in_pairs(f, LN)
}

#[inline(always)]
fn join(n: f32, f: f32) -> f32 {
    mul_add(n, LN_2, mul_add(f * f, polynomial_in_pairs(f, LN), f))
}

#[inline(always)]
pub fn ln(x: f32) -> f32 {
    let (n, f) = split(x);
    join(n, f)
}

#[inline(always)]
pub fn log2(x: f32) -> f32 {
    let (n, f) = split(x);
    n + mul_add(f, LOG2_E, curve(f) * LOG2_E)
}

#[inline(always)]
pub fn log10(x: f32) -> f32 {
    // Both constants round badly, so each has a second part. The first part of `log10(2)` is
    // rounded down, because parts of opposite signs would turn an infinite `n` into NaN.
    const LOG10_2_HIGH: f32 = LOG10_2.next_down();
    const LOG10_2_LOW: f32 = (core::f64::consts::LOG10_2 - LOG10_2_HIGH as f64) as f32;
    const LOG10_E_LOW: f32 = (core::f64::consts::LOG10_E - LOG10_E as f64) as f32;
    let (n, f) = split(x);
    let small = mul_add(curve(f), LOG10_E, mul_add(f, LOG10_E_LOW, n * LOG10_2_LOW));
    mul_add(n, LOG10_2_HIGH, mul_add(f, LOG10_E, small))
}

#[inline(always)]
pub fn ln_1p(x: f32) -> f32 {
    // The sum has lost low bits of `x`, so it only chooses `n`, and `f` is `x 2^-n + (2^-n - 1)`.
    let sum = 1.0 + x;
    let field = exponent_field(sum);
    let scaled = f32::from_bits(x.to_bits().wrapping_sub(field));
    // Four times `2^-n` is normal for every `n`.
    let quadruple = f32::from_bits(4f32.to_bits().wrapping_sub(field));
    let f = scaled + mul_add(quadruple, 0.25, -1.0);
    let logarithm = join((field as i32 >> 23) as f32, f);
    or_special_logarithm(logarithm.copysign(x), sum)
}
