//! Numbers the tiles of a walk, and plans the copies for each shape of tile.

use std::ops::Range;

use super::plan::closest_axis;
use super::{Block, Order, Share, Walk};
use crate::dtype::DType;
use crate::engine::axes::{Axes, Axis, Offset};
use crate::engine::cast::Cast;
use crate::engine::copy::{Transfer, is_cached};
use crate::engine::simd::prefetch::LINE;
use crate::layout::sort_axes;

/// Tiles that cover a walk once. A tile at a far edge may be smaller than the others.
///
/// The tiles that add to the same sums have consecutive numbers, and form a *group*. Where nothing
/// is summed, each tile is a group.
pub struct Tiles<'a, const N: usize> {
    pub walk: &'a Walk<'a>,
    /// The axes of the whole walk, through the operands' own memory.
    axes: &'a [Axis<N>],
    start: Offset<N>,
    /// The axes of a whole tile as the kernel walks it, through the buffers.
    seen: Vec<Axis<N>>,
    /// The axes of a whole tile, through the totals of the operands that are summed.
    totals: Vec<Axis<N>>,
    pub stages: Vec<Stage>,
    /// Each axis that has several tiles, and their number, in the order of the tiles' numbers.
    cuts: Vec<(usize, usize)>,
    pub groups: usize,
    pub group_len: usize,
}

/// The room that one staged operand needs.
pub struct Stage {
    /// The operand's place in the walk.
    pub at: usize,
    pub buffer_bytes: usize,
    /// How many `f64` totals it has in one group.
    pub totals: usize,
}

/// Where a tile is.
pub struct Tile<const N: usize> {
    pub offset: Offset<N>,
    /// A bit for each axis along which the tile is shorter than a whole one.
    pub edges: u64,
}

/// What is done to each tile of one shape.
pub struct TilePlan<const N: usize> {
    pub edges: u64,
    /// The block that the kernel is given, and the axes along which it moves through the tile.
    pub block: Block<N>,
    pub outer: Vec<Axis<N>>,
    /// The copies of each stage.
    pub copies: Vec<Copies>,
}

/// How one staged operand gets into and out of its buffer.
pub struct Copies {
    /// From the operand to its buffer.
    pub load: Option<Transfer>,
    /// To the operand from its buffer, or from its totals if it is summed.
    pub store: Option<Transfer>,
    /// The axes from the buffer to the totals. Their strides count elements.
    pub adding: Vec<Axis>,
}

impl<'a, const N: usize> Tiles<'a, N> {
    /// Tiles of about `most` positions or fewer, for the axes and the start that the walk listed.
    pub fn new(walk: &'a Walk<'a>, axes: &'a [Axis<N>], start: Offset<N>, most: usize) -> Self {
        let is_staged = walk.staged_by_tiles(axes);
        let staged: Vec<_> = walk.places().filter(|&at| is_staged[at]).collect();
        let crossed = staged.iter().copied().find(|&at| walk.is_crossed(axes, at));
        let mut seen = walk.tile(axes, &staged, crossed, most);
        let mut totals = seen.clone();

        let is_elementwise = walk.is_elementwise();
        // Rows that lie a multiple of 512 bytes apart compete for a few sets of the cache when they
        // are transposed. But an operator loses more if padding keeps its rows from being joined.
        let is_padded = crossed.is_some() && !(is_elementwise && walk.order == Order::Runs);
        // Points one operand's strides into a buffer of cores of `dtype`, and returns its size.
        let lay_out = |tile: &mut [Axis<N>], at: usize, dtype, keeps_repeats: bool| {
            let mut bytes = walk.operands[at].core_bytes(dtype);
            for axis in tile.iter_mut().filter(|axis| !keeps_repeats || axis.strides[at] != 0) {
                if is_padded && bytes.is_multiple_of(512) {
                    bytes += LINE;
                }
                axis.strides[at] = bytes as isize;
                bytes = bytes.saturating_mul(axis.len);
            }
            bytes
        };
        let stage = |&at: &usize| {
            let operand = &walk.operands[at];
            let mut buffer_bytes = lay_out(&mut seen, at, operand.seen, walk.keeps_repeats(at));
            if operand.can_repeat() && operand.is_summed() {
                // The kernel is given the totals, which are laid out in the same way.
                buffer_bytes = 0;
            }
            let totals = match operand.is_summed() {
                true => lay_out(&mut totals, at, DType::FLOAT64, true) / size_of::<f64>(),
                false => 0,
            };
            Stage { at, buffer_bytes, totals }
        };
        let stages: Vec<_> = staged.iter().map(stage).collect();

        // Every operand that is summed repeats along the same axes.
        let summed =
            stages.iter().find(|stage| walk.operands[stage.at].is_summed() && stage.totals > 0);
        let is_summed = |axis: usize| summed.is_some_and(|it| axes[axis].strides[it.at] == 0);
        let counts = axes.iter().zip(&seen).map(|(axis, tile)| axis.len.div_ceil(tile.len));
        let mut cuts: Vec<_> = counts.enumerate().filter(|(_, count)| *count > 1).collect();
        sort_axes(&mut cuts, |(axis, _)| !is_summed(*axis));
        let product = |summed| {
            cuts.iter().filter(|(axis, _)| is_summed(*axis) == summed).map(|cut| cut.1).product()
        };
        let groups = product(false);
        let group_len = product(true);
        Self { walk, axes, start, seen, totals, stages, cuts, groups, group_len }
    }

