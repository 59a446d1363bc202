//! Tensors as the arguments and results of PyO3 functions.
//!
//! | To take | Write |
//! |---|---|
//! | elements of one type, to read | [`TensorRef`], or [`TensorRef2`] and the like for a fixed rank |
//! | elements of one type, to write in place | [`TensorMut`], [`TensorMut2`], ... |
//! | elements of one type, converted from a list, another dtype and so on | [`TensorLike`], [`TensorLike2`], ... |
//! | a CUDA array, for a kernel | `CudaRef` or `CudaMut`, in the `cuda` module |
//! | any dtype on any device | [`AnyTensor`], or a plain [`Tensor`](crate::Tensor) |
//! | any of these, even if it requires grad | [`NoGrad`] |
//! | a list or a dict of these | [`Items`] |
//!
//! | To return | Write |
//! |---|---|
//! | the caller's own kind of array | [`Tensor::into_like`](crate::Tensor::into_like) |
//! | one framework's array | [`into_numpy`](crate::Tensor::into_numpy), [`into_torch`](crate::Tensor::into_torch), [`into_framework`](crate::Tensor::into_framework) |
//! | an object that any framework can import | a plain [`Tensor`](crate::Tensor) |
//!
//! A function that must be trained, compiled or jitted is an *operator*: see the `op` feature.
//!
//! For stubs with types, see [`SupportsDLPack`] and the `experimental-inspect` feature.
//!
//! It needs PyO3 0.27 to 0.30, and CPython 3.11 or later, in an ordinary, `abi3-py311`, `abi3t-py315`
//! or free-threaded build.

// The modules are layers: `docs/architecture.md` has their order.
mod arguments;
mod class;
mod coerce;
#[cfg(feature = "cudarc")]
pub(crate) mod cuda;
mod deliver;
mod direct;
mod frameworks;
mod import;
mod interp;
mod object;
#[cfg(feature = "op")]
pub(crate) mod op;
pub(crate) mod package;
mod protocol;
mod route;
pub(crate) mod typing;
mod wrappers;

pub use arguments::{
    AnyTensor, TensorLike, TensorLike1, TensorLike2, TensorLike3, TensorLike4, TensorMut,
    TensorMut1, TensorMut2, TensorMut3, TensorMut4, TensorRef, TensorRef1, TensorRef2, TensorRef3,
    TensorRef4,
};
pub use frameworks::Framework;
pub use interp::release::release_pending;
#[cfg(feature = "op")]
pub use op::add_operator;
pub use typing::{ArrayT, SupportsDLPack};
pub use wrappers::{Items, NoGrad};
