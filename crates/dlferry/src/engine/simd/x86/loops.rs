//! Elementwise loops in AVX2: casts between `f32` and the narrower floats, from floats to
//! integers, and 6-bit packing.

#![allow(unsafe_code)]

use std::arch::asm;
use std::arch::x86_64::*;
use std::marker::PhantomData;

use crate::dtype::DType;
use crate::engine::simd::blocks::Pair;
use crate::engine::simd::elementwise::{
    Body, DecodeByte, DecodeHalf, EncodeBfloat16, EncodeByte, EncodeHalf, PackSixes, Params,
    ScreenedLoop, UnpackSixes, define_body, run, run_screened,
};
use crate::engine::simd::screen::Screen;
use crate::engine::simd::{Kernels, Level, Twins};

/// The `Loop` that a `ScreenedLoop` is when its last parameter turns the screen off.
macro_rules! unscreened {
    ($($function:tt)+) => {
        |params, src, dst, count| {
            let nothing = &Screen { keep: 0, first: 0, span: 0 };
            // SAFETY: the closure is used only as a `Loop`, whose contract is the function's own.
            unsafe { $($function)+(params, nothing, src, dst, count) };
        }
    };
}

pub const KERNELS: Kernels = Kernels {
    level: Level::Avx2,
    name: "avx2",
    is_available: super::has_avx2,
    encode_half: unscreened!(encode_half::<false>),
    decode_half,
    encode_bfloat16: unscreened!(encode_bfloat16::<false>),
    encode_byte: unscreened!(encode_byte::<false>),
    decode_byte,
    sixes: [unpack_sixes, pack_sixes],
    screened_encoder: |to| match to {
        DType::FLOAT16 => Some(encode_half::<true>),
        DType::BFLOAT16 => Some(encode_bfloat16::<true>),
        DType::FLOAT8_E8M0FNU => None,
        _ => Some(encode_byte::<true>),
    },
    truncation,
    blocks: Some(&super::blocks::BLOCK_KERNELS),
};

/// The values that one round of a loop converts: four vectors of `f32`.
const STEP: usize = 32;
const MAGNITUDE: i32 = 0x7fff_ffff;
const INFINITY: i32 = 0x7f80_0000;

/// Runs `$body` with `$at` at the start of rounds that cover `0..$count`, or returns what
/// `$fallback` makes of fewer values than a round. The first and the last round may overlap
/// their neighbours, so that the others find the `f32` side at `$floats` aligned.
macro_rules! in_rounds {
    ($at:ident in $count:ident, $floats:ident, else $fallback:expr, $body:block) => {{
        let Some(last) = $count.checked_sub(STEP) else { return $fallback };
        let mut $at = 0;
        let mut next = STEP - $floats.addr() % 32 / 4;
        loop {
            $body
            if $at == last {
                break;
            }
            $at = next.min(last);
            next += STEP;
        }
    }};
}

/// [`in_rounds`] for a loop from `f32`, which gives what a `ScreenedLoop` returns. Unless
/// `SCREENS`, it does not look.
macro_rules! in_screened_rounds {
    ($at:ident in $count:ident, $src:ident, $screen:ident, else $fallback:expr, $body:block) => {{
        let keep = _mm256_set1_epi32($screen.keep as i32);
        let larger = |a, b| _mm256_max_epu32(_mm256_and_si256(a, keep), _mm256_and_si256(b, keep));
        let mut most = _mm256_setzero_si256();
        in_rounds!($at in $count, $src, else { $fallback; true }, {
            if SCREENS {
                let [a, b, c, d] = load($src.add($at * 4));
                most = _mm256_max_epu32(most, _mm256_max_epu32(larger(a, b), larger(c, d)));
            }
            $body
        });
        let reached = _mm256_max_epu32(most, _mm256_set1_epi32($screen.first as i32));
        _mm256_movemask_epi8(_mm256_cmpeq_epi32(reached, most)) != 0
    }};
}

/// # Safety
/// A `T` must be readable there, and any bits must be a valid `T`.
#[inline(always)]
unsafe fn load<T>(address: *const u8) -> T {
    // SAFETY: the caller vouches for a valid `T` there, and the read needs no alignment.
    unsafe { address.cast::<T>().read_unaligned() }
}

