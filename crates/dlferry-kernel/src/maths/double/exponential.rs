//! The exponentials of `f64`, and the functions that are ratios of them.
//!
//! Each writes its argument as `n ln 2 + r` with a whole `n`, takes `e^r` from a polynomial, and
//! builds `2^n` from bits.

use core::f64::consts::{LN_2, LOG2_E};

use super::mul_add;
use crate::maths::coefficients::DOUBLE_EXP;
use crate::maths::steps::double::{at_least, at_most, polynomial_in_pairs};

/// Floats near this one are 1 apart. Adding it rounds a number to a whole one, and leaves that in
/// the low bits of the sum. A cast would do the same, but it saturates and is not vectorised.
const ROUNDER: f64 = (3u64 << 51) as f64;

/// What `LN_2` lacks of the true logarithm.
const LN_2_LOW: f64 = 2.3190468138462996e-17;

/// The bias of an exponent field.
const BIAS: f64 = 1023.0;

/// `e^x`, as `2^n (1 + linear + curve)`.
struct Parts {
    /// The bits of `ROUNDER + bias + n`.
    rounded: u64,
    /// The high part of `r`, which is exact.
    linear: f64,
    curve: f64,
}

impl Parts {
    #[inline(always)]
    fn new(x: f64, bias: f64) -> Self {
        // Adding -0 changes nothing, so the compiler leaves it out.
        Self::of_sum(x, -0.0, bias)
    }

    #[inline(always)]
    fn of_sum(x: f64, tail: f64, bias: f64) -> Self {
        let rounded = mul_add(x, LOG2_E, ROUNDER + bias);
        let n = rounded - (ROUNDER + bias);
        let linear = mul_add(n, -LN_2, x);
        let low = n * -LN_2_LOW + tail;
        let r = linear + low;
        let curve = mul_add(r * r, polynomial_in_pairs(r, DOUBLE_EXP), low);
        Self { rounded: rounded.to_bits(), linear, curve }
    }

    /// Returns the power of two whose exponent field is `bias + n`, or 0 if that sum is 0.
    #[inline(always)]
    fn power(&self) -> f64 {
        f64::from_bits(self.rounded << 52)
    }

    /// Returns `e^r - 1`.
    #[inline(always)]
    fn excess(&self) -> f64 {
        self.linear + self.curve
    }
}

#[inline(always)]
pub fn exp(x: f64) -> f64 {
    exp_of_sum(x, -0.0)
}

/// Returns `e^(x + tail)`, where `tail` is what the rounding of `x` lost.
#[inline(always)]
pub(super) fn exp_of_sum(x: f64, tail: f64) -> f64 {
    // `2^n` need not be a normal float, so it is applied as two factors. At the lower limit both
    // are 0, so a masked logit gives 0 without the underflow on which Intel's processors stall.
    let parts = Parts::of_sum(at_most(at_least(x, -1418.0), 710.0), tail, 2.0 * BIAS);
    let first = (parts.rounded << 51) & (0x7ff << 52);
    let second = (parts.rounded << 52).wrapping_sub(first);
    let first = f64::from_bits(first);
    mul_add(parts.excess(), first, first) * f64::from_bits(second)
}

#[inline(always)]
pub fn exp_m1(x: f64) -> f64 {
    // The work is on half of the result, because `2^n` can overflow when the result does not.
    let parts = Parts::new(at_most(at_least(x, -40.0), 710.0), BIAS - 1.0);
    let half = parts.power();
    let result = 2.0 * mul_add(half, parts.excess(), half - 0.5);
    // Halving would lose the last bit of a tiny number, and the sum would lose the sign of 0.
    if x.abs() < 1e-300 { x } else { result }
}

/// Computes `2^n / (2^n + e^-r)`, which cancels nowhere.
#[inline(always)]
pub fn sigmoid(x: f64) -> f64 {
    // Both sides of the fraction are multiplied by `ONE`, so that `2^n` stays normal even when the
    // result is subnormal. At the lower limit `power` is 0, so nothing underflows.
    const ONE: f64 = (1u64 << 60) as f64;
    let parts = Parts::new(-at_most(at_least(x, -750.5), 40.0), 0.0);
    // These are the parts of `e^-x`, so they hold `-n`.
    let power = f64::from_bits(ONE.to_bits().wrapping_sub(parts.rounded << 52));
    // The largest term is added last, so that only one rounding matters.
    power / (at_least(power, ONE) + mul_add(parts.excess(), ONE, at_most(power, ONE)))
}

/// Computes `(e^2x - 1) / (e^2x + 1)`.
#[inline(always)]
pub fn tanh(x: f64) -> f64 {
    let parts = Parts::new(2.0 * at_most(x.abs(), 20.0), BIAS);
    let power = parts.power();
    let above = mul_add(power, parts.curve, mul_add(power, parts.linear, power - 1.0));
    let below = above + 2.0;
    // A first-order correction takes out the error of rounding the denominator.
    let lost = at_most(above, 2.0) - (below - at_least(above, 2.0));
    let ratio = above / below;
    mul_add(-ratio * lost, mul_add(ratio, -0.5, 0.5), ratio).copysign(x)
}
