//! The borrows of one stripe: a few slots for the usual case, and ordered maps for the rest.

use std::ops::Range;
use std::sync::atomic::Ordering;

use super::{Access, Footprint, Region, RegionMap};
use crate::sync::AtomicBool;

pub(super) const SLOTS: usize = if cfg!(dlferry_loom) { 2 } else { 8 };

/// Whether each slot is in use. These flags sit outside the ledger's lock, so that ending a borrow
/// is one store. A slot is only ever filled under the lock.
pub(super) type Occupied = [AtomicBool; SLOTS];

pub(super) struct Ledger {
    /// No slot from here on is occupied.
    top: usize,
    /// The borrows that found no slot, by access.
    overflow: [RegionMap<()>; 2],
    slots: [(Footprint, Access); SLOTS],
}

impl Ledger {
    pub(super) const fn new() -> Self {
        let vacant = (Footprint { start: 0, end: 0, pattern: None }, Access::Read);
        Self { top: 0, overflow: [const { RegionMap::new() }; 2], slots: [vacant; SLOTS] }
    }

    fn live(&self, occupied: &Occupied) -> impl Iterator<Item = &(Footprint, Access)> {
        let slots = self.slots.iter().zip(occupied).take(self.top);
        slots.filter(|(_, occupied)| occupied.load(Ordering::Acquire)).map(|(slot, _)| slot)
    }

    /// Whether a live borrow conflicts with the one that is described.
    #[inline(always)]
    pub(super) fn blocks(
        &mut self,
        occupied: &Occupied,
        region: &Region<'_>,
        access: Access,
    ) -> bool {
        self.live(occupied).any(|(held, how)| how.excludes(access) && held.region().meets(region))
            || (!self.overflow.iter().all(RegionMap::is_empty)
                && self.overflow_blocks(region, access))
    }

    #[cold]
    #[inline(never)]
    fn overflow_blocks(&mut self, region: &Region<'_>, access: Access) -> bool {
        access.conflicts().any(|how| self.overflow[how as usize].meeting(region).next().is_some())
    }

    /// Records a borrow. Returns its slot, or a number from `SLOTS` up for [`Ledger::remove`].
    #[inline]
    pub(super) fn insert(
        &mut self,
        occupied: &Occupied,
        region: &Region<'_>,
        access: Access,
    ) -> usize {
        let is_free = |slot: &usize| !occupied[*slot].load(Ordering::Acquire);
        let Some(slot) = (0..SLOTS).find(is_free) else {
            return self.insert_in_overflow(region, access);
        };
        // Field by field, so that a borrow with no pattern does not copy the room for one.
        let (held, how) = &mut self.slots[slot];
        *how = access;
        held.start = region.start;
        held.end = region.end;
        match region.pattern {
            Some(pattern) => held.pattern = Some(*pattern),
            None => held.pattern = None,
        }
        while self.top > slot + 1 && is_free(&(self.top - 1)) {
            self.top -= 1;
        }
        self.top = self.top.max(slot + 1);
        occupied[slot].store(true, Ordering::Relaxed);
        slot
    }

    /// The lowest bit of the number past `SLOTS` says which map the borrow is in.
    #[cold]
    fn insert_in_overflow(&mut self, region: &Region<'_>, access: Access) -> usize {
        SLOTS + 2 * self.overflow[access as usize].insert(region, ()) + access as usize
    }

    /// Ends a borrow that found no slot.
    pub(super) fn remove(&mut self, number: usize) {
        self.overflow[(number - SLOTS) % 2].remove((number - SLOTS) / 2);
    }

    /// A range that covers every live borrow with this access, if there is one.
    pub(super) fn hull(&mut self, occupied: &Occupied, access: Access) -> Option<Range<usize>> {
        let cover = |a: Range<usize>, b: Range<usize>| a.start.min(b.start)..a.end.max(b.end);
        let overflow = self.overflow[access as usize].hulls().reduce(cover);
        let slots = self.live(occupied).filter(|(_, how)| *how == access);
        slots.map(|(held, _)| held.start..held.end).chain(overflow).reduce(cover)
    }
}
