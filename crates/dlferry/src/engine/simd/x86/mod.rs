//! AVX2 with F16C and FMA.

pub(super) mod blocks;
pub(super) mod loops;

#[inline]
pub(super) fn has_avx2() -> bool {
    is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("f16c")
        && is_x86_feature_detected!("fma")
}
