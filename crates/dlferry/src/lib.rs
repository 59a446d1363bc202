//! Safe, zero-copy tensor exchange.

mod device;
mod dtype;
mod element;
mod error;

pub use device::{Device, DeviceType};
pub use dtype::{DType, Packing};
pub use element::{Bool, Element, Real};
pub use error::{Error, ErrorKind, Result};
#[cfg(feature = "half")]
pub use half::{bf16, f16};
pub use {dlferry_sys as sys, num_complex::Complex};
