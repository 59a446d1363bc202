//! Plans a batch: its axes, its tiles, and which members go through buffers.

use std::array::from_fn;

use super::{Batch, BatchAxis, Duty, MAX_MEMBERS, Member, SHARE_WORK};
use crate::engine::MINIATURE;
use crate::engine::axes::{Axes, Stepping};
use crate::engine::sweep::joint::Offsets;
use crate::layout::sort_axes;

/// The bytes of all members in a tile whose buffers should stay in L1.
const SMALL_TILE: usize = if MINIATURE { 160 } else { 24 << 10 };
/// The same where there are no buffers, or a member lies across the others.
const LARGE_TILE: usize = if MINIATURE { 640 } else { 256 << 10 };
/// A tile takes this many steps along the closest axis of a member that lies across the others,
/// so that it uses whole cache lines.
const CROSSING: usize = if MINIATURE { 3 } else { 64 };
/// Elementwise rows that are shorter are joined in buffers.
const SHORT_ROW: usize = if MINIATURE { 4 } else { 16 };
/// The most parts of one sum, and the most bytes of all their totals. How a sum is cut must not
/// depend on the number of threads, or its rounding would.
const MOST_PARTS: usize = 16;
const PARTS_BYTES: usize = 512 << 10;

/// How a pass gives a member to the kernel.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Access {
    InPlace,
    Load,
    Store,
    /// The buffer is added to totals, which are stored at the end.
    Sum,
    /// The buffer is thrown away.
    Scratch,
}

/// An axis that has several tiles.
#[derive(Clone, Copy)]
pub(super) struct Cut {
    pub axis: usize,
    pub tiles: usize,
}

/// One walk over every index. Tiles that add to the same totals have consecutive numbers, and form
/// a *group*; a *part* of a group is the least that one thread takes.
pub(super) struct Pass {
    /// Through the members' own memory.
    pub axes: Vec<BatchAxis>,
    pub start: Offsets<MAX_MEMBERS>,
    /// A whole tile's, as the kernel walks it.
    pub tile: Vec<BatchAxis>,
    /// A bit for each axis that is summed over.
    pub summed: u64,
    pub access: [Access; MAX_MEMBERS],
    /// The cores that each buffer holds.
    pub cores: [usize; MAX_MEMBERS],
    /// In the order in which the tiles are numbered.
    pub cuts: Vec<Cut>,
    pub groups: usize,
    pub group_tiles: usize,
    pub group_parts: usize,
}

