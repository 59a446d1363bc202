"""The first derivatives of an operator: its gradients and its tangents."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import torch

from .arguments import lost_gradient
from .recording import Compute, autograd_function
from .slots import ByOrigin, Point, by_origin, outline_of, total
from .tensors import Arguments, as_returned, as_tuple, replaced, tensors_in

if TYPE_CHECKING:
    from definition import Definition, Family, Tensor

    from .kernels import Forward


def picker(places: Sequence[int]) -> Callable[[Arguments], Arguments]:
    """A quick function that gives a tuple of the items at some places in a tuple."""
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


def may_have_a_gradient(tensor: Tensor) -> bool:
    return tensor.dtype is None or "float" in tensor.dtype or "complex" in tensor.dtype


class FirstDerivatives:
    """The rules of the forward function. Each is a sum over the operator's families."""

    def __init__(self, operator: Forward) -> None:
        self.operator = operator
        self.definition = definition = operator.definition
        self.function = own = definition.forward
        self.slots = definition.slots
        # A value is known by its place in the operator's arguments followed by its results.
        self.places = [it.position for it in own.inputs]
        self.places += [len(own.arguments) + it.position for it in own.outputs]
        self.saved = sorted(set[int]().union(*[it.origins(None) for it in definition.families]))
        """The origin of each tensor that is saved."""

    def point(self, ctx: Any, saved: Arguments) -> Point:
        return Point(
            self.definition,
            self.operator.derivatives,
            dict(zip(self.saved, saved, strict=True)),
            dict(enumerate(ctx.kept[0])),
            {(None, origin): it for origin, it in enumerate(ctx.outlines) if it},
        )

    def check(self, inputs: Collection[int], results: Collection[int]) -> list[Family]:
        """The families that lead from some inputs to some results. Raises if any way is missing."""
        count = len(self.function.inputs)
        self.definition.check_gradients(
            [origin in inputs for origin in range(count)],
            [origin in results for origin in range(count, len(self.places))],
            "detach()",
        )
        families = self.definition.families
        used = [it for it in families if not it.origins(self.slots.RESULTS).isdisjoint(results)]
        for family in used:
            for origin in set(inputs) - family.origins(self.slots.INPUTS):
                name = self.function.inputs[origin].name
                raise NotImplementedError(
                    f"{self.definition.name}() cannot be differentiated through '{name}' for all "
                    f"of its results, since its elements are not T; use detach() on '{name}'"
                )
        return used

    def gradients(self, ctx: Any, given: Arguments) -> Arguments:
        own = self.function
        flowing = by_origin(own.outputs, given)
        # The first argument of `apply` is the function that computes the results.
        wanted = {it.origin for it in own.inputs if ctx.needs_input_grad[1 + it.position]}
        sums: ByOrigin = {}
        if flowing:
            families = self.check(wanted, flowing)
            point = self.point(ctx, ctx.saved_tensors)
            slots = {self.slots.RESULTS: flowing}
            sums = total([point.evaluate(it.backward, slots, wanted) for it in families])
        places = {1 + it.position: sums.get(it.origin) for it in own.inputs}
        return tuple(map(places.get, range(1 + len(own.arguments))))

    def tangents(self, ctx: Any, saved: Arguments, given: Arguments) -> Any:
        definition = self.definition
        own = self.function
        for scalar in own.scalars:
            if given[scalar.position] is not None:
                raise lost_gradient(definition, scalar)
        moving = by_origin(own.inputs, given)
        dtypes = {it: ctx.outlines[it.origin][1] for it in own.outputs}
        floats = [it for it, dtype in dtypes.items() if dtype.is_floating_point or dtype.is_complex]
        functions = [it.find(self.slots.RESULTS, is_second=False) for it in definition.families]
        if not all(functions):
            raise definition.refusal("forward-mode")
        served = {it.origin for function in functions if function for it in function.outputs}
        self.check(moving, served)
        # Reverse mode can wait to see whether a result is used. Forward mode cannot.
        for result in floats:
            if result.origin not in served:
                raise NotImplementedError(
                    f"{definition.name}() cannot be differentiated through '{result.name}', and "
                    "forward mode differentiates every result; give it elements of T or T::Wide, "
                    "or use reverse mode"
                )
        point = self.point(ctx, saved)
        slots = {self.slots.INPUTS: moving}
        sums = total([point.evaluate(it, slots, served) for it in functions if it])
        return as_returned([sums.get(it.origin) for it in own.outputs])


