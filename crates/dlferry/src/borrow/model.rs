//! The registry under loom, which tries the interleavings and the stale reads that the memory
//! model allows. It has two stripes of two slots here.
//!
//! A granted borrow touches a cell, and loom fails any two touches of which one writes and
//! neither happens before the other. That covers both exclusion and the order of hand-overs.

use std::ops::Range;

use loom::cell::UnsafeCell;
use loom::thread;

use super::Access::{self, Read, Write};
use super::abi::{CONFLICT, Guest, Table};
use super::ledger::SLOTS;
use super::registry::Registry;
use super::table;
use super::{Pattern, Region};
use crate::sync::{SKIP_FENCES, SpinLock, global};

/// The addresses of the cell, and some on either side of it.
const CELL: Range<usize> = 100..108;
const BELOW: Range<usize> = 10..18;
const ABOVE: Range<usize> = 200..208;

struct Memory(UnsafeCell<()>);

global!(static MEMORY: Memory = Memory(UnsafeCell::new(())));
// Another extension's registry. Ours is the one behind `table`.
global!(static HOST: Registry = Registry::new());

static HOST_TABLE: Table = {
    extern "C" fn acquire(start: usize, end: usize, _: Option<&Pattern>, write: bool) -> usize {
        borrow(0, start..end, Access::of(write)).unwrap_or(CONFLICT)
    }
    extern "C" fn release(token: usize) {
        HOST.release(token);
    }
    extern "C" fn welcome(guest: Guest) {
        HOST.lock_all().welcome(guest);
    }
    Table { version: 1, acquire, release, welcome }
};

fn region(Range { start, end }: Range<usize>) -> Region<'static> {
    Region { start, end, pattern: None }
}

fn borrow(stripe: usize, range: Range<usize>, access: Access) -> Option<usize> {
    Some(HOST.acquire(stripe, &region(range), access)).filter(|token| *token != CONFLICT)
}

fn touch(access: Access) {
    match access {
        Read => MEMORY.0.with(|_| ()),
        Write => MEMORY.0.with_mut(|_| ()),
    }
}

/// Borrows the cell, touches it and lets go. Says whether the borrow was granted.
fn visit(stripe: usize, access: Access) -> bool {
    let token = borrow(stripe, CELL, access);
    token.inspect(|_| touch(access)).map(|token| HOST.release(token)).is_some()
}

/// Borrows and touches the cell through this library's table, whichever registry that leads to.
fn visit_as_guest(access: Access) -> bool {
    let entry = table::acquire(region(CELL), access);
    entry.inspect(|_| touch(access)).map(|(table, token)| (table.release)(token)).is_some()
}

/// Leaves the stripe's hull covering `range`, with no borrow behind it.
fn warm(stripe: usize, range: Range<usize>, access: Access) {
    HOST.release(borrow(stripe, range, access).unwrap());
}

fn race<A: 'static, B>(a: impl FnOnce() -> A + 'static, b: impl FnOnce() -> B) -> (A, B) {
    let other = thread::spawn(a);
    let b = b();
    (other.join().unwrap(), b)
}

/// Afterwards nothing may be left borrowed. `LOOM_MAX_PREEMPTIONS` deepens the search.
fn check(scenario: impl Fn() + Send + Sync + 'static) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(2);
    model.check(move || {
        // Made before any thread starts, since a first use would order the threads.
        let _ = (&*MEMORY, &*HOST);
        scenario();
        assert!(visit(0, Write) && visit(1, Write));
    });
}

#[test]
fn the_lock_orders_its_holders() {
    global!(static LOCK: SpinLock<()> = SpinLock::new(()));
    fn hold() {
        let _guard = LOCK.lock();
        touch(Write);
    }
    check(|| {
        hold();
        race(hold, hold);
    });
}