/// # Safety
/// A `T` must be writable there.
#[inline(always)]
unsafe fn store<T>(address: *mut u8, value: T) {
    // SAFETY: the caller vouches for room for a `T` there, and the write needs no alignment.
    unsafe { address.cast::<T>().write_unaligned(value) }
}

/// The plain loop, for NaNs and short runs. It is not inlined, so that the vector loops spill no
/// registers for it.
///
/// # Safety
/// The pointers and the processor must meet the conditions of a `Loop`.
#[cold]
#[inline(never)]
#[target_feature(enable = "avx2")]
unsafe fn plainly<B: Body>(params: &Params, src: *const u8, dst: *mut u8, count: usize) {
    // SAFETY: both functions have the contract of a `Loop`.
    unsafe { run::<B>(params, src, dst, count) }
}

/// Puts in order the bytes that two rounds of packing have made of four vectors.
#[inline]
#[target_feature(enable = "avx2")]
fn in_order(bytes: __m256i) -> __m256i {
    _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7))
}

#[inline]
#[target_feature(enable = "avx2")]
fn has_nan([a, b, c, d]: [__m256i; 4]) -> bool {
    let either =
        |a, b| _mm256_cmp_ps::<_CMP_UNORD_Q>(_mm256_castsi256_ps(a), _mm256_castsi256_ps(b));
    _mm256_movemask_ps(_mm256_or_ps(either(a, b), either(c, d))) != 0
}

/// # Safety
/// The pointers and the processor must meet the conditions of a `Loop`.
#[target_feature(enable = "avx2,f16c")]
unsafe fn encode_half<const SCREENS: bool>(
    params: &Params,
    screen: &Screen,
    src: *const u8,
    dst: *mut u8,
    count: usize,
) -> bool {
    // SAFETY: every round lies within the caller's `count` values.
    unsafe {
        in_screened_rounds!(at in count, src, screen, else plainly::<EncodeHalf>(params, src, dst, count), {
            for at in [at, at + 8, at + 16, at + 24] {
                let floats = load(src.add(at * 4));
                let mut halves = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(floats);
                // An empty barrier: LLVM would fuse the store into `vcvtps2ph`, and that form runs
                // at half the rate on Zen.
                asm!("/* {} */", inout(xmm_reg) halves, options(pure, nomem, nostack));
                store(dst.add(at * 2), halves);
            }
        })
    }
}

/// # Safety
/// The pointers and the processor must meet the conditions of a `Loop`.
#[target_feature(enable = "avx2,f16c")]
unsafe fn decode_half(params: &Params, src: *const u8, dst: *mut u8, count: usize) {
    // SAFETY: every round lies within the caller's `count` values.
    unsafe {
        in_rounds!(at in count, dst, else plainly::<DecodeHalf>(params, src, dst, count), {
            for at in [at, at + 8, at + 16, at + 24] {
                store(dst.add(at * 4), _mm256_cvtph_ps(load(src.add(at * 2))));
            }
        })
    }
}

/// # Safety
/// The pointers and the processor must meet the conditions of a `Loop`.
#[target_feature(enable = "avx2")]
unsafe fn encode_bfloat16<const SCREENS: bool>(
    params: &Params,
    screen: &Screen,
    src: *const u8,
    dst: *mut u8,
    count: usize,
) -> bool {
    let apart = _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
    // Hidden from the optimiser, which would turn two shuffles by a known pattern into six.
    let apart = std::hint::black_box(_mm256_broadcastsi128_si256(apart));
    // `middle` is the upper half of `a` and the lower half of `b`. Blending it in swaps those
    // halves, so that AVX2's shuffles, which stay within halves, leave the result in order.
    let round = |a, middle, b| {
        let a = _mm256_shuffle_epi8(_mm256_blend_epi32::<0xf0>(a, middle), apart);
        let b = _mm256_shuffle_epi8(_mm256_blend_epi32::<0xf0>(middle, b), apart);
        let dropped = _mm256_unpacklo_epi64(a, b);
        let kept = _mm256_unpackhi_epi64(a, b);
        // The top bit that is dropped rounds up, unless it is a tie and the rest is even.
        let even = _mm256_andnot_si256(kept, _mm256_set1_epi16(1));
        let up = _mm256_srli_epi16::<15>(_mm256_subs_epu16(dropped, even));
        (kept, _mm256_add_epi16(kept, up))
    };
    // The screen can use the upper halves, of which a vector holds twice as many. It catches every
    // NaN too, so most rounds then need no search for those.
    let limit = _mm256_set1_epi16((screen.first >> 16) as i16 - 1);
    let magnitude = |upper| _mm256_and_si256(upper, _mm256_set1_epi16(i16::MAX));
    let is_caught = |a, b| {
        let most = _mm256_max_epi16(magnitude(a), magnitude(b));
        _mm256_movemask_epi8(_mm256_cmpgt_epi16(most, limit)) != 0
    };
    let mut is_any_caught = false;
    // SAFETY: every round lies within the caller's `count` values.
    unsafe {
        in_rounds!(at in count, src, else { plainly::<EncodeBfloat16>(params, src, dst, count); true }, {
            let src = src.add(at * 4);
            let dst = dst.add(at * 2);
            let floats @ [a, b, c, d] = load(src);
            let (first_upper, first) = round(a, load(src.add(16)), b);
            let (second_upper, second) = round(c, load(src.add(80)), d);
            store(dst, [first, second]);
            if !SCREENS || is_caught(first_upper, second_upper) {
                is_any_caught = true;
                if has_nan(floats) {
                    plainly::<EncodeBfloat16>(params, src, dst, STEP);
                }
            }
        })
    }
    is_any_caught
}

