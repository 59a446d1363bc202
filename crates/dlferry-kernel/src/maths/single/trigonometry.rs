//! The sine and cosine of `f32`.

use core::f64::consts::TAU;

use super::mul_add;
use crate::maths::coefficients::{COS, SIN, TURNS, TURNS_TAIL};
use crate::maths::double;
use crate::maths::steps::single::polynomial;

/// Writes an angle that is not negative as a number of quarter turns, of which only the low two
/// bits are kept, and a remainder within an eighth of a turn of 0.
///
/// The angle is multiplied by the turns in a radian, one part of that constant after another. The
/// whole turns are taken out inside each fused product, before anything is rounded.
#[inline(always)]
fn reduce(angle: f32) -> (u32, f32) {
    /// Floats near this one are a quarter apart, so adding it rounds to quarter turns.
    const ROUNDER: f64 = (3u64 << 49) as f64;
    /// 2^76. From here on an angle is a multiple of 2^53, so the first 53 binary places of the
    /// constant would only add whole turns. Leaving them out makes room for later places.
    const HUGE: f64 = (1u64 << 38) as f64 * (1u64 << 38) as f64;

    let x = f64::from(angle);
    let high = if x < HUGE { TURNS[0] } else { TURNS_TAIL[0] };
    let middle = if x < HUGE { TURNS[1] } else { TURNS_TAIL[1] };
    let low = if x < HUGE { TURNS[2] } else { TURNS_TAIL[2] };

    let turns = double::mul_add(x, high, -double::round_ties_even(x * high));
    let rounded = double::mul_add(x, middle, turns) + ROUNDER;
    let rest = double::mul_add(x, middle, turns - (rounded - ROUNDER));
    (rounded.to_bits() as u32, double::mul_add(rest, TAU, x * (low * TAU)) as f32)
}

#[inline(always)]
pub fn sin_cos(x: f32) -> (f32, f32) {
    let (quarters, r) = reduce(x.abs());
    let square = r * r;
    let sine = mul_add(r * square, polynomial(square, SIN), r);
    let cosine = mul_add(square, polynomial(square, COS), 1.0);

    // A quarter turn swaps the two and negates the new cosine. A half turn negates both.
    let odd = quarters & 1 == 1;
    let sin = if odd { cosine } else { sine };
    let cos = if odd { -sine } else { cosine };
    let half_turn = quarters << 30;
    // In scalar code, a product takes less time than moving a result to an integer register and
    // back.
    let sign = |bits| 1f32.copysign(f32::from_bits(bits));
    (sin * sign(half_turn ^ x.to_bits()), cos * sign(half_turn))
}

#[inline(always)]
pub fn sin(x: f32) -> f32 {
    sin_cos(x).0
}

#[inline(always)]
pub fn cos(x: f32) -> f32 {
    sin_cos(x).1
}
