//! Work that needs the interpreter, asked for by threads that must not wait for it.
//!
//! A tensor can be dropped anywhere: on a Rust thread that the attached caller is joining,
//! in a framework's worker, or after the interpreter has gone. Waiting for the GIL there
//! would hang. So a thread that is not attached queues the work, and it is done at the first
//! of: the interpreter's next pending calls, the next tensor that crosses to or from Python,
//! and exit. After exit has begun it is left undone, and the process takes the memory.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyCFunction;

use super::aside::join_new_thread;
use super::capi::{header_size, is_attached};
use crate::borrow::{Footprint, Pattern, Region};
use crate::dlpack::Consumer;
use crate::storage::{Storage, without_unwinding};
use crate::sync::{SpinLock, hold_across_fork};

/// Work for an attached thread.
pub(super) enum Job {
    /// Releases an owner.
    Release(unsafe fn(Python<'_>, *mut c_void), *mut c_void),
    /// Tells a storage's owner of a write.
    Notify(fn(Python<'_>, &Storage), Storage),
    /// Tells those who watch some addresses of a write.
    Announce(Announce, Box<Footprint>),
    Drop(Storage),
}

type Announce = extern "C" fn(usize, usize, Option<&Pattern>);

impl Job {
    fn is_notice(&self) -> bool {
        matches!(self, Self::Notify(..) | Self::Announce(..))
    }

    /// Whether both are notices that say the same.
    fn repeats(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Notify(_, ours), Self::Notify(_, theirs)) => ours.context() == theirs.context(),
            (Self::Announce(_, ours), Self::Announce(_, theirs)) => ours == theirs,
            _ => false,
        }
    }
}

// SAFETY: the pointer to an owner is only used by an attached thread.
unsafe impl Send for Job {}

struct Queue {
    jobs: Vec<Job>,
    call_is_pending: bool,
    closed: bool,
    /// Dropping this [`DrainOnDrop`] while detached puts it in PyO3's reference pool, which runs its
    /// destructor as soon as any thread attaches.
    drain_trigger: Option<Py<PyAny>>,
}

static QUEUE: SpinLock<Queue> = SpinLock::new(Queue {
    jobs: Vec::new(),
    call_is_pending: false,
    closed: false,
    drain_trigger: None,
});
/// PyTorch releases every tensor detached, so the queue keeps some room.
const KEPT_CAPACITY: usize = 64;
/// How far back a notice is compared with those that are waiting.
const REPEATS_WITHIN: usize = 16;
static HAS_JOBS: AtomicBool = AtomicBool::new(false);

/// Releases, now, the Python objects of tensors that were dropped on other threads.
///
/// This happens by itself soon enough. Call it after joining such threads, without having
/// released the interpreter, if by the time that your function returns the memory has to be
/// free, a reference count back, or PyTorch told of their writes.
#[inline]
pub fn release_pending(py: Python<'_>) {
    if HAS_JOBS.load(Ordering::Relaxed) {
        drain(py);
    }
}

/// # Safety
/// The function of a [`Job::Release`] must be sound to call once, attached, with its owner.
pub(super) unsafe fn run_when_attached(job: Job) {
    if is_attached() {
        // SAFETY: `is_attached` has just said that this thread is.
        let py = unsafe { Python::assume_attached() };
        run(py, job);
        return release_pending(py);
    }
    let mut queue = QUEUE.lock();
    // SAFETY: `Py_IsInitialized` may be called at any time.
    if queue.closed || unsafe { ffi::Py_IsInitialized() } == 0 {
        return std::mem::forget(job);
    }
    // A thread that writes in a loop must not fill the queue.
    if job.is_notice()
        && queue.jobs.iter().rev().take(REPEATS_WITHIN).any(|earlier| earlier.repeats(&job))
    {
        // Unlocked first, since dropping the job may release a storage.
        return drop(queue);
    }
    // Pending calls run on the main thread only, which is too late for autograd to learn of
    // a write made on another thread. PyO3 drops the trigger as soon as that thread attaches again.
    // Deleters cannot use it: they also run where PyO3 wrongly believes itself attached.
    let is_urgent = job.is_notice() && !cfg!(pyo3_disable_reference_pool);
    let trigger = queue.drain_trigger.take_if(|_| is_urgent);
    queue.jobs.push(job);
    HAS_JOBS.store(true, Ordering::Relaxed);
    if !queue.call_is_pending {
        // SAFETY: it needs no thread state and does not wait for the GIL. The interpreter is
        // still whole, because its exit handlers close the queue under this lock.
        queue.call_is_pending =
            unsafe { ffi::Py_AddPendingCall(Some(pending_call), ptr::null_mut()) } == 0;
    }
    drop(queue);
    drop(trigger);
}

/// Calls `announce` with a region that has been written, now or when a thread is next attached.
pub(super) fn notify_when_attached(announce: Announce, footprint: Footprint) {
    // SAFETY: the function is a safe one.
    unsafe { run_when_attached(Job::Announce(announce, Box::new(footprint))) }
}

/// The consumer of an export that goes to Python.
///
/// PyTorch gives up the GIL to call a deleter. If that happens within a call that PyO3 made, PyO3
/// still counts the thread as attached, and an owner that holds a `Py` would release it at once.
/// So on a thread that Python knows, such an owner is dropped only while it really is attached.
pub(crate) struct Interpreter;

impl Consumer for Interpreter {
    #[inline]
    fn release(storage: Storage) {
        // SAFETY: `PyGILState_GetThisThreadState` may be called at any time, and a `Job::Drop` has no
        // unsafe function.
        unsafe {
            if storage.is_opaque() && !ffi::PyGILState_GetThisThreadState().is_null() {
                run_when_attached(Job::Drop(storage));
            }
        }
    }
}

/// The consumer of an export to a framework that gives up the GIL to call a deleter.
///
/// A queued release would come after the next line of Python, which may resize a `bytearray` or
/// close a map that was exported. So on a thread that Python knows, this takes the GIL back. Such
/// a framework allows for that, since NumPy's deleter does the same.
pub(crate) struct DetachingFramework;

impl Consumer for DetachingFramework {
    #[inline]
    fn release(storage: Storage) {
        if storage.has_foreign_owner() {
            release_at_once(storage);
        }
    }
}

fn release_at_once(storage: Storage) {
    // SAFETY: these two functions of CPython may be called at any time.
    let is_known =
        unsafe { ffi::Py_IsInitialized() != 0 && !ffi::PyGILState_GetThisThreadState().is_null() };
    if !is_known || is_attached() || QUEUE.lock().closed {
        return Interpreter::release(storage);
    }
    // SAFETY: exit has not begun, and if it does meanwhile, PyO3 lets this thread sleep for good.
    // The thread is attached between the two calls, and a `Job::Drop` has no unsafe function.
    unsafe {
        let state = ffi::PyGILState_Ensure();
        run(Python::assume_attached(), Job::Drop(storage));
        ffi::PyGILState_Release(state);
    }
}

/// Runs a job with any exception that is being raised set aside, since deleters clear it.
fn run(py: Python<'_>, job: Job) {
    let mut kind = ptr::null_mut();
    let mut value = ptr::null_mut();
    let mut trace = ptr::null_mut();
    // SAFETY: the thread is attached. Every `Job::Release` comes through `run_when_attached`, whose
    // caller vouches for one call of its function with its owner.
    #[allow(deprecated, reason = "the replacements are not in the stable ABI of 3.11")]
    unsafe {
        if !ffi::PyErr_Occurred().is_null() {
            ffi::PyErr_Fetch(&mut kind, &mut value, &mut trace);
        }
        match job {
            Job::Release(release, owner) => release(py, owner),
            Job::Notify(notify, storage) => notify(py, &storage),
            Job::Announce(announce, footprint) => {
                let Region { start, end, pattern } = footprint.region();
                announce(start, end, pattern);
            }
            // The owner may hold a `Py`, which PyO3 releases at once only if it knows that the thread
            // is attached. A deleter is called from outside PyO3.
            Job::Drop(storage) if storage.is_opaque() => {
                Python::attach_unchecked(|_| without_unwinding(|| drop(storage)));
            }
            Job::Drop(storage) => without_unwinding(|| drop(storage)),
        }
        if !kind.is_null() {
            ffi::PyErr_Restore(kind, value, trace);
        }
    }
}

#[inline(never)]
fn drain(py: Python<'_>) {
    thread_local!(static DRAINING: std::cell::Cell<bool> = const { std::cell::Cell::new(false) });
    // Jobs queue more jobs. Leaving them to the outermost call keeps the stack flat.
    if DRAINING.replace(true) {
        return;
    }
    while HAS_JOBS.load(Ordering::Relaxed) {
        let mut queue = QUEUE.lock();
        let job = queue.jobs.pop();
        if queue.jobs.is_empty() {
            HAS_JOBS.store(false, Ordering::Relaxed);
            queue.jobs.shrink_to(KEPT_CAPACITY);
        }
        drop(queue);
        job.into_iter().for_each(|job| run(py, job));
    }
    DRAINING.set(false);
}

extern "C" fn pending_call(_: *mut c_void) -> c_int {
    QUEUE.lock().call_is_pending = false;
    // SAFETY: the interpreter makes pending calls attached.
    drain(unsafe { Python::assume_attached() });
    0
}

/// A Python object that empties the queue when it dies.
#[pyclass(frozen, module = "dlferry")]
struct DrainOnDrop;

impl Drop for DrainOnDrop {
    fn drop(&mut self) {
        Python::try_attach(|py| {
            set_drain_trigger(py);
            drain(py);
        });
    }
}

fn set_drain_trigger(py: Python<'_>) {
    // Without a trigger, notices wait for the next pending call.
    let Ok(mut trigger) = Py::new(py, DrainOnDrop).map(Py::into_any) else { return };
    // Only a free-threaded build has more than a refcount and a type in an object's header. There an
    // object's destructor waits for the thread that made the object, unless that thread has given
    // up its references. So the reference that is kept is one that another thread takes.
    if header_size() > 2 * size_of::<usize>() {
        let take = || Python::try_attach(|py| trigger.clone_ref(py));
        if let Some(shared) = py.detach(|| join_new_thread(take)).flatten() {
            trigger = shared;
        }
    }
    // If another thread has set a trigger too, it is leaked: its destructor would set yet another.
    let spare = QUEUE.lock().drain_trigger.replace(trigger);
    std::mem::forget(spare);
}

/// Hooks the queue to `fork` and to the interpreter's exit.
pub(super) fn prepare(py: Python<'_>) -> PyResult<()> {
    static HOOKED: AtomicBool = AtomicBool::new(false);
    if HOOKED.swap(true, Ordering::Relaxed) {
        return Ok(());
    }
    hold_across_fork!(QUEUE.lock());
    set_drain_trigger(py);
    let close = PyCFunction::new_closure(py, None, None, |arguments, _| {
        QUEUE.lock().closed = true;
        drain(arguments.py());
    })?;
    let registered =
        py.import("atexit").and_then(|atexit| atexit.call_method1("register", (close,)));
    if registered.is_err() {
        // Only an interpreter that is already exiting refuses.
        QUEUE.lock().closed = true;
    }
    Ok(())
}
