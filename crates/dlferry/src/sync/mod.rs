//! A lock for sections of a few instructions, and a way to keep it usable after `fork`.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering;

mod primitives;

pub(crate) use primitives::*;

/// Unlike `Mutex` it unlocks with a plain store, which halves the cost of a borrow, and it
/// can be unlocked in a forked child.
pub(crate) struct SpinLock<T> {
    locked: AtomicBool,
    value: UnsafeCell<T>,
}

// SAFETY: the lock lets one thread at a time reach the value.
unsafe impl<T: Send> Sync for SpinLock<T> {}

pub(crate) struct SpinGuard<'a, T>(&'a SpinLock<T>, PhantomData<&'a mut T>);

impl<T> SpinLock<T> {
    constructor! {
        pub(crate) fn new(value: T) -> Self {
            Self { locked: AtomicBool::new(false), value: UnsafeCell::new(value) }
        }
    }

    #[inline]
    pub(crate) fn lock(&self) -> SpinGuard<'_, T> {
        while self.locked.swap(true, Ordering::Acquire) {
            self.wait();
        }
        SpinGuard(self, PhantomData)
    }

    #[cold]
    fn wait(&self) {
        let mut spins = 0;
        while self.locked.load(Ordering::Relaxed) {
            if spins < 100 {
                spins += 1;
                spin_loop();
            } else {
                yield_now();
            }
        }
    }

    /// # Safety
    /// This thread must have locked the lock and forgotten the guard.
    pub(crate) unsafe fn force_unlock(&self) {
        self.locked.store(false, Ordering::Release);
    }
}

impl<T> Deref for SpinGuard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the guard holds the lock.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for SpinGuard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the guard holds the lock.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for SpinGuard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.0.locked.store(false, Ordering::Release);
    }
}

/// Runs `before` ahead of every `fork`, and `after` behind it in both processes. Holding a
/// lock between them keeps a child from inheriting it from a thread that it does not have.
///
/// # Safety
/// `after` must be sound to call once after each call of `before`, on the same thread.
pub(crate) unsafe fn around_fork(before: extern "C" fn(), after: unsafe extern "C" fn()) {
    #[cfg(all(unix, not(miri)))]
    // SAFETY: the caller's promise.
    unsafe {
        libc::pthread_atfork(Some(before), Some(after), Some(after));
    }
    #[cfg(not(all(unix, not(miri))))]
    let _ = (before, after);
}
