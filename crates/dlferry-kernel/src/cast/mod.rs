//! Conversions of one float to and from the narrower formats.

mod format;
mod narrow;

pub use format::{FloatFormat, Specials};
pub use narrow::*;
