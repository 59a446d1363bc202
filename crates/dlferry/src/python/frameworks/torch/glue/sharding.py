"""Tells DTensor how an operator can be split: along any leading axis, and never inside a core."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from .tensors import FULL_LENGTH, is_one, leading_axes

if TYPE_CHECKING:
    from .dispatcher import CustomOperator

Strategy = tuple[list[Any], list[Any]]

# The operators that DTensor has not been told of.
PENDING: list[CustomOperator] = []
LOCK = threading.RLock()


def register_if_in_use() -> None:
    """Importing DTensor's modules is slow, so this waits until a DTensor can exist."""
    if PENDING and "torch.distributed.tensor" in sys.modules and torch.distributed.is_initialized():
        with LOCK:
            while PENDING:
                register(PENDING[-1])
                PENDING.pop()


def register(operator: CustomOperator) -> None:
    from torch.distributed.tensor.experimental import register_sharding

    register_sharding(operator.ops)(functools.partial(strategies, operator))
    first = operator.function.arguments[0]
    if torch.__version__ < "2.16" and (first not in operator.function.inputs or first.is_optional):
        for op, schema in zip(operator.ops, operator.schemas, strict=True):
            twin = put_a_tensor_first(operator, op, schema)
            register_sharding(twin)(functools.partial(strategies_of_twin, operator))


def put_a_tensor_first(operator: CustomOperator, op: Any, schema: Sequence[str]) -> Any:
    """Before PyTorch 2.16, DTensor may look for the mesh in the first argument alone. So a call on
    DTensors is passed to a twin of the operator, which takes an unused tensor first."""
    from torch.distributed.tensor import DTensor

    library = operator.library
    twin = operator.declare(
        f"{op.name().partition('::')[2]}_sharded", ["Tensor _0", *schema], op.tags
    )

    def local(_: Any, *arguments: Any) -> Any:
        return op(*arguments)

    def detour(_class: Any, _op: Any, _types: Any, arguments: Any, _keywords: Any) -> Any:
        return twin(torch.empty((), device="cpu"), *arguments)

    library.impl(twin, local, "CompositeExplicitAutograd")
    torch.library.register_fake(twin, local, lib=library)
    torch.library.register_torch_dispatch(op, DTensor, detour, lib=library)
    return twin


def strategies_of_twin(operator: CustomOperator, unused: Any, *given: Any) -> list[Strategy]:
    found = strategies(operator, *given)
    return [(results, [unused.placements[0], *inputs]) for results, inputs in found]


def strategies(operator: CustomOperator, *given: Any) -> list[Strategy]:
    """The placements of the results and of the tensor arguments that are right on one axis of a
    mesh. DTensor chooses the cheapest. It gives a description of each tensor in its place."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    function = operator.function
    arguments = operator.completed(given)
    leading = leading_axes(function, arguments)
    core_ranks = {it.position: it.core_rank for it in function.inputs}
    inputs = [
        value.shape[: len(value.shape) - core_ranks.get(at, 0)]
        for at, value in enumerate(arguments)
        if hasattr(value, "placements")
    ]
    results = operator.leading_axes_of_results(arguments, [FULL_LENGTH] * len(leading))

    def placement(lengths: Sequence[Any] | None, axis: int, if_broadcast: Any) -> Any:
        if lengths is None:
            return Replicate()
        is_broadcast = -axis > len(lengths) or is_one(lengths[axis])
        return if_broadcast if is_broadcast else Shard(len(lengths) + axis)

    found = [([Replicate()] * len(results), [Replicate()] * len(inputs))]
    for axis in range(-len(leading), 0):
        if not is_one(leading[axis]):
            # A result without the axis is a broadcast input's gradient, to which each shard adds.
            outputs = [placement(lengths, axis, Partial()) for lengths in results]
            found.append((outputs, [placement(lengths, axis, Replicate()) for lengths in inputs]))
    return found
