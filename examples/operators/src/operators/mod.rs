//! The operators. `build.rs` has this module compiled for the GPU too, so it uses no `std`.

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
pub mod top_k;
