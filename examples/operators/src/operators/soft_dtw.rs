//! Cell (i, j) of a table holds the cost of aligning `a[..i]` with `b[..j]`. It depends on three
//! neighbours, which lie on the two anti-diagonals before its own. The table is therefore stored and
//! filled by anti-diagonals, whose cells are independent and can share a vector.

use core::mem;
use core::ops::Range;

use dlferry::{Number, Scratch};

/// The soft minimum, over all alignments of `a` with `b`, of the sum of squared differences.
///
/// As `gamma` falls towards 0, this becomes dynamic time warping.
#[dlferry::op("(n), (m) -> ()", scratch = "(3, min(n, m) + 1)", backward = soft_dtw_backward)]
pub fn soft_dtw<T: Number>(
    a: &[T],
    b: &[T],
    #[default(1.0)] gamma: f64,
    cost: &mut T,
    costs: Scratch<T>,
) {
    assert!(gamma > 0.0, "gamma must be positive");
    let (a, b) = if a.len() <= b.len() { (a, b) } else { (b, a) };
    *cost = *Table::of_costs(a, b, T::of(gamma), costs, 3).cell(a.len(), b.len());
}

/// Goes back through the table. Each cell shares its gradient among its three neighbours, by their
/// weights in the soft minimum.
#[dlferry::backward(scratch = "(n + m + 1, min(n, m) + 1), (3, min(n, m) + 1)")]
fn soft_dtw_backward<T: Number>(
    a: &[T],
    b: &[T],
    gamma: f64,
    grad_cost: T,
    grad_a: &mut [T],
    grad_b: &mut [T],
    costs: Scratch<T>,
    grads: Scratch<T>,
) {
    let (a, b, grad_a, grad_b) =
        if a.len() <= b.len() { (a, b, grad_a, grad_b) } else { (b, a, grad_b, grad_a) };
    let gamma = T::of(gamma);
    let last = a.len() + b.len();
    let mut costs = Table::of_costs(a, b, gamma, costs, last + 1);
    let mut grads = Table { cells: grads, width: a.len() + 1, kept: 3 };
    *grads.cell(a.len(), b.len()) = grad_cost;
    for diagonal in (2..last + 1).rev() {
        let (rows, columns) = crossed(diagonal, a.len(), b.len());
        let [corners, sides, _] = costs.around(diagonal, &rows);
        let [grad_corners, grad_sides, grad_own] = grads.around(diagonal, &rows);

        let pairs = a[rows.clone()].iter().zip(b[columns.clone()].iter().rev());
        let grad_pairs = grad_a[rows].iter_mut().zip(grad_b[columns].iter_mut().rev());
        for (((&a, &b), (grad_a, grad_b)), &grad) in pairs.zip(grad_pairs).zip(&*grad_own) {
            *grad_a += (grad + grad) * (a - b);
            *grad_b -= (grad + grad) * (a - b);
        }

        // Two cells add to each side, which one vectorised loop cannot do. So the second share
        // waits in the cell's own place, and taking it out clears that place for reuse.
        for at in 0..grad_own.len() {
            let (_, [corner, above, left]) = weigh(corners[at], sides[at], sides[at + 1], gamma);
            let unit = grad_own[at] / (corner + above + left);
            grad_corners[at] += unit * corner;
            grad_sides[at] += unit * above;
            grad_own[at] = unit * left;
        }
        for (grad_left, share) in grad_sides[1..].iter_mut().zip(grad_own) {
            *grad_left += mem::take(share);
        }
    }
}

/// The least of three costs, and the weight of each in their soft minimum. The least weighs 1.
#[inline(always)]
fn weigh<T: Number>(a: T, b: T, c: T, gamma: T) -> (T, [T; 3]) {
    let least = a.min(b).min(c).constant();
    let scale = gamma.recip();
    (least, [((least - a) * scale).exp(), ((least - b) * scale).exp(), ((least - c) * scale).exp()])
}

/// The indices of `a` and of `b` that an anti-diagonal pairs. Those of `b` are paired in reverse.
#[inline(always)]
fn crossed(diagonal: usize, n: usize, m: usize) -> (Range<usize>, Range<usize>) {
    let end = diagonal - 1;
    (end.saturating_sub(m)..end.min(n), end.saturating_sub(n)..end.min(m))
}

/// The last few anti-diagonals of a table, each with a place for every `i`.
struct Table<'a, T> {
    cells: &'a mut [T],
    width: usize,
    kept: usize,
}

impl<'a, T: Number> Table<'a, T> {
    #[inline(always)]
    fn of_costs(a: &[T], b: &[T], gamma: T, cells: &'a mut [T], kept: usize) -> Self {
        cells.fill(T::INFINITY);
        let mut table = Self { cells, width: a.len() + 1, kept };
        *table.cell(0, 0) = T::ZERO;
        for diagonal in 2..a.len() + b.len() + 1 {
            *table.cell(0, diagonal) = T::INFINITY;
            let (rows, columns) = crossed(diagonal, a.len(), b.len());
            let [corners, sides, own] = table.around(diagonal, &rows);
            let pairs = a[rows].iter().zip(b[columns].iter().rev());
            let neighbours = corners.iter().zip(sides.iter().zip(&sides[1..]));
            for ((cost, (&a, &b)), (&corner, (&above, &left))) in
                own.iter_mut().zip(pairs).zip(neighbours)
            {
                let (least, [corner, above, left]) = weigh(corner, above, left, gamma);
                *cost = (a - b) * (a - b) + least - gamma * (corner + above + left).ln();
            }
        }
        table
    }

    #[inline(always)]
    fn cell(&mut self, i: usize, j: usize) -> &mut T {
        &mut self.cells[(i + j) % self.kept * self.width + i]
    }

    /// The neighbours at the corners of an anti-diagonal's cells, those at their sides, and the cells
    /// themselves. There is one more side than there are cells.
    #[inline(always)]
    fn around(&mut self, diagonal: usize, rows: &Range<usize>) -> [&mut [T]; 3] {
        let start = |back: usize| (diagonal - back) % self.kept * self.width + rows.start;
        let [corners, sides, own] = [start(2), start(1), start(0) + 1];
        let len = rows.len();
        let parts = [corners..corners + len, sides..sides + len + 1, own..own + len];
        self.cells.get_disjoint_mut(parts).expect("three anti-diagonals are kept")
    }
}
