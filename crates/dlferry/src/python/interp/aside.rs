//! Running Python code outside the caller's modes and traces, which are thread-local.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;

use pyo3::prelude::*;

/// Once the interpreter has begun to exit, no other thread can take the GIL.
pub(crate) fn is_exiting(py: Python<'_>) -> PyResult<bool> {
    py.import("sys")?.call_method0("is_finalizing")?.is_truthy()
}

/// Runs `work` on a new thread, and waits for it. `None` if no thread can start, or `work` panics.
pub(super) fn join_new_thread<R: Send>(work: impl FnOnce() -> R + Send) -> Option<R> {
    thread::scope(|scope| thread::Builder::new().spawn_scoped(scope, work).ok()?.join().ok())
}

/// Runs Python code on a new thread, and waits for it. `None` if no thread can start, or `work` panics.
///
/// The garbage collector is off meanwhile. It could run a `__del__` on that thread, which would
/// wait forever for a lock that this one holds.
pub(crate) fn on_new_thread<R: Send>(
    py: Python<'_>,
    work: impl FnOnce(Python<'_>) -> R + Send,
) -> PyResult<Option<R>> {
    static RUNNING: AtomicUsize = AtomicUsize::new(0);
    static WAS_ENABLED: AtomicBool = AtomicBool::new(false);
    if is_exiting(py)? {
        return Ok(None);
    }
    let gc = py.import("gc")?;
    RUNNING.fetch_add(1, Ordering::SeqCst);
    let run = || {
        if gc.call_method0("isenabled")?.is_truthy()? {
            gc.call_method0("disable")?;
            WAS_ENABLED.store(true, Ordering::SeqCst);
        }
        Ok(py.detach(|| join_new_thread(|| Python::attach(work))))
    };
    let outcome = run();
    if RUNNING.fetch_sub(1, Ordering::SeqCst) == 1 && WAS_ENABLED.swap(false, Ordering::SeqCst) {
        gc.call_method0("enable")?;
    }
    outcome
}
