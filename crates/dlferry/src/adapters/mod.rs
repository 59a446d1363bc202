//! Conversions to and from other crates' types, each behind the feature of its name.

#[cfg(feature = "bytes")]
mod bytes;
mod rejected;

pub use rejected::Rejected;
