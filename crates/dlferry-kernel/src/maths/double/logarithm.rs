//! The natural logarithms of `f64`.
//!
//! Each writes its argument as `2^n (1 + f)`, with `1 + f` between the square roots of 1/2 and 2.

use core::f64::consts::{FRAC_1_SQRT_2, LN_2};

use super::mul_add;
use crate::maths::coefficients::DOUBLE_LN;
use crate::maths::steps::double::{or_special_logarithm, polynomial_in_pairs};

const TWO_TO_52: f64 = (1u64 << 52) as f64;

/// Returns `n` for a normal `x`, in the position of an exponent field.
#[inline(always)]
fn exponent_field(x: f64) -> u64 {
    x.to_bits().wrapping_sub(FRAC_1_SQRT_2.to_bits()) & (0xfff << 52)
}

/// Converts the `n` in `field` to a float. AVX2 cannot convert 64-bit integers, so `n` is made
/// positive and placed in the low bits of a float.
#[inline(always)]
fn exponent(field: u64) -> f64 {
    f64::from_bits((field >> 52) ^ (TWO_TO_52.to_bits() | 2048)) - (TWO_TO_52 + 2048.0)
}

/// Returns `n ln 2 + ln(1 + f)`.
#[inline(always)]
fn join(n: f64, f: f64) -> f64 {
    // `1 + f` is `(1 + s) / (1 - s)`, whose logarithm is an odd series that starts with `2s`. That
    // term is taken as `f - s f`, so that the error of the division only enters a small correction.
    let s = f / (f + 2.0);
    let square = s * s;
    let [first, rest @ ..] = DOUBLE_LN;
    let lead = mul_add(square, first, -f);
    let series = mul_add(square * square, polynomial_in_pairs(square, rest), lead);
    mul_add(n, LN_2, mul_add(s, series, f))
}

#[inline(always)]
pub fn ln(x: f64) -> f64 {
    let subnormal = x < f64::MIN_POSITIVE;
    let normal = if subnormal { x * TWO_TO_52 } else { x };
    let field = exponent_field(normal);
    let n = exponent(field) - if subnormal { 52.0 } else { 0.0 };
    let f = f64::from_bits(normal.to_bits().wrapping_sub(field)) - 1.0;
    // `f` is always finite, so a special argument can pass its logarithm through `n`.
    join(or_special_logarithm(n, x), f)
}

#[inline(always)]
pub fn ln_1p(x: f64) -> f64 {
    // The sum has lost low bits of `x`, so it only chooses `n`, and `f` is `x 2^-n + (2^-n - 1)`.
    let sum = 1.0 + x;
    let field = exponent_field(sum);
    let scaled = f64::from_bits(x.to_bits().wrapping_sub(field));
    // Four times `2^-n` is normal for every `n`.
    let quadruple = f64::from_bits(4f64.to_bits().wrapping_sub(field));
    let f = scaled + mul_add(quadruple, 0.25, -1.0);
    or_special_logarithm(join(exponent(field), f).copysign(x), sum)
}
