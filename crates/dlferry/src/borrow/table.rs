//! The registry behind a C table, so that separately built extensions can share one.
//!
//! Each copy of this library starts with a registry of its own. The first to reach Python
//! publishes its table there, and the others [`join`] it.

use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::abi::{Guest, GuestReply, Pattern, REPLACED, TABLE_VERSION, Table};
use super::registry::{Registry, STRIPES};
use super::{Access, Region};
use crate::sync::{StaticRef, global, hold_across_fork};

global!(static REGISTRY: Registry = Registry::new());

/// This library's own table.
pub(crate) static OWN: Table = Table {
    version: TABLE_VERSION,
    acquire: own_acquire,
    release: own_release,
    welcome: own_welcome,
};

global!(static CURRENT: StaticRef<Table> = StaticRef::new(&OWN));

/// Registers a borrow, unless it conflicts with a live one.
#[inline(always)]
pub(super) fn acquire(region: Region<'_>, access: Access) -> Option<(&'static Table, usize)> {
    loop {
        let table = CURRENT.get();
        match (table.acquire)(region.start, region.end, region.pattern, access == Access::Write) {
            token @ ..REPLACED => return Some((table, token)),
            REPLACED => continue,
            _ => return None,
        }
    }
}

/// Sends this library's borrows to `host` from now on.
pub(crate) fn join(host: &'static Table) {
    extern "C" fn reply(
        start: usize,
        end: usize,
        pattern: Option<&Pattern>,
        write: bool,
    ) -> GuestReply {
        REGISTRY.lock_all().reply(&Region { start, end, pattern }, Access::of(write))
    }
    // This makes `fork` hold the locks, which the host may take before this library ever borrows.
    home_stripe();
    if !ptr::eq(host, CURRENT.get()) {
        (host.welcome)(Guest(reply));
        // Both steps happen under the locks, so that no borrow is recorded here once the host is
        // in use.
        let mut all = REGISTRY.lock_all();
        all.hand_over();
        CURRENT.set(host);
    }
}

extern "C" fn own_acquire(
    start: usize,
    end: usize,
    pattern: Option<&Pattern>,
    write: bool,
) -> usize {
    REGISTRY.acquire(home_stripe(), &Region { start, end, pattern }, Access::of(write))
}

extern "C" fn own_release(token: usize) {
    REGISTRY.release(token);
}

extern "C" fn own_welcome(guest: Guest) {
    REGISTRY.lock_all().welcome(guest);
}

/// The stripe of the calling thread. Threads take the stripes in turn.
#[inline]
fn home_stripe() -> usize {
    static THREADS: AtomicUsize = AtomicUsize::new(0);
    thread_local! {
        static NUMBER: usize = {
            hold_across_fork!(REGISTRY.lock_all());
            THREADS.fetch_add(1, Ordering::Relaxed)
        };
    }
    NUMBER.with(|number| number % STRIPES)
}
