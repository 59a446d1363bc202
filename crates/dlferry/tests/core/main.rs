//! The core through its public interface. Nothing here calls C, so Miri can run it.

mod borrows;
mod dlpack;
mod names;
mod rearrange;
#[path = "../support/mod.rs"]
mod support;
mod tensor;
mod views;

use dlferry::{Result, Tensor};
use proptest::test_runner::{Config, RngSeed};
use support::refused;

/// A tensor of 0, 1, 2, ... in row-major order.
fn counting(shape: &[usize]) -> Tensor {
    Tensor::from_vec(shape, (0..shape.iter().product::<usize>() as i32).collect()).unwrap()
}

fn values(tensor: Result<Tensor>) -> Vec<i32> {
    tensor.unwrap().to_vec().unwrap()
}

fn seeded() -> Config {
    let cases = if cfg!(miri) { 4 } else { 400 };
    Config { cases, failure_persistence: None, rng_seed: RngSeed::Fixed(1), ..Config::default() }
}
