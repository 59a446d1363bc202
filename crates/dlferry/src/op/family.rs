//! The functions that give an operator's first and second derivatives.
//!
//! The first derivative is the number `g * J(saved) * u`, where `J` is the Jacobian at the values that
//! the backward function reads. It is linear in `g` and in `u`. The second derivative is the change of
//! that number as the saved values move along `v`, and is linear in all three. Each of the three is a
//! *slot* of tensors. A function of the *family* reads all the slots but one, and writes the gradient
//! of the number for the one that is left.
//!
//! | Function | Reads | Writes | Made from the forward function by | Or from the backward function by |
//! |---|---|---|---|---|
//! | `backward` | `g` | `u` | its gradient | itself |
//! | `tangent` | `u` | `g` | its tangent | its gradient for `g` |
//! | `backward_tangent` | `g`, `v` | `u` | its gradient's tangent | its tangent |
//! | `second_tangent` | `u`, `v` | `g` | its second tangent | the tangent of its gradient for `g` |
//! | `second_backward` | `g`, `u` | `v` | its gradient's tangent | its gradient for the saved values |
//!
//! So a backward function that is written by hand decides every derivative. That keeps an implicit rule
//! right, even if the forward function only searches for its answer. If the backward function takes no
//! gradient for some results, such as saved statistics, a second family is derived for just those.

use super::definition::{
    Definition, Function, Gradient, Instance, Pass, Passes, ScalarParameter, Slot, TensorParameter,
    Wire,
};
use super::forms::Form;
use super::link::has_gradient;
use crate::DType;
use crate::engine::walk::MAX_OPERANDS;
use crate::error::{Result, bail};

/// One function of a family.
pub(crate) struct Member {
    pub name: &'static str,
    writes: Slot,
    is_second: bool,
    /// The pass of the forward function that makes it, and that of a backward function.
    passes: [Pass; 2],
}

pub(crate) const MEMBERS: [Member; 5] = {
    use Pass::{Reverse, ReverseTangent, SecondTangent, Tangent};
    use Slot::{Inputs, Results, Saved};
    const fn member(
        name: &'static str,
        writes: Slot,
        is_second: bool,
        passes: [Pass; 2],
    ) -> Member {
        Member { name, writes, is_second, passes }
    }
    [
        member("backward", Inputs, false, [Reverse, Reverse]),
        member("tangent", Results, false, [Tangent, Reverse]),
        member("backward_tangent", Inputs, true, [ReverseTangent, Tangent]),
        member("second_tangent", Results, true, [SecondTangent, ReverseTangent]),
        member("second_backward", Saved, true, [ReverseTangent, Reverse]),
    ]
};

impl Definition {
    /// Each of the [`MEMBERS`] of each family in turn, or `None` where the operator lacks it.
    pub(crate) fn derivatives(&self) -> &'static [Option<Function>] {
        (self.derivatives)().get_or_init(|| {
            let [of_forward, of_backward] = &self.passes;
            let make = |members: &[Member],
                        base,
                        passes: &Option<Passes>,
                        is_needed: &dyn Fn(usize) -> bool| {
                let make =
                    |member: &Member| member.make(&self.forward, base, passes.as_ref()?, is_needed);
                members.iter().map(make).collect::<Vec<_>>()
            };
            match &self.gradient {
                Gradient::Missing | Gradient::NotDifferentiable => Vec::new(),
                Gradient::Derived => make(&MEMBERS, &self.forward, of_forward, &|_| true),
                Gradient::Backward(backward) => {
                    let mut functions = vec![Some(*backward)];
                    functions.extend(make(&MEMBERS[1..], backward, of_backward, &|_| true));
                    if of_forward.is_some() {
                        let is_needed = |at| !has_gradient(backward, at);
                        functions.extend(make(&MEMBERS, &self.forward, of_forward, &is_needed));
                    }
                    functions
                }
            }
        })
    }

    /// The function with that number among the [`derivatives`](Self::derivatives).
    #[inline(always)]
    pub(crate) fn derivative(&self, number: usize) -> Result<&Function> {
        if let (0, Gradient::Backward(backward)) = (number, &self.gradient) {
            return Ok(backward);
        }
        match self.derivatives().get(number) {
            Some(Some(function)) => Ok(function),
            _ if number == 0 => bail!(Unsupported, "the operator has no backward function"),
            _ => bail!(Unsupported, "the operator has no such derivative; {}", self.remedy()),
        }
    }

    /// What would give the operator the derivatives that it lacks.
    pub(crate) fn remedy(&self) -> String {
        match (&self.gradient, &self.passes[1]) {
            (Gradient::Backward(_), None) => {
                "make its backward function generic over `T: Number`, with gradients of `T`, or make \
                 its own function so and use `backward = auto`"
                    .into()
            }
            _ => format!(
                "a derivative can have {MAX_OPERANDS} tensors, and needs up to three for each input; \
                 join some inputs into one array"
            ),
        }
    }
}

