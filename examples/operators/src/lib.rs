//! Operators for NumPy, PyTorch and JAX. Each trains, compiles and jits, with no Python written.

#![forbid(unsafe_code)]

pub mod axpy;
pub mod box_iou;
pub mod cross_entropy;
pub mod gelu;
pub mod kepler;
pub mod layer_norm;
pub mod lookup;
pub mod returns;
pub mod rms_norm;
pub mod soft_dtw;
pub mod softmax;
pub mod swiglu;
#[cfg(test)]
mod tests;
pub mod top_k;

#[cfg(feature = "python")]
#[pyo3::pymodule(gil_used = false)]
mod dlferry_operators {
    #[pymodule_export]
    use crate::{
        axpy::axpy, box_iou::box_iou, cross_entropy::cross_entropy, gelu::gelu, kepler::kepler,
        layer_norm::layer_norm, lookup::lookup, returns::returns, rms_norm::rms_norm,
        soft_dtw::soft_dtw, softmax::softmax, swiglu::swiglu, top_k::top_k,
    };
}
