//! The error function of `f32`.

use super::mul_add;
use crate::maths::coefficients::{ERF_FAR, ERF_NEAR};
use crate::maths::steps::single::{at_most, polynomial};

#[inline(always)]
pub fn erf(x: f32) -> f32 {
    // From 4 on, the result is exactly 1.
    let size = at_most(x.abs(), 4.0);
    let near = mul_add(size, polynomial(size * size, ERF_NEAR), size);

    // The fourth root of `1 - erf` falls gently enough for a short polynomial, so neither an
    // exponential nor a division is needed.
    let root = polynomial(size - 1.0, ERF_FAR);
    let square = root * root;
    let far = mul_add(-square, square, 1.0);

    (if size < 1.0 { near } else { far }).copysign(x)
}
