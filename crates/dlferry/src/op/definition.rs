//! An operator as constant data.
//!
//! Safe code could write any of it by hand, so soundness depends on none of it: `block` checks the
//! memory that it lends against the types that take it.

#![expect(missing_docs, reason = "only generated code sees these")]

use std::sync::OnceLock;

use super::block::Block;
use super::forms::Form;
use crate::DType;
use crate::error::{Result, bail};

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
}

/// Makes the calls of a block.
pub type Run = fn(&mut Block<'_>) -> Result<()>;

/// A way to run a function on numbers with derivatives.
#[derive(Clone, Copy)]
pub enum Pass {
    /// It writes the tangents of the results.
    Tangent,
    /// It writes their second derivatives along two directions.
    SecondTangent,
    /// It writes the gradients of the inputs.
    Reverse,
    /// It writes the tangents of those gradients.
    ReverseTangent,
}

#[derive(Clone, Copy)]
pub struct Passes {
    /// For `f32` and for `f64`, the run of each [`Pass`], unless it is never used.
    pub runs: [[Option<Run>; 4]; 2],
    /// Whether the reverse passes record a tape.
    pub is_taped: bool,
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
}

/// Calls one of the user's functions for a GPU. It gives `false` if that takes other dtypes.
#[cfg(all(feature = "cudarc", feature = "pyo3"))]
pub type CudaBody = fn(&super::cuda::DeviceCall<'_>) -> Result<bool>;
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

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ScalarKind {
    Float,
    Integer {
        least: i64,
        most: i64,
    },
    Bool,
    /// One of these names. Its number is its place among them.
    Choice(&'static [&'static str]),
}

// With a tag of one byte, the compiler would copy the rest in pieces that stall the processor.
#[repr(u64)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ScalarValue {
    Float(f64),
    Integer(i128),
    Bool(bool),
    /// An optional scalar that is left out.
    Absent,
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

impl ScalarValue {
    #[inline]
    pub fn float(self) -> f64 {
        match self {
            Self::Float(value) => value,
            _ => self.integer() as f64,
        }
    }

    #[inline]
    pub fn integer(self) -> i128 {
        match self {
            Self::Float(value) => value as i128,
            Self::Integer(value) => value,
            Self::Bool(value) => value.into(),
            Self::Absent => 0,
        }
    }

    #[inline]
    pub fn bool(self) -> bool {
        self.integer() != 0
    }
}
