//! The block kernels in AVX2.

#![allow(unsafe_code)]

use std::arch::asm;
use std::arch::x86_64::*;

use crate::engine::bounds::Ends;
use crate::engine::simd::blocks::{self, BlockKernels, Pair};
use crate::engine::simd::prefetch::{Ahead, LINE};
use crate::engine::simd::tables::{BLOCK, Shuffle, Transposition};

/// Asks for the cache line at any address, valid or not.
#[inline(always)]
pub fn prefetch_line(address: *const u8) {
    // SAFETY: every x86-64 has SSE, and a prefetch never faults.
    unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
}

pub const BLOCK_KERNELS: BlockKernels = BlockKernels {
    transpose: [transpose::<16>, transpose::<8>, transpose::<4>, transpose::<2>, transpose::<1>],
    shuffle,
    stream,
    // SAFETY: every x86-64 has SSE.
    fence: || unsafe { _mm_sfence() },
};

/// # Safety
/// The conditions of [`blocks::transpose`] must hold, on a processor with AVX2.
#[target_feature(enable = "avx2")]
unsafe fn transpose<const N: usize>(plan: &Transposition, ends: Ends, ahead: &mut Ahead) {
    // SAFETY: the caller vouches for the plan, and AVX2 is all that this `Pair` needs.
    unsafe { blocks::transpose::<__m256i, N>(plan, ends, ahead) }
}

/// # Safety
/// The conditions of [`blocks::shuffle`] must hold, on a processor with AVX2.
#[target_feature(enable = "avx2")]
unsafe fn shuffle(plan: &Shuffle, ends: Ends, ahead: &mut Ahead) {
    // SAFETY: the caller vouches for the plan, and AVX2 is all that this `Pair` needs.
    unsafe { blocks::shuffle::<__m256i>(plan, ends, ahead) }
}

/// # Safety
/// The conditions of [`BlockKernels::stream`] must hold, on a processor with AVX2.
#[target_feature(enable = "avx2")]
unsafe fn stream(src: *const u8, dst: *mut u8, lines: usize) {
    for index in 0..lines * LINE / 32 {
        // SAFETY: the caller promises that many lines, aligned in the destination.
        unsafe {
            let bytes = _mm256_loadu_si256(src.cast::<__m256i>().add(index));
            _mm256_stream_si256(dst.cast::<__m256i>().add(index), bytes);
        }
    }
}

impl Pair for __m256i {
    #[inline]
    #[target_feature(enable = "avx2")]
    unsafe fn zero() -> Self {
        _mm256_setzero_si256()
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    unsafe fn load(first: *const u8, second: *const u8) -> Self {
        // SAFETY: the caller promises a block at each address.
        unsafe { _mm256_loadu2_m128i(second.cast(), first.cast()) }
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    unsafe fn load_with_gaps(first: *const u8, second: *const u8, offset: isize) -> Self {
        let blocks;
        // SAFETY: the caller promises that both blocks are mapped.
        unsafe {
            asm!(
                "vmovdqu {blocks:x}, [{first} + {offset}]",
                "vinserti128 {blocks}, {blocks}, [{second} + {offset}], 1",
                blocks = out(ymm_reg) blocks,
                first = in(reg) first,
                second = in(reg) second,
                offset = in(reg) offset,
                options(pure, readonly, nostack, preserves_flags),
            );
        }
        blocks
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    unsafe fn store(self, first: *mut u8, second: *mut u8) {
        // SAFETY: the caller promises a block at each address.
        unsafe { _mm256_storeu2_m128i(second.cast(), first.cast(), self) }
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    unsafe fn load_ends(first: *const u8, second: *const u8, len: usize) -> Self {
        // SAFETY: the caller promises `len` bytes at each address.
        let half = |at: *const u8, skip| unsafe { at.add(skip).cast::<i64>().read_unaligned() };
        _mm256_setr_epi64x(
            half(first, 0),
            half(first, len - 8),
            half(second, 0),
            half(second, len - 8),
        )
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    unsafe fn store_ends(self, first: *mut u8, second: *mut u8, len: usize) {
        // SAFETY: any bits are valid floats, which are stored straight from a vector. The caller
        // promises `len` bytes at each address.
        unsafe {
            let halves = std::mem::transmute::<Self, [f64; 4]>(self);
            let addresses = [first, first.add(len - 8), second, second.add(len - 8)];
            for (address, half) in addresses.into_iter().zip(halves) {
                address.cast::<f64>().write_unaligned(half);
            }
        }
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    unsafe fn zip(self, other: Self, size: usize) -> [Self; 2] {
        match size {
            1 => [_mm256_unpacklo_epi8(self, other), _mm256_unpackhi_epi8(self, other)],
            2 => [_mm256_unpacklo_epi16(self, other), _mm256_unpackhi_epi16(self, other)],
            4 => [_mm256_unpacklo_epi32(self, other), _mm256_unpackhi_epi32(self, other)],
            8 => [_mm256_unpacklo_epi64(self, other), _mm256_unpackhi_epi64(self, other)],
            _ => [
                _mm256_permute2x128_si256::<0x20>(self, other),
                _mm256_permute2x128_si256::<0x31>(self, other),
            ],
        }
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    unsafe fn merge(self, source: Self, picks: &[u8; BLOCK]) -> Self {
        // SAFETY: `picks` is one block.
        let picks = _mm256_broadcastsi128_si256(unsafe { _mm_loadu_si128(picks.as_ptr().cast()) });
        _mm256_or_si256(self, _mm256_shuffle_epi8(source, picks))
    }
}
