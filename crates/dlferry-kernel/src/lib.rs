//! What the function of a [dlferry](https://docs.rs/dlferry) operator can use. Use it through `dlferry`.
//!
//! This crate is `no_std`. When an operator is compiled for a GPU, it stands in for `dlferry`, and the
//! configuration `dlferry_gpu` is set.

// | Module | Job |
// |---|---|
// | `maths`, `cast`, `boolean` | functions and conversions of one value, with no branches |
// | `number` | `Number`, and its implementation for the floats |
// | `memory` | read and write values where they are stored, one or a vector at a time |
// | `row` | `Row` and `RowMut` |
// | `lend` | make the Rust types of a function's parameters, for one call |
// | `derive` | numbers that carry derivatives, and the gradients that need no tape |
// | `scalar` | the types of scalar parameters |
// | `launch` | what the host tells a kernel |
// | `gpu` | the kernels, which are compiled only with `dlferry_gpu` |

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
mod error_kind;
#[cfg(dlferry_gpu)]
#[allow(missing_docs)]
mod gpu;
#[doc(hidden)]
#[allow(missing_docs)]
pub mod launch;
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
#[doc(hidden)]
#[allow(missing_docs)]
pub mod scalar;
mod unrolled;

pub use boolean::Bool;
pub use error_kind::ErrorKind;
#[cfg(dlferry_gpu)]
pub use gpu::names::*;
#[doc(inline)]
pub use lend::{Accumulator, Scratch};
#[doc(inline)]
pub use number::Number;
#[doc(inline)]
pub use row::{Elements, Row, RowMut};
