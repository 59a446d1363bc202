//! Every live borrow, kept so that threads on separate memory share no written cache line.
//!
//! Each thread records its borrows in one stripe, under that stripe's lock. A stripe also
//! publishes two hulls: ranges that cover its readers and its writers. Hulls only grow on
//! the fast path, so a thread that keeps to its own arrays stops writing them.
//!
//! A new borrow first makes its own hull cover it, with a fence after any growth, and then
//! looks at the other stripes' hulls. Of two racing borrows that meet, at least one therefore
//! sees the other. That one locks every stripe, checks exactly, and shrinks all the hulls.

use std::ops::Range;
use std::sync::atomic::Ordering;

use super::Access;
use super::Region;
use super::abi::{Guest, GuestReply};
use super::ledger::{Ledger, Occupied, SLOTS};
use crate::sync::{AtomicBool, AtomicUsize, SpinGuard, SpinLock, array_of, constructor, fence};

pub(super) const STRIPES: usize = if cfg!(dlferry_loom) { 2 } else { 16 };

/// Set among the writing stripes to send every borrow down the slow path.
const DETOUR: usize = 1 << STRIPES;

/// Why a borrow was not recorded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Refusal {
    Conflict,
    /// Another registry has taken over.
    Replaced,
}

/// Two cache lines, since processors fetch them in pairs.
#[repr(align(128))]
struct Apart<T>(T);

struct Hull {
    start: AtomicUsize,
    end: AtomicUsize,
}

impl Hull {
    constructor! {
        fn empty() -> Self {
            Self { start: AtomicUsize::new(usize::MAX), end: AtomicUsize::new(0) }
        }
    }

    /// The two ends may come from different moments. Each still bounds the borrows that were
    /// live throughout, and the fence covers those that came in between.
    #[inline]
    fn get(&self) -> Range<usize> {
        self.start.load(Ordering::Acquire)..self.end.load(Ordering::Acquire)
    }

    fn set(&self, range: Range<usize>) {
        self.start.store(range.start, Ordering::Release);
        self.end.store(range.end, Ordering::Release);
    }
}

struct Stripe {
    occupied: Occupied,
    ledger: SpinLock<Ledger>,
    /// By access. Written only under the ledger's lock.
    hulls: Apart<[Hull; 2]>,
}

impl Stripe {
    constructor! {
        fn new() -> Self {
            Self {
                occupied: array_of![AtomicBool::new(false); SLOTS],
                ledger: SpinLock::new(Ledger::new()),
                hulls: Apart([Hull::empty(), Hull::empty()]),
            }
        }
    }
}

/// How this registry stands to those of other extensions.
struct Relations {
    replaced: bool,
    guests: Vec<Guest>,
}

pub(super) struct Registry {
    /// By access, a bit for each stripe whose hull is not empty.
    active: Apart<[AtomicUsize; 2]>,
    stripes: [Stripe; STRIPES],
    relations: SpinLock<Relations>,
}

/// Every lock of a registry.
pub(super) struct Exclusive<'a> {
    registry: &'a Registry,
    ledgers: [SpinGuard<'a, Ledger>; STRIPES],
    relations: SpinGuard<'a, Relations>,
}

impl Registry {
    constructor! {
        pub(super) fn new() -> Self {
            Self {
                active: Apart([AtomicUsize::new(0), AtomicUsize::new(0)]),
                stripes: array_of![Stripe::new(); STRIPES],
                relations: SpinLock::new(Relations { replaced: false, guests: Vec::new() }),
            }
        }
    }

    /// Records a borrow in stripe `home`, and returns a token for [`Registry::release`].
    #[inline]
    pub(super) fn acquire(
        &self,
        home: usize,
        region: &Region<'_>,
        access: Access,
    ) -> Result<usize, Refusal> {
        let stripe = &self.stripes[home];
        let mut ledger = stripe.ledger.lock();
        self.cover(home, region, access);
        if self.others_may_block(home, region, access) {
            drop(ledger);
            return self.acquire_slowly(home, *region, access);
        }
        if ledger.blocks(&stripe.occupied, region, access) {
            return Err(Refusal::Conflict);
        }
        Ok(ledger.insert(&stripe.occupied, region, access) * STRIPES + home)
    }

    #[inline]
    pub(super) fn release(&self, token: usize) {
        let stripe = &self.stripes[token % STRIPES];
        let number = token / STRIPES;
        match stripe.occupied.get(number) {
            Some(occupied) => occupied.store(false, Ordering::Release),
            None => Self::release_from_overflow(stripe, number),
        }
    }

    #[cold]
    fn release_from_overflow(stripe: &Stripe, number: usize) {
        stripe.ledger.lock().remove(number);
    }

