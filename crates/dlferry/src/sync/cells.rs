//! The two cells that threads share: a lock for sections of a few instructions, and a reference
//! that can be replaced.

#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering;

use super::{AtomicBool, AtomicPtr, constructor, spin_loop, yield_now};

/// A lock that spins. Unlike `Mutex`, it unlocks with a plain store, which halves the cost of a borrow, and it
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
}

impl<T> Deref for SpinGuard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the guard holds the lock, so nothing else can reach the value.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for SpinGuard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the guard holds the lock, so nothing else can reach the value.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for SpinGuard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.0.locked.store(false, Ordering::Release);
    }
}

/// A reference to a static value, which any thread can read with one load, or replace.
pub(crate) struct StaticRef<T: 'static>(AtomicPtr<T>, PhantomData<&'static T>);

impl<T> StaticRef<T> {
    constructor! {
        pub(crate) fn new(value: &'static T) -> Self {
            Self(AtomicPtr::new(std::ptr::from_ref(value).cast_mut()), PhantomData)
        }
    }

    #[inline(always)]
    pub(crate) fn get(&self) -> &'static T {
        // SAFETY: only static references are stored.
        unsafe { &*self.0.load(Ordering::Acquire) }
    }

    pub(crate) fn set(&self, value: &'static T) {
        self.0.store(std::ptr::from_ref(value).cast_mut(), Ordering::Release);
    }
}
