//! Calls a closure from a function that is compiled for a vector level.

#![allow(unsafe_code)]

use std::sync::atomic::Ordering;

use dlferry_kernel::memory::Vectors;

use crate::engine::simd::{CHOSEN, Level};

macro_rules! levels {
    ($($name:ident: $level:ident, $features:literal, $is_available:path;)*) => {$(
        #[inline(always)]
        pub fn $name<T>(work: impl FnOnce(Vectors) -> T) -> T {
            #[inline(never)]
            #[target_feature(enable = $features)]
            fn call<T>(work: impl FnOnce(Vectors) -> T) -> T {
                work(Vectors::$level)
            }
            // Only an available level is ever chosen, and asking about that is the quicker test.
            let levels = Level::$level as u8..=Level::Avx512 as u8;
            let is_chosen = levels.contains(&CHOSEN.load(Ordering::Relaxed));
            assert!(is_chosen || $is_available(), "only an available level is handed out");
            // SAFETY: the processor has those features.
            unsafe { call(work) }
        }
    )*};
}

levels! {
    call_with_avx2: Avx2, "avx2,f16c,fma", super::has_avx2;
    call_with_avx512: Avx512, "avx2,f16c,fma,avx512f,avx512bw,avx512dq,avx512vl", super::has_avx512;
}
