//! Conversions to and from other crates' types, each behind the feature of its name.

#[cfg(feature = "arrow")]
mod arrow;
#[cfg(feature = "bytes")]
mod bytes;
#[allow(dead_code, reason = "each adapter uses a part")]
mod checks;
#[allow(dead_code, reason = "each adapter uses a part")]
mod handover;
#[cfg(feature = "image")]
mod image;
#[cfg(feature = "nalgebra")]
mod nalgebra;
#[cfg(feature = "ndarray")]
mod ndarray;
mod rejected;

pub use rejected::Rejected;

#[cfg(feature = "image")]
pub use self::image::SharedPixels;
