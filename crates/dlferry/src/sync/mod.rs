//! Cells that threads share, and the ways in which global state survives `fork`.

mod cells;
mod primitives;
mod process;

pub(crate) use cells::{SpinGuard, SpinLock, StaticRef};
#[cfg(all(test, dlferry_loom))]
pub(crate) use primitives::SKIP_FENCES;
pub(crate) use primitives::{
    AtomicBool, AtomicPtr, AtomicUsize, array_of, constructor, fence, global,
};
use primitives::{spin_loop, yield_now};
#[cfg(any(feature = "cudarc", feature = "rayon"))]
pub(crate) use process::PerProcess;
#[cfg(feature = "cudarc")]
pub(crate) use process::at_exit;
#[cfg(any(
    feature = "cudarc",
    feature = "pyo3",
    feature = "safetensors",
    all(feature = "shared-memory", unix)
))]
pub(crate) use process::fork_safe_global;
pub(crate) use process::{HeldAcrossFork, hold_across_fork};
