//! Operators that take optional scalars, enums and signed indices.

use dlferry::{Choice, Float, backward, op};

#[derive(Clone, Copy, Choice)]
enum Reduction {
    Sum = 7,
    Mean,
    SumOfSquares,
}

/// Reduces a row whose values are clipped to `most`, if that is given.
#[op("(n) -> ()", backward = reduce_backward)]
fn reduce<T: Float>(
    x: &[T],
    most: Option<f64>,
    #[default(Reduction::Mean)] how: Reduction,
    y: &mut T,
) {
    let clipped = x.iter().map(|&x| most.map_or(x, |most| x.min(T::from_f64(most))));
    *y = match how {
        Reduction::Sum => clipped.sum(),
        Reduction::Mean => clipped.sum::<T>() / T::from_f64(x.len() as f64),
        Reduction::SumOfSquares => clipped.map(|x| x * x).sum(),
    };
}

#[backward]
fn reduce_backward<T: Float>(
    how: Reduction,
    most: Option<f64>,
    x: &[T],
    grad_y: T,
    grad_x: &mut [T],
) {
    for (grad_x, &value) in grad_x.iter_mut().zip(x) {
        *grad_x = match how {
            _ if most.is_some_and(|most| value > T::from_f64(most)) => T::ZERO,
            Reduction::Sum => grad_y,
            Reduction::Mean => grad_y / T::from_f64(x.len() as f64),
            Reduction::SumOfSquares => grad_y * (value + value),
        };
    }
}

/// Which of its scalars it was given: each one's number, or -1.
#[op("() -> (3)", not_differentiable)]
fn given(
    _x: &f32,
    count: Option<u32>,
    flag: Option<bool>,
    how: Option<Reduction>,
    y: &mut [i32; 3],
) {
    *y = [count.map(|it| it as i32), flag.map(i32::from), how.map(|it| it as i32)]
        .map(|it| it.unwrap_or(-1));
}

/// The element at an index that may count from the end, and that index plus `shift`.
#[op("(n), () -> (), ()", backward = wrap_backward)]
fn wrap<T: Float>(x: &[T], index: &isize, #[default(0)] shift: isize, y: &mut T, next: &mut isize) {
    *y = x[index.rem_euclid(x.len() as isize) as usize];
    *next = index + shift;
}

#[backward]
fn wrap_backward<T: Float>(index: &isize, grad_y: T, grad_x: &mut [T]) {
    grad_x[index.rem_euclid(grad_x.len() as isize) as usize] = grad_y;
}

#[cfg(not(dlferry_gpu))]
pub fn add_to(module: &pyo3::Bound<'_, pyo3::types::PyModule>) -> pyo3::PyResult<()> {
    use dlferry::python::add_operator;

    add_operator::<given>(module)?;
    add_operator::<reduce>(module)?;
    add_operator::<wrap>(module)
}
