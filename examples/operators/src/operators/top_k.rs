use core::cmp::Ordering;

use dlferry::Number;

/// The `k` largest values along the last axis, the largest first, and their indices.
///
/// NaN counts as the largest, and of equal values the first comes first.
#[dlferry::op("(n) -> (k), (k) where k <= n", backward = top_k_backward)]
pub fn top_k<T: Number>(x: &[T], k: usize, values: &mut [T], indices: &mut [usize]) {
    // The indices are a heap, whose root is the worst of the best so far. The sorts of `core` would work
    // too, but they call themselves, for which a GPU sets much memory aside.
    for (index, place) in indices.iter_mut().enumerate() {
        *place = index;
    }
    for root in (0..k / 2).rev() {
        sink(x, indices, root);
    }
    for index in k..x.len() {
        if k > 0 && is_before(x, index, indices[0]) {
            indices[0] = index;
            sink(x, indices, 0);
        }
    }
    for last in (1..k).rev() {
        indices.swap(0, last);
        sink(x, &mut indices[..last], 0);
    }
    for (value, &index) in values.iter_mut().zip(&*indices) {
        *value = x[index];
    }
}

#[dlferry::backward]
fn top_k_backward<T: Number>(indices: &[usize], grad_values: &[T], grad_x: &mut [T]) {
    for (&index, &grad) in indices.iter().zip(grad_values) {
        grad_x[index] = grad;
    }
}

/// Moves an index down the heap, until it comes after both of its children.
fn sink<T: Number>(x: &[T], heap: &mut [usize], mut parent: usize) {
    loop {
        let mut worst = parent;
        for child in [2 * parent + 1, 2 * parent + 2] {
            if child < heap.len() && is_before(x, heap[worst], heap[child]) {
                worst = child;
            }
        }
        if worst == parent {
            return;
        }
        heap.swap(parent, worst);
        parent = worst;
    }
}

#[inline(always)]
fn is_before<T: Number>(x: &[T], a: usize, b: usize) -> bool {
    let by_value = x[b].partial_cmp(&x[a]).unwrap_or_else(|| x[b].is_nan().cmp(&x[a].is_nan()));
    by_value.then(a.cmp(&b)) == Ordering::Less
}
