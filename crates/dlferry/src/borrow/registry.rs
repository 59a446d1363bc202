//! Every live borrow, kept so that threads on separate memory share no written cache line.
//!
//! The registry is divided into *stripes*. Each thread records its borrows in one stripe, under that
//! stripe's lock. A stripe also publishes two *hulls*: one range of addresses that covers all its
//! readers, and one that covers all its writers. On the fast path hulls only grow, so a thread that
//! keeps to its own arrays soon stops writing them.
//!
//! A new borrow first grows its own hull to cover it, with a fence after any growth. It then looks
//! at the hulls of the other stripes. So if two borrows race for the same memory, at least one of
//! them sees the other's hull. That borrow takes the slow path: it locks every stripe, checks
//! exactly, and shrinks all the hulls.

use std::ops::Range;
use std::sync::atomic::Ordering;

use super::abi::{CONFLICT, Guest, GuestReply, REPLACED};
use super::ledger::{Ledger, Occupied, SLOTS};
use super::{Access, Region};
use crate::sync::{AtomicBool, AtomicUsize, SpinGuard, SpinLock, array_of, constructor, fence};

pub(super) const STRIPES: usize = if cfg!(dlferry_loom) { 2 } else { 16 };

/// A bit past those of the stripes. While it is set in `active`, every borrow takes the slow path.
const SLOW_PATH: usize = 1 << STRIPES;

/// Gives a value two cache lines to itself, since processors fetch them in pairs.
#[repr(align(128))]
struct CachePadded<T>(T);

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

    /// The two ends may be read at different moments. Each end still bounds the borrows that were
    /// live throughout, and the fence takes care of the borrows that began in between.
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
    hulls: CachePadded<[Hull; 2]>,
}

impl Stripe {
    constructor! {
        fn new() -> Self {
            Self {
                occupied: array_of![AtomicBool::new(false); SLOTS],
                ledger: SpinLock::new(Ledger::new()),
                hulls: CachePadded([Hull::empty(), Hull::empty()]),
            }
        }
    }
}

/// How this registry relates to the registries of other extensions.
struct Siblings {
    /// Whether another registry takes this extension's new borrows.
    replaced: bool,
    /// The registries that this one has replaced, while they may still have live borrows.
    guests: Vec<Guest>,
}

pub(super) struct Registry {
    /// By access, a bit for each stripe whose hull is not empty.
    active: CachePadded<[AtomicUsize; 2]>,
    stripes: [Stripe; STRIPES],
    siblings: SpinLock<Siblings>,
}

/// Every lock of a registry.
pub(super) struct AllLocks<'a> {
    registry: &'a Registry,
    ledgers: [SpinGuard<'a, Ledger>; STRIPES],
    siblings: SpinGuard<'a, Siblings>,
}

impl Registry {
    constructor! {
        pub(super) fn new() -> Self {
            Self {
                active: CachePadded([AtomicUsize::new(0), AtomicUsize::new(0)]),
                stripes: array_of![Stripe::new(); STRIPES],
                siblings: SpinLock::new(Siblings { replaced: false, guests: Vec::new() }),
            }
        }
    }

    /// Records a borrow in stripe `home`, and returns a token for [`Registry::release`]. If it
    /// cannot, it returns [`CONFLICT`], or [`REPLACED`] if another registry has taken over.
    #[inline]
    pub(super) fn acquire(&self, home: usize, region: &Region<'_>, access: Access) -> usize {
        let stripe = &self.stripes[home];
        let mut ledger = stripe.ledger.lock();
        self.cover(home, region, access);
        if self.others_may_block(home, region, access) {
            drop(ledger);
            return self.acquire_slowly(home, *region, access);
        }
        if ledger.blocks(&stripe.occupied, region, access) {
            return CONFLICT;
        }
        ledger.insert(&stripe.occupied, region, access) * STRIPES + home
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
        access.conflicts().any(any_hull_meets)
    }

    #[cold]
    fn acquire_slowly(&self, home: usize, region: Region<'_>, access: Access) -> usize {
        if self.a_guest_blocks(&region, access) {
            return CONFLICT;
        }
        let mut all = self.lock_all();
        if all.siblings.replaced {
            return REPLACED;
        }
        let outcome = if all.blocks(&region, access) {
            CONFLICT
        } else {
            all.ledgers[home].insert(&self.stripes[home].occupied, &region, access) * STRIPES + home
        };
        all.publish();
        outcome
    }

    /// Guests are asked with no lock held, because `fork` takes their locks and this registry's in
    /// no fixed order.
    fn a_guest_blocks(&self, region: &Region<'_>, access: Access) -> bool {
        let guests = self.siblings.lock().guests.clone();
        guests.into_iter().any(|guest| {
            let reply = guest.0(region.start, region.end, region.pattern, access == Access::Write);
            if reply == GuestReply::GONE {
                self.siblings.lock().guests.retain(|other| !std::ptr::fn_addr_eq(other.0, guest.0));
            }
            reply == GuestReply::BLOCKED
        })
    }

    pub(super) fn lock_all(&self) -> AllLocks<'_> {
        let ledgers = std::array::from_fn(|stripe| self.stripes[stripe].ledger.lock());
        AllLocks { registry: self, ledgers, siblings: self.siblings.lock() }
    }
}

impl AllLocks<'_> {
    fn blocks(&mut self, region: &Region<'_>, access: Access) -> bool {
        let mut stripes = self.registry.stripes.iter().zip(&mut self.ledgers);
        stripes.any(|(stripe, ledger)| ledger.blocks(&stripe.occupied, region, access))
    }

    /// Shrinks every hull to the borrows that are live. Returns whether there are any.
    fn publish(&mut self) -> bool {
        let Registry { active, stripes, .. } = self.registry;
        let mut any = false;
        for access in [Access::Read, Access::Write] {
            let mut mask = 0;
            for (index, (stripe, ledger)) in stripes.iter().zip(&mut self.ledgers).enumerate() {
                let hull = ledger.hull(&stripe.occupied, access);
                mask |= usize::from(hull.is_some()) << index;
                let hull = hull.unwrap_or(Range { start: usize::MAX, end: 0 });
                stripe.hulls.0[access as usize].set(hull);
            }
            any |= mask != 0;
            let is_slow = self.siblings.replaced || !self.siblings.guests.is_empty();
            active.0[access as usize]
                .store(mask | (SLOW_PATH * usize::from(is_slow)), Ordering::Release);
        }
        any
    }

    /// From now on, asks `guest` about each new borrow, until the guest has no borrows left.
    pub(super) fn welcome(&mut self, guest: Guest) {
        self.siblings.guests.push(guest);
        self.publish();
    }

    /// Takes no more borrows. The live ones stay, and [`AllLocks::reply`] speaks for them.
    pub(super) fn hand_over(&mut self) {
        self.siblings.replaced = true;
        self.publish();
    }

    /// Answers the registry that has replaced this one, about a borrow that it wants to grant.
    pub(super) fn reply(&mut self, region: &Region<'_>, access: Access) -> GuestReply {
        if self.blocks(region, access) {
            GuestReply::BLOCKED
        } else if self.siblings.replaced && !self.publish() {
            GuestReply::GONE
        } else {
            GuestReply::CLEAR
        }
    }
}