impl Batch<'_> {
    /// One pass, or one for each set of axes that some member is summed over. Only so can every
    /// sum be finished a tile at a time, with no totals of the member's whole size.
    pub(super) fn passes(&self) -> Vec<Pass> {
        let mut axes = Axes::new();
        let start = self.list_axes(&mut axes);
        let summed: Vec<u64> = (0..self.members.len())
            .map(|at| if self.members[at].is_written() { repeats(&axes, at) } else { 0 })
            .collect();
        let mut sets: Vec<u64> = summed.iter().copied().filter(|set| *set != 0).collect();
        sets.sort_unstable();
        sets.dedup();
        if sets.is_empty() {
            sets.push(0);
        }
        let pass = |&set: &u64| {
            let access = from_fn(|at| match self.members.get(at) {
                None => Access::InPlace,
                Some(member) if member.duty == Duty::Discard => Access::Scratch,
                Some(member) if member.core_len() == 0 => Access::Scratch,
                Some(_) if summed[at] != 0 && summed[at] == set => Access::Sum,
                Some(member) if member.is_written() && (summed[at] != 0 || set != sets[0]) => {
                    Access::Scratch
                }
                Some(_) if self.suits_in_place(&axes, at) => Access::InPlace,
                Some(member) if member.is_written() => Access::Store,
                Some(_) => Access::Load,
            });
            self.pass(&axes, start, set, access)
        };
        sets.iter().map(pass).collect()
    }

    /// Lists the leading axes in walking order, and returns where the walk starts.
    ///
    /// # Panics
    /// If a member does not broadcast to them.
    fn list_axes(&self, axes: &mut Axes<BatchAxis>) -> Offsets<MAX_MEMBERS> {
        for (from_last, &len) in self.leading.iter().rev().enumerate() {
            let mut axis = BatchAxis::UNIT.with_len(len);
            for (stride, member) in axis.strides.iter_mut().zip(self.members) {
                let side = &member.side;
                let leading = member.leading();
                let own = leading.len().checked_sub(from_last + 1);
                if let Some(own) = own.filter(|&own| leading[own] != 1)
                    && member.duty != Duty::Discard
                {
                    assert_eq!(leading[own], len, "a member must broadcast");
                    *stride = side.strides[own] * side.dtype.itemsize() as isize;
                }
            }
            axes.push(axis);
        }
        // Staging a member that is written costs the most, so its order is the walk's.
        let whole = (0..self.members.len()).filter(|&at| repeats(axes, at) == 0);
        let leader = whole.min_by_key(|&at| !self.members[at].is_written()).unwrap_or(0);
        let start = axes.sort_along(|axis| axis.strides[leader]);
        axes.join();
        start
    }

    fn has_short_rows(&self, axes: &[BatchAxis]) -> bool {
        self.is_elementwise && axes.len() > 1 && axes[0].len < SHORT_ROW
    }

    fn suits_in_place(&self, axes: &[BatchAxis], at: usize) -> bool {
        let member = &self.members[at];
        let needs_dense = if self.has_short_rows(axes) { axes.len() } else { 1 };
        let mut expected = member.seen.itemsize() as isize;
        let is_dense = axes.iter().take(needs_dense).all(|axis| {
            let fits = axis.strides[at] == expected;
            expected = expected.saturating_mul(axis.len as isize);
            fits
        });
        member.is_usable() && member.has_row_major_core() && (is_dense || !self.is_elementwise)
    }

    /// The axis along which a member's elements are closest, if a small tile would take too few
    /// steps along it.
    fn crossing(&self, axes: &[BatchAxis], at: usize) -> Option<usize> {
        let distance = |stride: isize| stride.unsigned_abs().wrapping_sub(1);
        let closest = (0..axes.len()).min_by_key(|&axis| distance(axes[axis].strides[at]))?;
        let in_core = self.members[at].core_axes().filter(|(len, _)| *len > 1);
        let in_core = in_core.map(|(_, stride)| distance(stride)).min();
        let is_across = match in_core {
            Some(in_core) => distance(axes[closest].strides[at]) < in_core,
            None => closest != 0 && axes[0].strides[at] != 0,
        };
        is_across.then_some(closest)
    }

    /// The length of a whole tile along each axis.
    fn tile_lens(&self, axes: &[BatchAxis], access: &[Access]) -> Vec<usize> {
        let members = 0..self.members.len();
        let mut copied = members.filter(|&at| matches!(access[at], Access::Load | Access::Store));
        let crossing = copied.find_map(|at| self.crossing(axes, at));
        let is_direct = access.iter().all(|access| *access == Access::InPlace);
        let bytes = if is_direct || crossing.is_some() { LARGE_TILE } else { SMALL_TILE };
        let call_bytes = self.members.iter().map(Member::seen_core_bytes);
        let call_bytes = call_bytes.fold(0, usize::saturating_add).max(1);
        // Slow calls on small cores must still make enough tiles for the threads.
        let call_work = (self.work / self.leading.iter().product::<usize>()).max(1);
        let mut room = (bytes / call_bytes).min(SHARE_WORK / call_work).max(1);

        let mut lens = vec![1; axes.len()];
        if let Some(axis) = crossing {
            lens[axis] = axes[axis].len.min(CROSSING).min(4 * LARGE_TILE / call_bytes).max(1);
            room = (room / lens[axis]).max(1);
        }
        for (len, axis) in lens.iter_mut().zip(axes) {
            let most = *len * room;
            // Vectors and cache lines stay whole.
            *len = axis.len.min(if most > 64 && most < axis.len { most / 64 * 64 } else { most });
            room = if *len == axis.len { most / *len } else { 1 };
        }
        lens
    }

    fn pass(
        &self,
        axes: &[BatchAxis],
        start: Offsets<MAX_MEMBERS>,
        summed: u64,
        access: [Access; MAX_MEMBERS],
    ) -> Pass {
        let lens = self.tile_lens(axes, &access);
        let mut tile: Vec<_> = axes.iter().zip(&lens).map(|(it, &len)| it.with_len(len)).collect();
        let mut cores = [0_usize; MAX_MEMBERS];
        for at in (0..self.members.len()).filter(|&at| access[at] != Access::InPlace) {
            cores[at] = 1;
            for (index, axis) in tile.iter_mut().enumerate() {
                let needs_run = self.is_elementwise && (index == 0 || self.has_short_rows(axes));
                // A core that repeats is loaded once.
                if access[at] != Access::Load || axis.strides[at] != 0 || needs_run {
                    let core_bytes = self.members[at].seen_core_bytes();
                    axis.strides[at] = cores[at].saturating_mul(core_bytes) as isize;
                    cores[at] *= axis.len;
                }
            }
        }

        let is_summed = |cut: &Cut| summed >> cut.axis & 1 == 1;
        let cut = |axis: usize| Cut { axis, tiles: axes[axis].len.div_ceil(lens[axis]) };
        let mut cuts: Vec<_> = (0..axes.len()).map(cut).filter(|cut| cut.tiles > 1).collect();
        sort_axes(&mut cuts, |cut| !is_summed(cut));
        let tiles = |summed| cuts.iter().filter(move |cut| is_summed(cut) == summed);
        let [groups, group_tiles] =
            [false, true].map(|summed| tiles(summed).map(|cut| cut.tiles).product::<usize>());

        let axes = axes.to_vec();
        let mut pass = Pass {
            axes,
            start,
            tile,
            summed,
            access,
            cores,
            cuts,
            groups,
            group_tiles,
            group_parts: 1,
        };
        let totals = self.members.iter().enumerate().map(|(at, it)| pass.totals_len(at, it));
        let part_bytes = totals.fold(0, usize::saturating_add).saturating_mul(8).max(1);
        let parts = (self.work / SHARE_WORK).min(MOST_PARTS).min(PARTS_BYTES / part_bytes);
        pass.group_parts = (parts / groups).clamp(1, group_tiles);
        pass
    }
}

impl Pass {
    pub fn sums_over(&self, axis: usize) -> bool {
        self.summed >> axis & 1 == 1
    }

    /// How many totals a member has in one group.
    pub fn totals_len(&self, at: usize, member: &Member<'_>) -> usize {
        if self.access[at] != Access::Sum {
            return 0;
        }
        let kept = self.tile.iter().enumerate().filter(|(axis, _)| !self.sums_over(*axis));
        kept.map(|(_, axis)| axis.len).product::<usize>() * member.core_len()
    }
}

impl Member<'_> {
    pub(super) fn seen_core_bytes(&self) -> usize {
        self.core_len().saturating_mul(self.seen.itemsize())
    }
}

/// A bit for each axis along which a member repeats.
fn repeats(axes: &[BatchAxis], at: usize) -> u64 {
    axes.iter().enumerate().map(|(index, axis)| u64::from(axis.strides[at] == 0) << index).sum()
}
