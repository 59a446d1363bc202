//! Operators as handlers of XLA's foreign function interface. They run without the interpreter.

mod frame;
#[cfg(feature = "cudarc")]
mod gpu;
mod handler;
mod pool;

pub(crate) use handler::{CPU, CUDA, CUDA_ALLOCATING, Handler, Platform, handler};
