//! Cells that threads share, and the ways in which global state survives `fork`.

mod cells;
mod primitives;
mod process;

pub(crate) use cells::{SpinGuard, SpinLock, StaticRef};
pub(crate) use primitives::*;
pub(crate) use process::{
    PerProcess, at_exit, before_fork, fork_safe_global, hold_across_fork, keep_during_fork,
};
