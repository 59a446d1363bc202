//! The loads, stores and conversions of a chunk that the compiler does not find by itself.

#![allow(unsafe_code)]

use core::arch::x86_64::*;
use core::mem::{transmute, transmute_copy};

use super::{Chunk, LANES, Vectors};

/// Reads the same bytes as another type of their size.
macro_rules! bits {
    ($value:expr) => {
        // SAFETY: both types are plain numbers, for which any bits are valid.
        unsafe { transmute($value) }
    };
}

/// Loads a chunk that is not full, if the level has masks for values of this size.
///
/// # Safety
/// The chunk's values must be readable from `first`, and the processor must have its vectors.
#[inline(always)]
pub unsafe fn load_some<E: Copy>(first: *const E, chunk: Chunk) -> Option<[E; LANES]> {
    let Chunk { count, vectors, .. } = chunk;
    // SAFETY: each function reads `count` values of the size of `E`, and gives `LANES` of them.
    unsafe {
        Some(match (vectors, size_of::<E>()) {
            (Vectors::Avx512, 1) => transmute_copy(&load_bytes(first.cast(), count)),
            (Vectors::Avx512, 2) => transmute_copy(&load_shorts(first.cast(), count)),
            (Vectors::Avx512, 4) => transmute_copy(&load_words(first.cast(), count)),
            (Vectors::Avx512, 8) => transmute_copy(&load_longs(first.cast(), count)),
            (Vectors::Avx2, 4) => transmute_copy(&load_words_256(first.cast(), count)),
            _ => return None,
        })
    }
}

/// Stores a chunk that is not full if the level has masks for values of this size, and says so.
///
/// # Safety
/// The chunk's values must be writable from `first`, and the processor must have its vectors.
#[inline(always)]
pub unsafe fn store_some<E: Copy>(first: *mut E, lanes: [E; LANES], chunk: Chunk) -> bool {
    if chunk.vectors != Vectors::Avx512 {
        return false;
    }
    let mask = mask_of(chunk.count);
    // SAFETY: each instruction writes the first `count` of `LANES` values of the size of `E`.
    unsafe {
        match size_of::<E>() {
            1 => _mm_mask_storeu_epi8(first.cast(), mask, transmute_copy(&lanes)),
            2 => _mm256_mask_storeu_epi16(first.cast(), mask, transmute_copy(&lanes)),
            4 => _mm512_mask_storeu_ps(first.cast(), mask, transmute_copy(&lanes)),
            8 => {
                let [low, high]: [__m512d; 2] = transmute_copy(&lanes);
                _mm512_mask_storeu_pd(first.cast(), mask as u8, low);
                _mm512_mask_storeu_pd(first.wrapping_add(8).cast(), (mask >> 8) as u8, high);
            }
            _ => return false,
        }
    }
    true
}

#[inline(always)]
fn mask_of(count: usize) -> u16 {
    !(u32::MAX << count) as u16
}

macro_rules! masked_loads {
    ($($name:ident($element:ty) -> $vector:ty, $features:literal, |$first:ident, $count:ident| $load:expr;)*) => {$(
        /// # Safety
        /// `count` values, and at least one, must be readable from `first`.
        #[inline]
        #[target_feature(enable = $features)]
        unsafe fn $name($first: *const $element, $count: usize) -> $vector {
            // SAFETY: the masks leave out every value from `count` on.
            unsafe { $load }
        }
    )*};
}

