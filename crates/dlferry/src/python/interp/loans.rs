//! Memory that is lent by a Python object which must hear of Rust's writes, as a PyTorch tensor must.
//!
//! While only Rust has the memory, the loan holds that object and tells it of each write. That is
//! quick to set up, but it is not enough once Python is given an array over the memory. Rust may
//! then write through that array, which knows nothing of the loan. And if the array is stored on
//! the object, the two keep each other alive through a link that the garbage collector cannot see.
//! So at that moment the loan starts to watch the addresses, and lets go of the object.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;

use super::Object;
use super::owners::{self, Owner};
use super::release::{Job, release_pending, run_when_attached};
use super::siblings::watch;
use super::watches::Watch;
use crate::borrow::Footprint;
use crate::storage::{OwnerKind, Storage};

/// How one kind of object hears of writes.
pub(crate) struct Lender {
    /// Tells the object of a write.
    pub notify: fn(&Object<'_>) -> PyResult<()>,
    /// Makes a function of no arguments that tells the object of a write, and does not hold it.
    pub notifier: for<'py> fn(&Object<'py>) -> Option<Object<'py>>,
}

/// How a function of no arguments hears of a write: it is called.
pub(super) static FUNCTION: Lender =
    Lender { notify: |function| function.call0().map(drop), notifier: |_| None };

struct Loan {
    footprint: Option<Footprint>,
    /// Only attached threads take the lock.
    listener: Mutex<Listener>,
    _memory: Option<Storage>,
}

/// Who is told of a write: the lending object at first, and its notifier once the addresses are
/// watched.
struct Listener {
    object: Py<PyAny>,
    lender: &'static Lender,
    _watch: Option<Watch>,
}

static LOAN: OwnerKind = OwnerKind { written: Some(written), ..owners::kind::<Loan>() };

/// A storage for the memory that `object` lends and that `memory` keeps alive.
#[inline]
pub(crate) fn lent_by(
    object: &Object<'_>,
    lender: &'static Lender,
    footprint: Option<Footprint>,
    memory: Option<Storage>,
) -> Storage {
    let listener = Mutex::new(Listener { object: object.clone().unbind(), lender, _watch: None });
    let loan = Box::new(Loan { footprint, listener, _memory: memory });
    // SAFETY: the kind's functions expect this box, and leave their work to an attached thread.
    unsafe { Storage::new([Box::into_raw(loan).cast(), null_mut()], &LOAN) }
}

/// Must be called before Python is given an object over the storage's memory. Like every crossing, it
/// empties the release queue.
#[inline(always)]
pub(crate) fn before_export(py: Python<'_>, storage: &Storage) {
    #[inline(never)]
    fn watch_loans(py: Python<'_>, storage: &Storage) {
        storage.layers().filter_map(Loan::of).for_each(|loan| loan.start_watching(py));
    }
    release_pending(py);
    if storage.is_watched_by_owner() {
        watch_loans(py, storage);
    }
}

fn written(storage: &Storage) {
    let tell = |py: Python<'_>, storage: &Storage| {
        // A watch hears of most writes too, but not of one whose notice was queued before it began.
        if let Some((object, lender)) = Loan::of(storage).map(|loan| loan.object(py)) {
            lender.tell(&object);
        }
    };
    // SAFETY: the job's function is a safe one.
    unsafe { run_when_attached(Job::Notify(tell, storage.clone())) }
}

impl Lender {
    /// Tells the object of a write, at a time when an exception has nowhere to go.
    pub(crate) fn tell(&self, object: &Object<'_>) {
        if let Err(error) = (self.notify)(object) {
            error.write_unraisable(object.py(), Some(object));
        }
    }
}

impl Loan {
    fn of(storage: &Storage) -> Option<&Self> {
        // SAFETY: a storage of this kind holds a boxed loan for as long as it lives.
        storage.is_of_kind(&LOAN).then(|| unsafe { &*storage.context()[0].cast() })
    }

    /// No Python code may run while the result is held.
    fn listener(&self) -> MutexGuard<'_, Listener> {
        self.listener.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn object<'py>(&self, py: Python<'py>) -> (Object<'py>, &'static Lender) {
        let listener = self.listener();
        (listener.object.bind(py).clone(), listener.lender)
    }

    fn start_watching(&self, py: Python<'_>) {
        let (object, lender) = self.object(py);
        let Some(notifier) = (lender.notifier)(&object) else { return };
        let watch = self.footprint.as_ref().and_then(|footprint| watch(footprint, &notifier));
        let listener = Listener { object: notifier.unbind(), lender: &FUNCTION, _watch: watch };
        let old = std::mem::replace(&mut *self.listener(), listener);
        old.object.drop_ref(py);
    }
}

impl Owner for Loan {
    unsafe fn release(py: Python<'_>, loan: *mut c_void) {
        // SAFETY: the owner is the box that `lent_by` made, and this is its last use.
        let loan = unsafe { Box::from_raw(loan.cast::<Self>()) };
        // PyO3 may not know that this thread is attached, and would put a plain drop off.
        loan.listener.into_inner().unwrap_or_else(PoisonError::into_inner).object.drop_ref(py);
    }
}
