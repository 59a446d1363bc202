//! Checks that run while the user's crate compiles, and that join a backward function's parameters
//! to the operator's by name. An attribute sees only the function that it is on, so it cannot.

use dlferry_kernel::lend::Container;

use super::definition::{
    Function, Gradient, Length, Pass, Passes, ScalarKind, ScalarParameter, Slot, TensorParameter,
};
use super::forms::Form;
use crate::DType;
use crate::dtype::Kind;

/// What `#[backward]` implements.
#[diagnostic::on_unimplemented(message = "`{Self}` needs `#[dlferry::backward]` on it")]
pub trait Backward {
    /// Without cores, origins or instances.
    const DECLARED: Function;
}

/// Stops the build with a message. `panic!` can format only one string in a constant.
const fn refuse(parts: &[&str]) -> ! {
    let mut text = [0; 1024];
    let mut len = 0;
    let mut part = 0;
    while part < parts.len() && len + parts[part].len() <= text.len() {
        let room = text.split_at_mut(len).1.split_at_mut(parts[part].len()).0;
        room.copy_from_slice(parts[part].as_bytes());
        len += room.len();
        part += 1;
    }
    match str::from_utf8(text.split_at(len).0) {
        Ok(message) => panic!("{}", message),
        Err(_) => unreachable!(),
    }
}

/// Whether `name` is `prefix` and then `rest`.
const fn is_spelled(name: &str, prefix: &str, rest: &str) -> bool {
    let name = name.as_bytes();
    let prefix = prefix.as_bytes();
    let rest = rest.as_bytes();
    let mut is_same = name.len() == prefix.len() + rest.len();
    let mut at = 0;
    while is_same && at < name.len() {
        is_same = name[at] == if at < prefix.len() { prefix[at] } else { rest[at - prefix.len()] };
        at += 1;
    }
    is_same
}

const fn find(name: &str, prefix: &str, tensors: &[TensorParameter]) -> Option<usize> {
    let mut at = 0;
    while at < tensors.len() && !is_spelled(name, prefix, tensors[at].name) {
        at += 1;
    }
    if at < tensors.len() { Some(at) } else { None }
}

/// The backward function's tensors, each with the core of the one that it is named after.
pub const fn link_tensors<const N: usize>(
    forward: &Function,
    backward: &Function,
) -> [TensorParameter; N] {
    let mut linked = [forward.tensors[0]; N];
    let mut at = 0;
    let mut has_result_gradient = false;
    while at < N {
        let declared = backward.tensors[at];
        let is_written = at >= backward.reads;
        let name = declared.name;
        let found = (find(name, "", forward.tensors), find(name, "grad_", forward.tensors));
        let (origin, is_gradient) = match found {
            (Some(origin), _) => (origin, false),
            (_, Some(origin)) => (origin, true),
            _ => refuse(&[
                "`",
                name,
                "` is no tensor of `",
                forward.name,
                "`: name it as one is named there, or so with `grad_` in front",
            ]),
        };
        if is_written != (is_gradient && origin < forward.reads) {
            let remedy =
                if is_written { "` is read, so take `&`" } else { "` is written, so take `&mut`" };
            refuse(&["in `", backward.name, "`, `", name, remedy]);
        }
        has_result_gradient |= is_gradient && !is_written;
        let core = forward.tensors[origin].core;
        let slot = if is_written { Slot::Inputs } else { Slot::Results };
        let slot = if is_gradient { Some(slot) } else { None };
        linked[at] = TensorParameter { core, origin, slot, ..declared };
        at += 1;
    }
    if N == backward.reads {
        let input = forward.tensors[0].name;
        refuse(&["`", backward.name, "` must write an input's gradient, as `grad_", input, "`"]);
    }
    if !has_result_gradient {
        let result = forward.tensors[forward.reads].name;
        refuse(&["`", backward.name, "` must take a result's gradient, as `grad_", result, "`"]);
    }
    linked
}

/// The backward function's scalars, each of which the operator must have.
pub const fn link_scalars(forward: &Function, backward: &Function) -> &'static [ScalarParameter] {
    let mut at = 0;
    while at < backward.scalars.len() {
        let name = backward.scalars[at].name;
        let mut own = 0;
        while own < forward.scalars.len() && !is_spelled(name, "", forward.scalars[own].name) {
            own += 1;
        }
        if own == forward.scalars.len()
            || !is_same_type(&backward.scalars[at], &forward.scalars[own])
        {
            refuse(&["`", forward.name, "` has no scalar of the name and type of `", name, "`"]);
        }
        at += 1;
    }
    backward.scalars
}

