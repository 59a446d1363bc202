//! What the function of an operator can use.

#![no_std]
#![deny(unsafe_code)]

#[cfg(feature = "std")]
extern crate std;

#[doc(hidden)]
pub mod maths;
