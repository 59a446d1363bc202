//! From the shapes of an operator's inputs to those of its results. The rules are written once,
//! for plain lengths and for the symbolic ones of a framework that is tracing.

use arrayvec::ArrayVec;

use super::definition::{
    Comparison, Condition, Definition, Function, Length, Operation, TensorParameter,
};
use crate::error::{Error, Result, bail, error};
use crate::layout::MAX_RANK;

pub(crate) type Lengths<L> = ArrayVec<L, MAX_RANK>;

/// What can be done with one kind of length.
pub(crate) trait Arithmetic {
    type Length: Clone;
    type Error: From<Error>;

    fn literal(&self, value: usize) -> Self::Length;

    fn apply(
        &self,
        a: &Self::Length,
        operation: Operation,
        b: &Self::Length,
    ) -> Result<Self::Length, Self::Error>;

    /// Whether the comparison holds, or else can be taken to, and checked once the lengths are known.
    fn holds(
        &self,
        a: &Self::Length,
        comparison: Comparison,
        b: &Self::Length,
    ) -> Result<bool, Self::Error>;

    /// Whether it is known to be 1.
    fn is_one(&self, length: &Self::Length) -> Result<bool, Self::Error>;

    /// The length as a number, or 1 if it is symbolic. Asking for a symbol's value would fix it.
    fn known(&self, length: &Self::Length) -> usize;

    fn show(&self, length: &Self::Length) -> String;
}

/// Known lengths. They count as signed, since a computed one can be negative until it is checked.
pub(crate) struct Plain;

impl Arithmetic for Plain {
    type Length = usize;
    type Error = Error;

    #[inline]
    fn literal(&self, value: usize) -> usize {
        value
    }

    fn apply(&self, a: &usize, operation: Operation, b: &usize) -> Result<usize> {
        let a = *a as isize;
        let b = *b as isize;
        let result = match operation {
            Operation::Add => a.checked_add(b),
            Operation::Subtract => a.checked_sub(b),
            Operation::Multiply => a.checked_mul(b),
            Operation::Divide => a.checked_div_euclid(b),
            Operation::Min => Some(a.min(b)),
            Operation::Max => Some(a.max(b)),
        };
        let overflow = || error!(Shape, "a length that is computed from {a} and {b} overflows");
        result.map(|result| result as usize).ok_or_else(overflow)
    }

    #[inline]
    fn holds(&self, a: &usize, comparison: Comparison, b: &usize) -> Result<bool> {
        let a = *a as isize;
        let b = *b as isize;
        Ok(match comparison {
            Comparison::Less => a < b,
            Comparison::AtMost => a <= b,
            Comparison::Equal => a == b,
            Comparison::AtLeast => a >= b,
            Comparison::Greater => a > b,
        })
    }

    #[inline]
    fn is_one(&self, length: &usize) -> Result<bool> {
        Ok(*length == 1)
    }

    #[inline]
    fn known(&self, length: &usize) -> usize {
        *length
    }

    fn show(&self, length: &usize) -> String {
        (*length as isize).to_string()
    }
}

/// The lengths of one call, of an operator's forward or backward function.
pub(crate) struct Shapes<'a, A: Arithmetic> {
    pub definition: &'a Definition,
    pub function: &'a Function,
    pub arithmetic: &'a A,
    /// The shapes of the function's first tensors, with `None` for one that is absent.
    pub given: &'a [Option<&'a [A::Length]>],
    /// Gives the value of one of the function's scalars, if a length names it.
    pub scalar: &'a dyn Fn(usize) -> Result<A::Length, A::Error>,
}

// The methods take `self` by value. A reference would escape to the cold ones, and the compiler would
// then forget that an operator's definition is a constant.
impl<A: Arithmetic> Copy for Shapes<'_, A> {}

