//! From the shapes of an operator's inputs to those of its results. The rules are written once,
//! for plain lengths and for the symbolic ones of a framework that is tracing.

use std::fmt::Write;

use arrayvec::ArrayVec;

use super::definition::{
    Comparison, Condition, Definition, Length, MAX_AXES, Operation, TensorParameter,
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

    fn show(&self, length: &usize) -> String {
        (*length as isize).to_string()
    }
}

/// The lengths of one call.
pub(crate) struct Shapes<'a, A: Arithmetic> {
    definition: &'a Definition,
    arithmetic: &'a A,
    /// Each input's shape, unless it is absent.
    inputs: &'a [Option<&'a [A::Length]>],
    /// The value of a scalar parameter that a length names.
    scalar: &'a dyn Fn(usize) -> Result<A::Length, A::Error>,
    /// For each named axis, the input and its axis that first had it.
    axes: [Option<(u8, u8)>; MAX_AXES],
}

impl<'a, A: Arithmetic> Shapes<'a, A> {
    #[inline(always)]
    pub fn new(
        (definition, arithmetic): (&'a Definition, &'a A),
        inputs: &'a [Option<&'a [A::Length]>],
        scalar: &'a dyn Fn(usize) -> Result<A::Length, A::Error>,
    ) -> Self {
        Self { definition, arithmetic, inputs, scalar, axes: [None; MAX_AXES] }
    }

    #[inline(always)]
    fn present(
        &self,
    ) -> impl Iterator<Item = (usize, &'a TensorParameter, &'a [A::Length])> + use<'a, A> {
        let pairs = self.definition.forward.tensors.iter().zip(self.inputs).enumerate();
        pairs.filter_map(|(at, (parameter, shape))| Some((at, parameter, (*shape)?)))
    }

    /// Checks the inputs against the signature, and lists the leading axes that they broadcast to.
    #[inline(always)]
    pub fn check(&mut self, leading: &mut Lengths<A::Length>) -> Result<(), A::Error> {
        for (at, parameter, shape) in self.present() {
            let Some(rank) = shape.len().checked_sub(parameter.core.len()) else {
                return Err(self.misshapen(parameter, shape, None).into());
            };
            if shape.len() > MAX_RANK {
                return Err(too_many_axes("argument", parameter, shape.len()).into());
            }
            if !broadcast(self.arithmetic, leading, &shape[..rank])? {
                return Err(self.unbroadcastable(parameter, &shape[..rank], at).into());
            }
            for (axis, length) in (rank..).zip(parameter.core) {
                if let Length::Axis(name) = *length {
                    self.axes[name].get_or_insert((at as u8, axis as u8));
                }
            }
        }
        for condition @ Condition(a, comparison, b) in self.definition.conditions {
            if !self.arithmetic.holds(&self.value(a)?, *comparison, &self.value(b)?)? {
                return Err(self.unmet(condition).into());
            }
        }
        for (_, parameter, shape) in self.present() {
            for (length, got) in parameter.core.iter().rev().zip(shape.iter().rev()) {
                if !self.arithmetic.holds(&self.value(length)?, Comparison::Equal, got)? {
                    return Err(self.misshapen(parameter, shape, Some(length)).into());
                }
            }
        }
        Ok(())
    }

    /// Appends a result's core to the leading axes, once the inputs have been checked.
    #[inline(always)]
    pub fn append_core(
        &self,
        result: &TensorParameter,
        shape: &mut Lengths<A::Length>,
    ) -> Result<(), A::Error> {
        if shape.remaining_capacity() < result.core.len() {
            return Err(too_many_axes("result", result, shape.len() + result.core.len()).into());
        }
        for length in result.core {
            let value = self.value(length)?;
            let zero = self.arithmetic.literal(0);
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

    fn value(&self, length: &Length) -> Result<A::Length, A::Error> {
        let arithmetic = self.arithmetic;
        match *length {
            Length::Literal(value) => Ok(arithmetic.literal(value)),
            Length::Scalar(index) => (self.scalar)(index),
            Length::Axis(name) => {
                let found = self.axes[name].and_then(|(input, axis)| {
                    self.inputs[usize::from(input)]?.get(usize::from(axis))
                });
                Ok(found.cloned().unwrap_or_else(|| arithmetic.literal(0)))
            }
            Length::Computed(a, operation, divisor) => {
                let a = self.value(a)?;
                let b = self.value(divisor)?;
                let zero = arithmetic.literal(0);
                if operation == Operation::Divide
                    && !arithmetic.holds(&b, Comparison::Greater, &zero)?
                {
                    return Err(self
                        .unmet(&Condition(*divisor, Comparison::Greater, Length::Literal(0)))
                        .into());
                }
                arithmetic.apply(&a, operation, &b)
            }
        }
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
    common.extend(own[..added].iter().cloned());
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
    fn list(&self, shape: &[A::Length]) -> String {
        let lengths: Vec<_> = shape.iter().map(|length| self.arithmetic.show(length)).collect();
        format!("[{}]", lengths.join(", "))
    }

    fn text(&self, length: &Length) -> String {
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
    fn values(&self, lengths: &[&Length]) -> String {
        let mut pending = lengths.to_vec();
        let mut lines = Vec::new();
        pending.reverse();
        while let Some(length) = pending.pop() {
            let (Length::Axis(_) | Length::Scalar(_), Ok(value)) = (length, self.value(length))
            else {
                if let Length::Computed(a, _, b) = length {
                    pending.extend([b, a]);
                }
                continue;
            };
            let mut line = format!("{} is {}", self.text(length), self.arithmetic.show(&value));
            if let Length::Axis(name) = *length
                && let Some((input, _)) = self.axes[name]
            {
                let _ = write!(
                    line,
                    " in '{}'",
                    self.definition.forward.tensors[usize::from(input)].name
                );
            }
            if !lines.contains(&line) {
                lines.push(line);
            }
        }
        lines.join(" and ")
    }

    #[cold]
    fn misshapen(&self, input: &TensorParameter, got: &[A::Length], at: Option<&Length>) -> Error {
        let core: Vec<_> = input.core.iter().map(|length| self.text(length)).collect();
        let values = at.map(|length| self.values(&[length])).filter(|values| !values.is_empty());
        let clause = values.map(|values| format!(", where {values}")).unwrap_or_default();
        let name = input.name;
        let core = core.join(", ");
        let got = self.list(got);
        error!(Shape, "argument '{name}': expected shape [..., {core}]{clause}, got {got}")
    }

    #[cold]
    fn unbroadcastable(&self, input: &TensorParameter, own: &[A::Length], at: usize) -> Error {
        let earlier = self.present().take_while(|(other, ..)| *other < at);
        let earlier: Vec<_> = earlier
            .map(|(_, other, shape)| {
                format!(
                    "{} of '{}'",
                    self.list(&shape[..shape.len() - other.core.len()]),
                    other.name
                )
            })
            .collect();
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
    fn unmet(&self, Condition(a, comparison, b): &Condition) -> Error {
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
