//! What the tests of several subjects share.

#![allow(dead_code, reason = "each test uses a part")]

use std::fmt::Display;
use std::sync::Arc;

use dlferry::{DType, Device, Error, ErrorKind, RawParts, Result, Tensor};

/// `float32` values that count up from 0.
pub fn counting(shape: &[usize]) -> Result<Tensor> {
    Tensor::from_vec(shape, (0..shape.iter().product()).map(|n: usize| n as f32).collect())
}

/// A tensor that claims to be on a GPU. Reading it would crash.
pub fn on_gpu(shape: &[usize], dtype: DType) -> Result<Tensor> {
    let nowhere = std::ptr::without_provenance_mut(1 << 20);
    // SAFETY: host code never reads device memory, which is what these tests check.
    unsafe {
        Tensor::from_raw_parts(RawParts::new(nowhere, dtype, shape).device(Device::cuda(0)), ())
    }
}

/// Two `uint32` values, each `0x0101_0101`, at an odd address.
pub fn misaligned() -> Result<Tensor> {
    Tensor::full([9], 1u8)?.slice(0, 1..)?.reinterpret([2], DType::UINT32)
}

/// The values 1 to 4 as `float32`, and their owner, whose count shows when they are let go.
pub fn watched() -> Result<(Tensor, Arc<[f32]>)> {
    let owner = Arc::<[f32]>::from([1.0, 2.0, 3.0, 4.0]);
    Ok((Tensor::from_owner([4], owner.clone())?, owner))
}

/// Checks that `result` is an error of this kind whose message holds `words`.
#[track_caller]
pub fn refused<T>(result: Result<T, impl Into<Error>>, kind: ErrorKind, words: impl Display) {
    let error = result.err().expect("the call should fail").into();
    assert_eq!(error.kind(), kind, "{error}");
    assert!(error.to_string().contains(&words.to_string()), "{error}");
}
