//! Operators as handlers of XLA's foreign function interface. They run without the interpreter.

mod frame;
mod handler;

pub(crate) use handler::{Handler, handler};
