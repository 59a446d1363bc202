//! The core through its public interface. Nothing here calls C, so Miri can run it.

mod borrows;
mod dlpack;
mod names;
mod rearrange;
mod tensor;
mod views;

use std::fmt::Debug;

use dlferry::{ErrorKind, Result, Tensor};
use proptest::test_runner::{Config, RngSeed};

/// A tensor of 0, 1, 2, ... in row-major order.
fn counting(shape: &[usize]) -> Tensor {
    Tensor::from_vec(shape, (0..shape.iter().product::<usize>() as i32).collect()).unwrap()
}

fn values(tensor: Result<Tensor>) -> Vec<i32> {
    tensor.unwrap().to_vec().unwrap()
}

#[track_caller]
fn assert_fails<T: Debug>(result: Result<T>, kind: ErrorKind, words: &str) {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    assert!(error.to_string().contains(words), "{error:?} does not say {words:?}");
}

fn seeded() -> Config {
    let cases = if cfg!(miri) { 4 } else { 400 };
    Config { cases, failure_persistence: None, rng_seed: RngSeed::Fixed(1), ..Config::default() }
}
