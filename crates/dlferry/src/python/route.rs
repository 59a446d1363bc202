//! Which way in suits each Python type, decided once.

use std::sync::{LazyLock, OnceLock};

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyType};

use super::frameworks::spec::{Class, Reader, Spec};
use super::frameworks::{self, pil};
use super::object::{PyTensor, prepare};
use super::protocol::exchange::Exchange;
use super::protocol::sibling::SiblingTable;

#[derive(Clone, Copy)]
pub(super) enum Route {
    /// This extension's own `Tensor`.
    Own,
    /// The `Tensor` of another extension of the same release.
    Sibling(&'static SiblingTable),
    /// A framework's own way in, or the buffer protocol.
    Reader(Reader),
    /// A type's own exchange table.
    Table(Exchange),
    Capsule,
    /// `__dlpack__`, if the object has it.
    Protocol,
}

/// What is known about a type.
#[derive(Clone, Copy)]
pub(super) struct TypeInfo {
    pub route: Route,
    /// The framework that it belongs to.
    pub spec: Option<&'static Spec>,
    /// Whether that makes objects of this type.
    pub is_array: bool,
}

const CACHE_SLOTS: usize = 256;
const CACHE_PROBES: usize = 8;

/// Open addressing with no removal. An entry holds its type, so that the address is never
/// reused; a program that makes types without end just finds the cache full.
/// It is on the heap, since an empty slot is not zeros and would take room in the library's file.
static CACHE: LazyLock<Box<[Slot]>> =
    LazyLock::new(|| (0..CACHE_SLOTS).map(|_| Slot::new()).collect());

type Slot = OnceLock<(Py<PyType>, TypeInfo)>;

fn slots(class: *mut ffi::PyTypeObject) -> impl Iterator<Item = &'static Slot> {
    let first = class.addr().wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56;
    let cache = &CACHE[..CACHE_SLOTS];
    (0..CACHE_PROBES).map(move |probe| &cache[(first + probe) % CACHE_SLOTS])
}

#[inline]
pub(super) fn type_info(object: &Bound<'_, PyAny>) -> PyResult<TypeInfo> {
    let class = object.get_type_ptr();
    match slots(class).map_while(OnceLock::get).find(|entry| entry.0.as_ptr() == class.cast()) {
        Some((_, info)) => Ok(*info),
        None => learn(object),
    }
}

#[cold]
fn learn(object: &Bound<'_, PyAny>) -> PyResult<TypeInfo> {
    prepare(object.py())?;
    let class = object.get_type();
    let info = classify(object)?;
    // Threads that meet a type at once share one slot, or they would crowd other types out.
    for slot in slots(class.as_type_ptr()) {
        if slot.get_or_init(|| (class.clone().unbind(), info)).0.is(&class) {
            break;
        }
    }
    Ok(info)
}

fn classify(object: &Bound<'_, PyAny>) -> PyResult<TypeInfo> {
    let plain = |route| Ok(TypeInfo { route, spec: None, is_array: false });
    if object.is_exact_instance_of::<PyTensor>() {
        return plain(Route::Own);
    }
    if object.is_exact_instance_of::<PyCapsule>() {
        return plain(Route::Capsule);
    }
    let class = Class::of(object)?;
    for (_, spec) in frameworks::ALL {
        if let Some(found) = (spec.recognise)(&class)? {
            let route = found
                .reader
                .map_or_else(|| standard_route(&class), |reader| Ok(Route::Reader(reader)))?;
            return Ok(TypeInfo { route, spec: Some(found.spec), is_array: found.is_array });
        }
    }
    match (standard_route(&class)?, pil::recognise(&class)) {
        (Route::Protocol, Some(reader)) => plain(Route::Reader(reader)),
        (route, _) => plain(route),
    }
}

fn standard_route(Class { class, has_buffer, .. }: &Class<'_>) -> PyResult<Route> {
    Ok(match Exchange::published_by(class)? {
        Some(table) => {
            SiblingTable::published_by(class).map_or(Route::Table(table), Route::Sibling)
        }
        None if *has_buffer && !class.hasattr("__dlpack__")? => Route::Reader(Reader::BUFFER),
        None => Route::Protocol,
    })
}
