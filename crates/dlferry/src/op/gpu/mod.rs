//! Runs a function on device memory that is given, results included.
//!
//! | Part | Job |
//! |---|---|
//! | `kernels` | the kernels that an extension has for a function |
//! | `array` | a tensor in device memory, and what a kernel can do with it as it lies |
//! | `binding` | which tensor stands behind each place of a kernel, and where its cores are lodged |
//! | `sweep` | the launches that make every call once |
//! | `transfer` | the launches that gather, convert and sum |
//! | `plan` | all the steps of a call, and queueing them |
//! | `body` | a CUDA body of the user's own, in place of all that |
//!
//! Planning touches no device. It depends only on shapes, strides, dtypes and alignment, so a sum has the
//! same order on every run, and XLA can be told the size of the workspace while it compiles.

mod array;
mod binding;
pub(crate) mod body;
pub(crate) mod kernels;
mod plan;
mod sweep;
mod transfer;

pub(crate) use plan::{GpuCall, GpuScalar};
