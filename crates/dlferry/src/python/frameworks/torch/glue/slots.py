"""Calls a derivative function with tensors that are given by slot, and that may be missing."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from .tensors import broadcast_leading, is_one, tensors_in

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
    outlines: dict[tuple[Slot | None, int], Outline]
    """By slot and origin, since `vmap` can give an axis to one slot alone. None serves any slot."""

    def outline(self, parameter: Tensor) -> Outline:
        """An optional input that is absent has no axes and no dtype."""
        own = self.outlines.get((parameter.slot, parameter.origin))
        return own or self.outlines.get((None, parameter.origin), ((), None))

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
                values[it.position] = given[it].to(self.outline(it)[1])
            else:
                values[it.position] = self.zeros(function, it, like)
        arguments = [values[position] for position in sorted(values)]
        shapes = [self.outline(it)[0] for it in function.outputs]

        # The inputs give the call its leading axes, but may all lack one that an output has.
        present = tensors_in(function, arguments)
        pairs = [(it, tensor.shape) for it, tensor in present.items()]
        full = broadcast_leading([*pairs, *zip(function.outputs, shapes, strict=True)])
        if not covers(broadcast_leading(pairs), full):
            core = like.shape[like.dim() - model.core_rank :]
            arguments[model.position] = present[model].expand([*full, *core])

        outputs = self.operators[function].run(tuple(arguments), shapes, are_wanted)
        return by_origin(function.outputs, outputs)

    def zeros(self, function: Derivative, parameter: Tensor, like: Any) -> Any:
        """What stands for a tensor that is missing from a slot."""
        inputs = self.definition.forward.inputs
        may_be_absent = parameter.origin < len(inputs) and inputs[parameter.origin].is_optional
        # If this call is differentiated in turn, its arguments must still show every shape.
        is_shown = any(it.slot is None and it.origin == parameter.origin for it in function.inputs)
        if parameter.is_optional and (may_be_absent or is_shown):
            return None
        shape, dtype = self.outline(parameter)
        return like.new_zeros((), dtype=dtype).expand(shape)


def covers(own: Sequence[Any], full: Sequence[Any]) -> bool:
    """Whether some leading axes, which broadcast to `full`, are already as long."""
    pairs = zip(own, full, strict=False)
    return len(own) == len(full) and all(is_one(b) or not is_one(a) for a, b in pairs)
