//! Operators that between them use every part of `#[op]`, and some that misbehave.

#![deny(unsafe_code)]

mod cuda;
mod derivatives;
mod on_gpu;
mod parameters;
mod programs;
mod rebuilt;

use dlferry::prelude::*;
use dlferry::python::add_operator;
use dlferry::{Error, ErrorKind, Float, Result, Zip, backward, op};
use pyo3::prelude::*;

/// Has the name of an example's operator, and another value.
#[op("(), () -> ()", backward = axpy_backward)]
fn axpy<T: Float>(a: f64, x: T, y: T, z: &mut T) {
    *z = T::from_f64(a) * x - y;
}

#[backward]
fn axpy_backward<T: Float>(grad_y: &mut T, grad_x: &mut T, grad_z: T, a: f64) {
    (*grad_x, *grad_y) = (T::from_f64(a) * grad_z, -grad_z);
}

/// Views, an optional tensor, and defaults of each kind.
#[op("(k), (m, k), (m) -> (m)", backward = linear_backward)]
fn linear<T: Float>(
    x: &[T],
    w: View2<'_, T>,
    bias: Option<&[T]>,
    #[default(1)] times: i32,
    #[default(false)] negate: bool,
    y: &mut [T],
) {
    let factor = T::from_f64(f64::from(if negate { -times } else { times }));
    for (i, y) in y.iter_mut().enumerate() {
        let dot: T = x.iter().enumerate().map(|(j, &x)| x * w[[i, j]]).sum();
        *y = factor * dot + bias.map_or(T::ZERO, |bias| bias[i]);
    }
}

#[backward]
fn linear_backward<T: Float>(
    x: &[T],
    w: View2<'_, T>,
    negate: bool,
    times: i32,
    grad_y: &[T],
    grad_x: &mut [T],
    mut grad_w: Option<ViewMut2<'_, T>>,
    grad_bias: Option<&mut [T]>,
) {
    let factor = T::from_f64(f64::from(if negate { -times } else { times }));
    for (i, &grad) in grad_y.iter().enumerate() {
        for (j, &x) in x.iter().enumerate() {
            grad_x[j] += factor * grad * w[[i, j]];
            if let Some(grad_w) = &mut grad_w {
                grad_w[[i, j]] = factor * grad * x;
            }
        }
    }
    if let Some(grad_bias) = grad_bias {
        grad_bias.copy_from_slice(grad_y);
    }
}

/// A computed length, and a backward function that leaves out the gradient of `taps`.
#[op("(n), (k) -> (n - k + 1)", backward = correlate_backward)]
fn correlate<T: Float>(x: &[T], taps: &[T], y: &mut [T]) {
    for (start, y) in y.iter_mut().enumerate() {
        *y = taps.iter().zip(&x[start..]).map(|(&tap, &x)| tap * x).sum();
    }
}

#[backward]
fn correlate_backward<T: Float>(taps: &[T], grad_y: &[T], grad_x: &mut [T]) {
    for (start, &grad) in grad_y.iter().enumerate() {
        taps.iter().zip(&mut grad_x[start..]).for_each(|(&tap, sum)| *sum += tap * grad);
    }
}

/// Two results with gradients.
#[op("() -> (), ()", backward = sin_cos_backward)]
fn sin_cos<T: Float>(x: T, sin: &mut T, cos: &mut T) {
    (*sin, *cos) = (x.sin(), x.cos());
}

#[backward]
fn sin_cos_backward<T: Float>(sin: T, cos: T, grad_sin: T, grad_cos: T, grad_x: &mut T) {
    *grad_x = grad_sin * cos - grad_cos * sin;
}

/// A result that stays wide, and is only there for the backward function.
#[op("(n) -> (n), ()", backward = normalize_backward)]
fn normalize<T: Float>(x: &[T], y: &mut [T], total: &mut T::Wide) {
    let sum: T = x.iter().copied().sum();
    y.iter_mut().zip(x).for_each(|(y, &x)| *y = x / sum);
    *total = sum.widen();
}

#[backward]
fn normalize_backward<T: Float>(y: &[T], total: T::Wide, grad_y: &[T], grad_x: &mut [T]) {
    let mean: T = grad_y.iter().zip(y).map(|(&grad, &y)| grad * y).sum();
    grad_x.iter_mut().zip(grad_y).for_each(|(x, &grad)| *x = (grad - mean) / T::narrow(total));
}

/// log(sum(exp(x))). Its backward function magnifies any rounding of the result, as a CTC loss's does.
#[op("(n) -> ()", backward = log_sum_exp_backward)]
fn log_sum_exp<T: Float>(x: &[T], y: &mut T) -> Result<()> {
    let most = Zip::new(x)?.reduce(T::NEG_INFINITY, |x| x, Float::max);
    *y = most + Zip::new(x)?.reduce(T::ZERO, |x| (x - most).exp(), |a, b| a + b).ln();
    Ok(())
}

