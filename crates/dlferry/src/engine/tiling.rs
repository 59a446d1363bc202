//! Cuts the index space into equal boxes that make long runs on both sides.

use crate::engine::axes::{Axis, Offset};
use crate::layout::sort_axes;

/// Boxes of one shape that cover some axes. Those at the far edges overlap their neighbours,
/// so that one plan serves all the boxes.
pub struct Tiling<'a> {
    axes: &'a [Axis],
    /// The axes, cut to the lengths of one box. Some have length 1.
    pub tile: Vec<Axis>,
    /// The indices of the axes in the source's memory order.
    source_order: Vec<usize>,
}

impl<'a> Tiling<'a> {
    /// Boxes of about `target` items, and at most twice that, for simplified `axes` and items
    /// of `dst_size` bytes in the destination.
    pub fn new(axes: &'a [Axis], target: usize, dst_size: usize) -> Self {
        let dst_order: Vec<usize> = (0..axes.len()).collect();
        let mut source_order = dst_order.clone();
        sort_axes(&mut source_order, |&index| axes[index].source_key());
        let orders = [&dst_order, &source_order];

        // Doubles the shorter of the two runs until the box is full. Writing part of a cache line
        // costs more than reading part of one, so for small items the destination's run is doubled
        // once more. For large items, the source's is.
        let weights = if dst_size < 4 { [1, 2] } else { [2, 1] };
        let mut lens = vec![1; axes.len()];
        let mut stuck = [false; 2];
        while lens.iter().product::<usize>() * 3 < target * 2 {
            let runs = orders.map(|order| run(axes, &lens, order));
            let open = (0..2).filter(|&side| !stuck[side]);
            let Some(side) = open.min_by_key(|&side| runs[side].0 * weights[side]) else { break };
            let Some(index) = runs[side].1 else { break };
            let others = lens.iter().product::<usize>() / lens[index];
            let longer = lengthen(axes[index].len, lens[index]);
            stuck[side] = others * longer > 2 * target;
            if !stuck[side] {
                lens[index] = longer;
            }
        }
        let tile = axes.iter().zip(lens).map(|(&axis, len)| axis.with_len(len)).collect();
        Self { axes, tile, source_order }
    }

    /// The offset of the first item of each box, in the source's memory order.
    pub fn corners(&self) -> impl Iterator<Item = Offset> {
        let count = |index: usize| self.axes[index].len.div_ceil(self.tile[index].len);
        (0..(0..self.axes.len()).map(count).product()).map(move |mut number: usize| {
            self.source_order.iter().fold(Offset::ZERO, |corner, &index| {
                let width = self.tile[index].len;
                let step = (number % count(index) * width).min(self.axes[index].len - width);
                number /= count(index);
                corner + self.axes[index].offset(step)
            })
        })
    }
}

/// The items that a box covers in `order` up to its first cut, and the axis of that cut.
fn run(axes: &[Axis], lens: &[usize], order: &[usize]) -> (usize, Option<usize>) {
    let mut items = 1;
    for &index in order {
        items *= lens[index];
        if lens[index] < axes[index].len {
            return (items, Some(index));
        }
    }
    (items, None)
}

/// A length near twice `current` whose windows cover `len` with little overlap.
fn lengthen(len: usize, current: usize) -> usize {
    let fits = |width: &usize| len.next_multiple_of(*width) - len <= len / 12;
    let counts = (1..=len.div_ceil(2 * current)).rev();
    let widths = counts.flat_map(|count| {
        let even = len.div_ceil(count);
        // Whole vectors and cache lines are worth a little more overlap.
        let round = even.next_multiple_of(if even >= 64 { 16 } else { 1 });
        [round.min(len), even]
    });
    widths.filter(|&width| width > current).find(fits).unwrap_or(len)
}
