//! Arithmetic on a whole group of floats.
//!
//! The compiler reliably makes vector instructions of a user's closure only if its values come from
//! vectors and go to vectors. So on x86-64 everything around the closure is written with vector types.

#![allow(unsafe_code)]

#[cfg(all(target_arch = "x86_64", not(miri)))]
use super::x86;
use super::{Chunk, GROUP, LANES, Vectors, in_groups, joined_up};
use crate::Number;
use crate::row::Join;
#[cfg(all(target_arch = "x86_64", not(miri)))]
use crate::row::Joining;

/// Returns what the x86 function gives, if the level has it.
macro_rules! on_x86 {
    ($vectors:expr, $call:expr) => {
        #[cfg(all(target_arch = "x86_64", not(miri)))]
        if $vectors != $crate::memory::Vectors::Portable {
            // SAFETY: both other levels have AVX2 and F16C, and the caller vouches for the level.
            return unsafe { $call };
        }
    };
}
pub(super) use on_x86;

/// Returns what the function of AVX-512 gives, if a chunk of `f32` fills one of its registers.
macro_rules! on_avx512 {
    ($chunk:expr, $call:expr) => {
        #[cfg(all(target_arch = "x86_64", not(miri)))]
        if $chunk.vectors == $crate::memory::Vectors::Avx512 && $chunk.width == LANES {
            // SAFETY: the caller vouches for the level, and for the memory of the chunk.
            #[allow(unused_unsafe)]
            return unsafe { $call };
        }
    };
}
pub(super) use on_avx512;

/// A float that lanes are combined in.
///
/// Each function needs the processor to have the vectors that it is given.
#[allow(clippy::missing_safety_doc, unused_variables)]
pub trait Grouped: Number {
    /// Combines each value with its twin.
    #[inline(always)]
    unsafe fn joined<J: Join>(
        a: [Self; GROUP],
        b: [Self; GROUP],
        vectors: Vectors,
    ) -> [Self; GROUP] {
        joined_plainly::<_, J>(a, b)
    }

    /// Combines each value of a chunk that has all the lanes with its twin.
    #[inline(always)]
    unsafe fn joined_whole<J: Join>(
        a: [Self; LANES],
        b: [Self; LANES],
        chunk: Chunk,
    ) -> [Self; LANES] {
        // SAFETY: the processor has the chunk's vectors.
        unsafe { joined_by_groups::<_, J>(a, b, chunk.vectors) }
    }

    /// Combines the lanes as a balanced tree: each of the lower half with its twin in the upper half.
    #[inline(always)]
    unsafe fn total<J: Join>(group: [Self; GROUP], vectors: Vectors) -> Self {
        // SAFETY: the processor has the vectors.
        unsafe {
            let [a, b, c, d, e, f, g, h] = group;
            let group = Self::joined::<J>(group, [e, f, g, h, a, b, c, d], vectors);
            let [a, b, c, d, e, f, g, h] = group;
            let group = Self::joined::<J>(group, [c, d, a, b, g, h, e, f], vectors);
            let [a, b, c, d, e, f, g, h] = group;
            Self::joined::<J>(group, [b, a, d, c, f, e, h, g], vectors)[0]
        }
    }

    /// The group of a chunk, with nothing in the lanes that have no fresh value.
    #[inline(always)]
    unsafe fn fresh(group: [Self; GROUP], chunk: Chunk) -> [Self; GROUP] {
        fresh_plainly(group, chunk)
    }

    #[inline(always)]
    unsafe fn doubled(group: [Self; GROUP], vectors: Vectors) -> [f64; GROUP] {
        group.map(Self::constant_f64)
    }
}

/// # Safety
/// The processor must have the vectors.
#[inline(always)]
unsafe fn joined_by_groups<F: Grouped, J: Join>(
    a: [F; LANES],
    b: [F; LANES],
    vectors: Vectors,
) -> [F; LANES] {
    let ([low, high], [first, second]) = (in_groups(a), in_groups(b));
    // SAFETY: the processor has the vectors.
    joined_up(unsafe {
        [F::joined::<J>(low, first, vectors), F::joined::<J>(high, second, vectors)]
    })
}

#[inline]
fn joined_plainly<F: Number, J: Join>(a: [F; GROUP], b: [F; GROUP]) -> [F; GROUP] {
    core::array::from_fn(|lane| J::join(a[lane], b[lane]))
}

#[inline]
fn fresh_plainly<F: Number>(group: [F; GROUP], chunk: Chunk) -> [F; GROUP] {
    core::array::from_fn(|lane| {
        if (chunk.skipped..chunk.count).contains(&lane) { group[lane] } else { F::ABSENT }
    })
}

#[cfg(feature = "half")]
impl Grouped for half::f16 {}
#[cfg(feature = "half")]
impl Grouped for half::bf16 {}

macro_rules! grouped {
    ($($float:ty: $module:ident $(, $whole:ident)?;)*) => {$(
        #[allow(unused_variables)]
        impl Grouped for $float {
            #[inline(always)]
            unsafe fn joined<J: Join>(a: [Self; GROUP], b: [Self; GROUP], vectors: Vectors) -> [Self; GROUP] {
                on_x86!(vectors, match J::KIND {
                    Joining::Sum => x86::$module::add(a, b),
                    Joining::Max => x86::$module::max(a, b),
                    Joining::Min => x86::$module::min(a, b),
                });
                joined_plainly::<_, J>(a, b)
            }

            $(#[inline(always)]
            unsafe fn joined_whole<J: Join>(a: [Self; LANES], b: [Self; LANES], chunk: Chunk) -> [Self; LANES] {
                on_avx512!(chunk, match J::KIND {
                    Joining::Sum => x86::$whole::add(a, b),
                    Joining::Max => x86::$whole::max(a, b),
                    Joining::Min => x86::$whole::min(a, b),
                });
                // SAFETY: the processor has the chunk's vectors.
                unsafe { joined_by_groups::<_, J>(a, b, chunk.vectors) }
            })?

            #[inline(always)]
            unsafe fn fresh(group: [Self; GROUP], chunk: Chunk) -> [Self; GROUP] {
                on_x86!(chunk.vectors, x86::$module::fresh(group, chunk.skipped, chunk.count));
                fresh_plainly(group, chunk)
            }

            #[inline(always)]
            unsafe fn doubled(group: [Self; GROUP], vectors: Vectors) -> [f64; GROUP] {
                on_x86!(vectors, x86::$module::doubled(group));
                group.map(f64::from)
            }
        }
    )*};
}
grouped!(f32: single, avx512; f64: double;);
