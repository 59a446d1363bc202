//! Operators as handlers of XLA's foreign function interface. They run without the interpreter.

mod frame;
mod handler;
mod pool;

pub(crate) use handler::{Handler, handler};
