use core::f64::consts::TAU;

use dlferry::Number;

/// Solves Kepler's equation, E - e sin(E) = m, for the eccentric anomaly E.
///
/// The result is NaN unless 0 <= e < 1.
#[dlferry::op("(), () -> ()", backward = kepler_backward)]
pub fn kepler<T: Number>(m: T, e: T, anomaly: &mut T) {
    let e = if e >= T::ZERO && e < T::ONE { e } else { T::NAN };
    let angle = without_whole_turns(m);
    let guess = first_guess(angle, e).constant();
    // Each of Newton's steps doubles the correct digits. They are written out, since a loop would
    // keep the calls from sharing a vector.
    let step = |x: T| x - ((T::ONE - e) * x + e * less_its_sine(x) - angle) / slope(x, e);
    let root = step(step(step(guess)));
    *anomaly = m + e * root.sin();
}

/// The implicit rule, which follows from differentiating both sides of the equation.
#[dlferry::backward]
fn kepler_backward<T: Number>(e: T, anomaly: T, grad_anomaly: T, grad_m: &mut T, grad_e: &mut T) {
    *grad_m = grad_anomaly / slope(anomaly, e);
    *grad_e = *grad_m * anomaly.sin();
}

/// The same direction, as an angle from about -π to π.
#[inline(always)]
fn without_whole_turns<T: Number>(angle: T) -> T {
    // What `T::TAU` lacks of 2π. The literal is what the `f64` lacks.
    let tail = T::of(TAU - T::TAU.constant_f64() + 2.449_293_598_294_706_4e-16);
    let turns = (angle * T::of(1.0 / TAU)).round_ties_even();
    // The clamp acts only where neighbouring floats are radians apart.
    turns.mul_add(-tail, turns.mul_add(-T::TAU, angle)).clamp(-T::TAU, T::TAU)
}

/// Mikkola's guess, which has about three correct digits. It solves a cubic for sin(E / 3).
#[inline(always)]
fn first_guess<T: Number>(m: T, e: T) -> T {
    let scale = (T::of(4.0) * e + T::of(0.5)).recip();
    let p = (T::ONE - e) * scale;
    let q = T::of(0.5) * m * scale;
    let square = (q.abs() + (q * q + p * p * p).sqrt()).powf(T::of(2.0 / 3.0));
    let root = (q + q) / (square + p + p * p / square);
    let sine = root - T::of(0.078) * root.powi(5) / (T::ONE + e);
    m + e * sine * (T::of(3.0) - T::of(4.0) * sine * sine)
}

/// x - sin(x). Near 0 the subtraction would cancel, so Taylor's series is used there.
#[inline(always)]
fn less_its_sine<T: Number>(x: T) -> T {
    let mut series = T::ZERO;
    for k in (1..10).rev() {
        series = (x - series) * (x * x * T::of(1.0 / f64::from(2 * k * (2 * k + 1))));
    }
    let difference = x - x.sin();
    if x.abs() < T::ONE { series } else { difference }
}

/// 1 - e cos(E), in a form that does not cancel when `e` is near 1.
#[inline(always)]
fn slope<T: Number>(anomaly: T, e: T) -> T {
    let sine = (T::of(0.5) * anomaly).sin();
    T::ONE - e + (e + e) * sine * sine
}
