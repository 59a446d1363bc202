//! Soft time warping by plain loops, whose gradient comes from the tape.

use dlferry::{Number, Scratch};

/// The soft minimum, over all alignments of `a` with `b`, of the sum of squared differences.
#[dlferry::op("(n), (m) -> ()", scratch = "(m + 1)", backward = auto)]
pub fn soft_dtw<T: Number>(
    a: &[T],
    b: &[T],
    #[default(1.0)] gamma: f64,
    cost: &mut T,
    row: Scratch<T>,
) {
    let gamma = T::of(gamma);
    let scale = gamma.recip();
    row[1..].fill(T::INFINITY);
    for &a in a {
        let mut corner = row[0];
        let mut left = T::INFINITY;
        row[0] = left;
        for (cell, &b) in row[1..].iter_mut().zip(b) {
            let above = *cell;
            let least = corner.constant().min(above.constant()).min(left.constant());
            let weight = |cost: T| ((least - cost) * scale).exp();
            let total = weight(corner) + weight(above) + weight(left);
            left = (a - b).powi(2) + least - gamma * total.ln();
            *cell = left;
            corner = above;
        }
    }
    *cost = row[b.len()];
}
