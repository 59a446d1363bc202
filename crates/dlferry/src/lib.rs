//! Safe, zero-copy tensor exchange.

#[cfg(not(target_pointer_width = "64"))]
compile_error!("dlferry supports 64-bit targets only");

mod adapters;
mod borrow;
mod convert;
mod device;
mod dlpack;
mod dtype;
mod element;
mod error;
mod layout;
#[cfg(doctest)]
mod misuse;
pub mod prelude;
#[cfg(feature = "pyo3")]
pub mod python;
mod storage;
mod sync;
mod tensor;
mod view;
mod wire;

pub use convert::*;
pub use device::{Device, DeviceType};
pub use dlpack::{CopyMode, LegacyManagedTensor, ManagedTensor};
pub use dtype::{DType, Packing};
pub use element::*;
pub use error::{Error, ErrorKind, Result};
#[cfg(feature = "half")]
pub use half::{bf16, f16};
pub use layout::MAX_RANK;
pub use tensor::*;
pub use view::*;
#[allow(unused_imports, reason = "empty without its features")]
pub use {adapters::*, wire::*};
pub use {dlferry_sys as sys, num_complex::Complex};

/// For this crate's macros and its Python package. No promise of stability covers it.
#[doc(hidden)]
pub mod __private {
    pub use crate::element::dispatch::undispatched;
    #[cfg(feature = "pyo3")]
    pub use crate::python::package::*;
}
