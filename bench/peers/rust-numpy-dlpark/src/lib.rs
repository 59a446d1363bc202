//! The benchmarked functions, written with the two crates that use the same PyO3 as dlferry.

mod with_dlpark;
mod with_rust_numpy;

#[pyo3::pymodule]
mod peer_rust_numpy_dlpark {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{with_dlpark::module as dlpark, with_rust_numpy::module as rust_numpy};

    /// The floor: what PyO3 charges to take any object and return a float.
    #[pyfunction]
    fn empty(_x: &Bound<'_, PyAny>) -> f32 {
        0.0
    }
}
