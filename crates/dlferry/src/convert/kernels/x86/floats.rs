//! Casts between `f32` and the narrower floats, written once for vectors of either width.

use std::arch::x86_64::*;

use crate::convert::kernels::{
    Body, DecodeByte, DecodeHalf, EncodeBfloat16, EncodeByte, EncodeHalf, FloatLoops, Params,
};

/// Defines the loops in a module that supplies the vector operations. All are [`Loop`]s, and
/// leave what does not fill a vector to the portable form.
///
/// [`Loop`]: crate::convert::kernels::Loop
macro_rules! float_loops {
    ($features:literal) => {
        pub(in crate::convert::kernels) static FLOAT_LOOPS: FloatLoops =
            FloatLoops { encode_half, decode_half, encode_bfloat16, encode_byte, decode_byte };

        /// The `f32` values in a vector.
        const LANES: usize = size_of::<Vector>() / 4;
        const MAGNITUDE: i32 = 0x7fff_ffff;
        const INFINITY: i32 = 0x7f80_0000;

        /// Out of line, so that it takes no registers from the loops.
        #[cold]
        #[inline(never)]
        #[target_feature(enable = $features)]
        unsafe fn with_nan<B: Body>(params: &Params, src: *const u8, dst: *mut u8, count: usize) {
            // SAFETY: the caller's promise is the same.
            unsafe { B::run(params, src, dst, count) }
        }

        #[target_feature(enable = $features)]
        unsafe fn encode_half(params: &Params, src: *const u8, dst: *mut u8, count: usize) {
            let whole = count / LANES * LANES;
            // SAFETY: the vectors and the tail together are the caller's `count` values.
            unsafe {
                for at in (0..whole).step_by(LANES) {
                    let floats = as_floats(load(src.add(at * 4)));
                    store(dst.add(at * 2), to_halves::<_MM_FROUND_TO_NEAREST_INT>(floats));
                }
                EncodeHalf::run(params, src.add(whole * 4), dst.add(whole * 2), count % LANES);
            }
        }

        #[target_feature(enable = $features)]
        unsafe fn decode_half(params: &Params, src: *const u8, dst: *mut u8, count: usize) {
            let whole = count / LANES * LANES;
            // SAFETY: as above.
            unsafe {
                for at in (0..whole).step_by(LANES) {
                    store(dst.add(at * 4), from_halves(load(src.add(at * 2))));
                }
                DecodeHalf::run(params, src.add(whole * 2), dst.add(whole * 4), count % LANES);
            }
        }

        #[target_feature(enable = $features)]
        unsafe fn encode_bfloat16(params: &Params, src: *const u8, dst: *mut u8, count: usize) {
            const STEP: usize = 2 * LANES;
            let round = |x| {
                let odd = and(shift_right32::<16>(x), splat32(1));
                shift_right32::<16>(add32(add32(x, splat32(0x7fff)), odd))
            };
            let whole = count / STEP * STEP;
            // SAFETY: as above.
            unsafe {
                for at in (0..whole).step_by(STEP) {
                    let (src, dst) = (src.add(at * 4), dst.add(at * 2));
                    let [a, b]: [Vector; 2] = load(src);
                    if has_nan(a, b) {
                        with_nan::<EncodeBfloat16>(params, src, dst, STEP);
                    } else {
                        store(dst, order_after_one_pack(pack_unsigned32(round(a), round(b))));
                    }
                }
                EncodeBfloat16::run(params, src.add(whole * 4), dst.add(whole * 2), count % STEP);
            }
        }

        /// `Narrow::encode`, with most of the work on 16-bit and 8-bit lanes.
        #[target_feature(enable = $features)]
        unsafe fn encode_byte(params: &Params, src: *const u8, dst: *mut u8, count: usize) {
            const STEP: usize = 4 * LANES;
            let Params::Narrow(format) = *params else { return };
            let spare = format.shift as i32 - 16;
            let scale = as_floats(splat32((127 + format.shift as i32) << 23));
            let origin = (format.least_normal >> 16) + (format.shift << 7);
            // The sum has the binade in its high half and the rounded steps in its low half.
            let round = |x| {
                let binade = max32(and(x, splat32(INFINITY)), splat32(format.least_normal as i32));
                let magnitude = and(x, splat32(MAGNITUDE));
                let sum = multiply_add(as_floats(binade), scale, as_floats(magnitude));
                multiply_add16(as_integers(sum), splat32(1 << 16 | 1 << spare))
            };
            let codes = |a, b| {
                let scaled = sub16(pack_unsigned32(round(a), round(b)), splat16(origin as i16));
                shift_right16(scaled, _mm_cvtsi32_si128(spare))
            };
            let whole = count / STEP * STEP;
            // SAFETY: as above.
            unsafe {
                for at in (0..whole).step_by(STEP) {
                    let (src, dst) = (src.add(at * 4), dst.add(at));
                    let [a, b, c, d]: [Vector; 4] = load(src);
                    if has_nan(a, b) | has_nan(c, d) {
                        with_nan::<EncodeByte>(params, src, dst, STEP);
                        continue;
                    }
                    let code = pack_unsigned16(codes(a, b), codes(c, d));
                    let code = min8(code, splat8(format.overflow_code as i8));
                    let signs = pack_signed16(pack_signed32(a, b), pack_signed32(c, d));
                    let signed = or(code, splat8(format.signed_zero as i8));
                    let sign_bits = where_nonzero8(signed, splat8(format.sign_bit as i8));
                    let code = or(code, where_negative8(signs, sign_bits));
                    store(dst, order_after_two_packs(code));
                }
                EncodeByte::run(params, src.add(whole * 4), dst.add(whole), count % STEP);
            }
        }

        /// Lines each code up as a `float16`, which also gets subnormals right, and rescales.
        #[target_feature(enable = $features)]
        unsafe fn decode_byte(params: &Params, src: *const u8, dst: *mut u8, count: usize) {
            const STEP: usize = 2 * LANES;
            let Params::Narrow(format) = *params else { return };
            let up = format.shift - 13;
            let scale = as_floats(splat32((format.least_normal + (14 << 23)) as i32));
            let odd_nan = if format.signed_zero == 0 { format.sign_bit as i16 } else { -1 };
            // `float8_e5m2fnuz` has finite values where `float16` has none.
            let whole = if format.max_code << up < 0x7c00 { count / STEP * STEP } else { 0 };
            // SAFETY: as above.
            unsafe {
                for at in (0..whole).step_by(STEP) {
                    let code = widen8(load(src.add(at)));
                    let magnitude = and(code, splat16(format.sign_bit as i16 - 1));
                    let sign = multiply16(code, splat16((0x8000 / format.sign_bit) as i16));
                    let half =
                        or(multiply16(magnitude, splat16(1 << up)), and(sign, splat16(i16::MIN)));
                    let special = greater16(magnitude, splat16(format.max_code as i16));
                    let half = or(half, and(special, splat16(0x7c00)));
                    let half = or(half, equal16(code, splat16(odd_nan)));
                    let halves = std::mem::transmute::<Vector, [HalfVector; 2]>(half);
                    store(dst.add(at * 4), multiply(from_halves(halves[0]), scale));
                    store(dst.add((at + LANES) * 4), multiply(from_halves(halves[1]), scale));
                }
                DecodeByte::run(params, src.add(whole), dst.add(whole * 4), count - whole);
            }
        }
    };
}