impl<A: Arithmetic> Clone for Shapes<'_, A> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<'a, A: Arithmetic> Shapes<'a, A> {
    #[inline(always)]
    pub fn present(
        self,
    ) -> impl Iterator<Item = (&'a TensorParameter, &'a [A::Length])> + use<'a, A> {
        let pairs = self.function.tensors.iter().zip(self.given);
        pairs.filter_map(|(parameter, shape)| Some((parameter, (*shape)?)))
    }

    /// Checks the shapes against the signature, and lists the leading axes that they broadcast to.
    #[inline(always)]
    pub fn check(self, leading: &mut Lengths<A::Length>) -> Result<(), A::Error> {
        for (parameter, shape) in self.present() {
            let Some(rank) = shape.len().checked_sub(parameter.core.len()) else {
                return Err(self.misshapen(parameter, shape, None).into());
            };
            if shape.len() > MAX_RANK {
                return Err(too_many_axes("argument", parameter, shape.len()).into());
            }
            if !broadcast(self.arithmetic, leading, &shape[..rank])? {
                return Err(self.unbroadcastable(parameter, &shape[..rank]).into());
            }
        }
        for condition @ Condition(a, comparison, b) in self.definition.conditions {
            if let Some((a, b)) = self.value(a)?.zip(self.value(b)?)
                && !self.arithmetic.holds(&a, *comparison, &b)?
            {
                return Err(self.unmet(condition).into());
            }
        }
        for (parameter, shape) in self.present() {
            for (length, got) in parameter.core.iter().rev().zip(shape.iter().rev()) {
                if let Some(value) = self.value(length)?
                    && !self.arithmetic.holds(&value, Comparison::Equal, got)?
                {
                    return Err(self.misshapen(parameter, shape, Some(length)).into());
                }
            }
        }
        Ok(())
    }

    /// Appends a result's core to the leading axes, once the inputs have been checked.
    #[inline(always)]
    pub fn append_core(
        self,
        result: &TensorParameter,
        shape: &mut Lengths<A::Length>,
    ) -> Result<(), A::Error> {
        if shape.remaining_capacity() < result.core.len() {
            return Err(too_many_axes("result", result, shape.len() + result.core.len()).into());
        }
        for length in result.core {
            let zero = self.arithmetic.literal(0);
            let value = self.value(length)?.unwrap_or_else(|| zero.clone());
            let is_given = matches!(length, Length::Literal(_) | Length::Axis(_));
            if !is_given && !self.arithmetic.holds(&value, Comparison::AtLeast, &zero)? {
                let name = result.name;
                let text = self.text(length);
                let values = self.values(&[length]);
                bail!(Shape, "result '{name}': the length {text} is negative, since {values}");
            }
            shape.push(value);
        }
        Ok(())
    }

    /// The first tensor that has a named axis, and the length that the axis has there.
    #[inline(always)]
    fn axis(self, name: usize) -> Option<(&'a TensorParameter, &'a A::Length)> {
        for (parameter, shape) in self.function.tensors.iter().zip(self.given) {
            for (axis, length) in parameter.core.iter().rev().enumerate().rev() {
                if let (Length::Axis(own), Some(shape)) = (*length, *shape)
                    && own == name
                {
                    return Some((parameter, shape.iter().nth_back(axis)?));
                }
            }
        }
        None
    }

    /// `None` if the length depends on a tensor or a scalar that a backward function does not take.
    #[inline(always)]
    fn value(self, length: &Length) -> Result<Option<A::Length>, A::Error> {
        match *length {
            Length::Literal(value) => Ok(Some(self.arithmetic.literal(value))),
            Length::Axis(name) => Ok(self.axis(name).map(|(_, length)| length.clone())),
            Length::Scalar(index) => self.scalar_named(self.definition.forward.scalars[index].name),
            Length::Named(name) => match self.definition.axes.iter().position(|it| *it == name) {
                Some(axis) => Ok(self.axis(axis).map(|(_, length)| length.clone())),
                None => self.scalar_named(name),
            },
            Length::Computed(a, operation, b) => self.compute(a, operation, b),
        }
    }

    #[inline(always)]
    fn scalar_named(self, name: &str) -> Result<Option<A::Length>, A::Error> {
        let own = self.function.scalars.iter().position(|scalar| scalar.name == name);
        own.map(self.scalar).transpose()
    }

    fn compute(
        self,
        left: &Length,
        operation: Operation,
        right: &Length,
    ) -> Result<Option<A::Length>, A::Error> {
        let Some((a, b)) = self.value(left)?.zip(self.value(right)?) else { return Ok(None) };
        let zero = self.arithmetic.literal(0);
        if operation == Operation::Divide
            && !self.arithmetic.holds(&b, Comparison::Greater, &zero)?
        {
            let condition = Condition(*right, Comparison::Greater, Length::Literal(0));
            return Err(self.unmet(&condition).into());
        }
        self.arithmetic.apply(&a, operation, &b).map(Some)
    }
}

