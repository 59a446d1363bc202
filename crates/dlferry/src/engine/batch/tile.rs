//! The copies and the walk for tiles of one shape.

use super::pass::{Access, Pass};
use super::{Batch, BatchAxis, Member};
use crate::dtype::DType;
use crate::engine::Level;
use crate::engine::axes::{Axes, Axis, Stepping};
use crate::engine::cast::Cast;
use crate::engine::strided::Transfer;

/// A copy between a member and its buffer, or for a sum from its totals.
pub(super) struct Move {
    pub member: usize,
    pub transfer: Transfer,
}

pub(super) struct TilePlan {
    /// A bit for each axis along which these tiles are the last, and shorter than the others.
    pub edges: u64,
    /// As the kernel walks the tile.
    pub axes: Vec<BatchAxis>,
    pub loads: Vec<Move>,
    pub stores: Vec<Move>,
    /// Each with the axes, counted in elements, from the member's buffer to its totals.
    pub sums: Vec<(Move, Vec<Axis>)>,
}

impl TilePlan {
    pub fn new(batch: &Batch<'_>, pass: &Pass, edges: u64) -> Self {
        let len = |axis: usize| match edges >> axis & 1 {
            1 => pass.axes[axis].len % pass.tile[axis].len,
            _ => pass.tile[axis].len,
        };
        let indices = 0..pass.axes.len();
        let mut axes: Axes<_> = indices.clone().map(|it| pass.tile[it].with_len(len(it))).collect();
        axes.join();
        let mut plan =
            Self { edges, axes: axes.to_vec(), loads: vec![], stores: vec![], sums: vec![] };
        // An axis of one element is not listed, and only the first axis has runs without gaps.
        if batch.is_elementwise && !pass.axes.is_empty() && len(0) == 1 {
            plan.axes.insert(0, BatchAxis::UNIT);
        }
        for (at, member) in batch.members.iter().enumerate() {
            let held = |axis: usize| pass.axes[axis].strides[at];
            let seen = |axis: usize| pass.tile[axis].strides[at];
            let buffered = indices.clone().filter(|&axis| seen(axis) != 0);
            let inward =
                buffered.map(|axis| Axis { len: len(axis), src: held(axis), dst: seen(axis) });
            let moving = |transfer| Move { member: at, transfer };
            match pass.access[at] {
                Access::InPlace | Access::Scratch => {}
                Access::Load => plan.loads.push(moving(load(member, inward, batch.level))),
                Access::Store => {
                    plan.stores.push(moving(store(member, member.seen, inward, batch.level)));
                }
                Access::Sum => {
                    let mut adding = Axes::new();
                    let mut inward = Vec::new();
                    adding.push(Axis { len: member.core_len(), src: 1, dst: 1 });
                    let mut totals = member.core_len() as isize;
                    for axis in indices.clone() {
                        let len = len(axis);
                        let src = seen(axis) / member.seen.itemsize() as isize;
                        if pass.sums_over(axis) {
                            adding.push(Axis { len, src, dst: 0 });
                        } else {
                            adding.push(Axis { len, src, dst: totals });
                            inward.push(Axis { len, src: held(axis), dst: 8 * totals });
                            totals *= pass.tile[axis].len as isize;
                        }
                    }
                    adding.join();
                    let transfer = store(member, DType::FLOAT64, inward.into_iter(), batch.level);
                    plan.sums.push((moving(transfer), adding.to_vec()));
                }
            }
        }
        plan
    }
}

/// The axes from a member's core to a row-major one of `dtype`, and then the `outer` ones.
fn with_core(
    member: &Member<'_>,
    dtype: DType,
    outer: impl Iterator<Item = Axis>,
) -> impl Iterator<Item = Axis> {
    let core = member.core_axes().scan(dtype.itemsize() as isize, |step, (len, src)| {
        Some(Axis { len, src, dst: std::mem::replace(step, *step * len as isize) })
    });
    core.chain(outer)
}

fn load(member: &Member<'_>, inward: impl Iterator<Item = Axis>, level: Level) -> Transfer {
    let axes = with_core(member, member.seen, inward).collect();
    Transfer::new(axes, Cast::between(member.side.dtype, member.seen, level), false)
}

/// The way back along `inward` axes, from a buffer of `dtype`.
fn store(
    member: &Member<'_>,
    dtype: DType,
    inward: impl Iterator<Item = Axis>,
    level: Level,
) -> Transfer {
    let axes = with_core(member, dtype, inward).map(Axis::backwards).collect();
    Transfer::new(axes, Cast::between(dtype, member.side.dtype, level), false)
}