#[inline(always)]
unsafe fn load<T>(address: *const u8) -> T {
    // SAFETY: the callers stay inside their source, and load only vectors.
    unsafe { address.cast::<T>().read_unaligned() }
}

#[inline(always)]
unsafe fn store<T>(address: *mut u8, value: T) {
    // SAFETY: the callers stay inside their destination.
    unsafe { address.cast::<T>().write_unaligned(value) }
}

/// Defines inline functions that need `$features`.
macro_rules! operations {
    ($features:literal $($function:item)*) => {$(
        #[inline]
        #[target_feature(enable = $features)]
        $function
    )*};
}

pub(in crate::convert::kernels) mod avx2 {
    use std::arch::x86_64::{
        __m128i as HalfVector, __m256i as Vector, _mm256_add_epi32 as add32,
        _mm256_and_si256 as and, _mm256_castps_si256 as as_integers,
        _mm256_castsi256_ps as as_floats, _mm256_cmpeq_epi16 as equal16,
        _mm256_cmpgt_epi16 as greater16, _mm256_cvtepu8_epi16 as widen8,
        _mm256_cvtph_ps as from_halves, _mm256_cvtps_ph as to_halves,
        _mm256_fmadd_ps as multiply_add, _mm256_madd_epi16 as multiply_add16,
        _mm256_max_epi32 as max32, _mm256_min_epu8 as min8, _mm256_mul_ps as multiply,
        _mm256_mullo_epi16 as multiply16, _mm256_or_si256 as or,
        _mm256_packs_epi16 as pack_signed16, _mm256_packs_epi32 as pack_signed32,
        _mm256_packus_epi16 as pack_unsigned16, _mm256_packus_epi32 as pack_unsigned32,
        _mm256_set1_epi8 as splat8, _mm256_set1_epi16 as splat16, _mm256_set1_epi32 as splat32,
        _mm256_srl_epi16 as shift_right16, _mm256_srli_epi32 as shift_right32,
        _mm256_sub_epi16 as sub16,
    };

