//! Tensors as the arguments and results of PyO3 functions.
//!
//! | To take | Write |
//! |---|---|
//! | elements of one type, to read | [`TensorRef`], or [`TensorRef2`] and the like for a fixed rank |
//! | the same, to write in place | [`TensorMut`], [`TensorMut2`], ... |
//! | a CUDA array, for a kernel | `CudaRef` or `CudaMut`, in the `cuda` module |
//! | any dtype on any device | [`AnyTensor`], or a plain [`Tensor`](crate::Tensor) |
//!
//! | To return | Write |
//! |---|---|
//! | the caller's own kind of array | [`Tensor::into_like`](crate::Tensor::into_like) |
//! | one framework's array | [`into_numpy`](crate::Tensor::into_numpy), [`into_torch`](crate::Tensor::into_torch), [`into_framework`](crate::Tensor::into_framework) |
//! | an object that any framework can import | a plain [`Tensor`](crate::Tensor) |
//!
//! It needs CPython 3.11 or later, in an ordinary, `abi3-py311` or free-threaded build.

mod arguments;
mod capsule;
mod class;
mod convert;
mod copy;
#[cfg(feature = "cuda")]
pub(crate) mod cuda;
mod exchange;
mod frameworks;
mod import;
mod owners;
pub(crate) mod package;
mod pickle;
mod release;
mod route;
mod runtime;
mod stream;
mod values;

pub use arguments::*;
pub use frameworks::Framework;
pub use release::release_pending;