impl Member {
    /// This function, made from `base`, which is the forward function or a backward one. `is_needed`
    /// says which of the forward function's results it is to differentiate. The result's parts are
    /// never freed, so the caller makes it once and keeps it.
    pub(super) fn make(
        &self,
        forward: &Function,
        base: &Function,
        passes: &Passes,
        is_needed: &dyn Fn(usize) -> bool,
    ) -> Option<Function> {
        let is_backward = base.outputs()[0].is_gradient();
        let forms = base.instances[0].forms;
        let has = |at: usize, slot: Option<Slot>| {
            let is_saved = at < base.reads && !base.tensors[at].is_gradient();
            match slot {
                None => is_saved,
                Some(Slot::Saved) => is_saved && forms[at].is_active && self.is_second,
                Some(_) if is_backward => base.tensors[at].slot == slot,
                Some(Slot::Inputs) => is_saved && forms[at].is_active,
                Some(Slot::Results) => !is_saved && forms[at].is_active && is_needed(at),
            }
        };
        // Each tensor is known by the parameter of `base` that it belongs to, and by its slot.
        let in_slot = |slot| {
            (0..base.tensors.len()).filter(move |&at| has(at, slot)).map(move |at| (at, slot))
        };
        let slots = [None, Some(Slot::Results), Some(Slot::Inputs), Some(Slot::Saved)];
        let mut entries: Vec<_> =
            slots.into_iter().filter(|&slot| slot != Some(self.writes)).flat_map(in_slot).collect();
        let reads = entries.len();
        entries.extend(in_slot(Some(self.writes)));
        let is_void = self.is_second && in_slot(Some(Slot::Saved)).next().is_none();
        if is_void || entries.len() == reads || entries.len() > MAX_OPERANDS {
            return None;
        }

        let mut scratch = Vec::new();
        let parameters = base.tensors.iter().chain(base.scratch);
        let wire = |(at, parameter): (usize, &TensorParameter)| {
            let own = || (0..entries.len()).filter(|&tensor| entries[tensor].0 == at);
            let is_alike = |tensor: &usize| (*tensor >= reads) == forms[at].is_written;
            let mut planes = own().filter(is_alike).map(|tensor| tensor as u8);
            let model = own().next().unwrap_or_else(|| {
                scratch.push(*parameter);
                entries.len() + scratch.len() - 1
            });
            let gradient = own().find(|tensor| !is_alike(tensor)).map(|tensor| tensor as u8);
            Wire { model: model as u8, planes: [(); 3].map(|()| planes.next()), gradient }
        };
        let wires: Vec<_> = parameters.enumerate().map(wire).collect();

        let pass = self.passes[usize::from(is_backward)];
        let instance = |own: &Instance| {
            let form = |(tensor, &(at, slot)): (usize, &(usize, Option<Slot>))| {
                let form = &own.forms[at];
                let form = if (tensor >= reads) == form.is_written {
                    *form
                } else {
                    form.of_gradient(passes.is_taped)
                };
                // A tangent that is left out is zero, and a gradient that is left out is not computed.
                let is_beside_a_value = slot.is_some() && has(at, None);
                Form { is_optional: form.is_optional || is_beside_a_value, ..form }
            };
            let runs = passes.runs[usize::from(own.dtype == Some(DType::FLOAT64))];
            Some(Instance {
                run: runs[pass as usize]?,
                forms: entries.iter().enumerate().map(form).collect::<Vec<_>>().leak(),
                takes_narrow: matches!(pass, Pass::Reverse) && !passes.is_taped,
                ..*own
            })
        };
        let scalar = |(at, scalar): (usize, &ScalarParameter)| ScalarParameter {
            position: reads + at,
            ..*scalar
        };
        Some(Function {
            name: forward.name,
            instances: base.instances.iter().map(instance).collect::<Option<Vec<_>>>()?.leak(),
            tensors: tensors(forward, base, &entries, reads).leak(),
            reads,
            scratch: scratch.leak(),
            wires: wires.leak(),
            scalars: base.scalars.iter().enumerate().map(scalar).collect::<Vec<_>>().leak(),
            cuda: &[],
            kernels: passes.kernels,
            pass: Some(pass),
        })
    }
}

/// The tensors of a derivative, each with a name that no other argument has.
fn tensors(
    forward: &Function,
    base: &Function,
    entries: &[(usize, Option<Slot>)],
    reads: usize,
) -> Vec<TensorParameter> {
    let mut tensors = Vec::<TensorParameter>::new();
    for &(at, slot) in entries {
        let own = base.tensors[at];
        let prefix = slot.map_or("", |slot| if slot == Slot::Saved { "tangent_" } else { "grad_" });
        let mut name = format!("{prefix}{}", forward.tensors[own.origin].name);
        while tensors
            .iter()
            .map(|it| it.name)
            .chain(base.scalars.iter().map(|it| it.name))
            .any(|it| it == name)
        {
            name.push('_');
        }
        let position = tensors.len().checked_sub(reads).unwrap_or(tensors.len());
        tensors.push(TensorParameter { name: name.leak(), position, slot, ..own });
    }
    tensors
}
