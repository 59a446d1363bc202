use dlferry::{Accumulator, Number};

/// The table's value at the index `x`, interpolated linearly. `x` is clamped to the table.
#[dlferry::op("(n), () -> () where n >= 1", backward = lookup_backward)]
pub fn lookup<T: Number>(table: &[T], x: T, y: &mut T) {
    let Place { below, above, fraction, .. } = Place::of(x, table.len());
    *y = table[below] * (T::ONE - fraction) + table[above] * fraction;
}

/// A call adds to two elements of the table's gradient, and pays for no others.
#[dlferry::backward]
fn lookup_backward<T: Number>(
    table: &[T],
    x: T,
    grad_y: T,
    grad_table: Accumulator<T>,
    grad_x: &mut T,
) {
    let Place { below, above, fraction, is_clamped } = Place::of(x, table.len());
    grad_table.add(below, grad_y * (T::ONE - fraction));
    grad_table.add(above, grad_y * fraction);
    *grad_x = if is_clamped { T::ZERO } else { grad_y * (table[above] - table[below]) };
}

/// A point between two neighbours in a table.
struct Place<T> {
    below: usize,
    above: usize,
    fraction: T,
    is_clamped: bool,
}

impl<T: Number> Place<T> {
    #[inline(always)]
    fn of(x: T, len: usize) -> Self {
        let inside = x.clamp(T::ZERO, T::of((len - 1) as f64));
        let above = inside.to_index().saturating_add(1).min(len - 1);
        let below = above.saturating_sub(1);
        Self { below, above, fraction: inside - T::of(below as f64), is_clamped: inside != x }
    }
}
