//! Meeting the other extensions in the process that are built on dlferry.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_void};
use std::sync::atomic::AtomicUsize;

use pyo3::exceptions::{PyImportError, PyRuntimeError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use super::capi::{static_capsule, with_critical_section};
use super::watches::{self, Watch};
use crate::borrow::abi::names::{BORROW_TABLE, WATCH_TABLE};
use crate::borrow::abi::{TABLE_VERSION, WatchTable};
use crate::borrow::{Footprint, Pattern, Region, table};
use crate::engine::threads;

/// The limit on threads, which all the extensions in a process keep to.
#[repr(C)]
struct ThreadTable {
    version: u64,
    limit: &'static AtomicUsize,
}

const THREAD_TABLE: &CStr = c"dlferry.thread_limit";
static OWN_THREADS: ThreadTable =
    ThreadTable { version: TABLE_VERSION, limit: &threads::OWN_LIMIT };

/// Publishes this extension's tables, or joins those that are there.
pub(super) fn share_tables(py: Python<'_>) -> PyResult<()> {
    // SAFETY: these are the names of capsules that hold these tables.
    let (borrows, watches) = unsafe {
        (first_table(py, BORROW_TABLE, &table::OWN)?, first_table(py, WATCH_TABLE, &OWN_WATCHES)?)
    };
    table::join(borrows);
    watches::join(watches);
    // SAFETY: this is the name of the capsules that hold this table.
    threads::share_limit(unsafe { first_table(py, THREAD_TABLE, &OWN_THREADS) }?.limit);
    Ok(())
}

/// The value that any extension first offered under `name`, which is `own` if no other has.
pub(crate) fn shared_value<'py>(
    py: Python<'py>,
    name: &str,
    own: Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyAny>> {
    // The first call makes the dictionary, with no lock of its own. Without a GIL, two extensions
    // could each get one, so all of them lock an object that they have in common: `None`.
    // SAFETY: we are attached; the dictionary is borrowed, and may be null with no exception.
    let shared = with_critical_section(py.None().bind(py), || unsafe {
        Bound::from_borrowed_ptr_or_opt(
            py,
            ffi::PyInterpreterState_GetDict(ffi::PyInterpreterState_Get()),
        )
    });
    let shared = shared.ok_or_else(|| PyRuntimeError::new_err("the interpreter has no state"))?;
    shared.call_method1("setdefault", (name, own))
}

/// The table that was first published under `name`, which is `own` if no other was.
///
/// # Safety
/// Every capsule of that name must hold a static table that starts with its version, as a `u64`,
/// and from the first version on with the fields of `T`.
unsafe fn first_table<T>(
    py: Python<'_>,
    name: &'static CStr,
    own: &'static T,
) -> PyResult<&'static T> {
    let first =
        shared_value(py, &name.to_string_lossy(), static_capsule(py, own, name)?.into_any())?;
    let table = first.cast::<PyCapsule>()?.pointer_checked(Some(name))?;
    // SAFETY: a capsule of this name holds a table that starts with its version.
    let version = unsafe { table.cast::<u64>().read() };
    if version < TABLE_VERSION {
        return Err(PyImportError::new_err(format!(
            "another extension has published {name:?} in version {version}, which no release of \
             dlferry has; rebuild that extension"
        )));
    }
    // SAFETY: a table of this version has the fields of `T`, and extensions are never unloaded.
    Ok(unsafe { table.cast::<T>().as_ref() })
}

static OWN_WATCHES: WatchTable = WatchTable {
    version: TABLE_VERSION,
    count: &watches::COUNT,
    watch: own_watch,
    unwatch: watches::remove,
    is_watched: watches::is_watched,
    written: watches::written,
};

/// # Safety
/// The thread must be attached, and `function` be a live Python object.
unsafe extern "C" fn own_watch(
    start: usize,
    end: usize,
    pattern: Option<&Pattern>,
    function: *mut c_void,
) -> usize {
    // SAFETY: the table's contract has the thread attached, and the function live.
    let function = unsafe { Bound::from_borrowed_ptr(Python::assume_attached(), function.cast()) };
    watches::insert(&Region { start, end, pattern }, &function)
}

/// Has `function` called after each write by Rust, in any extension, to any of these bytes.
pub(crate) fn watch(footprint: &Footprint, function: &Bound<'_, PyAny>) -> Option<Watch> {
    let table = watches::table()?;
    let Region { start, end, pattern } = footprint.region();
    // SAFETY: we are attached, and the function is live.
    Some(Watch(unsafe { (table.watch)(start, end, pattern, function.as_ptr().cast()) }))
}