    use super::*;

    operations! { "avx2"
        fn has_nan(a: Vector, b: Vector) -> bool {
            _mm256_movemask_ps(_mm256_cmp_ps::<_CMP_UNORD_Q>(as_floats(a), as_floats(b))) != 0
        }
        fn where_nonzero8(test: Vector, value: Vector) -> Vector {
            _mm256_andnot_si256(_mm256_cmpeq_epi8(test, splat8(0)), value)
        }
        fn where_negative8(test: Vector, value: Vector) -> Vector {
            and(_mm256_cmpgt_epi8(splat8(0), test), value)
        }
        fn order_after_one_pack(packed: Vector) -> Vector {
            _mm256_permute4x64_epi64::<0b11_01_10_00>(packed)
        }
        fn order_after_two_packs(packed: Vector) -> Vector {
            _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7))
        }
    }

    float_loops!("avx2,f16c,fma");
}

pub(in crate::convert::kernels) mod avx512 {
    use std::arch::x86_64::{
        __m256i as HalfVector, __m512i as Vector, _mm512_add_epi32 as add32,
        _mm512_and_si512 as and, _mm512_castps_si512 as as_integers,
        _mm512_castsi512_ps as as_floats, _mm512_cvtepu8_epi16 as widen8,
        _mm512_cvtph_ps as from_halves, _mm512_cvtps_ph as to_halves,
        _mm512_fmadd_ps as multiply_add, _mm512_madd_epi16 as multiply_add16,
        _mm512_max_epi32 as max32, _mm512_min_epu8 as min8, _mm512_mul_ps as multiply,
        _mm512_mullo_epi16 as multiply16, _mm512_or_si512 as or,
        _mm512_packs_epi16 as pack_signed16, _mm512_packs_epi32 as pack_signed32,
        _mm512_packus_epi16 as pack_unsigned16, _mm512_packus_epi32 as pack_unsigned32,
        _mm512_set1_epi8 as splat8, _mm512_set1_epi16 as splat16, _mm512_set1_epi32 as splat32,
        _mm512_srl_epi16 as shift_right16, _mm512_srli_epi32 as shift_right32,
        _mm512_sub_epi16 as sub16,
    };

    use super::*;

    operations! { "avx512f,avx512bw"
        fn has_nan(a: Vector, b: Vector) -> bool {
            _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(as_floats(a), as_floats(b)) != 0
        }
        fn equal16(a: Vector, b: Vector) -> Vector {
            _mm512_movm_epi16(_mm512_cmpeq_epi16_mask(a, b))
        }
        fn greater16(a: Vector, b: Vector) -> Vector {
            _mm512_movm_epi16(_mm512_cmpgt_epi16_mask(a, b))
        }
        fn where_nonzero8(test: Vector, value: Vector) -> Vector {
            _mm512_maskz_mov_epi8(_mm512_test_epi8_mask(test, test), value)
        }
        fn where_negative8(test: Vector, value: Vector) -> Vector {
            _mm512_maskz_mov_epi8(_mm512_movepi8_mask(test), value)
        }
        fn order_after_one_pack(packed: Vector) -> Vector {
            _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), packed)
        }
        fn order_after_two_packs(packed: Vector) -> Vector {
            let order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
            _mm512_permutexvar_epi32(order, packed)
        }
    }

    float_loops!("avx512f,avx512bw");
}
