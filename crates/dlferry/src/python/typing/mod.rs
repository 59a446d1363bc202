//! What an extension exports and declares so that its stubs have types.
//!
//! | Part | Job |
//! |---|---|
//! | this file | the names that `#[pymodule_export]` takes |
//! | `hints` | the Python type of each argument and result |
//! | `records` | the declarations that PyO3's stub generator reads from the built library |
//!
//! For each item that it exports, a `#[pymodule]` calls `_PYO3_DEF.add_to_module`, and notes
//! `_PYO3_INTROSPECTION_ID` as a member. PyO3 does not document those names, but every release that
//! `Cargo.toml` allows has them.

#[cfg(feature = "experimental-inspect")]
pub(super) mod hints;
#[cfg(feature = "experimental-inspect")]
pub(crate) mod records;

use std::ffi::CStr;

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;

use super::object::{PyTensor, prepare};
use crate::Tensor;

/// Something that `#[pymodule_export]` can add.
pub struct Export(pub fn(&Bound<'_, PyModule>) -> PyResult<()>);

impl Export {
    /// # Errors
    /// If Python cannot make the item, or add it.
    pub fn add_to_module(&self, module: &Bound<'_, PyModule>) -> PyResult<()> {
        (self.0)(module)
    }
}

/// The Python protocol of arrays: whatever has `__dlpack__`. Export it from your module, and its
/// stubs refuse other arguments.
///
/// ```no_run
/// #[pyo3::pymodule]
/// mod my_extension {
///     #[pymodule_export]
///     use dlferry::{Tensor, python::{ArrayT, SupportsDLPack}};
/// }
/// ```
#[derive(Debug)]
pub enum SupportsDLPack {}

/// The Python type variable for one kind of array, which an operator's stub takes and returns.
/// Export it with [`SupportsDLPack`], which is its bound.
#[derive(Debug)]
pub enum ArrayT {}

#[doc(hidden)]
impl SupportsDLPack {
    pub const _PYO3_DEF: Export = Export(|module| add_defined(module, "SupportsDLPack"));
    pub const _PYO3_INTROSPECTION_ID: &str = "dlferry.SupportsDLPack";
}

#[doc(hidden)]
impl ArrayT {
    pub const _PYO3_DEF: Export = Export(|module| add_defined(module, "ArrayT"));
    pub const _PYO3_INTROSPECTION_ID: &str = "dlferry.ArrayT";
}

#[doc(hidden)]
impl Tensor {
    pub const _PYO3_DEF: Export =
        Export(|module| prepare(module.py()).and_then(|()| module.add_class::<PyTensor>()));
    #[cfg(feature = "experimental-inspect")]
    pub const _PYO3_INTROSPECTION_ID: &str = PyTensor::_PYO3_INTROSPECTION_ID;
    #[cfg(not(feature = "experimental-inspect"))]
    pub const _PYO3_INTROSPECTION_ID: &str = "dlferry.Tensor";
}

/// Defines the two names that `records` lists in the stubs, so that they can be imported. The bound
/// leaves NumPy out, which this must not import.
const DEFINITIONS: &CStr = cr#"
from typing import Any, Protocol, TypeVar

class SupportsDLPack(Protocol):
    """An array of any framework."""

    def __dlpack__(self) -> Any: ...

ArrayT = TypeVar("ArrayT", bound=SupportsDLPack)
"#;

fn add_defined(module: &Bound<'_, PyModule>, name: &str) -> PyResult<()> {
    static DEFINED: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
    let py = module.py();
    let defined = DEFINED.get_or_try_init(py, || {
        let scope = PyDict::new(py);
        scope.set_item("__name__", module.name()?)?;
        py.run(DEFINITIONS, Some(&scope), None).map(|()| scope.unbind())
    })?;
    module.add(name, defined.bind(py).as_any().get_item(name)?)
}