const fn is_same_type(a: &ScalarParameter, b: &ScalarParameter) -> bool {
    use ScalarKind::{Bool, Choice, Float, Integer};
    a.is_optional == b.is_optional
        && match (a.kind, b.kind) {
            (Integer { least, most }, Integer { least: low, most: high }) => {
                least == low && most == high
            }
            (Choice(a), Choice(b)) => are_same_names(a, b),
            kinds => matches!(kinds, (Float, Float) | (Bool, Bool)),
        }
}

const fn are_same_names(a: &[&str], b: &[&str]) -> bool {
    match (a, b) {
        ([a, rest_of_a @ ..], [b, rest_of_b @ ..]) => {
            is_spelled(a, "", b) && are_same_names(rest_of_a, rest_of_b)
        }
        _ => a.is_empty() && b.is_empty(),
    }
}

/// Whether a type can take a core: its lanes take the last axes, and its container the others.
const fn fits(form: &Form, core: &[Length]) -> bool {
    let mut outer = core.len();
    let mut lanes = 1;
    while lanes < form.lanes {
        let Some(Length::Literal(len)) = core.split_at(outer).0.last() else { return false };
        outer -= 1;
        lanes *= *len;
    }
    lanes == form.lanes
        && match form.container {
            Container::One => outer == 0,
            Container::Slice | Container::Accumulator => outer > 0,
            Container::Row => outer == 1,
            Container::View { rank } => outer == rank,
        }
}

/// Stops the build unless every call of the function has a value for each name in a length. `axes` are
/// the names of the signature's axes.
const fn check_names(function: &Function, axes: &[&str], length: &Length) {
    let name = match *length {
        Length::Named(name) => name,
        Length::Computed(a, _, b) => {
            check_names(function, axes, a);
            return check_names(function, axes, b);
        }
        _ => return,
    };
    let mut is_known = false;
    let mut at = 0;
    while at < function.scalars.len() {
        let ScalarParameter { name: own, kind, is_optional, .. } = function.scalars[at];
        is_known |=
            is_spelled(name, "", own) && matches!(kind, ScalarKind::Integer { .. }) && !is_optional;
        at += 1;
    }
    at = 0;
    while at < function.tensors.len() {
        let mut core = function.tensors[at].core;
        while let [length, rest @ ..] = core {
            let is_named =
                matches!(*length, Length::Axis(axis) if is_spelled(name, "", axes[axis]));
            is_known |= is_named && !function.instances[0].forms[at].is_optional;
            core = rest;
        }
        at += 1;
    }
    if !is_known {
        refuse(&[
            "in the scratch of `",
            function.name,
            "`, nothing gives `",
            name,
            "`: it must be an axis of a tensor that the function takes, or an integer parameter, and \
             no `Option`",
        ]);
    }
}

/// The function, if each parameter's type suits its core and its scratch has a size.
pub const fn check(function: Function, axes: &[&str]) -> Function {
    let mut at = 0;
    while at < function.tensors.len() + function.scratch.len() {
        let tensor = match at.checked_sub(function.tensors.len()) {
            Some(at) => &function.scratch[at],
            None => &function.tensors[at],
        };
        let mut core = tensor.core;
        while let [length, rest @ ..] = core {
            check_names(&function, axes, length);
            core = rest;
        }
        let form = &function.instances[0].forms[at];
        if !fits(form, tensor.core) {
            refuse(&[
                "in `",
                function.name,
                "`, the type of `",
                tensor.name,
                "` does not suit its core: `()` is `T` or `&T`, `(n)` is `Row<T>` or `&[T]`, `(4)` can be \
                 `&[T; 4]`, and `(n, m)` is `View2<'_, T>` or a flat `&[T]`",
            ]);
        }
        at += 1;
    }
    function
}

