use core::cmp::Ordering;

use dlferry::{Number, Scratch};

/// The `k` largest values along the last axis, the largest first, and their indices.
///
/// NaN counts as the largest, and of equal values the first comes first.
#[dlferry::op("(n) -> (k), (k) where k <= n", scratch = "(n)", backward = top_k_backward)]
pub fn top_k<T: Number>(
    x: &[T],
    k: usize,
    values: &mut [T],
    indices: &mut [usize],
    order: Scratch<usize>,
) {
    let before = |a: &usize, b: &usize| descending(x[*a], x[*b]).then(a.cmp(b));
    for (index, place) in order.iter_mut().enumerate() {
        *place = index;
    }
    if k < x.len() {
        order.select_nth_unstable_by(k, before);
    }
    order[..k].sort_unstable_by(before);
    indices.copy_from_slice(&order[..k]);
    for (value, &index) in values.iter_mut().zip(&order[..k]) {
        *value = x[index];
    }
}

#[dlferry::backward]
fn top_k_backward<T: Number>(indices: &[usize], grad_values: &[T], grad_x: &mut [T]) {
    for (&index, &grad) in indices.iter().zip(grad_values) {
        grad_x[index] = grad;
    }
}

#[inline(always)]
fn descending<T: Number>(a: T, b: T) -> Ordering {
    b.partial_cmp(&a).unwrap_or_else(|| b.is_nan().cmp(&a.is_nan()))
}
