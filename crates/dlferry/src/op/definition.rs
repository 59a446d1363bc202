//! An operator as constant data.
//!
//! Safe code could write any of it by hand, so soundness depends on none of it: `block` checks the
//! memory that it lends against the types that take it.

#![expect(missing_docs, reason = "only generated code sees these")]

use std::sync::OnceLock;

pub use dlferry_kernel::derive::Pass;
pub use dlferry_kernel::scalar::{ScalarKind, ScalarValue};

use super::block::Block;
use super::forms::Form;
use crate::DType;
use crate::error::{Error, Result, bail, error};

/// The most axes that a signature names.
pub const MAX_AXES: usize = 16;
/// The most scalar parameters.
pub const MAX_SCALARS: usize = 16;

pub struct Definition {
    pub doc: &'static str,
    /// As the user wrote it.
    pub signature: &'static str,
    /// The names that [`Length::Axis`] counts.
    pub axes: &'static [&'static str],
    pub conditions: &'static [Condition],
    pub forward: Function,
    pub gradient: Gradient,
    /// How the function and its backward function run on numbers with derivatives, where that is used.
    pub passes: [Option<Passes>; 2],
    /// Where the functions that are made from those are kept.
    pub derivatives: fn() -> &'static OnceLock<Vec<Option<Function>>>,
    pub gpu: GpuSupport,
}

/// Makes the calls of a block.
pub type Run = fn(&mut Block<'_>) -> Result<()>;

#[derive(Clone, Copy)]
pub struct Passes {
    /// For `f32` and for `f64`, the run of each [`Pass`], unless it is never used.
    pub runs: [[Option<Run>; 4]; 2],
    /// Whether the reverse passes record a tape.
    pub is_taped: bool,
    pub kernels: Kernels,
}

pub enum Gradient {
    /// Asking for one is an error.
    Missing,
    /// The results are constants to autograd.
    NotDifferentiable,
    Backward(Function),
    /// `backward = auto`.
    Derived,
}

/// An operator's function, its backward function, or a derivative that is made from one of them.
#[derive(Clone, Copy)]
pub struct Function {
    pub name: &'static str,
    /// The tensors that it reads, and then the tensors that it writes.
    pub tensors: &'static [TensorParameter],
    /// How many of the tensors it reads.
    pub reads: usize,
    /// The cores that the user's function takes and that no tensor has. They are its scratch, and in a
    /// derivative also the results that are not needed.
    pub scratch: &'static [TensorParameter],
    /// For a derivative, how each parameter of the user's function is made. Otherwise it is empty, and
    /// the parameters are the tensors and then the scratch.
    pub wires: &'static [Wire],
    pub scalars: &'static [ScalarParameter],
    /// One for each dtype that `T` stands for, or just one.
    pub instances: &'static [Instance],
    pub cuda: &'static [CudaBody],
    /// Its kernels are those among these that are for its pass.
    pub kernels: Kernels,
    /// For a derivative, how it runs the user's function.
    pub pass: Option<Pass>,
}

pub type Kernels = fn() -> &'static [Kernel];
/// The kernel that all of an operator's functions need on a GPU, or else why the operator has no kernels.
pub type GpuSupport = Result<fn() -> &'static TransferKernel, &'static str>;

#[cfg(all(feature = "cudarc", feature = "pyo3"))]
use super::gpu::kernels::{Kernel, TransferKernel};
#[cfg(not(all(feature = "cudarc", feature = "pyo3")))]
use std::convert::{Infallible as Kernel, Infallible as TransferKernel};

/// Calls one of the user's functions for a GPU. It gives `false` if that takes other dtypes.
#[cfg(all(feature = "cudarc", feature = "pyo3"))]
pub type CudaBody = fn(&super::gpu::body::DeviceCall<'_>) -> Result<bool>;
#[cfg(not(all(feature = "cudarc", feature = "pyo3")))]
pub type CudaBody = std::convert::Infallible;

#[derive(Clone, Copy)]
pub struct TensorParameter {
    pub name: &'static str,
    /// Its place among the arguments, or else among the results.
    pub position: usize,
    pub core: &'static [Length],
    /// Whether its elements are `T`.
    pub is_generic: bool,
    /// Which of the forward function's tensors it is, or is the gradient of.
    pub origin: usize,
    /// `None` unless it is a gradient or a tangent.
    pub slot: Option<Slot>,
}

/// One group of a derivative's tensors. `family.rs` explains them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Slot {
    Results,
    Inputs,
    Saved,
}

/// The tensors that make one parameter, each by its place among a function's tensors and its scratch.
#[derive(Clone, Copy)]
pub struct Wire {
    /// The one that has the parameter's shape. If it is absent, then so is the parameter.
    pub(super) model: u8,
    /// Those that are read or written as the parameter is: an input's value and then its tangents, or
    /// where a result goes.
    pub(super) planes: [Option<u8>; 3],
    /// The one that goes the other way.
    pub(super) gradient: Option<u8>,
}

#[derive(Clone, Copy)]
pub struct ScalarParameter {
    pub name: &'static str,
    /// Its place among the arguments.
    pub position: usize,
    pub kind: ScalarKind,
    pub is_optional: bool,
    pub default: Option<ScalarValue>,
}

/// A function for one element type.
#[derive(Clone, Copy)]
pub struct Instance {
    /// What generic tensors hold. The function may see them widened.
    pub dtype: Option<DType>,
    /// One for each tensor, and then for each core of scratch.
    pub forms: &'static [Form],
    pub run: Run,
    /// Whether `run` takes 16-bit floats as they are, where a form can be narrow.
    pub takes_narrow: bool,
}

/// The length of a core's axis.
#[derive(Clone, Copy)]
pub enum Length {
    Literal(usize),
    Axis(usize),
    /// The value of that scalar parameter.
    Scalar(usize),
    /// The axis or the scalar of that name. Scratch needs it, as a backward function has no signature.
    Named(&'static str),
    Computed(&'static Length, Operation, &'static Length),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Operation {
    Add,
    Subtract,
    Multiply,
    /// Rounds down.
    Divide,
    Min,
    Max,
}

#[derive(Clone, Copy)]
pub struct Condition(pub Length, pub Comparison, pub Length);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Comparison {
    Less,
    AtMost,
    Equal,
    AtLeast,
    Greater,
}

impl Definition {
    /// Why the operator cannot run on a GPU, if it has neither kernels nor a CUDA body.
    pub(crate) fn why_not_on_gpu(&self) -> Option<&'static str> {
        self.gpu.err().filter(|_| self.forward.cuda.is_empty())
    }

    /// Whether the operator's function or its backward function has a CUDA body.
    pub(crate) fn has_cuda_body(&self) -> bool {
        !self.forward.cuda.is_empty()
            || matches!(self.gradient, Gradient::Backward(it) if !it.cuda.is_empty())
    }

    /// Whether a shape or the size of a function's scratch depends on one of its scalars.
    pub(crate) fn sets_a_length(&self, function: &Function, scalar: &ScalarParameter) -> bool {
        let conditions = self.conditions.iter().flat_map(|it| [&it.0, &it.2]);
        let cores = self.forward.tensors.iter().chain(function.scratch).flat_map(|it| it.core);
        cores.chain(conditions).flat_map(|length| length.names()).any(|name| match name {
            Length::Scalar(index) => self.forward.scalars[index].name == scalar.name,
            Length::Named(name) => name == scalar.name,
            _ => false,
        })
    }
}

impl Function {
    #[inline(always)]
    pub(crate) fn inputs(&self) -> &'static [TensorParameter] {
        &self.tensors[..self.reads]
    }

    #[inline(always)]
    pub(crate) fn outputs(&self) -> &'static [TensorParameter] {
        &self.tensors[self.reads..]
    }

    #[inline(always)]
    pub(crate) fn is_optional(&self, tensor: usize) -> bool {
        self.instances[0].forms[tensor].is_optional
    }

    /// Whether every core is one value.
    #[inline(always)]
    pub(crate) fn is_elementwise(&self) -> bool {
        self.tensors.iter().all(|tensor| tensor.core.is_empty())
    }
}

