//! What the function of a [dlferry](https://docs.rs/dlferry) operator can use. Use it through `dlferry`.
//!
//! This crate is `no_std`, so that the same function can be compiled for a GPU.

// | Module | Job |
// |---|---|
// | `maths`, `cast`, `boolean` | functions and conversions of one value, with no branches |
// | `number` | `Number`, and its implementation for the floats |
// | `memory` | read and write values where they are stored, one or a vector at a time |
// | `row` | `Row` and `RowMut` |
// | `lend` | make the Rust types of a function's parameters, for one call |
// | `derive` | numbers that carry derivatives, and the gradients that need no tape |

#![no_std]
#![deny(unsafe_code)]
// `unrolled!` writes out every step, and a constant condition removes those past the end.
#![allow(unconditional_panic, clippy::out_of_bounds_indexing)]

#[cfg(feature = "std")]
extern crate std;

/// Marks each function for inlining. Only code that is inlined into a loop gets vector instructions.
macro_rules! inlined {
    ($(fn $name:ident $arguments:tt -> $result:ty $body:block)*) => {
        $(#[inline(always)] fn $name $arguments -> $result $body)*
    };
}
use inlined;

mod boolean;
#[doc(hidden)]
#[allow(missing_docs)]
pub mod cast;
#[doc(hidden)]
#[allow(missing_docs)]
pub mod derive;
#[doc(hidden)]
#[allow(missing_docs)]
pub mod lend;
#[doc(hidden)]
pub mod maths;
#[doc(hidden)]
#[allow(missing_docs)]
pub mod memory;
#[doc(hidden)]
#[allow(missing_docs)]
pub mod number;
#[doc(hidden)]
#[allow(missing_docs)]
pub mod row;
mod unrolled;

pub use boolean::Bool;
#[doc(inline)]
pub use lend::{Accumulator, Scratch};
#[doc(inline)]
pub use number::Number;
#[doc(inline)]
pub use row::{Elements, Row, RowMut};
