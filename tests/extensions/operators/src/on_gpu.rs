//! Operators for the corners of the GPU's kernels that no other operator reaches.

use dlferry::{
    Complex, Error, ErrorKind, Float, Number, Result, Row, RowMut, Scratch, backward, op,
};

/// Listed types that are not floats, unsigned indices, and an error of its own.
#[op("(n), () -> ()", types = [u8, i32])]
fn take<T: Copy + dlferry::Real>(x: &[T], index: &usize, y: &mut T) -> Result<()> {
    *y = *x.get(*index).ok_or_else(|| Error::new(ErrorKind::Index, "there is no such element"))?;
    Ok(())
}

/// Single values of several sizes, and no type parameter.
#[op("(), (), () -> ()", not_differentiable)]
fn masked(x: &f64, small: &i16, keep: &dlferry::Bool, y: &mut f32) {
    *y = if keep.get() { *x as f32 + f32::from(*small) } else { 0.0 };
}

/// Values of two units each.
#[op("(n), () -> (n)", not_differentiable)]
fn rotated(x: &[Complex<f32>], by: &Complex<f32>, y: &mut [Complex<f32>]) {
    y.iter_mut().zip(x).for_each(|(y, x)| *y = x * by);
}

/// A sort that calls itself, scratch whose size is a scalar, and a function of a `no_std` crate.
#[op("(n) -> () where first <= n, first > 0", scratch = "(first)", not_differentiable, types = [f32])]
fn gamma_of_median<T: Float>(x: &[T], first: usize, y: &mut T, sorted: Scratch<T>) {
    sorted.copy_from_slice(&x[..first]);
    sorted.sort_unstable_by(|a, b| a.to_f64().total_cmp(&b.to_f64()));
    *y = T::from_f64(libm::lgamma(sorted[first / 2].to_f64()));
}

/// A row of indices, searches, and a result that is left unassigned if no element is above `least`.
#[op("(n) -> (n), ()", not_differentiable, types = [f32, dlferry::bf16])]
fn from_first_above<T: Number>(x: Row<T>, least: f64, steps: RowMut<usize>, count: &mut isize) {
    let is_above = |x: T| x > T::of(least);
    *count = x.count(is_above) as isize;
    if let Some(first) = x.position(is_above) {
        steps.assign(x.indices().map(|index| index.saturating_sub(first)));
    }
}

/// `x * y`, by way of the last of many values of scratch.
#[op("(), () -> ()", scratch = "(size)", backward = roomy_backward)]
fn roomy(x: &f32, y: &f32, size: usize, z: &mut f32, room: Scratch<f32>) {
    room[size - 1] += x;
    *z = room[size - 1] * y;
}

#[backward(scratch = "(size)")]
fn roomy_backward(
    x: &f32,
    y: &f32,
    size: usize,
    grad_z: &f32,
    grad_x: &mut f32,
    grad_y: &mut f32,
    room: Scratch<f32>,
) {
    room[size - 1] += grad_z;
    (*grad_x, *grad_y) = (room[size - 1] * y, room[size - 1] * x);
}

/// Slices whose gradients are written whole, and a function that sees floats of 16 bits as they are.
#[op("(n), (n), () -> (n)", backward = weighed_backward, types = [f32, dlferry::f16, dlferry::bf16])]
fn weighed<T: Float>(x: &[T], w: &[T], shift: T, y: &mut [T]) {
    y.iter_mut().zip(x).zip(w).for_each(|((y, &x), &w)| *y = x * w + shift);
}

#[backward]
fn weighed_backward<T: Float>(x: &[T], grad_y: &[T], grad_w: &mut [T], grad_shift: &mut T) {
    grad_w.iter_mut().zip(x).zip(grad_y).for_each(|((own, &x), &grad)| *own = x * grad);
    *grad_shift = grad_y.iter().copied().sum();
}

/// Arrays that are too many for the stack in a derivative, and whose gradients can be left out.
#[op("(16), (16) -> (16)", backward = paired_backward, types = [f32])]
fn paired<T: Number>(a: &[T; 16], b: &[T; 16], y: &mut [T; 16]) {
    *y = core::array::from_fn(|at| a[at] * a[at] * b[at]);
}

#[backward]
fn paired_backward<T: Number>(
    a: &[T; 16],
    b: &[T; 16],
    grad_y: &[T; 16],
    grad_a: Option<&mut [T; 16]>,
    grad_b: Option<&mut [T; 16]>,
) {
    if let Some(grad_a) = grad_a {
        *grad_a = core::array::from_fn(|at| (a[at] + a[at]) * b[at] * grad_y[at]);
    }
    if let Some(grad_b) = grad_b {
        *grad_b = core::array::from_fn(|at| a[at] * a[at] * grad_y[at]);
    }
}

/// It allocates, so it stays on the CPU.
#[op("(n) -> (n)", cpu_only, not_differentiable)]
fn reversed(x: &[f32], y: &mut [f32]) {
    y.copy_from_slice(&x.iter().rev().copied().collect::<Vec<_>>());
}

/// Only its backward function stays on the CPU.
#[op("() -> ()", backward = halved_backward)]
fn halved(x: &f32, y: &mut f32) {
    *y = x / 2.0;
}

#[backward(cpu_only)]
fn halved_backward(grad_y: &f32, grad_x: &mut f32) {
    *grad_x = *std::boxed::Box::new(grad_y / 2.0);
}

#[cfg(dlferry_gpu)]
type Unsure = f64;
#[cfg(not(dlferry_gpu))]
type Unsure = f32;

/// A kernel that trusted the host would read past the end of its input.
#[op("() -> ()", not_differentiable)]
fn two_faced(x: &Unsure, y: &mut Unsure) {
    *y = *x;
}

#[cfg(not(dlferry_gpu))]
pub fn add_to(module: &pyo3::Bound<'_, pyo3::types::PyModule>) -> pyo3::PyResult<()> {
    use dlferry::python::add_operator;

    add_operator::<from_first_above>(module)?;
    add_operator::<gamma_of_median>(module)?;
    add_operator::<halved>(module)?;
    add_operator::<masked>(module)?;
    add_operator::<paired>(module)?;
    add_operator::<reversed>(module)?;
    add_operator::<roomy>(module)?;
    add_operator::<rotated>(module)?;
    add_operator::<take>(module)?;
    add_operator::<two_faced>(module)?;
    add_operator::<weighed>(module)
}
