//! Python functions to call when Rust writes to certain memory, through whatever tensor.
//!
//! The first extension in a process keeps the list, and the others reach it through its
//! [`WatchTable`].

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use pyo3::prelude::*;

use super::loans::{FUNCTION, lent_by};
use super::release::notify_when_attached;
use crate::borrow::abi::WatchTable;
use crate::borrow::{Footprint, Pattern, Region, RegionMap, watch};
use crate::storage::Storage;
use crate::sync::fork_safe_global;

static TABLE: OnceLock<&WatchTable> = OnceLock::new();

pub(super) fn table() -> Option<&'static WatchTable> {
    TABLE.get().copied()
}

/// Sends this extension's watches and writes to `table` from now on.
pub(super) fn join(table: &'static WatchTable) {
    TABLE.get_or_init(|| table);
    watch::listen(table.count, tell_of_write);
}

/// The job goes in this extension's own queue, because that is the queue that its caller will empty.
fn tell_of_write(footprint: Footprint) {
    let Region { start, end, pattern } = footprint.region();
    if let Some(table) = table().filter(|table| (table.is_watched)(start, end, pattern)) {
        notify_when_attached(table.written, footprint);
    }
}

/// A watch, which ends when dropped, on any thread.
pub(crate) struct Watch(pub(super) usize);

impl Drop for Watch {
    fn drop(&mut self) {
        if let Some(table) = table() {
            (table.unwatch)(self.0);
        }
    }
}

// The rest is this extension's own list, which is used only if it was the first.

pub(super) static COUNT: AtomicUsize = AtomicUsize::new(0);

fork_safe_global! {
    /// Each function is held by a storage, which can be cloned and dropped on any thread. None may
    /// be dropped or called while this is locked.
    fn list() -> RegionMap<Storage> = RegionMap::new();
}

pub(super) fn insert(region: &Region<'_>, function: &Bound<'_, PyAny>) -> usize {
    let function = lent_by(function, &FUNCTION, None, None);
    COUNT.fetch_add(1, Ordering::Relaxed);
    list().insert(region, function)
}

pub(super) extern "C" fn remove(token: usize) {
    let function = list().remove(token);
    COUNT.fetch_sub(usize::from(function.is_some()), Ordering::Relaxed);
}

pub(super) extern "C" fn is_watched(start: usize, end: usize, pattern: Option<&Pattern>) -> bool {
    list().meeting(&Region { start, end, pattern }).next().is_some()
}

pub(super) extern "C" fn written(start: usize, end: usize, pattern: Option<&Pattern>) {
    let functions: Vec<Storage> =
        list().meeting(&Region { start, end, pattern }).cloned().collect();
    functions.iter().for_each(Storage::mark_written);
}
