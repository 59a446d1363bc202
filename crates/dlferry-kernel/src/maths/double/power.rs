//! The powers of `f64`.

use super::exponential::exp_of_sum;
use super::mul_add;
use crate::maths::steps::double::polynomial;

#[inline]
pub fn powf(x: f64, y: f64) -> f64 {
    // `libm` 0.2.16 is off by hundreds of ULP when the exponent is over 2^31. The result is then 0
    // or infinite unless the base is so near to 1 that four terms give its logarithm.
    let f = x.abs() - 1.0;
    if (2e9..1e19).contains(&y.abs()) && f.abs() < 1e-6 {
        let curve = y * f * f * polynomial(f, [-0.5, 1.0 / 3.0, -0.25]);
        let high = mul_add(y, f, curve);
        let low = mul_add(y, f, -high) + curve;
        return libm::pow(x.signum(), y) * exp_of_sum(high, low);
    }
    libm::pow(x, y)
}

/// Raises `x` to the power `n` by repeated squaring. The loop is unrolled for a constant `n`.
#[inline(always)]
pub fn unsigned_power(mut x: f64, mut n: u32) -> f64 {
    let mut product = if n & 1 == 1 { x } else { 1.0 };
    while n > 1 {
        n >>= 1;
        x *= x;
        if n & 1 == 1 {
            product *= x;
        }
    }
    product
}

/// A constant `n` leaves only products, and one division if it is negative. The error is within
/// `|n|` ULP.
#[inline(always)]
pub fn powi(x: f64, n: i32) -> f64 {
    const LARGE: f64 = (1u64 << 60) as f64;
    let count = n.unsigned_abs();
    match n {
        0.. => unsigned_power(x, count),
        -1 => 1.0 / x,
        _ => {
            // The power overflows when its reciprocal is subnormal, so both sides of the fraction
            // are scaled. Taking the reciprocal first would double the error.
            let scale = if x.abs() > 1.0 { 1.0 / LARGE } else { LARGE };
            let root = unsigned_power(x, count / 2);
            scale / (scale * root * root * unsigned_power(x, count % 2))
        }
    }
}
