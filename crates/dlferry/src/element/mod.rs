//! The Rust types that a tensor's memory can be read as.

mod contract;
mod dispatch;
mod float;
mod float8;
mod real;
mod widen;

pub use contract::Element;
pub(crate) use contract::checked_dtype;
pub use dispatch::{about_argument, undispatched};
pub use dlferry_kernel::Bool;
pub use float::Float;
pub use float8::{
    F8E3M4, F8E4M3, F8E4M3B11Fnuz, F8E4M3Fn, F8E4M3Fnuz, F8E5M2, F8E5M2Fnuz, F8E8M0Fnu,
};
pub use real::Real;
pub use widen::Widen;
