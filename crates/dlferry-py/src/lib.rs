//! `dlferry._native`, the native module of the Python package. The doc comments of its
//! functions are their docstrings.

#![deny(unsafe_code)]

mod batch;
mod casts;
mod convert;
mod copy;
mod nested;
mod trusted;
mod wire;

#[pyo3::pymodule(gil_used = false)]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use dlferry::Tensor;

    #[pymodule_export]
    use crate::convert::{Explanation, convert, explain, from_dlpack};
    #[pymodule_export]
    use crate::copy::{copyto, empty, get_num_threads, set_num_threads, stack, zeros};

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        module.add("__version__", env!("CARGO_PKG_VERSION"))?;
        crate::wire::register(module)
    }
}

/// A `ValueError` whose message may quote input of any length.
fn value_error(message: std::fmt::Arguments) -> pyo3::PyErr {
    pyo3::exceptions::PyValueError::new_err(dlferry::__wire::abridged(message))
}
