//! AVX2 with F16C, and AVX-512.

use std::arch::asm;
use std::arch::x86_64::*;

use super::blocks::{self, BLOCK, BlockKernels, Pair, Shuffle, Transposition};
use super::{Body, DecodeHalf, EncodeHalf, Params};
use crate::convert::axes::Ends;
use crate::convert::prefetch::{Ahead, LINE};

pub(super) fn has_avx2() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c")
}

pub(super) fn has_avx512() -> bool {
    is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512vl")
}

#[target_feature(enable = "avx2,f16c")]
pub(super) unsafe fn with_avx2<B: Body>(params: &Params, src: *const u8, dst: *mut u8, n: usize) {
    // SAFETY: the caller's promise is the same.
    unsafe { B::run(params, src, dst, n) }
}

#[target_feature(enable = "avx512f,avx512bw,avx512vl")]
pub(super) unsafe fn with_avx512<B: Body>(params: &Params, src: *const u8, dst: *mut u8, n: usize) {
    // SAFETY: the caller's promise is the same.
    unsafe { B::run(params, src, dst, n) }
}

#[target_feature(enable = "avx2,f16c")]
pub(super) unsafe fn encode_half(params: &Params, src: *const u8, dst: *mut u8, count: usize) {
    let whole = count / 8 * 8;
    // SAFETY: the vectors and the tail together are the caller's `count` values.
    unsafe {
        for index in (0..whole).step_by(8) {
            let floats = _mm256_loadu_ps(src.add(index * 4).cast());
            let halves = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(floats);
            _mm_storeu_si128(dst.add(index * 2).cast(), halves);
        }
        EncodeHalf::run(params, src.add(whole * 4), dst.add(whole * 2), count % 8);
    }
}

#[target_feature(enable = "avx2,f16c")]
pub(super) unsafe fn decode_half(params: &Params, src: *const u8, dst: *mut u8, count: usize) {
    let whole = count / 8 * 8;
    // SAFETY: the vectors and the tail together are the caller's `count` values.
    unsafe {
        for index in (0..whole).step_by(8) {
            let floats = _mm256_cvtph_ps(_mm_loadu_si128(src.add(index * 2).cast()));
            _mm256_storeu_ps(dst.add(index * 4).cast(), floats);
        }
        DecodeHalf::run(params, src.add(whole * 2), dst.add(whole * 4), count % 8);
    }
}

#[inline(always)]
pub(super) fn prefetch(address: *const u8) {
    // SAFETY: every x86-64 has SSE, and a prefetch never faults.
    unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
}

pub(super) static BLOCK_KERNELS: BlockKernels = BlockKernels {
    transpose: [transpose::<16>, transpose::<8>, transpose::<4>, transpose::<2>, transpose::<1>],
    shuffle,
    stream,
    // SAFETY: every x86-64 has SSE.
    fence: || unsafe { _mm_sfence() },
};

#[target_feature(enable = "avx2")]
unsafe fn transpose<const N: usize>(plan: &Transposition, ends: Ends, ahead: &mut Ahead) {
    // SAFETY: the caller's promise is the same.
    unsafe { blocks::transpose::<__m256i, N>(plan, ends, ahead) }
}

#[target_feature(enable = "avx2")]
unsafe fn shuffle(plan: &Shuffle, ends: Ends, ahead: &mut Ahead) {
    // SAFETY: the caller's promise is the same.
    unsafe { blocks::shuffle::<__m256i>(plan, ends, ahead) }
}

#[target_feature(enable = "avx2")]
unsafe fn stream(ends: Ends, lines: usize) {
    for index in 0..lines * LINE / 32 {
        // SAFETY: the caller promises that many lines, aligned in the destination.
        unsafe {
            let bytes = _mm256_loadu_si256(ends.src.cast::<__m256i>().add(index));
            _mm256_stream_si256(ends.dst.cast::<__m256i>().add(index), bytes);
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
    unsafe fn zip(self, other: Self, size: usize) -> [Self; 2] {
        match size {
            1 => [_mm256_unpacklo_epi8(self, other), _mm256_unpackhi_epi8(self, other)],
            2 => [_mm256_unpacklo_epi16(self, other), _mm256_unpackhi_epi16(self, other)],
            4 => [_mm256_unpacklo_epi32(self, other), _mm256_unpackhi_epi32(self, other)],
            _ => [_mm256_unpacklo_epi64(self, other), _mm256_unpackhi_epi64(self, other)],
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
