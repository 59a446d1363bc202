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

# The operators that DTensor has not been told of.
PENDING: list[CustomOperator] = []
LOCK = threading.RLock()


def register_if_in_use() -> None:
    """Importing DTensor's modules is slow, so this waits until a DTensor can exist."""
    if PENDING and "torch.distributed.tensor" in sys.modules and torch.distributed.is_initialized():
        from torch.distributed.tensor.experimental import register_sharding

        with LOCK:
            while PENDING:
                operator = PENDING[-1]
                register_sharding(operator.ops)(functools.partial(strategies, operator))
                PENDING.pop()


def strategies(operator: CustomOperator, *given: Any) -> list[tuple[list[Any], list[Any]]]:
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