/// [`check`] for a backward function, whose elements must also be the operator's. At run time it
/// goes by the operator's name, so its own comes apart.
pub const fn link_backward(
    forward: &Function,
    backward: Function,
    name: &'static str,
    axes: &[&str],
) -> Function {
    let mut at = 0;
    let mut tells_dtype = forward.instances[0].dtype.is_none();
    while at < backward.tensors.len() {
        let tensor = &backward.tensors[at];
        let form = &backward.instances[0].forms[at];
        let model = &forward.instances[0].forms[tensor.origin];
        let is_alike = is_same_dtype(form.dtype, model.dtype)
            && form.holds_indices == model.holds_indices
            && form.is_unsigned_index == model.is_unsigned_index
            && tensor.is_generic == forward.tensors[tensor.origin].is_generic;
        let is_complex = matches!(form.dtype.kind(), Some(Kind::Complex(_)));
        let fault = if !is_alike {
            "` must have the element type that it has in the operator"
        } else if tensor.is_gradient() && form.holds_indices {
            "` is the gradient of indices, which have none"
        } else if tensor.is_gradient() && is_complex {
            "` is a complex gradient, which PyTorch and JAX define differently; use pairs of floats"
        } else if model.is_optional && !form.is_optional {
            "` must be an `Option`, since the operator's tensor is one"
        } else {
            ""
        };
        if !fault.is_empty() {
            refuse(&["in `", name, "`, `", tensor.name, fault]);
        }
        tells_dtype |= tensor.is_generic && !form.is_written && !form.is_optional;
        at += 1;
    }
    if !tells_dtype {
        refuse(&["`", name, "` must read a tensor of `T` that is no `Option`"]);
    }
    check(Function { name, ..backward }, axes);
    backward
}

/// Whether a backward function reads or writes the gradient of the operator's tensor at `origin`.
pub(super) const fn has_gradient(backward: &Function, origin: usize) -> bool {
    let mut at = 0;
    while at < backward.tensors.len()
        && !(backward.tensors[at].is_gradient() && backward.tensors[at].origin == origin)
    {
        at += 1;
    }
    at < backward.tensors.len()
}

/// Leaves out the passes of an operator's function and of its backward function that no derivative
/// needs, so that they are not compiled.
pub const fn needed_passes(
    forward: &Function,
    gradient: &Gradient,
    passes: [Option<Passes>; 2],
) -> [Option<Passes>; 2] {
    let [of_forward, of_backward] = passes;
    let forms = forward.instances[0].forms;
    let mut at = 0;
    let backward = match gradient {
        Gradient::Missing | Gradient::NotDifferentiable => return [None, None],
        Gradient::Backward(backward) => backward,
        Gradient::Derived => {
            let mut has_result = false;
            while at < forward.tensors.len() {
                has_result |= forms[at].is_active && forms[at].is_written;
                at += 1;
            }
            if !has_result {
                refuse(&[
                    "`",
                    forward.name,
                    "` has no result of `T` to differentiate; declare it `not_differentiable`",
                ]);
            }
            return [for_instances(of_forward, forward), None];
        }
    };
    let Some(mut of_backward) = for_instances(of_backward, forward) else { return [None, None] };
    while at < backward.tensors.len() {
        if backward.tensors[at].is_gradient() && !backward.instances[0].forms[at].is_active {
            return [None, None];
        }
        at += 1;
    }
    of_backward.runs[0][Pass::SecondTangent as usize] = None;
    of_backward.runs[1][Pass::SecondTangent as usize] = None;
    at = forward.reads;
    while at < forward.tensors.len() && (has_gradient(backward, at) || !forms[at].is_active) {
        at += 1;
    }
    let lacks_a_result = at < forward.tensors.len();
    [if lacks_a_result { for_instances(of_forward, forward) } else { None }, Some(of_backward)]
}

/// The passes for just the floats that a function's instances compute in.
const fn for_instances(passes: Option<Passes>, function: &Function) -> Option<Passes> {
    let Some(all) = passes else { return None };
    let mut needed = Passes { runs: [[None; _]; 2], ..all };
    let mut instances = function.instances;
    while let [instance, rest @ ..] = instances {
        let float = matches!(instance.dtype, Some(DType::FLOAT64)) as usize;
        needed.runs[float] = all.runs[float];
        instances = rest;
    }
    Some(needed)
}

pub(super) const fn is_same_dtype(a: DType, b: DType) -> bool {
    a.code() == b.code() && a.bits() == b.bits()
}
