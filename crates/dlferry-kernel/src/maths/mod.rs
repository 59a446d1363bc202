//! The mathematical functions of `f32` and `f64`. Both modules have the same names.
//!
//! The functions that are marked `#[inline(always)]` have no branches, tables or calls, so that a
//! loop over them is vectorised. Each `if` only chooses between values that are already computed,
//! and becomes a blend. They use only operations that IEEE 754 defines exactly, so their bits do
//! not depend on the processor, except for the sign and payload of a NaN. `powi` is a loop unless
//! its exponent is a constant. The other functions come from `libm`.
//!
//! An error is given in ULP, the spacing of floats at the true result. Every function is within
//! 2 ULP, except for `powi`, which states its own bound, and two functions of `f64`: `acosh` is
//! within 2.5 ULP and `erfc` within 4. `tests/maths.rs` measures them all.

#![allow(missing_docs, reason = "`Number` documents each function")]

mod coefficients;
pub mod double;
mod exact;
pub mod single;
mod steps;