/// Joins `own` to the axes so far by NumPy's rules, and says whether they allow it.
#[inline(always)]
pub(crate) fn broadcast<A: Arithmetic>(
    arithmetic: &A,
    common: &mut Lengths<A::Length>,
    own: &[A::Length],
) -> Result<bool, A::Error> {
    let added = own.len().saturating_sub(common.len());
    for (common, own) in common.iter_mut().rev().zip(own.iter().rev()) {
        if arithmetic.is_one(common)? {
            common.clone_from(own);
        } else if !arithmetic.is_one(own)? && !arithmetic.holds(common, Comparison::Equal, own)? {
            return Ok(false);
        }
    }
    let had_some = !common.is_empty();
    for length in &own[..added] {
        common.push(length.clone());
    }
    if had_some && added > 0 {
        common.rotate_right(added);
    }
    Ok(true)
}

#[cold]
fn too_many_axes(role: &str, tensor: &TensorParameter, ndim: usize) -> Error {
    error!(Shape, "{role} '{}': a tensor has at most {MAX_RANK} axes, got {ndim}", tensor.name)
}

/// The messages.
impl<A: Arithmetic> Shapes<'_, A> {
    fn list(self, shape: &[A::Length]) -> String {
        let lengths: Vec<_> = shape.iter().map(|length| self.arithmetic.show(length)).collect();
        format!("[{}]", lengths.join(", "))
    }

    fn text(self, length: &Length) -> String {
        let operand = |length: &Length| match length {
            Length::Computed(_, Operation::Add | Operation::Subtract, _) => {
                format!("({})", self.text(length))
            }
            _ => self.text(length),
        };
        match *length {
            Length::Literal(value) => value.to_string(),
            Length::Axis(name) => self.definition.axes[name].to_owned(),
            Length::Scalar(index) => self.definition.forward.scalars[index].name.to_owned(),
            Length::Named(name) => name.to_owned(),
            Length::Computed(a, operation, b) => match operation {
                Operation::Add => format!("{} + {}", self.text(a), self.text(b)),
                Operation::Subtract => format!("{} - {}", self.text(a), operand(b)),
                Operation::Multiply => format!("{} * {}", operand(a), operand(b)),
                Operation::Divide => format!("{} / {}", operand(a), operand(b)),
                Operation::Min => format!("min({}, {})", self.text(a), self.text(b)),
                Operation::Max => format!("max({}, {})", self.text(a), self.text(b)),
            },
        }
    }

    /// The value of each name in the lengths, and the argument that an axis has it from.
    fn values(self, lengths: &[&Length]) -> String {
        let mut lines = Vec::new();
        for name in lengths.iter().flat_map(|length| length.names()) {
            let Ok(Some(value)) = self.value(&name) else { continue };
            let mut line = format!("{} is {}", self.text(&name), self.arithmetic.show(&value));
            if let Length::Axis(axis) = name
                && let Some((tensor, _)) = self.axis(axis)
            {
                line = format!("{line} in '{}'", tensor.name);
            }
            if !lines.contains(&line) {
                lines.push(line);
            }
        }
        lines.join(" and ")
    }

    #[cold]
    fn misshapen(self, input: &TensorParameter, got: &[A::Length], at: Option<&Length>) -> Error {
        let core: Vec<_> = input.core.iter().map(|length| self.text(length)).collect();
        let values = at.map(|length| self.values(&[length])).filter(|values| !values.is_empty());
        let clause = values.map(|values| format!(", where {values}")).unwrap_or_default();
        let name = input.name;
        let core = core.join(", ");
        let got = self.list(got);
        error!(Shape, "argument '{name}': expected shape [..., {core}]{clause}, got {got}")
    }

    #[cold]
    fn unbroadcastable(self, input: &TensorParameter, own: &[A::Length]) -> Error {
        let mut earlier = Vec::new();
        for (other, shape) in self.present().take_while(|(other, _)| other.name != input.name) {
            let leading = self.list(other.leading(shape));
            earlier.push(format!("{leading} of '{}'", other.name));
        }
        error!(
            Shape,
            "argument '{}': its leading axes {} do not broadcast with {}; counting from the last, \
             the lengths must be equal, or one of them 1",
            input.name,
            self.list(own),
            earlier.join(" and ")
        )
    }

    #[cold]
    fn unmet(self, Condition(a, comparison, b): &Condition) -> Error {
        let sign = match comparison {
            Comparison::Less => "<",
            Comparison::AtMost => "<=",
            Comparison::Equal => "==",
            Comparison::AtLeast => ">=",
            Comparison::Greater => ">",
        };
        let values = self.values(&[a, b]);
        error!(Shape, "expected {} {sign} {}, but {values}", self.text(a), self.text(b))
    }
}
