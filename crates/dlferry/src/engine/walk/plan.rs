//! Lists the axes of a walk, and chooses the operands to stage and the lengths of a tile.

use std::array::from_fn;

use super::{Operand, Order, Role, Walk};
use crate::engine::MINIATURE;
use crate::engine::axes::{Axes, Axis, Offset, volume};
use crate::engine::simd::prefetch::LINE;
use crate::engine::tiling::Tiling;
use crate::layout::dense_start;

/// Below this many elements, planning tiles costs more than it saves.
const FEW_ELEMENTS: usize = if MINIATURE { 48 } else { 4096 };
/// A shorter run hardly fills a vector loop.
const SHORT_RUN: usize = if MINIATURE { 4 } else { 16 };
/// A shorter run is not worth staging on its own.
const SHORT_STAGED_RUN: usize = if MINIATURE { 16 } else { 128 };
/// The bytes of all operands in a tile that should stay in L1.
const SMALL_TILE: usize = if MINIATURE { 320 } else { 24 << 10 };
/// The staged bytes in a tile that is transposed. It fits in L2 with the other operands' bytes.
const LARGE_TILE: usize = if MINIATURE { 2 << 10 } else { 128 << 10 };
/// The staged bytes for each of up to two operands, where row-major order needs whole rows.
const BAND: usize = 2 * LARGE_TILE;
/// A tile that is transposed takes this many cores if it can, so that it uses whole cache lines.
const CROSSING: usize = if MINIATURE { 3 } else { 64 };

impl Operand<'_> {
    /// The stride in bytes along an axis of the walk, or 0 if the operand is broadcast along it.
    ///
    /// # Panics
    /// If the operand has the axis, with a length that is neither 1 nor `len`.
    #[inline]
    pub(super) fn stride(&self, from_last: usize, len: usize) -> isize {
        let side = &self.side;
        match side.shape.len().checked_sub(self.core_rank + from_last + 1) {
            Some(own) if side.shape[own] != 1 && self.role != Role::Discard => {
                assert_eq!(side.shape[own], len, "an operand must broadcast");
                side.strides[own] * side.dtype.itemsize() as isize
            }
            _ => 0,
        }
    }

    /// Whether the kernel cannot use the cores where they are, whatever the other axes.
    fn needs_buffer(&self) -> bool {
        let alignment = 1 << self.seen.lane().itemsize().trailing_zeros();
        !matches!(self.role, Role::Read | Role::Update | Role::Write)
            || self.seen != self.side.dtype
            || !self.side.data.addr().is_multiple_of(alignment)
            || self.core_axes(self.seen).any(|axis| axis.src() != axis.dst())
    }

    /// Whether staging can make the kernel faster. It cannot if one element fills a cache line.
    #[inline]
    fn is_small(&self) -> bool {
        self.seen.itemsize() <= LINE
    }
}

