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
use std::mem::ManuallyDrop;

/// A global lock that must not be inherited from a thread that the child does not have.
pub(crate) trait HeldAcrossFork {
    /// Takes the lock, and returns its guard.
    fn lock() -> impl Any;
}

thread_local! {
    /// The guards of a `fork` in progress. It has no destructor, so that it is still there while
    /// a thread's other locals drop, and it is unallocated between forks.
    static GUARDS: Cell<ManuallyDrop<Vec<Box<dyn Any>>>> =
        const { Cell::new(ManuallyDrop::new(Vec::new())) };
}

/// Takes the lock before every later `fork`, and frees it in both processes afterwards. Call this
/// once for each lock, or `fork` would wait for itself.
pub(crate) fn hold_across_fork<L: HeldAcrossFork>() {
    extern "C" fn lock<L: HeldAcrossFork>() {
        let mut guards = GUARDS.take();
        guards.push(Box::new(L::lock()));
        GUARDS.set(guards);
    }
    /// The first of these to run frees every lock.
    extern "C" fn unlock() {
        drop(ManuallyDrop::into_inner(GUARDS.take()));
    }
    #[cfg(all(unix, not(miri)))]
    // SAFETY: the handlers are safe functions, and extensions are never unloaded.
    unsafe {
        libc::pthread_atfork(Some(lock::<L>), Some(unlock), Some(unlock));
    }
    #[cfg(not(all(unix, not(miri))))]
    let _ = (lock::<L>, unlock);
}

/// Defines a function that locks a global, and that has `fork` hold the lock from its first call on.
#[cfg(any(
    feature = "cudarc",
    feature = "pyo3",
    feature = "safetensors",
    all(feature = "shared-memory", unix)
))]
macro_rules! fork_safe_global {
    ($(#[$doc:meta])* fn $name:ident() -> $type:ty = $initial:expr;) => {
        $(#[$doc])*
        fn $name() -> $crate::sync::SpinGuard<'static, $type> {
            use std::sync::atomic::{AtomicBool, Ordering};

            static VALUE: $crate::sync::SpinLock<$type> = $crate::sync::SpinLock::new($initial);
            static IS_HOOKED: AtomicBool = AtomicBool::new(false);
            struct Lock;
            impl $crate::sync::HeldAcrossFork for Lock {
                fn lock() -> impl std::any::Any {
                    VALUE.lock()
                }
            }
            if !IS_HOOKED.load(Ordering::Relaxed) && !IS_HOOKED.swap(true, Ordering::Relaxed) {
                $crate::sync::hold_across_fork::<Lock>();
            }
            VALUE.lock()
        }
    };
}
#[cfg(any(
    feature = "cudarc",
    feature = "pyo3",
    feature = "safetensors",
    all(feature = "shared-memory", unix)
))]
pub(crate) use fork_safe_global;

/// Runs `handler` when the process exits, before the handlers of libraries loaded earlier.
#[cfg(feature = "cudarc")]
pub(crate) fn at_exit(handler: extern "C" fn()) {
    unsafe extern "C" {
        safe fn atexit(handler: extern "C" fn()) -> std::ffi::c_int;
    }
    atexit(handler);
}

#[cfg(any(feature = "cudarc", feature = "rayon"))]
pub(crate) use per_process::PerProcess;

#[cfg(any(feature = "cudarc", feature = "rayon"))]
mod per_process {
    use std::marker::PhantomData;
    use std::ptr::null_mut;
    use std::sync::atomic::{AtomicPtr, Ordering};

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
                // SAFETY: a published value is never freed.
                match unsafe { latest.as_ref() } {
                    Some((owner, value)) if *owner == process => return value,
                    _ => {}
                }
                let fresh = Box::into_raw(Box::new((process, T::default())));
                let won = Ordering::AcqRel;
                let lost = Ordering::Acquire;
                if self.latest.compare_exchange(latest, fresh, won, lost).is_err() {
                    // SAFETY: another thread was first, so this one was never published.
                    drop(unsafe { Box::from_raw(fresh) });
                }
            }
        }
    }
}