    /// Grows a hull of `home`, whose lock the caller holds, to cover `region`.
    #[inline]
    fn cover(&self, home: usize, region: &Region<'_>, access: Access) {
        let hull = &self.stripes[home].hulls.0[access as usize];
        let Range { start, end } = hull.get();
        if region.start < start || end < region.end {
            hull.set(start.min(region.start)..end.max(region.end));
            if end == 0 {
                self.active.0[access as usize].fetch_or(1 << home, Ordering::AcqRel);
            }
            fence(Ordering::SeqCst);
        }
    }

    #[inline]
    fn others_may_block(&self, home: usize, region: &Region<'_>, access: Access) -> bool {
        let any_hull_meets = |held: Access| {
            let mut others = self.active.0[held as usize].load(Ordering::Acquire) & !(1 << home);
            while others != 0 {
                let Some(stripe) = self.stripes.get(others.trailing_zeros() as usize) else {
                    return true;
                };
                let hull = stripe.hulls.0[held as usize].get();
                if hull.start < region.end && region.start < hull.end {
                    return true;
                }
                others &= others - 1;
            }
            false
        };
        any_hull_meets(Access::Write) || (access == Access::Write && any_hull_meets(Access::Read))
    }

    #[cold]
    fn acquire_slowly(
        &self,
        home: usize,
        region: Region<'_>,
        access: Access,
    ) -> Result<usize, Refusal> {
        if self.a_guest_blocks(&region, access) {
            return Err(Refusal::Conflict);
        }
        let mut all = self.lock_all();
        if all.relations.replaced {
            return Err(Refusal::Replaced);
        }
        let outcome = if all.blocks(&region, access) {
            Err(Refusal::Conflict)
        } else {
            let number = all.ledgers[home].insert(&self.stripes[home].occupied, &region, access);
            Ok(number * STRIPES + home)
        };
        all.publish();
        outcome
    }

    /// Guests are asked with no lock held: `fork` takes theirs and ours in no fixed order.
    fn a_guest_blocks(&self, region: &Region<'_>, access: Access) -> bool {
        let guests = self.relations.lock().guests.clone();
        guests.into_iter().any(|guest| {
            let reply = guest.ask(region, access);
            if reply == GuestReply::GONE {
                self.relations.lock().guests.retain(|other| !other.is(guest));
            }
            reply == GuestReply::BLOCKED
        })
    }

    pub(super) fn lock_all(&self) -> Exclusive<'_> {
        let ledgers = std::array::from_fn(|stripe| self.stripes[stripe].ledger.lock());
        Exclusive { registry: self, ledgers, relations: self.relations.lock() }
    }
}

impl Exclusive<'_> {
    fn blocks(&self, region: &Region<'_>, access: Access) -> bool {
        let mut stripes = self.registry.stripes.iter().zip(&self.ledgers);
        stripes.any(|(stripe, ledger)| ledger.blocks(&stripe.occupied, region, access))
    }

    /// Shrinks every hull to the borrows that are live. Returns whether there are any.
    fn publish(&self) -> bool {
        let Registry { active, stripes, .. } = self.registry;
        let mut any = false;
        for access in [Access::Read, Access::Write] {
            let mut mask = 0;
            for (index, (stripe, ledger)) in stripes.iter().zip(&self.ledgers).enumerate() {
                let hull = ledger.hull(&stripe.occupied, access);
                mask |= usize::from(hull.is_some()) << index;
                let hull = hull.unwrap_or(Range { start: usize::MAX, end: 0 });
                stripe.hulls.0[access as usize].set(hull);
            }
            any |= mask != 0;
            let detour = self.relations.replaced || !self.relations.guests.is_empty();
            active.0[access as usize]
                .store(mask | (DETOUR * usize::from(detour)), Ordering::Release);
        }
        any
    }

    /// From now on, asks `guest` about each new borrow, until it has none of its own left.
    pub(super) fn welcome(&mut self, guest: Guest) {
        self.relations.guests.push(guest);
        self.publish();
    }

    /// Takes no more borrows. The live ones stay, and [`Exclusive::reply`] speaks for them.
    #[cfg_attr(not(feature = "pyo3"), allow(dead_code))]
    pub(super) fn hand_over(&mut self) {
        self.relations.replaced = true;
        self.publish();
    }

    #[cfg_attr(not(feature = "pyo3"), allow(dead_code))]
    pub(super) fn reply(&self, region: &Region<'_>, access: Access) -> GuestReply {
        if self.blocks(region, access) {
            GuestReply::BLOCKED
        } else if self.relations.replaced && !self.publish() {
            GuestReply::GONE
        } else {
            GuestReply::CLEAR
        }
    }
}
