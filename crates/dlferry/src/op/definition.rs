//! An operator as constant data.
//!
//! Safe code could write any of it by hand, so soundness depends on none of it: `block` checks the
//! memory that it lends against the types that take it.

#![expect(missing_docs, reason = "only generated code sees these")]

use super::block::Block;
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
}

pub enum Gradient {
    /// Asking for one is an error.
    Missing,
    /// The results are constants to autograd.
    NotDifferentiable,
    Backward(Function),
}

/// An operator's function, or its backward one.
pub struct Function {
    pub name: &'static str,
    /// The tensors that it reads, and then the tensors that it writes.
    pub tensors: &'static [TensorParameter],
    /// How many of the tensors it reads.
    pub reads: usize,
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
    pub is_gradient: bool,
}

#[derive(Clone, Copy)]
pub struct ScalarParameter {
    pub name: &'static str,
    /// Its place among the arguments.
    pub position: usize,
    pub kind: NumberKind,
    pub is_optional: bool,
    pub default: Option<Number>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum NumberKind {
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
pub enum Number {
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
    /// One for each tensor.
    pub forms: &'static [Form],
    pub run: fn(&mut Block<'_>) -> Result<()>,
}

/// The user's function, for the element type `T`.
#[diagnostic::on_unimplemented(message = "`{Self}` cannot be called for `{T}`")]
pub trait Body<T> {
    const FORMS: &'static [Form];

    fn run(block: &mut Block<'_>) -> Result<()>;
}

impl Instance {
    pub const fn of<B: Body<T>, T>(dtype: Option<DType>) -> Self {
        Self { dtype, forms: B::FORMS, run: B::run }
    }
}

/// What a parameter's Rust type says about its tensor.
#[derive(Clone, Copy)]
pub struct Form {
    /// Of one value, as the function sees it.
    pub dtype: DType,
    /// The values in one element, which is more than 1 for an array such as `[T; 4]`.
    pub lanes: usize,
    pub container: Container,
    pub is_written: bool,
    pub is_optional: bool,
    /// Whether the values are indices, which a tensor holds as int64 or as int32.
    pub holds_indices: bool,
    /// Whether they are indices that must not be negative.
    pub is_unsigned_index: bool,
}

/// How a core's elements come.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Container {
    One,
    Slice,
    View { rank: usize },
}

/// The length of a core's axis.
#[derive(Clone, Copy)]
pub enum Length {
    Literal(usize),
    Axis(usize),
    /// The value of that scalar parameter.
    Scalar(usize),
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
    #[inline]
    pub(crate) fn function(&self, is_backward: bool) -> Result<&Function> {
        match &self.gradient {
            _ if !is_backward => Ok(&self.forward),
            Gradient::Backward(function) => Ok(function),
            _ => bail!(Unsupported, "the operator has no backward function"),
        }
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
    pub(crate) fn check(&self, number: Number) -> Result<Number> {
        let (least, most) = match self.kind {
            NumberKind::Integer { least, most } => (least.into(), most.into()),
            NumberKind::Choice(names) => (0, names.len() as i128 - 1),
            _ => (i128::MIN, i128::MAX),
        };
        match number {
            Number::Integer(value) if !(least..=most).contains(&value) => {
                bail!(Argument, "argument '{}': expected {least} to {most}, got {value}", self.name)
            }
            Number::Absent if !self.is_optional => {
                bail!(Argument, "argument '{}' is required", self.name)
            }
            _ => Ok(number),
        }
    }
}

impl Number {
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