/// `Narrow::encode`, with most of the work on 16-bit and 8-bit lanes.
///
/// # Safety
/// The pointers and the processor must meet the conditions of a `Loop`.
#[target_feature(enable = "avx2,fma")]
unsafe fn encode_byte<const SCREENS: bool>(
    params: &Params,
    screen: &Screen,
    src: *const u8,
    dst: *mut u8,
    count: usize,
) -> bool {
    let Params::Narrow(format) = *params else { return true };
    let spare = format.shift as i32 - 16;
    let scale = _mm256_set1_ps(f32::from_bits((127 + format.shift) << 23));
    let origin = _mm256_set1_epi16(((format.least_normal >> 16) + (format.shift << 7)) as i16);
    // The sum has the binade in its high half and the rounded steps in its low half.
    let round = |x| {
        let binade = _mm256_and_si256(x, _mm256_set1_epi32(INFINITY));
        let binade = _mm256_max_epi32(binade, _mm256_set1_epi32(format.least_normal as i32));
        let magnitude = _mm256_and_si256(x, _mm256_set1_epi32(MAGNITUDE));
        let sum =
            _mm256_fmadd_ps(_mm256_castsi256_ps(binade), scale, _mm256_castsi256_ps(magnitude));
        _mm256_madd_epi16(_mm256_castps_si256(sum), _mm256_set1_epi32(1 << 16 | 1 << spare))
    };
    let magnitudes = |a, b| {
        let scaled = _mm256_sub_epi16(_mm256_packus_epi32(round(a), round(b)), origin);
        _mm256_srl_epi16(scaled, _mm_cvtsi32_si128(spare))
    };
    let encode = |[a, b, c, d]: [__m256i; 4]| {
        let zero = _mm256_setzero_si256();
        let code = _mm256_packus_epi16(magnitudes(a, b), magnitudes(c, d));
        let code = _mm256_min_epu8(code, _mm256_set1_epi8(format.overflow_code as i8));
        let signs = _mm256_packs_epi16(_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d));
        let signed = _mm256_or_si256(code, _mm256_set1_epi8(format.signed_zero as i8));
        let sign_bit = _mm256_set1_epi8(format.sign_bit as i8);
        let sign_bit = _mm256_andnot_si256(_mm256_cmpeq_epi8(signed, zero), sign_bit);
        let code =
            _mm256_or_si256(code, _mm256_and_si256(_mm256_cmpgt_epi8(zero, signs), sign_bit));
        in_order(code)
    };
    // SAFETY: every round lies within the caller's `count` values.
    unsafe {
        in_screened_rounds!(at in count, src, screen, else plainly::<EncodeByte>(params, src, dst, count), {
            let src = src.add(at * 4);
            let dst = dst.add(at);
            let floats = load(src);
            if has_nan(floats) {
                plainly::<EncodeByte>(params, src, dst, STEP);
            } else {
                store(dst, encode(floats));
            }
        })
    }
}