#[backward]
fn log_sum_exp_backward<T: Float>(x: &[T], y: T, grad_y: T, grad_x: &mut [T]) -> Result<()> {
    Zip::new((grad_x, x))?.for_each(|grad_x, x| *grad_x = grad_y * (x - y).exp());
    Ok(())
}

/// The bits of each kind of scalar, as the function gets it.
#[op("() -> (3, 2)", not_differentiable)]
fn scalar_bits(
    _x: &f32,
    #[default(5e-324)] real: f64,
    #[default(0)] whole: i64,
    #[default(false)] flag: bool,
    halves: &mut [[u32; 2]],
) {
    for (halves, bits) in halves.iter_mut().zip([real.to_bits(), whole as u64, flag.into()]) {
        *halves = [bits as u32, (bits >> 32) as u32];
    }
}

/// The last index of a row, plus `beyond`.
#[op("(n) -> ()", not_differentiable)]
fn last_index(x: &[u8], #[default(0)] beyond: usize, index: &mut usize) {
    *index = x.len() - 1 + beyond;
}

/// Indices as an input, a list of types, an error of its own, and no backward function.
#[op("(n), () -> ()", types = [f32, u8, i32])]
fn pick<T: Element>(x: &[T], index: &usize, y: &mut T) -> Result<()> {
    let missing = || Error::new(ErrorKind::Index, format_args!("there is no element {index}"));
    *y = *x.get(*index).ok_or_else(missing)?;
    Ok(())
}

/// Fixed types, and the other ways to compute a length.
#[op("(n, 3) -> (max(min(n / step, 4), 1) * 2), ()", not_differentiable)]
fn sample(pixels: &[[u8; 3]], step: usize, reds: &mut [f32], is_long: &mut Bool) {
    let chosen = pixels.iter().step_by(step).map(|pixel| f32::from(pixel[0]));
    reds.iter_mut().zip(chosen).for_each(|(red, chosen)| *red = chosen);
    *is_long = (pixels.len() > 4).into();
}

/// Panics at a negative value, forward or backward.
#[op("() -> ()", backward = touchy_backward)]
fn touchy(x: &f32, y: &mut f32) {
    assert!(*x >= 0.0, "{x} is negative");
    *y = *x;
}

#[backward]
fn touchy_backward(grad_y: &f32, grad_x: &mut f32) {
    touchy(grad_y, grad_x);
}

/// Writes only the first element.
#[op("(n) -> (n)")]
fn lazy<T: Float>(x: &[T], y: &mut [T]) {
    y[0] = x[0];
}

/// Sleeps for `x[0]` seconds, and gives a number that stands for the thread that it ran on.
#[op("(n) -> ()", not_differentiable)]
fn thread_number(x: &[f32], number: &mut u32) {
    std::thread::sleep(std::time::Duration::from_secs_f32(x[0]));
    let hasher = std::hash::BuildHasherDefault::<std::hash::DefaultHasher>::default();
    *number = std::hash::BuildHasher::hash_one(&hasher, std::thread::current().id()) as u32;
}

/// Sleeps for `x[0]` seconds, and says whether it ran on one of dlferry's own threads.
#[op("(n) -> ()", not_differentiable)]
fn witness(x: &[f32], is_helper: &mut Bool) {
    std::thread::sleep(std::time::Duration::from_secs_f32(x[0]));
    *is_helper = std::thread::current().name().is_some_and(|it| it.starts_with("dlferry")).into();
}

#[pyfunction]
fn set_num_threads(count: usize) {
    dlferry::set_num_threads(count);
}

#[pymodule(gil_used = false)]
fn dlferry_probe_operators(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(set_num_threads, module)?)?;
    cuda::add_to(module)?;
    derivatives::add_to(module)?;
    on_gpu::add_to(module)?;
    parameters::add_to(module)?;
    programs::add_to(module)?;
    rebuilt::add_to(module)?;
    add_operator::<axpy>(module)?;
    add_operator::<correlate>(module)?;
    add_operator::<last_index>(module)?;
    add_operator::<lazy>(module)?;
    add_operator::<linear>(module)?;
    add_operator::<log_sum_exp>(module)?;
    add_operator::<normalize>(module)?;
    add_operator::<pick>(module)?;
    add_operator::<sample>(module)?;
    add_operator::<scalar_bits>(module)?;
    add_operator::<sin_cos>(module)?;
    add_operator::<thread_number>(module)?;
    add_operator::<touchy>(module)?;
    add_operator::<witness>(module)
}
