//! Chooses and prepares the kernel that rearranges one tile.

use super::{shuffle, transposition};
use crate::engine::Level;
use crate::engine::axes::{Axis, split_run};
use crate::engine::simd::blocks::BlockKernels;
use crate::engine::simd::tables::{Shuffle, Transposition};

/// A shuffle with this many loads for each block is slower than a transposition.
const MANY_TERMS: usize = 5;

/// A kernel with its tables.
pub(super) enum Gather {
    Transpose(&'static BlockKernels, Transposition),
    Shuffle(&'static BlockKernels, Shuffle),
    Items { size: usize, row: Axis, outer: Vec<Axis> },
}

impl Gather {
    /// Plans a copy of items of `size` bytes along simplified `axes`.
    pub fn new(axes: &[Axis], size: usize, level: Level) -> Self {
        let (run, axes) = split_run(axes, size, size);
        let size = run * size;
        let Some(kernels) = level.kernels().blocks else { return Self::by_items(axes, size) };
        let by_shuffle = || shuffle::plan(axes, size).map(|plan| Self::Shuffle(kernels, plan));
        let Some(plan) = transposition::plan(axes, size) else {
            return by_shuffle().unwrap_or_else(|| Self::by_items(axes, size));
        };
        // A shuffle takes a load for each line of the shorter side.
        let thin = plan.shorter_side() < MANY_TERMS;
        let quicker = if thin { by_shuffle().filter(|shuffle| !shuffle.is_slow()) } else { None };
        quicker.unwrap_or(Self::Transpose(kernels, plan))
    }

    /// A transposition that needs no outbox though the destination's rows compete for the cache.
    pub fn in_strips(axes: &[Axis], size: usize, level: Level) -> Option<Self> {
        Some(Self::Transpose(
            level.kernels().blocks?,
            transposition::plan(axes, size)?.in_strips()?,
        ))
    }

    /// Whether it takes a load for every few bytes.
    pub fn is_slow(&self) -> bool {
        match self {
            Self::Transpose(..) => false,
            Self::Shuffle(_, plan) => plan.loads_per_block() >= MANY_TERMS,
            Self::Items { size, .. } => *size < 4,
        }
    }

    fn by_items(axes: &[Axis], size: usize) -> Self {
        // Each row costs an indirect call, so the row is a long axis even if it is not innermost.
        let long = axes.iter().position(|axis| axis.len >= 8);
        let long = long.or_else(|| (0..axes.len()).max_by_key(|&index| axes[index].len));
        let mut outer = axes.to_vec();
        let row = long.map_or(Axis::UNIT, |index| outer.remove(index));
        Self::Items { size, row, outer }
    }
}
