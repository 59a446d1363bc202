//! Operators: a function of *cores*, and all that is around it. Nothing here knows of Python.
//!
//! | Part | Job |
//! |---|---|
//! | `definition` | the constants that `#[op]` writes |
//! | `forms` | the Rust types of tensor parameters |
//! | `link` | check those while compiling, and join a backward function to its operator |
//! | `family` | the functions that give its first and second derivatives |
//! | `compare` | test a backward function against the derived one |
//! | `shapes`, `dtypes` | the rules that follow from a definition |
//! | `plan` | apply those rules to one call, for any device |
//! | `call` | call a function on tensors: make the results, and borrow all the memory |
//! | `host`, `job` | run a function over host memory that is given: as one block, or on the engine |
//! | `team` | let threads share one call |
//! | `block`, `indices` | run the function on some cores, and check the indices among them |
//! | `sources`, `workspace` | check that those cores suit the function's types, and find room for the rest |
//! | `passes` | the loops that call the function, on plain numbers or on numbers with derivatives |
//! | `tape` | the gradient of a function with any loops |
//! | `gpu` | run a function's kernels, or its CUDA body, over device memory that is given |
//! | `xla` | run a function on XLA's buffers, on either device |

// Parts of these serve Python alone.
#![cfg_attr(not(feature = "pyo3"), expect(dead_code))]

mod block;
pub(crate) mod call;
mod compare;
pub(crate) mod definition;
mod dtypes;
pub(crate) mod family;
mod forms;
#[cfg(all(feature = "cudarc", feature = "pyo3"))]
pub(crate) mod gpu;
pub(crate) mod host;
mod indices;
mod job;
mod link;
mod passes;
mod plan;
pub(crate) mod shapes;
mod sources;
mod tape;
mod team;
#[cfg(test)]
mod tests;
mod workspace;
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

/// Without the driver and Python, nothing could launch a kernel.
#[cfg(not(all(feature = "cudarc", feature = "pyo3")))]
#[doc(hidden)]
#[macro_export]
macro_rules! __include_kernels {
    ($($kernels:tt)*) => {
        || &[]
    };
}

#[cfg(not(all(feature = "cudarc", feature = "pyo3")))]
#[doc(hidden)]
#[macro_export]
macro_rules! __include_transfer {
    ($($kernel:tt)*) => {
        ::core::result::Result::Err(
            "its extension was built without dlferry's feature `cuda`; turn that on",
        )
    };
}

/// What the attributes' code refers to.
pub mod generated {
    pub use dlferry_kernel::derive::Seeds;
    pub use dlferry_kernel::lend::{
        Active, Callable, Constant, Copied, List, MOST_PARAMETERS, Outcome, Outline, callable,
    };
    pub use dlferry_kernel::scalar::ScalarType;
    pub use half::{bf16, f16};

    pub use super::call::call;
    pub use super::compare::check_backward;
    pub use super::definition::*;
    pub use super::forms::{Body, Form, FormList, forms_of};
    pub use super::link::{
        Backward, check, link_backward, link_scalars, link_tensors, needed_passes,
    };
    pub use super::passes::Differentiable;
    #[cfg(all(feature = "cudarc", feature = "pyo3"))]
    pub use {
        super::gpu::kernels::{Kernel, TransferKernel},
        crate::cuda::Module,
    };

    /// Named for the compiler's message when it is missing.
    #[cfg(all(feature = "cudarc", feature = "pyo3"))]
    pub mod with_the_features_cuda_and_pyo3 {
        pub use super::super::gpu::body::{DeviceCall, lend};
    }
}
