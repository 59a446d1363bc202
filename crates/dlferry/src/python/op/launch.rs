//! Runs an operator's large work: on its framework's threads, without the GIL, and until a signal's
//! handler raises.

use std::sync::{Mutex, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::engine::threads::Threads;
use crate::error::bail;
use crate::op::host::Poll;
use crate::python::frameworks::spec::Spec;

/// How often the calling thread takes the GIL to run the handlers of signals, such as Ctrl-C's.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);

/// Gives back what a signal's handler has raised, which has then stopped the work.
pub(super) fn launch(
    py: Python<'_>,
    spec: Option<&Spec>,
    work: &mut (dyn FnMut(Threads<'_>, Poll<'_>) + Send),
) -> PyResult<()> {
    let pool = spec.and_then(|spec| (spec.operators.as_ref()?.pool)(py));
    let caller = thread::current().id();
    let raised = OnceLock::new();
    let next_check = Mutex::new(Instant::now() + SIGNAL_INTERVAL);
    // Only the main thread handles signals. Another may also outlive the interpreter.
    let is_main = is_main_thread(py).unwrap_or(false);
    let poll = || {
        if is_main
            && thread::current().id() == caller
            && let Ok(mut next_check) = next_check.lock()
            && Instant::now() >= *next_check
        {
            let start = Instant::now();
            if let Some(Err(error)) = Python::try_attach(|py| py.check_signals()) {
                let _ = raised.set(error);
            }
            // If other threads keep the GIL busy, waiting for it must stay a small part of the time.
            *next_check = Instant::now() + SIGNAL_INTERVAL.max(20 * start.elapsed());
        }
        if raised.get().is_some() {
            bail!(Io, "the operator was interrupted");
        }
        Ok(())
    };
    py.detach(|| {
        work(pool.map_or_else(Threads::own, |(pool, most)| Threads::of(pool, most)), &poll)
    });
    raised.into_inner().map_or(Ok(()), Err)
}

fn is_main_thread(py: Python<'_>) -> PyResult<bool> {
    static THREADING: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    let threading =
        THREADING.get_or_try_init(py, || py.import("threading").map(Bound::unbind))?.bind(py);
    let main = threading.call_method0(intern!(py, "main_thread"))?.getattr(intern!(py, "ident"))?;
    main.eq(threading.call_method0(intern!(py, "get_ident"))?)
}
