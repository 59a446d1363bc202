//! What the lock and the borrow registry are built from: `std`, or loom's stand-ins when they
//! are model-checked. Loom's types cannot be made in a constant, which is why there are macros.

#[cfg(dlferry_loom)]
pub(crate) use modelled::*;
#[cfg(not(dlferry_loom))]
pub(crate) use real::*;

#[cfg(not(dlferry_loom))]
mod real {
    pub(crate) use std::hint::spin_loop;
    pub(crate) use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, fence};
    pub(crate) use std::thread::yield_now;

    macro_rules! constructor {
        ($visibility:vis fn $($rest:tt)*) => { $visibility const fn $($rest)* };
    }
    macro_rules! array_of {
        ($item:expr; $len:expr) => {
            [const { $item }; $len]
        };
    }
    macro_rules! global {
        (static $name:ident: $type:ty = $value:expr) => {
            static $name: $type = $value;
        };
    }
    pub(crate) use {array_of, constructor, global};
}

#[cfg(dlferry_loom)]
mod modelled {
    use std::cell::Cell;
    use std::sync::atomic::Ordering;

    pub(crate) use loom::hint::spin_loop;
    pub(crate) use loom::sync::atomic::{AtomicPtr, AtomicUsize};
    pub(crate) use loom::thread::yield_now;

    pub(crate) struct AtomicBool(loom::sync::atomic::AtomicBool);

    impl AtomicBool {
        pub(crate) fn new(value: bool) -> Self {
            Self(loom::sync::atomic::AtomicBool::new(value))
        }

        /// Writes only a change. Loom would let a swap that found the lock taken land after the
        /// store that frees it, which no processor does, and then spin for ever.
        pub(crate) fn swap(&self, value: bool, order: Ordering) -> bool {
            let (Ok(old) | Err(old)) =
                self.0.compare_exchange(!value, value, order, Ordering::Relaxed);
            old
        }
    }

    impl std::ops::Deref for AtomicBool {
        type Target = loom::sync::atomic::AtomicBool;

        fn deref(&self) -> &Self::Target {
            &self.0
        }
    }

    thread_local! {
        /// For the test that the model can fail. Its threads all run on the test's own.
        pub(crate) static SKIP_FENCES: Cell<bool> = const { Cell::new(false) };
    }

    pub(crate) fn fence(order: Ordering) {
        if !SKIP_FENCES.get() {
            loom::sync::atomic::fence(order);
        }
    }

    macro_rules! constructor {
        ($function:item) => {
            $function
        };
    }
    macro_rules! array_of {
        ($item:expr; $len:expr) => {
            [(); $len].map(|()| $item)
        };
    }
    macro_rules! global {
        (static $name:ident: $type:ty = $value:expr) => {
            loom::lazy_static! { static ref $name: $type = $value; }
        };
    }
    pub(crate) use {array_of, constructor, global};
}