    /// The numbers of a share's tiles. They are whole groups, unless shares outnumber groups.
    pub fn numbers(&self, Share { index, count }: Share) -> Range<usize> {
        let unit = if count > self.groups { 1 } else { self.group_len };
        let units = (self.groups * self.group_len / unit) as u128;
        let first = |index: usize| (index as u128 * units / count as u128) as usize * unit;
        first(index)..first(index + 1)
    }

    /// The tile with that number. The numbers after the last tile's start again from the first.
    pub fn locate(&self, number: usize) -> Tile<N> {
        let mut tile = self.first();
        self.advance(&mut tile, number);
        tile
    }

    #[inline(always)]
    pub fn first(&self) -> Tile<N> {
        Tile { offset: self.start, edges: 0 }
    }

    /// Turns the first tile into the one with that number. A tile is large, and copying one that has
    /// just been changed stalls the processor.
    #[inline(always)]
    pub fn advance(&self, tile: &mut Tile<N>, mut number: usize) {
        for &(axis, count) in &self.cuts {
            let first = number % count * self.seen[axis].len;
            number /= count;
            tile.edges |= u64::from(self.axes[axis].len - first < self.seen[axis].len) << axis;
            let offsets = tile.offset.0.iter_mut().take(self.walk.operands.len());
            offsets
                .zip(&self.axes[axis].strides)
                .for_each(|(at, step)| *at += step * first as isize);
        }
    }

    /// The plan for the tiles that have these edges.
    pub fn plan(&self, edges: u64) -> TilePlan<N> {
        let mut tile = self.seen.clone();
        for (index, axis) in tile.iter_mut().enumerate() {
            if edges >> index & 1 == 1 {
                axis.len = self.axes[index].len % axis.len;
            }
        }
        let copies = self.stages.iter().map(|stage| self.copies(stage.at, &tile)).collect();
        let mut joined = Axes::new();
        joined.extend(tile.iter().copied());
        joined.join();
        let mut axes = joined.to_vec();
        // An axis of one element is not listed, but only the first axis has runs without gaps.
        if self.walk.is_elementwise() && tile.first().is_some_and(|row| row.len == 1) {
            axes.insert(0, tile[0]);
        }
        let (block, outer) = Block::new(self.walk, &axes);
        TilePlan { edges, block, outer: outer.to_vec(), copies }
    }

    fn copies(&self, at: usize, tile: &[Axis<N>]) -> Copies {
        let operand = &self.walk.operands[at];
        let held = operand.side.dtype;
        // Plans the copy between the operand and cores of `dtype` that are laid out as `layout`.
        let transfer = |layout: &[Axis<N>], dtype, is_load: bool, prefetch| {
            let mut axes = Axes::new();
            axes.extend(operand.core_axes(dtype));
            for ((axis, whole), staged) in tile.iter().zip(self.axes).zip(layout) {
                if staged.strides[at] != 0 {
                    axes.push(Axis::new(axis.len, whole.strides[at], staged.strides[at]));
                }
            }
            if !is_load {
                axes.iter_mut().for_each(|axis| *axis = axis.backwards());
            }
            let (from, to) = if is_load { (held, dtype) } else { (dtype, held) };
            Transfer::new(&mut axes, Cast::between(from, to, self.walk.level), prefetch)
        };
        let load = operand.is_loaded().then(|| {
            // A tile that is cut for another operand may take a few bytes from each of very many
            // cache lines, and a list of those lines would be larger than the tile.
            let (closest, distance) = closest_axis(self.axes, at);
            let has_whole_lines = tile.get(closest).is_some_and(|it| it.len * distance >= LINE);
            let len = operand.side.shape.iter().product::<usize>();
            let prefetch = has_whole_lines && !is_cached(len.saturating_mul(held.itemsize()));
            transfer(tile, operand.seen, true, prefetch)
        });

        let mut adding = Axes::new();
        let (layout, dtype) = if operand.is_summed() {
            adding.push(Axis::new(operand.core().iter().product(), 1, 1));
            for (axis, totals) in tile.iter().zip(&self.totals) {
                let src = axis.strides[at] / operand.seen.itemsize() as isize;
                adding.push(Axis::new(axis.len, src, totals.strides[at] / 8));
            }
            adding.join();
            (&self.totals[..], DType::FLOAT64)
        } else {
            (tile, operand.seen)
        };
        let store = operand.is_written().then(|| transfer(layout, dtype, false, false));
        Copies { load, store, adding: adding.to_vec() }
    }
}
