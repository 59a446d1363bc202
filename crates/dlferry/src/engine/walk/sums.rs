//! Adds up what a kernel writes to an operand that is broadcast, such as the gradient of a weight.
//!
//! The totals are `f64`, so that long sums stay accurate. They hold one tile at a time, so that the
//! operand is never stored at the size to which it is broadcast.

use arrayvec::ArrayVec;

use super::tiles::Tiles;
use super::{MAX_OPERANDS, Operand, Role, SHARE_WORK, Walk};
use crate::dtype::DType;
use crate::element::Real;
use crate::engine::Level;
use crate::engine::axes::{Axis, Offset, for_each_offset, split_inner};

/// Enough partial sums to hide an addition's latency.
const LANES: usize = 16;
/// The most parts that sums are cut into for threads, and the most bytes of all their totals.
const MOST_PARTS: usize = 16;
const PARTS_BYTES: usize = 512 << 10;

impl<'a> Walk<'a> {
    /// The operands of each pass over the walk. There is one pass for each set of axes that some
    /// operand is summed over, since only so can each sum be finished a tile at a time. The first
    /// pass also writes the operands that are not summed.
    pub(super) fn passes(&self) -> impl Iterator<Item = ArrayVec<Operand<'a>, MAX_OPERANDS>> {
        let has_values = |operand: &Operand<'_>| !operand.side.shape.contains(&0);
        // A bit for each axis that the operand is summed over.
        let summed = move |operand: &Operand<'_>| -> u64 {
            let axes = self.long_axes().filter(|_| operand.is_written() && has_values(operand));
            axes.map(|(axis, len)| u64::from(operand.stride(axis, len) == 0) << axis).sum()
        };
        let mut sets = ArrayVec::<_, MAX_OPERANDS>::new();
        for set in self.operands.iter().map(summed) {
            if set != 0 && !sets.contains(&set) {
                sets.push(set);
            }
        }
        (0..sets.len().max(1)).map(move |pass| {
            let role = |operand: &Operand<'_>| match summed(operand) {
                0 if has_values(operand) && (pass == 0 || !operand.is_written()) => operand.role,
                set if sets.get(pass) == Some(&set) => Role::Sum,
                _ => Role::Discard,
            };
            let in_pass = |it: &Operand<'a>| match role(it) {
                Role::Sum if it.can_add => Operand { role: Role::Sum, seen: DType::FLOAT64, ..*it },
                role => Operand { role, ..*it },
            };
            self.operands.iter().map(in_pass).collect()
        })
    }
}

impl<const N: usize> Tiles<'_, N> {
    /// The number of parts that each group is cut into, so that threads can share a few long sums.
    /// It must not depend on the number of threads, or the rounding would.
    pub fn group_parts(&self, work: usize) -> usize {
        let totals: usize = self.stages.iter().map(|stage| stage.totals).sum();
        let parts = (work / SHARE_WORK).min(MOST_PARTS).min(PARTS_BYTES / 8 / totals.max(1));
        (parts / self.groups).clamp(1, self.group_len)
    }
}

/// Adds `values` to `totals` along `axes`, whose strides count elements.
pub fn add<T: Real>(values: &[T], totals: &mut [f64], axes: &[Axis], level: Level) {
    let (row, outer) = split_inner(axes);
    let (rows, outer) = split_inner(outer);
    for_each_offset(outer, Offset::ZERO, &mut |start| {
        level.call(
            #[inline(always)]
            || {
                for step in 0..rows.len {
                    let Offset([src, dst]) = start + rows.offset(step);
                    add_row(&values[src as usize..], &mut totals[dst as usize..], row);
                }
            },
        );
    });
}

#[inline(always)]
fn add_row<T: Real>(values: &[T], totals: &mut [f64], row: Axis) {
    match row.strides {
        [1, 1] => add_each(&values[..row.len], totals),
        [1, 0] => {
            let mut lanes = [0.0; LANES];
            let (groups, rest) = values[..row.len].as_chunks::<LANES>();
            for group in groups {
                add_each(group, &mut lanes);
            }
            totals[0] += lanes.into_iter().chain(rest.iter().map(|it| it.to_f64())).sum::<f64>();
        }
        _ => {
            for Offset([src, dst]) in (0..row.len).map(|step| row.offset(step)) {
                totals[dst as usize] += values[src as usize].to_f64();
            }
        }
    }
}

/// Adds each value to the total beside it.
#[inline(always)]
pub fn add_each<T: Real>(values: &[T], totals: &mut [f64]) {
    for (total, value) in totals.iter_mut().zip(values) {
        *total += value.to_f64();
    }
}
