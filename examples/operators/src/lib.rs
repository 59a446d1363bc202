//! Operators for NumPy, PyTorch and JAX. Each trains, compiles and jits, with no Python written.

#![forbid(unsafe_code)]

pub mod operators;
#[cfg(test)]
mod tests;

#[cfg(feature = "python")]
#[pyo3::pymodule(gil_used = false)]
mod dlferry_operators {
    #[pymodule_export]
    use crate::operators::{
        axpy::axpy, box_iou::box_iou, cross_entropy::cross_entropy, gelu::gelu, kepler::kepler,
        layer_norm::layer_norm, lookup::lookup, returns::returns, rms_norm::rms_norm,
        soft_dtw::soft_dtw, softmax::softmax, swiglu::swiglu, top_k::top_k,
    };
}