impl TensorParameter {
    #[inline(always)]
    pub(crate) const fn is_gradient(&self) -> bool {
        self.slot.is_some()
    }

    /// The axes of `shape` that are in front of the core.
    #[inline(always)]
    pub(crate) fn leading<'a, L>(&self, shape: &'a [L]) -> &'a [L] {
        &shape[..shape.len().saturating_sub(self.core.len())]
    }

    /// The axes of `shape` that are the core's.
    #[inline(always)]
    pub(crate) fn core_of<'a>(&self, shape: &'a [usize]) -> &'a [usize] {
        &shape[self.leading(shape).len()..]
    }
}

impl Length {
    /// The axes and the scalars that the length is computed from, in the order of the signature.
    pub(crate) fn names(self) -> Vec<Self> {
        match self {
            Self::Literal(_) => Vec::new(),
            Self::Computed(a, _, b) => [a.names(), b.names()].concat(),
            name => vec![name],
        }
    }
}

impl ScalarParameter {
    /// Gives the number back, unless the parameter's type cannot hold it.
    #[inline(always)]
    pub(crate) fn check(&self, number: ScalarValue) -> Result<ScalarValue> {
        let (least, most) = match self.kind {
            ScalarKind::Integer { least, most } => (least.into(), most.into()),
            ScalarKind::Choice(names) => (0, names.len() as i128 - 1),
            _ => (i128::MIN, i128::MAX),
        };
        match number {
            ScalarValue::Integer(value) if !(least..=most).contains(&value) => {
                bail!(Argument, "argument '{}': expected {least} to {most}, got {value}", self.name)
            }
            ScalarValue::Absent if !self.is_optional => {
                bail!(Argument, "argument '{}' is required", self.name)
            }
            _ => Ok(number),
        }
    }
}

/// The error for tensors on a GPU, where an operator cannot run for that reason.
#[cold]
pub(crate) fn not_on_gpu(reason: &str) -> Error {
    error!(
        Device,
        "expected tensors on the CPU, because the operator cannot run on a GPU: {reason}"
    )
}
