//! Adds what a kernel wrote to totals, which are `f64` so that long sums stay accurate.

use crate::element::Real;
use crate::engine::Level;
use crate::engine::axes::{Axis, Offset, split_inner, walk};

/// Enough partial sums to hide an addition's latency.
const LANES: usize = 16;

/// Adds `values` to `totals` along `axes`, which count elements.
pub(super) fn add<T: Real>(values: &[T], totals: &mut [f64], axes: &[Axis], level: Level) {
    let (row, outer) = split_inner(axes);
    let (rows, outer) = split_inner(outer);
    walk(outer, Offset::default(), &mut |start| {
        level.call(
            #[inline(always)]
            || {
                for step in 0..rows.len {
                    let Offset { src, dst } = start + rows.offset(step);
                    add_row(&values[src as usize..], &mut totals[dst as usize..], row);
                }
            },
        );
    });
}

#[inline(always)]
fn add_row<T: Real>(values: &[T], totals: &mut [f64], row: Axis) {
    match (row.src, row.dst) {
        (1, 1) => {
            for (total, value) in totals[..row.len].iter_mut().zip(&values[..row.len]) {
                *total += value.to_f64();
            }
        }
        (1, 0) => {
            let mut lanes = [0.0; LANES];
            let (groups, rest) = values[..row.len].as_chunks::<LANES>();
            for group in groups {
                for (lane, value) in lanes.iter_mut().zip(group) {
                    *lane += value.to_f64();
                }
            }
            totals[0] += lanes.into_iter().chain(rest.iter().map(|it| it.to_f64())).sum::<f64>();
        }
        _ => {
            for Offset { src, dst } in (0..row.len).map(|step| row.offset(step)) {
                totals[dst as usize] += values[src as usize].to_f64();
            }
        }
    }
}