/// From hulls that are empty, that must grow up or down, and that already cover the cell.
fn race_for_the_cell(theirs: Access) {
    let hulls = [None, Some(BELOW), Some(ABOVE), Some(CELL)];
    for (their_hull, our_hull) in hulls.iter().flat_map(|a| hulls.iter().map(move |b| (a, b))) {
        let their_hull = their_hull.clone();
        let our_hull = our_hull.clone();
        check(move || {
            their_hull.iter().for_each(|hull| warm(0, hull.clone(), theirs));
            our_hull.iter().for_each(|hull| warm(1, hull.clone(), Write));
            assert_ne!(race(move || visit(0, theirs), || visit(1, Write)), (false, false));
        });
    }
}

#[test]
fn writers_on_two_stripes_exclude_each_other() {
    race_for_the_cell(Write);
}

#[test]
fn a_reader_and_a_writer_on_two_stripes_exclude_each_other() {
    race_for_the_cell(Read);
}

#[test]
#[should_panic(expected = "Causality violation")]
fn without_the_fence_two_writers_both_get_in() {
    SKIP_FENCES.set(true);
    race_for_the_cell(Write);
}

#[test]
fn threads_that_share_a_stripe_exclude_each_other() {
    check(|| assert_ne!(race(|| visit(0, Read), || visit(0, Write)), (false, false)));
}

/// The second borrow finds its hull already grown by the first, and makes no fence of its own.
#[test]
fn a_borrow_may_rely_on_the_fence_of_an_earlier_one() {
    check(|| {
        let grow_and_visit = || {
            warm(0, BELOW, Read);
            warm(0, ABOVE, Read);
            visit(0, Read)
        };
        assert_ne!(race(grow_and_visit, || visit(1, Write)), (false, false));
    });
}

#[test]
fn borrows_that_do_not_conflict_are_never_refused() {
    check(|| assert_eq!(race(|| visit(0, Read), || visit(1, Read)), (true, true)));
    check(|| {
        warm(0, BELOW, Write);
        warm(0, ABOVE, Write);
        assert!(race(|| warm(0, BELOW, Write), || visit(1, Write)).1);
    });
}

/// A stale hull sends one thread down the slow path, which shrinks the hull that the other
/// is relying on.
#[test]
fn shrinking_the_hulls_loses_no_borrow() {
    check(|| {
        warm(0, BELOW.start..ABOVE.end, Write);
        let shrink_and_visit = || {
            warm(1, ABOVE, Write);
            visit(1, Write)
        };
        assert_ne!(race(|| visit(0, Write), shrink_and_visit), (false, false));
    });
}

/// In a slot and in the overflow, with the next borrow on the same stripe and on the other.
#[test]
fn a_borrow_may_end_on_another_thread() {
    for (fillers, stripe) in [(0, 0), (0, 1), (1, 0), (SLOTS, 0), (SLOTS, 1)] {
        check(move || {
            (0..fillers).for_each(|_| _ = borrow(0, BELOW, Read).unwrap());
            let token = borrow(0, CELL, Write).unwrap();
            let finish = move || {
                touch(Write);
                HOST.release(token);
            };
            race(finish, || visit(stripe, Write));
        });
    }
}

#[test]
fn a_borrow_that_races_with_joining_is_seen_by_the_host() {
    check(|| {
        assert!(visit_as_guest(Write));
        let join_and_visit = || {
            table::join(&HOST_TABLE);
            visit(1, Write)
        };
        assert_ne!(race(|| visit_as_guest(Write), join_and_visit), (false, false));
    });
}

#[test]
fn a_replaced_registry_answers_for_its_borrows_until_they_end() {
    check(|| {
        let (table, token) = table::acquire(region(CELL), Write).unwrap();
        table::join(&HOST_TABLE);
        assert!(!visit(1, Read) && !visit_as_guest(Read));
        let finish = move || {
            touch(Write);
            (table.release)(token);
            visit(0, Write)
        };
        race(finish, || visit(1, Write));
    });
}

#[test]
fn two_threads_may_join_at_once() {
    check(|| {
        let (table, token) = table::acquire(region(CELL), Write).unwrap();
        let join_and_visit = || {
            table::join(&HOST_TABLE);
            visit_as_guest(Read)
        };
        assert_eq!(race(join_and_visit, join_and_visit), (false, false));
        (table.release)(token);
    });
}