/// Lines each code up as a `float16`, which also gets subnormals right, and rescales.
///
/// # Safety
/// The pointers and the processor must meet the conditions of a `Loop`.
#[target_feature(enable = "avx2,f16c")]
unsafe fn decode_byte(params: &Params, src: *const u8, dst: *mut u8, count: usize) {
    let Params::Narrow(format) = *params else { return };
    let up = format.shift - 13;
    if format.max_code << up >= 0x7c00 {
        // `float8_e5m2fnuz` has finite values where `float16` has none.
        // SAFETY: the plain loop touches the same `count` values, with the same features.
        return unsafe { plainly::<DecodeByte>(params, src, dst, count) };
    }
    let splat = |value: u32| _mm256_set1_epi16(value as i16);
    let scale = _mm256_set1_ps(f32::from_bits(format.least_normal + (14 << 23)));
    let odd_nan = splat(if format.signed_zero == 0 { format.sign_bit } else { u32::MAX });
    let to_sign = splat(0x8000 / format.sign_bit);
    let widen = |half| _mm256_mul_ps(_mm256_cvtph_ps(half), scale);
    let decode = |codes| {
        let code = _mm256_cvtepu8_epi16(codes);
        let magnitude = _mm256_and_si256(code, splat(format.sign_bit - 1));
        let sign = _mm256_and_si256(_mm256_mullo_epi16(code, to_sign), splat(0x8000));
        let half = _mm256_or_si256(_mm256_mullo_epi16(magnitude, splat(1 << up)), sign);
        let special = _mm256_cmpgt_epi16(magnitude, splat(format.max_code));
        let half = _mm256_or_si256(half, _mm256_and_si256(special, splat(0x7c00)));
        let half = _mm256_or_si256(half, _mm256_cmpeq_epi16(code, odd_nan));
        (widen(_mm256_castsi256_si128(half)), widen(_mm256_extracti128_si256::<1>(half)))
    };
    // SAFETY: every round lies within the caller's `count` values.
    unsafe {
        in_rounds!(at in count, dst, else plainly::<DecodeByte>(params, src, dst, count), {
            for at in [at, at + 16] {
                let (low, high) = decode(load(src.add(at)));
                store(dst.add(at * 4), low);
                store(dst.add(at * 4 + 32), high);
            }
        })
    }
}

/// The loop that casts `f32` or `f64` to an integer dtype as `as` does, if there is one here.
/// A loop from `f32` to a narrow integer comes with a twin that has a screen in it.
fn truncation(from: DType, to: DType) -> Option<Twins> {
    macro_rules! loops {
        ($float:ty, $screens:literal: $($integer:ty),*) => {$(
            if from == DType::of::<$float>() && to == DType::of::<$integer>() {
                define_body!(Plain, |x: $float| -> $integer { x as $integer });
                const SIGNED: bool = <$integer>::MIN != 0;
                let screened: ScreenedLoop = truncate::<Plain, SIGNED, $screens>;
                let screened = $screens.then_some(screened);
                return Some((unscreened!(truncate::<Plain, SIGNED, false>), screened));
            }
        )*};
    }
    loops!(f32, true: i8, u8, i16, u16, i32);
    loops!(f64, false: i8, u8, i16, u16, i32);
    define_body!(SingleToI64, |x: f32| -> i64 { f64_to_i64(x.into()) });
    define_body!(DoubleToI64, |x: f64| -> i64 { f64_to_i64(x) });
    match (from, to) {
        (DType::FLOAT32, DType::INT64) => Some((with_avx2::<SingleToI64>, None)),
        (DType::FLOAT64, DType::INT64) => Some((with_avx2::<DoubleToI64>, None)),
        _ => None,
    }
}

/// `value as i64`, in operations that AVX2 has for vectors.
#[inline(always)]
fn f64_to_i64(value: f64) -> i64 {
    const WORD: f64 = (1_u64 << 32) as f64;
    const LIMIT: f64 = (1_u64 << 63) as f64;
    /// Added to a small value, it leaves the nearest integer in the low bits of the mantissa.
    const SHIFT: f64 = (3_u64 << 51) as f64;
    let whole = if value > -LIMIT { value } else { -LIMIT }.trunc();
    let high = whole.mul_add(1.0 / WORD, SHIFT);
    let low = (high - SHIFT).mul_add(-WORD, whole) + SHIFT;
    let bits = (high.to_bits() << 32).wrapping_add(low.to_bits()).wrapping_sub(SHIFT.to_bits());
    let bits = if value >= LIMIT { i64::MAX } else { bits as i64 };
    if value.is_nan() { 0 } else { bits }
}

