//! Loops, generic floats and parts of views, as a user of the crate sees them.

mod floats;
mod memory;
mod programs;
mod refusals;
mod subviews;
mod sums;
#[path = "../support/mod.rs"]
mod support;
#[cfg(feature = "rayon")]
mod threads;

use dlferry::Tensor;
use support::refused;

/// A row-major tensor of 0, 1, 2 and so on.
fn counting<const N: usize>(shape: [usize; N]) -> Tensor {
    Tensor::from_vec(shape, (0..shape.iter().product()).map(|n: usize| n as f32).collect()).unwrap()
}
