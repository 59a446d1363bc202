//! Global state across `fork` and exit. A forked child inherits all memory but only one thread.
//!
//! | State | Scheme | Used by |
//! |---|---|---|
//! | data that the child still needs | [`hold_across_fork`] | borrows, the release queue, watches, holds, lent streams, the indices of shared memory and of mapped files |
//! | threads, and what only they use | `PerProcess` | the copy pool, the thread that frees CUDA memory |
//!
//! `fork` takes the held locks in no fixed order, so no code may take one while it holds another.

#![allow(unsafe_code)]

use std::any::Any;
use std::cell::Cell;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering};

thread_local! {
    /// The guards of a `fork` in progress. It has no destructor, so that it is still there while
    /// a thread's other locals drop, and it is unallocated between forks.
    static GUARDS: Cell<ManuallyDrop<Vec<Box<dyn Any>>>> =
        const { Cell::new(ManuallyDrop::new(Vec::new())) };
}

/// Keeps a lock's guard until the `fork` that is about to happen has finished.
pub(crate) fn keep_during_fork(guard: impl Any) {
    let mut guards = GUARDS.take();
    guards.push(Box::new(guard));
    GUARDS.set(guards);
}

/// Calls `lock` before every later `fork`. Afterwards, both processes drop the guards that were kept.
pub(crate) fn before_fork(lock: extern "C" fn()) {
    /// Of the calls that follow a `fork`, the first frees every lock.
    extern "C" fn unlock() {
        drop(ManuallyDrop::into_inner(GUARDS.take()));
    }
    #[cfg(all(unix, not(miri)))]
    // SAFETY: the handlers are safe functions, and extensions are never unloaded.
    unsafe {
        libc::pthread_atfork(Some(lock), Some(unlock), Some(unlock));
    }
    #[cfg(not(all(unix, not(miri))))]
    let _ = (lock, unlock);
}

/// Takes a global lock before every later `fork`, and frees it in both processes afterwards, so
/// that the child cannot inherit it from a thread that the child does not have. The argument is an
/// expression that takes the lock. Use this in one place for each lock, or `fork` would wait for
/// itself. That place may run any number of times.
macro_rules! hold_across_fork {
    ($lock:expr) => {{
        use std::sync::atomic::{AtomicBool, Ordering};

        static IS_HOOKED: AtomicBool = AtomicBool::new(false);
        extern "C" fn lock() {
            $crate::sync::keep_during_fork($lock);
        }
        if !IS_HOOKED.load(Ordering::Relaxed) && !IS_HOOKED.swap(true, Ordering::Relaxed) {
            $crate::sync::before_fork(lock);
        }
    }};
}

/// Defines a function that locks a global, and that has `fork` hold the lock from its first call on.
macro_rules! fork_safe_global {
    ($(#[$doc:meta])* fn $name:ident() -> $type:ty = $initial:expr;) => {
        $(#[$doc])*
        fn $name() -> $crate::sync::SpinGuard<'static, $type> {
            static VALUE: $crate::sync::SpinLock<$type> = $crate::sync::SpinLock::new($initial);
            $crate::sync::hold_across_fork!(VALUE.lock());
            VALUE.lock()
        }
    };
}
pub(crate) use {fork_safe_global, hold_across_fork};

/// Runs `handler` when the process exits, before the handlers of libraries loaded earlier.
pub(crate) fn at_exit(handler: extern "C" fn()) {
    unsafe extern "C" {
        safe fn atexit(handler: extern "C" fn()) -> std::ffi::c_int;
    }
    atexit(handler);
}

/// A global of which each process has its own. A child never touches, or drops, its parent's.
pub(crate) struct PerProcess<T: 'static> {
    /// Null, or a leaked value with the id of the process that made it.
    latest: AtomicPtr<(u32, T)>,
    shared: PhantomData<&'static T>,
}

impl<T: Default + Sync> PerProcess<T> {
    pub(crate) const fn new() -> Self {
        Self { latest: AtomicPtr::new(null_mut()), shared: PhantomData }
    }

    /// This process's value, which starts as the default.
    pub(crate) fn get(&self) -> &'static T {
        let process = std::process::id();
        loop {
            let latest = self.latest.load(Ordering::Acquire);
            // SAFETY: the pointer is null or was published below, and is then never freed.
            match unsafe { latest.as_ref() } {
                Some((owner, value)) if *owner == process => return value,
                _ => {}
            }
            let fresh = Box::into_raw(Box::new((process, T::default())));
            if self
                .latest
                .compare_exchange(latest, fresh, Ordering::AcqRel, Ordering::Acquire)
                .is_err()
            {
                // SAFETY: another thread was first, so `fresh` was never published.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}
