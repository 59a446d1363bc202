//! The mathematical functions of `f32` and `f64`. Both modules have the same names.

#![allow(missing_docs, reason = "`Number` documents each function")]

pub mod double;
mod exact;
pub mod single;
