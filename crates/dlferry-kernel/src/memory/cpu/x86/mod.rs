//! The vector instructions that lie around a user's closure.

#![allow(unsafe_code)]

mod avx2;
pub mod avx512;

use core::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};

pub use avx2::*;

/// Reads the bytes of an array of numbers as vectors, or the other way round.
#[inline(always)]
fn bits<A: Copy, B: Copy>(value: A) -> B {
    const { assert!(size_of::<A>() == size_of::<B>()) };
    // SAFETY: in this module both types are plain numbers, for which any bits are valid.
    unsafe { core::mem::transmute_copy(&value) }
}

#[inline(always)]
pub fn prefetch(address: *const u8) {
    // SAFETY: a prefetch is only a hint, which may name any address.
    unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
}
