"""The autograd functions that record an operator's call, with or without the dispatcher."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd import forward_ad

from .tensors import Arguments, as_returned, as_tuple, replaced, tensors_in

if TYPE_CHECKING:
    from definition import Definition

    from .kernels import Backward, Forward

# The private parts of PyTorch that `private.rs` lists for the glue, by the names that it gives
# them. The loader fills this in. It stays empty unless all of them can be used.
PRIVATE: dict[str, Any] = {}

Compute = Callable[[Arguments], Any]


def is_followed(tensor: Any) -> bool:
    """Whether autograd follows a tensor, in reverse or in forward mode."""
    if tensor.requires_grad and torch.is_grad_enabled():
        return True
    # Outside the dispatcher, the wrapper of one transform can hide that of another.
    inner = tensor if PRIVATE else torch.func.debug_unwrap(tensor, recurse=False)
    has_tangent = forward_ad.unpack_dual(tensor).tangent is not None
    return has_tangent or (inner is not tensor and is_followed(inner))


def picker(places: Sequence[int]) -> Callable[[Arguments], Arguments]:
    """A quick function that gives a tuple of the items at some places in a tuple."""
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


def autograd_function(definition: Definition, save: Any, backward: Any, batched: Any) -> Any:
    """The `apply` of a new autograd function. It takes a function that computes the results, and
    then that function's arguments. `save` is given the context, the arguments and the results."""

    def forward(ctx: Any, compute: Compute, *arguments: Any) -> Any:
        results = compute(arguments)
        save(ctx, arguments, results)
        return results

    def jvp(*_: Any) -> None:
        raise definition.refusal("forward-mode")

    methods = {"backward": backward, "jvp": jvp}
    if PRIVATE:
        methods |= {"forward": forward, PRIVATE["graph_key"].__name__: PRIVATE["graph_key"]}
    else:
        methods |= {
            "forward": lambda compute, *arguments: compute(arguments),
            "setup_context": lambda ctx, inputs, results: save(ctx, inputs[1:], results),
            "vmap": lambda info, dims, _, *arguments: batched(info, dims[1:], *arguments),
        }
    base = PRIVATE.get("Function", torch.autograd.Function)
    members = {name: staticmethod(method) for name, method in methods.items()}
    function: Any = type(definition.name, (base,), members)
    return function.apply


def no_derivative(operator: Backward) -> Any:
    def backward(*_: Any) -> None:
        raise operator.definition.refusal("second")

    return autograd_function(operator.definition, lambda *_: None, backward, operator.batched)


def first_derivative(operator: Forward, other: Backward | None) -> Any:
    """Records a call of `operator`. `other` computes its gradients.

    A training step runs `save` and `backward` for each call, so where each value goes is worked out
    beforehand. A value is known by its place in the operator's arguments followed by its results.
    """
    definition = operator.definition
    native = definition.native
    own = definition.forward
    count = len(own.arguments)
    has_several = len(own.outputs) > 1
    places = [it.position for it in own.inputs] + [count + it.position for it in own.outputs]
    reads = other.function.inputs if other else []
    writes = other.function.outputs if other else []
    scalars = other.function.scalars if other else []

    saved = [it for it in reads if not it.is_gradient]
    pick_saved = picker([places[it.origin] for it in saved])
    pick_scalars = picker([own.scalars[it.origin].position for it in scalars])
    targets = [places[it.origin] for it in writes]
    pick_targets = picker(targets)
    # The backward function's arguments are among the saved tensors, the scalars and the gradients.
    kept = [it.position for it in saved] + [it.position for it in scalars]
    sources = {position: at for at, position in enumerate(kept)}
    incoming = {it.position: places[it.origin] - count for it in reads if it.is_gradient}
    sources |= {position: len(kept) + at for position, at in incoming.items()}
    pick_arguments = picker([sources[position] for position in sorted(sources)])
    # The first argument of `apply` is the function that computes the results.
    pick_wanted = picker([1 + at for at in targets])
    pick_needs = picker([1 + it.position for it in own.inputs])
    spread = picker([targets.index(at) if at in targets else -1 for at in range(-1, count)])
    is_simple = not has_several and len(incoming) == 1 and len(writes) == len(own.inputs)

    def save(ctx: Any, arguments: Arguments, results: Any) -> None:
        values = arguments + results if has_several else (*arguments, results)
        if saved:
            ctx.save_for_backward(*pick_saved(values))
        shapes = []
        for target in pick_targets(values):
            shapes.append(() if target is None else target.shape)
        ctx.kept = pick_scalars(values), shapes
        if has_several:
            ctx.set_materialize_grads(False)
            ctx.results = [(it.shape, it.dtype) for it in results]

    def completed(ctx: Any, given: Arguments) -> Arguments | None:
        """Checks what is asked of the backward function, and fills in the gradients of unused
        results. None if no result is used."""
        present = [it for it in given if it is not None]
        if not present:
            return None
        needs = pick_needs(ctx.needs_input_grad)
        definition.check_gradients(needs, [it is not None for it in given], "detach()")
        zeros = {
            at: present[0].new_zeros((), dtype=ctx.results[at][1]).expand(ctx.results[at][0])
            for at in incoming.values()
            if given[at] is None
        }
        return replaced(given, zeros)

    def backward(ctx: Any, *given: Any) -> Arguments:
        gradients = given if is_simple else completed(ctx, given)
        if gradients is None or other is None:
            return (None,) * (1 + count)
        numbers, shapes = ctx.kept
        arguments = pick_arguments(ctx.saved_tensors + numbers + gradients)
        wanted = pick_wanted(ctx.needs_input_grad)
        if native.is_derivative_direct(0, arguments):
            return spread((*native.run_derivative(0, arguments, shapes, wanted), None))
        return spread((*other.gradients(arguments, shapes, wanted), None))

    apply = autograd_function(definition, save, backward, operator.batched)
    if not definition.lossy_dtypes:
        return apply
    lossy_dtypes = [getattr(torch, name) for name in definition.lossy_dtypes]
    return functools.partial(apply_unrounded, definition, lossy_dtypes, apply)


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
        or model.is_cuda
        or any(arguments[at].dtype != model.dtype for at in generic)
    ):
        return apply(compute, *arguments)
    widened = replaced(arguments, {at: arguments[at].float() for at in generic})
    pairs = zip(forward.outputs, as_tuple(apply(compute, *widened)), strict=True)
    return as_returned([wide if it.dtype else wide.to(model.dtype) for it, wide in pairs])
