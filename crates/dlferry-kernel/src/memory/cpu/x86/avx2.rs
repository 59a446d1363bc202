//! Conversions and arithmetic of a group, in AVX2.

use core::arch::x86_64::*;

use super::bits;
use crate::memory::GROUP;

macro_rules! with_avx2 {
    ($(fn $name:ident $arguments:tt -> $result:ty $body:block)*) => {
        $(#[inline] #[target_feature(enable = "avx2,f16c")] pub fn $name $arguments -> $result $body)*
    };
}

with_avx2! {
    fn widen_halves(codes: [u16; GROUP]) -> [f32; GROUP] {
        bits(_mm256_cvtph_ps(bits(codes)))
    }

    fn narrow_halves(values: [f32; GROUP]) -> [u16; GROUP] {
        bits(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(bits(values)))
    }

    fn widen_bfloats(codes: [u16; GROUP]) -> [f32; GROUP] {
        bits(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(bits(codes))))
    }

    fn narrow_bfloats(values: [f32; GROUP]) -> [u16; GROUP] {
        let floats: __m256 = bits(values);
        let whole = _mm256_castps_si256(floats);
        let odd = _mm256_and_si256(_mm256_srli_epi32::<16>(whole), _mm256_set1_epi32(1));
        let rounded = _mm256_add_epi32(_mm256_add_epi32(whole, _mm256_set1_epi32(0x7fff)), odd);
        let quiet = _mm256_or_si256(whole, _mm256_set1_epi32(0x40_0000));
        let is_nan = _mm256_castps_si256(_mm256_cmp_ps::<_CMP_UNORD_Q>(floats, floats));
        let codes = _mm256_srli_epi32::<16>(_mm256_blendv_epi8(rounded, quiet, is_nan));
        bits(_mm_packus_epi32(_mm256_castsi256_si128(codes), _mm256_extracti128_si256::<1>(codes)))
    }

    fn fresh_lanes(skipped: usize, count: usize) -> __m256i {
        let lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
        let before = |end: usize| _mm256_cmpgt_epi32(_mm256_set1_epi32(end as i32), lanes);
        _mm256_andnot_si256(before(skipped), before(count))
    }
}

// A comparison sets all the bits of a lane, which makes a NaN. So a NaN wins an extreme.
pub mod single {
    use super::*;

    type Group = [f32; GROUP];

    with_avx2! {
        fn add(a: Group, b: Group) -> Group {
            bits(_mm256_add_ps(bits(a), bits(b)))
        }

        fn max(a: Group, b: Group) -> Group {
            bits(_mm256_or_ps(_mm256_max_ps(bits(b), bits(a)), _mm256_cmp_ps::<_CMP_UNORD_Q>(bits(b), bits(b))))
        }

        fn min(a: Group, b: Group) -> Group {
            bits(_mm256_or_ps(_mm256_min_ps(bits(b), bits(a)), _mm256_cmp_ps::<_CMP_UNORD_Q>(bits(b), bits(b))))
        }

        fn fresh(group: Group, skipped: usize, count: usize) -> Group {
            bits(_mm256_blendv_ps(_mm256_set1_ps(-0.0), bits(group), _mm256_castsi256_ps(fresh_lanes(skipped, count))))
        }

        fn doubled(group: Group) -> [f64; GROUP] {
            let floats: __m256 = bits(group);
            bits([_mm256_cvtps_pd(_mm256_castps256_ps128(floats)), _mm256_cvtps_pd(_mm256_extractf128_ps::<1>(floats))])
        }
    }
}

pub mod double {
    use super::*;

    type Group = [f64; GROUP];

    /// Applies `$each` to both halves of two groups.
    macro_rules! by_halves {
        ($first:expr, $second:expr, |$a:ident, $b:ident| $each:expr) => {{
            let ([a_low, a_high], [b_low, b_high]): ([__m256d; 2], [__m256d; 2]) =
                (bits($first), bits($second));
            let each = |$a, $b| $each;
            bits([each(a_low, b_low), each(a_high, b_high)])
        }};
    }

    with_avx2! {
        fn add(a: Group, b: Group) -> Group {
            by_halves!(a, b, |a, b| _mm256_add_pd(a, b))
        }

        fn max(a: Group, b: Group) -> Group {
            by_halves!(a, b, |a, b| _mm256_or_pd(_mm256_max_pd(b, a), _mm256_cmp_pd::<_CMP_UNORD_Q>(b, b)))
        }

        fn min(a: Group, b: Group) -> Group {
            by_halves!(a, b, |a, b| _mm256_or_pd(_mm256_min_pd(b, a), _mm256_cmp_pd::<_CMP_UNORD_Q>(b, b)))
        }

        fn fresh(group: Group, skipped: usize, count: usize) -> Group {
            let [low, high]: [__m128i; 2] = bits(fresh_lanes(skipped, count));
            let masks = [_mm256_cvtepi32_epi64(low), _mm256_cvtepi32_epi64(high)];
            by_halves!(group, masks, |values, mask| _mm256_blendv_pd(_mm256_set1_pd(-0.0), values, mask))
        }

        fn doubled(group: Group) -> Group {
            group
        }
    }
}
