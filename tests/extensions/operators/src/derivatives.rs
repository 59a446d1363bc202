//! Operators over `Number`, for the corners of each way to a derivative.

use dlferry::{Accumulator, Bool, Number, Row, RowMut, Scratch, View2, ViewMut2};

/// Two results from two values.
#[dlferry::op("(), () -> (), ()", backward = auto, cpu_only)]
fn polar<T: Number>(x: T, y: T, radius: &mut T, angle: &mut T) {
    *radius = x.hypot(y);
    *angle = y.atan2(x);
}

/// Small arrays, and a result that has no derivative.
#[dlferry::op("(3), (3) -> (3), ()", backward = auto, types = [f32, f64])]
fn cross<T: Number>(a: [T; 3], b: &[T; 3], c: &mut [T; 3], is_up: &mut Bool) {
    *c = [0, 1, 2].map(|i| a[(i + 1) % 3] * b[(i + 2) % 3] - a[(i + 2) % 3] * b[(i + 1) % 3]);
    *is_up = (c[2] > T::ZERO).into();
}

/// `y = tanh(x * scale) * w / (1 + sum(x^2 where keep))`, and that sum. `w` and `keep` are optional.
#[dlferry::op("(n), (), (n), (n) -> (n), ()", backward = auto, types = [f64])]
fn gated<T: Number>(
    x: Row<T>,
    scale: T,
    w: Option<Row<T>>,
    keep: Option<Row<Bool>>,
    y: RowMut<T>,
    energy: &mut T,
) {
    *energy = match keep {
        Some(keep) => x.zip(keep).map(|(x, keep)| if keep.get() { x * x } else { T::ZERO }).sum(),
        None => (x * x).sum(),
    };
    let shrunk = x.map(|x| (x * scale).tanh()) / (T::ONE + *energy);
    match w {
        Some(w) => y.assign(shrunk * w),
        None => y.assign(shrunk),
    }
}

/// Rows of two lengths: `y = a * max(b) + mean(b)`, or zeros if `b` is empty.
#[dlferry::op("(n), (m) -> (n)", backward = auto, types = [f64])]
fn rescaled<T: Number>(a: Row<T>, b: Row<T>, y: RowMut<T>) {
    if !b.is_empty() {
        y.assign(a * b.max() + b.mean());
    }
}

/// `y = sin(matrix @ v)[:, None] * matrix`, through views and scratch, and so on a tape.
#[dlferry::op("(n, m), (m) -> (n, m)", scratch = "(n)", backward = auto, types = [f32, f64])]
fn swirled<T: Number>(matrix: View2<'_, T>, v: &[T], mut y: ViewMut2<'_, T>, sums: Scratch<T>) {
    for (sum, row) in sums.iter_mut().zip(matrix.rows()) {
        *sum = row.iter().zip(v).map(|(&a, &b)| a * b).sum();
    }
    let [height, width] = matrix.shape();
    for (i, j) in (0..height).flat_map(|i| (0..width).map(move |j| (i, j))) {
        y[[i, j]] = sums[i].sin() * matrix[[i, j]];
    }
}

/// A row beside a slice, which puts the row on a tape too: `y = x * sum(x) * prod(factors)`.
#[dlferry::op("(n), (m) -> (n)", backward = auto, types = [f64])]
fn mixed<T: Number>(x: Row<T>, factors: &[T], y: RowMut<T>) {
    y.assign(x * (x.sum() * factors.iter().copied().product()));
}

/// The cube root of a number from 0 to 8. Bisection has no derivative of its own, so every derivative
/// must come from the backward function, which reads the result.
#[dlferry::op("() -> ()", backward = bisected_backward)]
fn bisected<T: Number>(x: T, y: &mut T) {
    let mut step = T::ONE;
    for _ in 0..60 {
        if (*y + step).powi(3) <= x {
            *y += step;
        }
        step *= T::of(0.5);
    }
}

#[dlferry::backward]
fn bisected_backward<T: Number>(y: T, grad_y: T, grad_x: &mut T) {
    if grad_y != T::ZERO {
        *grad_x = grad_y / (T::of(3.0) * y * y);
    }
}

/// `y = x / |x|`, and `1 / |x|` as a statistic whose gradient the backward function does not take.
#[dlferry::op("(n) -> (n), ()", backward = direction_backward)]
fn direction<T: Number>(x: Row<T>, y: RowMut<T>, scale: &mut T::Wide) {
    let own = (x * x).sum().rsqrt();
    y.assign(x * own);
    *scale = own.widen();
}

#[dlferry::backward]
fn direction_backward<T: Number>(x: Row<T>, scale: T::Wide, grad_y: Row<T>, grad_x: RowMut<T>) {
    let scale = T::narrow(scale);
    grad_x.assign((grad_y - x * ((grad_y * x).sum() * scale * scale)) * scale);
}

/// `table[index] ^ 2`, whose gradient accumulates.
#[dlferry::op("(n), () -> ()", backward = squared_entry_backward, types = [f32, f64])]
fn squared_entry<T: Number>(table: &[T], index: &usize, y: &mut T) {
    *y = table[*index] * table[*index];
}

#[dlferry::backward]
fn squared_entry_backward<T: Number>(
    table: &[T],
    index: &usize,
    grad_y: T,
    grad_table: Accumulator<T>,
) {
    grad_table.add(*index, T::of(2.0) * table[*index] * grad_y);
}

/// The product of eleven values. Its second derivatives would have too many tensors.
#[dlferry::op("(), (), (), (), (), (), (), (), (), (), () -> ()", backward = auto, types = [f64], cpu_only)]
fn eleven<T: Number>(a: T, b: T, c: T, d: T, e: T, f: T, g: T, h: T, i: T, j: T, k: T, y: &mut T) {
    *y = a * b * c * d * e * f * g * h * i * j * k;
}

/// `y` is `sum(x)` for 1 round. Each further round is a reduction that depends on the last.
#[dlferry::op("(n) -> ()", backward = auto, types = [f64])]
fn repeated<T: Number>(x: Row<T>, rounds: usize, y: &mut T) {
    for _ in 0..rounds {
        let last = *y;
        *y = x.map(|x| x * last.cos()).sum();
    }
}

#[cfg(not(dlferry_gpu))]
pub fn add_to(module: &pyo3::Bound<'_, pyo3::types::PyModule>) -> pyo3::PyResult<()> {
    use dlferry::python::add_operator;

    add_operator::<bisected>(module)?;
    add_operator::<cross>(module)?;
    add_operator::<direction>(module)?;
    add_operator::<eleven>(module)?;
    add_operator::<gated>(module)?;
    add_operator::<mixed>(module)?;
    add_operator::<polar>(module)?;
    add_operator::<repeated>(module)?;
    add_operator::<rescaled>(module)?;
    add_operator::<squared_entry>(module)?;
    add_operator::<swirled>(module)
}
