//! Releases owners safely: a chain of them on a bounded amount of stack, and without unwinding.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::handle::Release;

/// How many releases may be nested on the stack. Each level may hold frames of Python and of a framework too.
const MAX_DEPTH: usize = 16;

struct Nesting {
    depth: Cell<usize>,
    /// The releases that were too deep to run. The vector has no destructor, so that it is still
    /// there while a thread's other locals drop. It is unallocated whenever `depth` is 0.
    postponed: Cell<ManuallyDrop<Vec<Release>>>,
}

thread_local! {
    static NESTING: Nesting = const {
        Nesting { depth: Cell::new(0), postponed: Cell::new(ManuallyDrop::new(Vec::new())) }
    };
}

/// Leaves a level even if an owner's destructor panics.
struct Level<'a>(&'a Nesting);

impl Drop for Level<'_> {
    fn drop(&mut self) {
        let Nesting { depth, postponed } = self.0;
        while depth.get() == 1 {
            let mut waiting = ManuallyDrop::into_inner(postponed.take());
            let Some(release) = waiting.pop() else { break };
            postponed.set(ManuallyDrop::new(waiting));
            // If this release panics, dropping `successor` runs the remaining ones.
            let successor = Level(self.0);
            release.run();
            std::mem::forget(successor);
        }
        depth.set(depth.get() - 1);
    }
}

/// Runs `release`: now, or before the outermost call on this thread returns.
pub(super) fn run(release: Release) {
    NESTING.with(|nesting| {
        if nesting.depth.get() == MAX_DEPTH {
            let mut postponed = nesting.postponed.take();
            postponed.push(release);
            nesting.postponed.set(postponed);
            return;
        }
        nesting.depth.set(nesting.depth.get() + 1);
        let _level = Level(nesting);
        release.run();
    });
}

/// Lets go of an owner where a panic must not unwind, such as into C. The owner's destructor may
/// panic. The panic's payload is forgotten, since its destructor could panic too.
#[inline(always)]
pub(crate) fn without_unwinding(release: impl FnOnce()) {
    std::mem::forget(catch_unwind(AssertUnwindSafe(release)));
}
