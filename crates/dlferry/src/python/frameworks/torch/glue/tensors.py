"""What the rest of the glue asks about tensors, their lengths, and a function's arguments."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from definition import Function, Tensor

Arguments = tuple[Any, ...]

# In the shape of a gradient, this stands for the length that a leading axis has in the call itself.
# The shape is then as true for one shard of a DTensor as it is for the whole.
FULL_LENGTH = -1


class Arithmetic:
    """For lengths that are ints or SymInts, which may depend on data."""

    min = staticmethod(torch.sym_min)
    max = staticmethod(torch.sym_max)

    @staticmethod
    def is_known(condition: Any) -> bool:
        return condition if isinstance(condition, bool) else symbolic().guard_or_false(condition)

    @staticmethod
    def holds(condition: Any) -> bool:
        if isinstance(condition, bool):
            return condition
        # A condition that depends on data is assumed here, and checked when the graph runs.
        is_false = Arithmetic.is_known(torch.sym_not(condition))
        return not is_false and symbolic().expect_true(condition)


def symbolic() -> Any:
    """PyTorch's module for symbolic lengths. It imports SymPy, which is slow, so it comes late."""
    from torch.fx.experimental import symbolic_shapes

    return symbolic_shapes


def is_one(length: Any) -> bool:
    return Arithmetic.is_known(length == 1)


def as_tuple(results: Any) -> Arguments:
    return tuple(results) if isinstance(results, (tuple, list)) else (results,)


def as_returned(results: Sequence[Any]) -> Any:
    return tuple(results) if len(results) > 1 else results[0]


def detached(arguments: Arguments) -> Arguments:
    return tuple(it.detach() if isinstance(it, torch.Tensor) else it for it in arguments)


def replaced(arguments: Arguments, changes: dict[int, Any]) -> Arguments:
    return tuple([changes.get(at, value) for at, value in enumerate(arguments)])


def tensors_in(function: Function, arguments: Sequence[Any]) -> dict[Tensor, Any]:
    """The inputs that are present, by their parameters."""
    return {
        it: arguments[it.position] for it in function.inputs if arguments[it.position] is not None
    }


def leading_axes(function: Function, arguments: Sequence[Any]) -> list[Any]:
    """The lengths that the leading axes of a call broadcast to, once it has been checked."""
    inputs = tensors_in(function, arguments).items()
    return broadcast_leading([(parameter, tensor.shape) for parameter, tensor in inputs])


def broadcast_leading(shapes: Iterable[tuple[Tensor, Sequence[Any]]]) -> list[Any]:
    lengths: list[Any] = []
    for parameter, shape in shapes:
        own = shape[: len(shape) - parameter.core_rank]
        lengths = [1] * (len(own) - len(lengths)) + lengths
        for axis in range(-len(own), 0):
            if not is_one(own[axis]):
                lengths[axis] = own[axis]
    return lengths


def is_broadcast(tensor: Any) -> bool:
    has_a_repeat = any(Arithmetic.is_known(stride == 0) for stride in tensor.stride())
    return has_a_repeat and not tensor.is_contiguous()


def allocate(function: Function, arguments: Arguments, shape: Sequence[Any], dtype: Any) -> Any:
    """A result, which is row-major. On the CPU, the result of an elementwise function is laid out
    as the first input of its shape is, apart from an input that is itself broadcast."""
    inputs = list(tensors_in(function, arguments).values())
    has_cores = any(tensor.core_rank for tensor in function.inputs + function.outputs)
    if not has_cores and not inputs[0].is_cuda:
        for model in inputs:
            pairs = zip(model.shape, shape, strict=False)
            if (
                model.dim() == len(shape)
                and all(Arithmetic.is_known(a == b) for a, b in pairs)
                and not is_broadcast(model)
            ):
                return torch.empty_like(model, dtype=dtype)
    return torch.empty(shape, dtype=dtype, device=inputs[0].device)


def may_overlap_itself(tensor: Any) -> bool:
    """Whether some axis takes a step that the axes with smaller steps could cover."""
    if tensor.is_contiguous():
        return False
    axes = [it for it in zip(tensor.shape, tensor.stride(), strict=True) if it[0] > 1]
    for at, (_, stride) in enumerate(axes):
        others = axes[:at] + axes[at + 1 :]
        if stride <= sum([(length - 1) * step for length, step in others if step <= stride]):
            return True
    return False
