//! Conversions and arithmetic of a whole chunk of `f32`, which fills one register of AVX-512.

use core::arch::x86_64::*;

use super::bits;
use crate::memory::LANES;

type Lanes = [f32; LANES];

macro_rules! with_avx512 {
    ($(fn $name:ident $arguments:tt -> $result:ty $body:block)*) => {
        $(#[inline] #[target_feature(enable = "avx512f,avx512bw")] pub fn $name $arguments -> $result $body)*
    };
}

with_avx512! {
    // Passing through a register's type keeps the values in one load or store.
    fn whole(values: Lanes) -> Lanes {
        let register: __m512 = bits(values);
        bits(_mm512_mask_mov_ps(register, u16::MAX, register))
    }

    fn widen_halves(codes: [u16; LANES]) -> Lanes {
        bits(_mm512_cvtph_ps(bits(codes)))
    }

    fn narrow_halves(values: Lanes) -> [u16; LANES] {
        bits(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(bits(values)))
    }

    fn widen_bfloats(codes: [u16; LANES]) -> Lanes {
        bits(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(bits(codes))))
    }

    fn narrow_bfloats(values: Lanes) -> [u16; LANES] {
        let (floats, whole): (__m512, __m512i) = (bits(values), bits(values));
        let is_odd = _mm512_test_epi32_mask(whole, _mm512_set1_epi32(0x1_0000));
        let nearest = _mm512_add_epi32(whole, _mm512_set1_epi32(0x7fff));
        let rounded = _mm512_mask_add_epi32(nearest, is_odd, whole, _mm512_set1_epi32(0x8000));
        let is_nan = _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(floats, floats);
        let quiet = _mm512_mask_or_epi32(rounded, is_nan, whole, _mm512_set1_epi32(0x40_0000));
        bits(_mm512_cvtepi32_epi16(_mm512_srli_epi32::<16>(quiet)))
    }

    fn add(a: Lanes, b: Lanes) -> Lanes {
        bits(_mm512_add_ps(bits(a), bits(b)))
    }

    // Where `b` is NaN the mask keeps it, and where `a` is, the instruction does.
    fn max(a: Lanes, b: Lanes) -> Lanes {
        bits(_mm512_mask_max_ps(bits(b), _mm512_cmp_ps_mask::<_CMP_ORD_Q>(bits(b), bits(b)), bits(b), bits(a)))
    }

    fn min(a: Lanes, b: Lanes) -> Lanes {
        bits(_mm512_mask_min_ps(bits(b), _mm512_cmp_ps_mask::<_CMP_ORD_Q>(bits(b), bits(b)), bits(b), bits(a)))
    }

    fn add_to_totals(totals: [f64; LANES], values: Lanes) -> [f64; LANES] {
        let ([low, high], [first, second]): ([__m512d; 2], [__m256; 2]) = (bits(totals), bits(values));
        bits([_mm512_add_pd(low, _mm512_cvtps_pd(first)), _mm512_add_pd(high, _mm512_cvtps_pd(second))])
    }
}
