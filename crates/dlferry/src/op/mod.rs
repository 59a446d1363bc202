//! Operators: a function of *cores*, and all that is around it. Nothing here knows of Python.
//!
//! | Part | Job |
//! |---|---|
//! | `definition` | the constants that `#[op]` writes |
//! | `scalar` | the Rust types of scalar parameters |
//! | `link` | check those while compiling, and join a backward function to its operator |
//! | `shapes`, `dtypes` | the rules that follow from a definition |
//! | `plan` | apply those rules to one call, for any device |
//! | `call` | call a function on tensors: make the results, and borrow all the memory |
//! | `host`, `job` | run a function over host memory that is given: as one block, or on the engine |
//! | `block` | lend cores to the user's function, as the types that it takes |
//! | `cuda` | run a function's CUDA body over device memory that is given |
//! | `xla` | run either kind of body on XLA's buffers |

// Parts of these serve Python alone.
#![cfg_attr(not(feature = "pyo3"), expect(dead_code))]

mod block;
pub(crate) mod call;
#[cfg(all(feature = "cudarc", feature = "pyo3"))]
pub(crate) mod cuda;
pub(crate) mod definition;
mod dtypes;
pub(crate) mod host;
mod job;
mod link;
mod plan;
mod scalar;
pub(crate) mod shapes;
#[cfg(test)]
mod tests;
#[cfg(feature = "pyo3")]
pub(crate) mod xla;

/// What [`#[op]`](macro@crate::op) implements for the type that it makes. Use it as a bound; its
/// items are not public.
#[diagnostic::on_unimplemented(message = "`{Self}` is not a function with `#[dlferry::op]` on it")]
pub trait Operator: 'static {
    #[doc(hidden)]
    const DEFINITION: &'static definition::Definition;
}

/// Without Python there is no module to export an operator from.
#[cfg(not(feature = "pyo3"))]
#[doc(hidden)]
#[macro_export]
macro_rules! __export_operator {
    ($name:ident, $number:literal) => {};
}

/// What the attributes' code refers to.
pub mod generated {
    pub use half::{bf16, f16};

    pub use super::block::{Block, Copied, Outcome, Parameter};
    pub use super::call::call;
    pub use super::definition::*;
    pub use super::link::{Backward, check, check_backward, link_scalars, link_tensors};
    pub use super::scalar::ScalarType;

    /// Named for the compiler's message when it is missing.
    #[cfg(all(feature = "cudarc", feature = "pyo3"))]
    pub mod with_the_features_cuda_and_pyo3 {
        pub use super::super::cuda::{DeviceCall, lend};
    }
}