/// `B`, from `f32` or `f64` to an integer of up to 16 bits or to `i32`. The processor converts to
/// `i32`, and its packing instructions clamp to the narrower types.
///
/// # Safety
/// The pointers and the processor must meet the conditions of a `Loop`.
#[target_feature(enable = "avx2")]
unsafe fn truncate<B: Body, const SIGNED: bool, const SCREENS: bool>(
    params: &Params,
    screen: &Screen,
    src: *const u8,
    dst: *mut u8,
    count: usize,
) -> bool {
    const { assert!(!SCREENS || B::SIZES[0] == 4) };
    let [src_size, dst_size] = B::SIZES;
    // A conversion gives `i32::MIN` for all that does not fit, which is right only below the range.
    let singles = |x| {
        let x = _mm256_and_ps(x, _mm256_cmp_ps::<_CMP_ORD_Q>(x, x));
        if dst_size < 4 {
            return _mm256_cvttps_epi32(_mm256_min_ps(x, _mm256_set1_ps(u16::MAX.into())));
        }
        let above = _mm256_cmp_ps::<_CMP_GE_OQ>(x, _mm256_set1_ps(-(i32::MIN as f32)));
        _mm256_xor_si256(_mm256_cvttps_epi32(x), _mm256_castps_si256(above))
    };
    let doubles = |x| {
        let x = _mm256_and_pd(x, _mm256_cmp_pd::<_CMP_ORD_Q>(x, x));
        _mm256_cvttpd_epi32(_mm256_min_pd(x, _mm256_set1_pd(i32::MAX.into())))
    };
    let halves = |a, b| match SIGNED || dst_size == 1 {
        true => _mm256_packs_epi32(a, b),
        false => _mm256_packus_epi32(a, b),
    };
    // SAFETY: every round lies within the caller's `count` values.
    unsafe {
        in_screened_rounds!(at in count, src, screen, else plainly::<B>(params, src, dst, count), {
            let src = src.add(at * src_size);
            let dst = dst.add(at * dst_size);
            let eight = |index: usize| match src_size {
                4 => singles(load(src.add(32 * index))),
                _ => {
                    let [low, high] = load(src.add(64 * index));
                    _mm256_set_m128i(doubles(high), doubles(low))
                }
            };
            let a = eight(0);
            let b = eight(1);
            let c = eight(2);
            let d = eight(3);
            // Packing works within each half of a vector, so the pieces are put in order after it.
            let ab = halves(a, b);
            let cd = halves(c, d);
            if dst_size == 4 {
                store(dst, [a, b, c, d]);
            } else if dst_size == 2 {
                store(dst, _mm256_permute4x64_epi64::<0b11_01_10_00>(ab));
                store(dst.add(32), _mm256_permute4x64_epi64::<0b11_01_10_00>(cd));
            } else {
                let bytes = match SIGNED {
                    true => _mm256_packs_epi16(ab, cd),
                    false => _mm256_packus_epi16(ab, cd),
                };
                store(dst, in_order(bytes));
            }
        })
    }
}

/// The loop of `B`, compiled for AVX2.
///
/// # Safety
/// The pointers and the processor must meet the conditions of a `Loop`.
#[target_feature(enable = "avx2,fma")]
pub unsafe fn with_avx2<B: Body>(params: &Params, src: *const u8, dst: *mut u8, count: usize) {
    // SAFETY: both functions have the contract of a `Loop`.
    unsafe { run::<B>(params, src, dst, count) }
}

/// # Safety
/// The pointers and the processor must meet the conditions of a `Loop`.
#[target_feature(enable = "avx2,fma")]
pub unsafe fn screened_with_avx2<B: Body, const FLOATS: bool>(
    params: &Params,
    screen: &Screen,
    src: *const u8,
    dst: *mut u8,
    count: usize,
) -> bool {
    // SAFETY: both functions have the contract of a `ScreenedLoop`.
    unsafe { run_screened::<B, FLOATS>(params, screen, src, dst, count) }
}