impl Walk<'_> {
    /// The number of elements, if each operand of a loop is one run of them, in an order that they
    /// all share and that the walk allows. That is the usual case, and it needs no plan.
    #[inline(always)]
    pub(super) fn flat_len(&self) -> Option<usize> {
        let ndim = self.shape.len();
        let strides = self.operands[0].side.strides;
        let is_plain = |Operand { side, widened, .. }: &Operand<'_>| {
            widened.is_none() && side.shape.len() == ndim && side.strides.len() == ndim
        };
        if !self.operands.iter().all(is_plain) {
            return None;
        }
        let mut len = 1;
        let mut alike = true;
        let mut row_major = true;
        for axis in (0..ndim).rev() {
            for Operand { side, .. } in self.operands {
                alike &=
                    (side.shape[axis] == self.shape[axis]) & (side.strides[axis] == strides[axis]);
            }
            row_major &= strides[axis] == len as isize;
            len *= self.shape[axis];
        }
        let dense = || self.order == Order::Any && dense_start(self.shape, strides) == Some(0);
        (alike && (row_major || dense())).then_some(len)
    }

    /// The length of each axis that is longer than 1, and its number, counted from the last.
    pub(super) fn long_axes(&self) -> impl Iterator<Item = (usize, usize)> {
        self.shape.iter().rev().copied().enumerate().filter(|(_, len)| *len > 1)
    }

    /// Lists the axes of a walk that is not empty, in walking order, and returns where it starts.
    ///
    /// # Panics
    /// If an operand does not broadcast to the shape, or is broadcast and cannot be.
    #[inline]
    pub(super) fn list_axes<const N: usize>(&self, axes: &mut Axes<N>) -> Offset<N> {
        for (from_last, len) in self.long_axes() {
            let mut axis = Axis::UNIT.with_len(len);
            for (stride, operand) in axis.strides.iter_mut().zip(self.operands) {
                *stride = operand.stride(from_last, len);
                let may_repeat = matches!(operand.role, Role::Read | Role::Sum | Role::Discard);
                assert!(*stride != 0 || may_repeat, "a destination cannot be broadcast");
            }
            axes.push(axis);
        }
        let is_empty = |it: &Operand<'_>| it.role != Role::Discard && it.side.shape.contains(&0);
        assert!(!self.operands.iter().any(is_empty), "an empty operand cannot be broadcast");
        if self.order == Order::RowMajor {
            axes.join();
            return Offset::ZERO;
        }
        // The walk follows one operand's memory. A broadcast operand has no order on some axes,
        // and a written operand costs the most to stage.
        let whole = self.places().filter(|&at| axes.iter().all(|axis| axis.strides[at] != 0));
        let leader = whole.min_by_key(|&at| !self.operands[at].is_written());
        axes.simplify(leader.unwrap_or(0))
    }

    #[inline]
    pub(super) fn places(&self) -> std::ops::Range<usize> {
        0..self.operands.len()
    }

    pub(super) fn is_elementwise(&self) -> bool {
        self.operands.iter().all(|operand| operand.core_rank == 0)
    }

    /// Flags the operands that a loop stages if it goes a row at a time.
    #[inline]
    pub(super) fn staged_by_rows<const N: usize>(&self, row: Axis<N>) -> [bool; N] {
        let mut widened = [false; N];
        // A value that repeats along the row is spread out, if the kernel can then use vectors.
        let mut spread = widened;
        let mut uses_vectors = row.len >= SHORT_RUN;
        for (at, operand) in self.operands.iter().enumerate() {
            widened[at] = operand.widened.is_some();
            spread[at] = widened[at] || (row.strides[at] == 0 && operand.is_small());
            uses_vectors &= spread[at] || row.strides[at] == operand.seen.itemsize() as isize;
        }
        if uses_vectors { spread } else { widened }
    }

    /// Whether a loop gains by tiles. They help an operand that lies across the rows, and they
    /// join short rows into long runs.
    #[inline]
    pub(super) fn wants_tiles<const N: usize>(&self, axes: &[Axis<N>], stages_rows: bool) -> bool {
        let short = if stages_rows { SHORT_STAGED_RUN } else { SHORT_RUN };
        axes.len() > 1
            && volume(axes) >= FEW_ELEMENTS
            && (axes[0].len < short || self.places().any(|at| self.is_crossed(axes, at)))
            && self.staged_by_tiles(axes).contains(&true)
    }

    /// Flags the operands that go through a buffer, a tile at a time.
    pub(super) fn staged_by_tiles<const N: usize>(&self, axes: &[Axis<N>]) -> [bool; N] {
        let is_elementwise = self.is_elementwise();
        let is_scattered =
            |at: usize| !starts_with_run(axes, at, self.operands[at].seen.itemsize());
        // Gathering the inputs into runs is in vain if a destination has gaps all the same.
        let gathers = self.places().any(|at| self.is_crossed(axes, at))
            || self.operands.iter().enumerate().all(|(at, operand)| {
                !operand.is_written() || operand.needs_buffer() || !is_scattered(at)
            });
        from_fn(|at| {
            self.operands.get(at).is_some_and(|operand| {
                let is_gathered =
                    self.order == Order::Runs || (gathers && operand.role == Role::Read);
                let gains = || self.is_crossed(axes, at) || (is_gathered && is_scattered(at));
                operand.needs_buffer() || (is_elementwise && operand.is_small() && gains())
            })
        })
    }

    /// Whether an operand lies across the order of the walk, so that a tile must transpose it.
    pub(super) fn is_crossed<const N: usize>(&self, axes: &[Axis<N>], at: usize) -> bool {
        let operand = &self.operands[at];
        let (closest, distance) = closest_axis(axes, at);
        match operand.core_axes(operand.seen).map(Axis::source_key).min() {
            Some(within_core) => distance != 0 && distance <= within_core,
            // If one row fills the band, copying the band would gain nothing.
            None if self.order == Order::RowMajor => {
                closest > 0 && volume(&axes[..closest]) <= BAND / 2 / self.footprint(axes, at)
            }
            None => closest > 0,
        }
    }

    /// The bytes of cache that each core takes. Its gaps count, since they share its cache lines. A core
    /// that serves many calls in a row is shared out between them.
    fn footprint<const N: usize>(&self, axes: &[Axis<N>], at: usize) -> usize {
        let operand = &self.operands[at];
        let bytes = closest_axis(axes, at).1.min(LINE).max(operand.core_bytes(operand.seen));
        let repeats = axes.iter().take_while(|axis| axis.strides[at] == 0).map(|axis| axis.len);
        if self.keeps_repeats(at) { bytes.div_ceil(repeats.product()) } else { bytes }
    }

    /// Whether a buffer holds a core that repeats only once. Single elements are spread into runs.
    pub(super) fn keeps_repeats(&self, at: usize) -> bool {
        let operand = &self.operands[at];
        operand.can_repeat() || operand.role == Role::Read && !self.is_elementwise()
    }

    /// The axes of a tile, which has about `most` positions or fewer. `crossed` is a staged operand
    /// that lies across the walk, if there is one.
    pub(super) fn tile<const N: usize>(
        &self,
        axes: &[Axis<N>],
        staged: &[usize],
        crossed: Option<usize>,
        most: usize,
    ) -> Vec<Axis<N>> {
        let add = |bytes: usize, at| bytes.saturating_add(self.footprint(axes, at));
        let all_bytes = self.places().fold(0, add).max(1);
        let staged_bytes = staged.iter().copied().fold(0, add);
        let mut room = most.min(match crossed {
            None if staged.is_empty() => most,
            // Nothing is copied, so the tile need not stay in L1.
            None if staged.iter().all(|&at| self.operands[at].can_repeat()) => {
                LARGE_TILE / all_bytes
            }
            None => SMALL_TILE / all_bytes,
            Some(_) if self.order == Order::RowMajor => staged.len().min(2) * BAND / staged_bytes,
            Some(at) => {
                // A few channels are whole in any tile, so a tile that fits in L1 has long runs
                // too.
                let has_channels = axes[closest_axis(axes, at).0].len < SHORT_RUN;
                let bytes = match self.order {
                    _ if has_channels => LARGE_TILE / 8,
                    // Each row costs an operator a call, so its rows should be long.
                    Order::Runs => 2 * LARGE_TILE,
                    _ => LARGE_TILE,
                };
                let least = CROSSING.min(8 * LARGE_TILE / all_bytes).max(1);
                let pair = |axis: &Axis<N>| Axis::new(axis.len, axis.strides[at], 0);
                let pairs: Vec<_> = axes.iter().map(pair).collect();
                let tile = Tiling::new(&pairs, most.min(bytes / staged_bytes).max(least), 1).tile;
                return axes.iter().zip(tile).map(|(axis, cut)| axis.with_len(cut.len)).collect();
            }
        });
        // Any other tile is a band of positions that follow each other in walking order.
        let fit = |axis: &Axis<N>| {
            // The vector kernels take whole vectors.
            let most = if room > 16 && room < axis.len { room / 16 * 16 } else { room };
            let len = axis.len.min(most).max(1);
            room = if len == axis.len { room / len } else { 1 };
            axis.with_len(len)
        };
        axes.iter().map(fit).collect()
    }
}

/// The axis along which an operand's cores lie closest, and the bytes from one to the next. It is
/// the first axis if the operand repeats along that.
pub fn closest_axis<const N: usize>(axes: &[Axis<N>], at: usize) -> (usize, usize) {
    let distances = axes.iter().map(|axis| axis.strides[at].unsigned_abs()).enumerate();
    let candidates = distances.filter(|&(axis, distance)| axis == 0 || distance > 0);
    candidates.min_by_key(|(_, distance)| *distance).unwrap_or_default()
}

/// Whether an operand's first elements, of `size` bytes, make a long run without gaps.
fn starts_with_run<const N: usize>(axes: &[Axis<N>], at: usize, size: usize) -> bool {
    let mut run = 1;
    for axis in axes {
        if axis.strides[at] != (run * size) as isize {
            return run >= SHORT_RUN;
        }
        run *= axis.len;
    }
    true
}