def recorders(operator: Forward) -> tuple[Any, Any]:
    """Two functions that record a call. The first is quicker, and serves only reverse mode.

    A training step runs `save` and `backward` for each call, so where each value goes is worked out
    beforehand. They leave any unusual case to the general rules.
    """
    rules = FirstDerivatives(operator)
    definition = operator.definition
    native = definition.native
    own = definition.forward
    count = len(own.arguments)
    has_several = len(own.outputs) > 1
    places = rules.places
    function = definition.backward
    reads = function.inputs if function else []
    writes = function.outputs if function else []
    scalars = function.scalars if function else []

    saves_any = bool(rules.saved)
    pick_saved = picker([places[origin] for origin in rules.saved])
    pick_scalars = picker([it.position for it in own.scalars])
    pick_tensors = picker(places)
    targets = [places[it.origin] for it in writes]
    pick_targets = picker(targets)
    # The backward function's arguments are among the saved tensors, the scalars and the gradients.
    kept = len(rules.saved) + len(own.scalars)
    incoming = {it.position: places[it.origin] - count for it in reads if it.is_gradient}
    sources = {it.position: rules.saved.index(it.origin) for it in reads if not it.is_gradient}
    sources |= {it.position: len(rules.saved) + it.origin for it in scalars}
    sources |= {position: kept + at for position, at in incoming.items()}
    pick_arguments = picker([sources[position] for position in sorted(sources)])
    # The first argument of `apply` is the function that computes the results.
    pick_wanted = picker([1 + at for at in targets])
    left_out = [it for it in own.inputs if may_have_a_gradient(it) and it.position not in targets]
    pick_left_out = picker([1 + it.position for it in left_out])
    spread = picker([targets.index(at) if at in targets else -1 for at in range(-1, count)])
    usually_flowing = [at in incoming.values() for at in range(len(own.outputs))]
    is_always_usual = bool(function) and not has_several and not left_out

    def save_outlines(ctx: Any, values: Arguments) -> None:
        ctx.set_materialize_grads(False)
        ctx.outlines = [*map(outline_of, pick_tensors(values))]

    def save(ctx: Any, arguments: Arguments, results: Any) -> None:
        values = arguments + results if has_several else (*arguments, results)
        if saves_any:
            ctx.save_for_backward(*pick_saved(values))
        shapes = []
        for target in pick_targets(values):
            shapes.append(() if target is None else target.shape)
        ctx.kept = pick_scalars(values), shapes
        if has_several:
            save_outlines(ctx, values)

    def is_usual(ctx: Any, given: Arguments) -> bool:
        """Whether what is asked for is just what the first backward function takes and gives."""
        flowing = [it is not None for it in given]
        return flowing == usually_flowing and not any(pick_left_out(ctx.needs_input_grad))

    def backward(ctx: Any, *given: Any) -> Arguments:
        if not (is_always_usual or (function and is_usual(ctx, given))):
            return rules.gradients(ctx, given)
        numbers, shapes = ctx.kept
        arguments = pick_arguments(ctx.saved_tensors + numbers + given)
        wanted = pick_wanted(ctx.needs_input_grad)
        if native.is_derivative_direct(0, arguments):
            return spread((*native.run_derivative(0, arguments, shapes, wanted), None))
        assert function is not None
        return spread((*operator.derivatives[function].dispatch(arguments, shapes, wanted), None))

    def save_for_both(ctx: Any, arguments: Arguments, results: Any) -> None:
        save(ctx, arguments, results)
        values = arguments + as_tuple(results)
        ctx.save_for_forward(*pick_saved(values))
        if not has_several:
            save_outlines(ctx, values)

    def backward_of_both(ctx: Any, *given: Any) -> Arguments:
        # Forward mode must see which tangents are missing, so gradients are not filled in either.
        return rules.gradients(ctx, given) if given[0] is None else backward(ctx, *given)

    name = definition.name
    reverse = autograd_function(name, save, backward, None, operator.batched)
    both = autograd_function(
        name, save_for_both, backward_of_both, rules.tangents, operator.batched
    )
    if not definition.lossy_dtypes:
        return reverse, both
    lossy_dtypes = [getattr(torch, name) for name in definition.lossy_dtypes]
    unrounded = functools.partial(functools.partial, apply_unrounded, definition, lossy_dtypes)
    return unrounded(reverse), unrounded(both)


def apply_unrounded(
    definition: Definition, lossy_dtypes: list[Any], apply: Any, compute: Compute, *arguments: Any
) -> Any:
    """Records a call on 16-bit floats as a call on float32, so that autograd saves its results
    before they are rounded. The function sees float32 either way, so the values are the same."""
    forward = definition.forward
    generic = [it.position for it in tensors_in(forward, arguments) if it.dtype is None]
    model = arguments[generic[0]]
    if (
        model.dtype not in lossy_dtypes
        # A CUDA body widens nothing, and may not take float32.
        or (model.is_cuda and definition.has_cuda_body)
        or any(arguments[at].dtype != model.dtype for at in generic)
    ):
        return apply(compute, *arguments)
    widened = replaced(arguments, {at: arguments[at].float() for at in generic})
    pairs = zip(forward.outputs, as_tuple(apply(compute, *widened)), strict=True)
    return as_returned([wide if it.dtype else wide.to(model.dtype) for it, wide in pairs])