/// Spreads groups of four 6-bit values over four bytes.
///
/// # Safety
/// The pointers and the processor must meet the conditions of a `Loop`.
#[target_feature(enable = "avx2")]
unsafe fn unpack_sixes(params: &Params, src: *const u8, dst: *mut u8, groups: usize) {
    let spread = _mm256_setr_epi8(
        0, 1, 1, 2, 3, 4, 4, 5, 6, 7, 7, 8, 9, 10, 10, 11, //
        4, 5, 5, 6, 7, 8, 8, 9, 10, 11, 11, 12, 13, 14, 14, 15,
    );
    let whole = groups / 8 * 8;
    // SAFETY: eight groups are 24 bytes in the source and 32 in the destination.
    unsafe {
        for at in (0..whole).step_by(8) {
            let packed = __m256i::load(src.add(at * 3), src.add(at * 3 + 8));
            // Brings two values to the top of each 16-bit lane.
            let pairs = _mm256_shuffle_epi8(packed, spread);
            let pairs = _mm256_mullo_epi16(pairs, _mm256_set1_epi32(1 << 16 | 1 << 4));
            let low = _mm256_and_si256(_mm256_srli_epi16::<4>(pairs), _mm256_set1_epi16(0x3f));
            let high = _mm256_and_si256(_mm256_srli_epi16::<2>(pairs), _mm256_set1_epi16(0x3f00));
            _mm256_storeu_si256(dst.add(at * 4).cast(), _mm256_or_si256(low, high));
        }
        run::<UnpackSixes>(params, src.add(whole * 3), dst.add(whole * 4), groups % 8);
    }
}

/// Closes groups of four 6-bit values up into three bytes.
///
/// # Safety
/// The pointers and the processor must meet the conditions of a `Loop`.
#[target_feature(enable = "avx2")]
unsafe fn pack_sixes(params: &Params, src: *const u8, dst: *mut u8, groups: usize) {
    let close = _mm_setr_epi8(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, -1, -1, -1, -1);
    let whole = groups.saturating_sub(2) / 8 * 8;
    // SAFETY: each round writes 4 bytes too many, into the two or more groups that follow it.
    unsafe {
        for at in (0..whole).step_by(8) {
            let values = _mm256_loadu_si256(src.add(at * 4).cast());
            let values = _mm256_and_si256(values, _mm256_set1_epi8(0x3f));
            let pairs = _mm256_maddubs_epi16(values, _mm256_set1_epi16(64 << 8 | 1));
            let fours = _mm256_madd_epi16(pairs, _mm256_set1_epi32(4096 << 16 | 1));
            let packed = _mm256_shuffle_epi8(fours, _mm256_broadcastsi128_si256(close));
            _mm_storeu_si128(dst.add(at * 3).cast(), _mm256_castsi256_si128(packed));
            _mm_storeu_si128(dst.add(at * 3 + 12).cast(), _mm256_extracti128_si256::<1>(packed));
        }
        run::<PackSixes>(params, src.add(whole * 4), dst.add(whole * 3), groups - whole);
    }
}

/// Puts this thread in the default floating-point mode, which casts and loops assume, until it is
/// dropped.
///
/// A thread may flush subnormals to zero, round another way or trap, as after
/// `torch.set_flush_denormal(True)`, and a pool thread keeps the mode of the thread that started
/// it.
pub struct DefaultFloatMode {
    /// The thread's own MXCSR, if it had to be changed.
    replaced: Option<u32>,
    this_thread: PhantomData<*const ()>,
}

impl DefaultFloatMode {
    #[inline(always)]
    pub fn enter() -> Self {
        /// Rounds to nearest, keeps subnormals, and traps on nothing.
        const DEFAULT: u32 = 0x1f80;
        /// These bits only record past exceptions.
        const STATUS: u32 = 0x3f;
        let mut own = 0;
        // SAFETY: this only stores the register in `own`.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut own, options(nostack, preserves_flags)) };
        let replaced = (own & !STATUS != DEFAULT).then_some(own);
        if replaced.is_some() {
            // SAFETY: this is the mode that Rust assumes.
            unsafe { asm!("ldmxcsr [{}]", in(reg) &DEFAULT, options(nostack)) };
        }
        Self { replaced, this_thread: PhantomData }
    }
}

impl Drop for DefaultFloatMode {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(own) = self.replaced {
            // SAFETY: this is the mode that the thread was in before.
            unsafe { asm!("ldmxcsr [{}]", in(reg) &own, options(nostack)) };
        }
    }
}
