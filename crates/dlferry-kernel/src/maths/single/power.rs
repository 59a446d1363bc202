//! The powers of `f32`. They work in `f64`, because an exponent magnifies every rounding error.

use super::logarithm::split;
use super::trunc;
use crate::maths::coefficients::{POWF_EXP2, POWF_LOG2};
use crate::maths::double::{self, mul_add, unsigned_power};
use crate::maths::steps::double::{at_least, at_most, polynomial, polynomial_in_pairs};

/// Computes `2^(y log2 x)`, for an `x` that is not negative.
#[inline(always)]
fn magnitude(x: f32, y: f32) -> f32 {
    /// Adding this rounds to a whole number, and leaves it in the low bits as a biased exponent.
    const ROUNDER: f64 = (3u64 << 51) as f64 + 1023.0;

    let (n, f) = split(x);
    let s = f64::from(f) / (f64::from(f) + 2.0);
    let logarithm = mul_add(s, polynomial(s * s, POWF_LOG2), f64::from(n));

    let exponent = at_most(at_least(f64::from(y) * logarithm, -200.0), 200.0);
    let rounded = exponent + ROUNDER;
    let r = exponent - (rounded - ROUNDER);
    let power = f64::from_bits(rounded.to_bits() << 52);
    mul_add(r * power, polynomial_in_pairs(r, POWF_EXP2), power) as f32
}

/// The special cases are those of C's `pow`.
#[inline(always)]
pub fn powf(x: f32, y: f32) -> f32 {
    let result = magnitude(x.abs(), y);
    // In these cases the exponent may have been 0 times infinity, or NaN.
    let one = (y == 0.0) | (x == 1.0) | ((x == -1.0) & y.is_infinite());
    let result = if one { 1.0 } else { result };

    let whole = trunc(y) == y;
    let odd = whole & (trunc(0.5 * y) != 0.5 * y);
    let result = if odd { result.copysign(x) } else { result };
    if (x < 0.0) & x.is_finite() & !whole { f32::NAN } else { result }
}

/// A constant `n` leaves only products, and one division if it is negative. The error is within
/// 2 ULP for `|n|` up to 2^29, and within `0.5 + |n| / 2^29` ULP beyond that.
#[inline(always)]
pub fn powi(x: f32, n: i32) -> f32 {
    match n {
        -1 => 1.0 / x,
        0 => 1.0,
        1 => x,
        2 => x * x,
        3 => x * x * x,
        4.. => double::powi(f64::from(x), n) as f32,
        _ => (1.0 / unsigned_power(f64::from(x), n.unsigned_abs())) as f32,
    }
}
