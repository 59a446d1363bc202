"""The derivatives of a derivative function, by one rule for all of them.

A derivative function is linear in each slot that it reads. So its tangent along a slot is the same
function again, and its gradient for a slot is the function of the same order that writes that slot.
Along the saved values, both are functions of the next order.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from .recording import Compute, autograd_function, is_followed
from .slots import ByOrigin, Point, by_origin, total
from .tensors import Arguments, as_returned, as_tuple

if TYPE_CHECKING:
    from definition import Derivative, Slot, Tensor

    from .kernels import DerivativeOperator


class HigherOrders:
    """Records a call of a derivative function."""

    def __init__(self, operator: DerivativeOperator) -> None:
        self.operator = operator
        self.definition = operator.definition
        self.function = function = operator.function
        self.along_saved = operator.definition.slots.SAVED
        self.reads: dict[Slot | None, list[Tensor]] = {}
        """The inputs in each slot. None has the saved values."""
        for it in function.inputs:
            self.reads.setdefault(it.slot, []).append(it)
        self.unserved = [it for it in function.inputs if not self.has_gradient(it)]
        self.record = autograd_function(
            operator.name, self.save, self.gradients, self.tangents, self.batched
        )
        self.tripwire = autograd_function(
            operator.name, lambda *_: None, self.refuse, token, lambda *_: (token(), None)
        )

    def __call__(self, compute: Compute, *arguments: Any) -> Any:
        """The rule is told which inputs have gradients, but not which of those are asked for. So
        the inputs that it cannot serve also lead to a token, by a node that raises. Autograd runs
        that node only if it needs one of their gradients, which `hvp`, for one, does not."""
        unserved = [arguments[it.position] for it in self.unserved]
        followed = [it for it in unserved if it is not None and is_followed(it)]
        tripwire = self.tripwire(token, *followed) if followed else None
        return self.record(lambda it: compute(it[:-1]), *arguments, tripwire)

    def batched(self, info: Any, dims: Arguments, *arguments: Any) -> Any:
        return self.operator.batched(info, dims[:-1], *arguments[:-1])

    def refuse(self, *_: Any) -> None:
        raise self.refusal()

    def refusal(self) -> NotImplementedError:
        name = self.definition.name
        if self.function.is_second:
            return NotImplementedError(
                f"{name}() has no third derivative, since an operator has only two orders; write "
                f"this step with PyTorch's own operators, or use detach() on the inputs whose "
                "third derivative you do not need"
            )
        return self.definition.refusal("second")

    def next_order(self, writes: Slot | None) -> Derivative | None:
        function = self.function
        return function.family.find(writes, True) if writes and not function.is_second else None

    def transposed(self, slot: Slot | None) -> Derivative | None:
        """The function that gives the gradients of a slot, or of the saved values."""
        if slot is None:
            return self.next_order(self.along_saved)
        return self.function.family.find(slot, self.function.is_second)

    def has_gradient(self, tensor: Tensor) -> bool:
        function = self.transposed(tensor.slot)
        return function is not None and any(it.origin == tensor.origin for it in function.outputs)

    def save(self, ctx: Any, arguments: Arguments, results: Any) -> None:
        function = self.function
        tensors = [arguments[it.position] for it in function.inputs]
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)
        ctx.scalars = {it.origin: arguments[it.position] for it in function.scalars}
        requested = self.operator.outlines(arguments[:-1])
        dtypes = self.operator.output_dtypes(arguments)
        outputs = list(zip(function.outputs, requested, dtypes, strict=True))
        ctx.computed = {it.origin for it, (is_wanted, _), _ in outputs if is_wanted}
        pairs = zip(function.outputs, as_tuple(results), strict=True)
        ctx.mark_non_differentiable(
            *[empty for it, empty in pairs if it.origin not in ctx.computed]
        )
        ctx.outlines = {(it.slot, it.origin): (shape, dtype) for it, (_, shape), dtype in outputs}
        for it, tensor in zip(function.inputs, tensors, strict=True):
            if tensor is not None:
                ctx.outlines[it.slot, it.origin] = tensor.shape, tensor.dtype

    def restored(self, ctx: Any, tensors: Arguments) -> tuple[Point, dict[Slot, ByOrigin]]:
        """Where the function was called, and the slots that it was given."""
        given = dict(zip([it.position for it in self.function.inputs], tensors, strict=True))
        saved = {it.origin: given[it.position] for it in self.reads.get(None, [])}
        slots = {slot: by_origin(inputs, given) for slot, inputs in self.reads.items() if slot}
        operators = self.operator.siblings
        return Point(self.definition, operators, saved, ctx.scalars, ctx.outlines), slots

    def gradients(self, ctx: Any, *given: Any) -> Arguments:
        point, slots = self.restored(ctx, ctx.saved_tensors)
        assert self.function.writes is not None
        slots[self.function.writes] = by_origin(self.function.outputs, given)
        # The first argument of `apply` is the function that computes the results.
        needs = ctx.needs_input_grad
        gradients = [None] * len(needs)
        for slot, inputs in self.reads.items():
            wanted = {it.origin: 1 + it.position for it in inputs if needs[1 + it.position]}
            if function := self.transposed(slot):
                for origin, gradient in point.evaluate(function, slots, wanted).items():
                    gradients[wanted[origin]] = gradient
        return tuple(gradients)

    def tangents(self, ctx: Any, tensors: Arguments, given: Arguments) -> Any:
        point, slots = self.restored(ctx, tensors)
        terms = []
        for slot, inputs in self.reads.items():
            if moving := by_origin(inputs, given):
                function = self.function if slot else self.next_order(self.function.writes)
                along = slot or self.along_saved
                if function is None or not moving.keys() <= function.family.origins(along):
                    raise self.refusal()
                terms.append(point.evaluate(function, slots | {along: moving}, ctx.computed))
        sums = total(terms)
        return as_returned([sums.get(it.origin) for it in self.function.outputs])


def token(*_: Any) -> Any:
    return torch.empty(0, device="cpu")
