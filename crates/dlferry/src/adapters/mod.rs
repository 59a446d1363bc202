//! Conversions to and from other crates' types, each behind the feature of its name.

#[cfg(feature = "arrow")]
mod arrow;
#[cfg(feature = "burn")]
mod burn;
#[cfg(feature = "bytes")]
mod bytes;
#[cfg(feature = "candle")]
mod candle;
mod checks;
#[cfg(feature = "image")]
mod image;
#[cfg(feature = "nalgebra")]
mod nalgebra;
#[cfg(feature = "ndarray")]
mod ndarray;
#[cfg(feature = "ort")]
mod ort;

#[cfg(feature = "image")]
pub use self::image::SharedPixels;
#[cfg(feature = "ort")]
pub use self::ort::OrtInput;
