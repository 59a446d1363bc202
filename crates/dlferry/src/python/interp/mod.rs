//! CPython alone, with no framework and no protocol.

pub(super) mod aside;
pub(super) mod capi;
pub(super) mod detach;
pub(super) mod loans;
pub(super) mod owners;
pub(super) mod release;
pub(super) mod siblings;
pub(super) mod values;
pub(super) mod watches;

use pyo3::prelude::*;

/// A reference to any Python object.
pub(crate) type Object<'py> = Bound<'py, PyAny>;

/// Threads may race through here, since every step can be repeated.
pub(super) fn prepare(py: Python<'_>) -> PyResult<()> {
    capi::prepare(py)?;
    siblings::share_tables(py)?;
    release::prepare(py)
}
