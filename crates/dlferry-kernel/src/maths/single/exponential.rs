//! The exponentials of `f32`, and the functions that are ratios of them.
//!
//! Each writes its argument as `n ln 2 + r` with a whole `n`, takes `e^r` from a polynomial, and
//! builds `2^n` from bits.

use core::f32::consts::{LN_2, LOG2_E};

use super::mul_add;
use crate::maths::coefficients::{EXP, EXP_M1, EXP2, SIGMOID, TANH_FAR, TANH_NEAR};
use crate::maths::steps::single::{at_least, at_most, polynomial, polynomial_in_pairs};

/// Floats near this one are 1 apart. Adding it rounds a number to a whole one, and leaves that in
/// the low bits of the sum. A cast would do the same, but it saturates and is not vectorised.
const ROUNDER: f32 = (3 << 22) as f32;

/// What `LN_2` lacks of the true logarithm.
const LN_2_LOW: f32 = (core::f64::consts::LN_2 - LN_2 as f64) as f32;

/// The bias of an exponent field.
const BIAS: f32 = 127.0;

/// Returns `ROUNDER + bias + n`, and `r`.
#[inline(always)]
fn reduce(x: f32, bias: f32) -> (f32, f32) {
    let rounded = mul_add(x, LOG2_E, ROUNDER + bias);
    let n = rounded - (ROUNDER + bias);
    (rounded, mul_add(n, -LN_2_LOW, mul_add(n, -LN_2, x)))
}

/// Returns the power of two whose exponent field is the low bits of `rounded`, or 0 if they are 0.
#[inline(always)]
fn power_of_two(rounded: f32) -> f32 {
    f32::from_bits(rounded.to_bits() << 23)
}

/// Returns `2^n (1 + r slope)`, where `rounded` is `ROUNDER + 2 BIAS + n`.
///
/// `2^n` need not be a normal float, so it is applied as two factors. Both are 0 when `n` is -254.
/// The callers limit `n` to just that, so that a masked logit gives 0 without the underflow on
/// which Intel's processors stall.
#[inline(always)]
fn scale(rounded: f32, r: f32, slope: f32) -> f32 {
    let first = (rounded.to_bits() << 22) & 0x7f80_0000;
    let second = (rounded.to_bits() << 23).wrapping_sub(first);
    let first = f32::from_bits(first);
    mul_add(r * first, slope, first) * f32::from_bits(second)
}

#[inline(always)]
pub fn exp(x: f32) -> f32 {
    let (rounded, r) = reduce(at_most(at_least(x, -176.0), 89.0), 2.0 * BIAS);
    scale(rounded, r, polynomial(r, EXP))
}

#[inline(always)]
pub fn exp2(x: f32) -> f32 {
    let x = at_most(at_least(x, -254.0), 129.0);
    let rounded = x + (ROUNDER + 2.0 * BIAS);
    let r = x - (rounded - (ROUNDER + 2.0 * BIAS));
    scale(rounded, r, polynomial(r, EXP2))
}

#[inline(always)]
pub fn exp_m1(x: f32) -> f32 {
    let limited = at_most(at_least(x, -20.0), 89.0);
    // The work is on half of the result, because `2^n` can overflow when the result does not.
    let rounded = mul_add(limited, LOG2_E, ROUNDER + BIAS - 1.0);
    let n = rounded - (ROUNDER + BIAS - 1.0);
    let half = power_of_two(rounded);
    // Subtracting 1 magnifies the error of rounding `r`, so the linear term keeps both parts.
    let high = mul_add(n, -LN_2, limited);
    let low = n * -LN_2_LOW;
    let r = high + low;
    let excess = high + mul_add(r * r, polynomial_in_pairs(r, EXP_M1), low);
    let result = 2.0 * mul_add(half, excess, half - 0.5);
    // Halving would lose the last bit of a tiny number, and the sum would lose the sign of 0.
    if x.abs() < 1e-30 { x } else { result }
}

/// Computes `2^n / (2^n + e^-r)`, which cancels nowhere.
#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    // Both sides of the fraction are multiplied by `ONE`, so that `2^n` stays normal even when the
    // result is subnormal. At the lower limit `power` is 0, so nothing underflows.
    const ONE: f32 = (1u64 << 32) as f32;
    let (rounded, r) = reduce(at_most(at_least(x, -110.0), 20.0), BIAS + 32.0);
    let power = power_of_two(rounded);
    let slope = polynomial(r, SIGMOID.map(|coefficient| coefficient * ONE));
    // The largest term is added last, so that only one rounding matters.
    power / (at_least(power, ONE) + mul_add(r, slope, at_most(power, ONE)))
}

#[inline(always)]
pub fn tanh(x: f32) -> f32 {
    let size = at_most(x.abs(), 10.0);
    let square = size * size;
    let near = mul_add(size * square, polynomial(square, TANH_NEAR), size);

    // This is `1 - 2 / (e^2x + 1)`. The fraction shrinks much faster than the error of `LN_2`
    // grows, so the low part is not needed.
    let rounded = mul_add(size, 2.0 * LOG2_E, ROUNDER + BIAS);
    let r = mul_add(rounded - (ROUNDER + BIAS), -0.5 * LN_2, size);
    let power = power_of_two(rounded);
    let far = 1.0 - 2.0 / mul_add(r * power, polynomial(r, TANH_FAR), power + 1.0);

    (if size < 0.7 { near } else { far }).copysign(x)
}
