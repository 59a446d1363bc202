"""Calls a derivative function with tensors that are given by slot, and that may be missing."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from .tensors import is_one, leading_axes

if TYPE_CHECKING:
    from definition import Definition, Derivative, Slot, Tensor

    from .kernels import DerivativeOperator

# Tensors, each by the input or the result of the operator that it belongs to. One that is missing
# is zero.
ByOrigin = dict[int, Any]
# A tensor's shape and dtype.
Outline = tuple[Sequence[Any], Any]


def outline_of(tensor: Any) -> Outline | None:
    return None if tensor is None else (tensor.shape, tensor.dtype)


def by_origin(parameters: Sequence[Tensor], values: Any) -> ByOrigin:
    """The tensors that are present. `values` has one, or None, at each parameter's position."""
    return {it.origin: values[it.position] for it in parameters if values[it.position] is not None}


def total(terms: Sequence[ByOrigin]) -> ByOrigin:
    sums: ByOrigin = {}
    for term in terms:
        for origin, tensor in term.items():
            sums[origin] = sums[origin] + tensor if origin in sums else tensor
    return sums


class Point(NamedTuple):
    """The call of an operator at which its derivatives are taken."""

    definition: Definition
    operators: dict[Derivative, DerivativeOperator]
    saved: ByOrigin
    scalars: dict[int, Any]
    outlines: dict[int, Outline]
    """Those of the operator's inputs and results. An optional input may have none."""

    def evaluate(
        self, function: Derivative, slots: dict[Slot, ByOrigin], wanted: Collection[int]
    ) -> ByOrigin:
        """The wanted part of the slot that `function` writes, given the slots that it reads."""
        given = {
            it: slots[it.slot][it.origin]
            for it in function.inputs
            if it.slot and it.origin in slots[it.slot]
        }
        are_wanted = [it.origin in wanted for it in function.outputs]
        # The function is linear in each slot, so one slot of zeros makes it zero.
        has_all_slots = {it.slot for it in given} == {it.slot for it in function.inputs if it.slot}
        if not (has_all_slots and any(are_wanted)):
            return {}

        model, like = next(iter(given.items()))
        values = {it.position: self.scalars[it.origin] for it in function.scalars}
        for it in function.inputs:
            if it.slot is None:
                values[it.position] = self.saved[it.origin]
            elif it in given:
                # PyTorch lets a tangent have another dtype than its tensor has.
                values[it.position] = given[it].to(self.outlines[it.origin][1])
            else:
                values[it.position] = self.zeros(function, it, like)
        arguments = [values[position] for position in sorted(values)]
        shapes = [self.outlines.get(it.origin, ((), None))[0] for it in function.outputs]

        # The inputs that a function reads may be broadcast along an axis that the results have.
        if function.writes is self.definition.slots.RESULTS:
            full = shapes[0][: len(shapes[0]) - function.outputs[0].core_rank]
            if not covers(leading_axes(function, arguments), full):
                tensor = arguments[model.position]
                core = tensor.shape[tensor.dim() - model.core_rank :]
                arguments[model.position] = tensor.expand([*full, *core])

        outputs = self.operators[function].run(tuple(arguments), shapes, are_wanted)
        pairs = zip(function.outputs, outputs, strict=True)
        return {it.origin: tensor for it, tensor in pairs if tensor is not None}

    def zeros(self, function: Derivative, parameter: Tensor, like: Any) -> Any:
        """What stands for a tensor that is missing from a slot."""
        inputs = self.definition.forward.inputs
        may_be_absent = parameter.origin < len(inputs) and inputs[parameter.origin].is_optional
        # If this call is differentiated in turn, its arguments must still show every shape.
        is_shown = any(it.slot is None and it.origin == parameter.origin for it in function.inputs)
        if parameter.is_optional and (may_be_absent or is_shown):
            return None
        shape, dtype = self.outlines[parameter.origin]
        return like.new_zeros((), dtype=dtype).expand(shape)


def covers(own: Sequence[Any], full: Sequence[Any]) -> bool:
    """Whether some leading axes, which broadcast to `full`, are already as long."""
    pairs = zip(own, full, strict=False)
    return len(own) == len(full) and all(is_one(b) or not is_one(a) for a, b in pairs)