masked_loads! {
    load_bytes(i8) -> __m128i, "avx512bw,avx512vl", |first, count| {
        _mm_mask_loadu_epi8(_mm_set1_epi8(*first), mask_of(count), first)
    };
    load_shorts(i16) -> __m256i, "avx512bw,avx512vl", |first, count| {
        _mm256_mask_loadu_epi16(_mm256_set1_epi16(*first), mask_of(count), first)
    };
    load_words(f32) -> __m512, "avx512f", |first, count| {
        _mm512_mask_loadu_ps(_mm512_set1_ps(*first), mask_of(count), first)
    };
    load_longs(f64) -> [__m512d; 2], "avx512f", |first, count| {
        let mask = mask_of(count);
        let padding = _mm512_set1_pd(*first);
        let low = _mm512_mask_loadu_pd(padding, mask as u8, first);
        [low, _mm512_mask_loadu_pd(padding, (mask >> 8) as u8, first.wrapping_add(8))]
    };
    load_words_256(f32) -> [__m256; 2], "avx2", |first, count| {
        let padding = _mm256_set1_ps(*first);
        let half = |skipped: usize| {
            let left = _mm256_set1_epi32(count as i32 - skipped as i32);
            let mask = _mm256_cmpgt_epi32(left, _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
            let loaded = _mm256_maskload_ps(first.wrapping_add(skipped), mask);
            _mm256_blendv_ps(padding, loaded, _mm256_castsi256_ps(mask))
        };
        [half(0), half(8)]
    };
}

#[inline]
#[target_feature(enable = "avx2,f16c")]
pub fn widen_halves(codes: [u16; LANES]) -> [f32; LANES] {
    let [low, high]: [__m128i; 2] = bits!(codes);
    bits!([_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)])
}

#[inline]
#[target_feature(enable = "avx2,f16c")]
pub fn narrow_halves(values: [f32; LANES]) -> [u16; LANES] {
    let [low, high]: [__m256; 2] = bits!(values);
    let narrow = |floats| _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(floats);
    bits!([narrow(low), narrow(high)])
}

#[inline]
#[target_feature(enable = "avx2")]
pub fn widen_bfloats(codes: [u16; LANES]) -> [f32; LANES] {
    let [low, high]: [__m128i; 2] = bits!(codes);
    let widen = |codes| _mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(codes));
    bits!([widen(low), widen(high)])
}

#[inline]
#[target_feature(enable = "avx2")]
pub fn narrow_bfloats(values: [f32; LANES]) -> [u16; LANES] {
    let [low, high]: [__m256; 2] = bits!(values);
    let round = |floats| {
        let whole = _mm256_castps_si256(floats);
        let odd = _mm256_and_si256(_mm256_srli_epi32::<16>(whole), _mm256_set1_epi32(1));
        let rounded = _mm256_add_epi32(_mm256_add_epi32(whole, _mm256_set1_epi32(0x7fff)), odd);
        let quiet = _mm256_or_si256(whole, _mm256_set1_epi32(0x40_0000));
        let is_nan = _mm256_castps_si256(_mm256_cmp_ps::<_CMP_UNORD_Q>(floats, floats));
        _mm256_srli_epi32::<16>(_mm256_blendv_epi8(rounded, quiet, is_nan))
    };
    // Packing works within each half of a vector, so the quarters are then put in order.
    bits!(_mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packus_epi32(round(low), round(high))))
}

#[inline]
#[target_feature(enable = "avx512f")]
pub fn widen_halves_512(codes: [u16; LANES]) -> [f32; LANES] {
    let floats = _mm512_cvtph_ps(bits!(codes));
    bits!(floats)
}

#[inline]
#[target_feature(enable = "avx512f")]
pub fn narrow_halves_512(values: [f32; LANES]) -> [u16; LANES] {
    let codes = _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(bits!(values));
    bits!(codes)
}

#[inline]
#[target_feature(enable = "avx512f")]
pub fn widen_bfloats_512(codes: [u16; LANES]) -> [f32; LANES] {
    let floats = _mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(bits!(codes)));
    bits!(floats)
}

#[inline]
#[target_feature(enable = "avx512f")]
pub fn narrow_bfloats_512(values: [f32; LANES]) -> [u16; LANES] {
    let floats: __m512 = bits!(values);
    let whole = _mm512_castps_si512(floats);
    let is_odd = _mm512_test_epi32_mask(whole, _mm512_set1_epi32(0x1_0000));
    let down = _mm512_add_epi32(whole, _mm512_set1_epi32(0x7fff));
    let rounded = _mm512_mask_add_epi32(down, is_odd, whole, _mm512_set1_epi32(0x8000));
    let is_nan = _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(floats, floats);
    let quieted = _mm512_mask_or_epi32(rounded, is_nan, whole, _mm512_set1_epi32(0x40_0000));
    bits!(_mm512_cvtepi32_epi16(_mm512_srli_epi32::<16>(quieted)))
}
