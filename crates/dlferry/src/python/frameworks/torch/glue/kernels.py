"""The kernels of the forward and the derivative custom operators: real, fake and mapped."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from .arguments import AUTOCAST_KEYS, name_of, widened_if_autocast
from .autograd import recorders
from .dispatcher import CustomOperator, schema_of
from .higher_orders import HigherOrders
from .recording import PRIVATE
from .tensors import (
    FULL_LENGTH,
    Arguments,
    Arithmetic,
    allocate,
    as_returned,
    as_tuple,
    detached,
    is_one,
    leading_axes,
    replaced,
    tensors_in,
)

if TYPE_CHECKING:
    from definition import Definition, Derivative, Function


def unmapped(tensor: Any, dim: int | None) -> list[Any]:
    return [length for axis, length in enumerate(tensor.shape) if axis != dim]


def mapped_first(
    function: Function, dims: Arguments, arguments: Arguments
) -> tuple[Arguments, int]:
    """The arguments with the mapped axis in front of all leading axes, and how many those are."""
    moved = list(arguments)
    ranks = {
        it.position: len(unmapped(tensor, dims[it.position])) - it.core_rank
        for it, tensor in tensors_in(function, arguments).items()
    }
    rank = max(ranks.values())
    for at, own in ranks.items():
        if dims[at] is not None:
            moved[at] = moved[at].movedim(dims[at], 0)[(slice(None),) + (None,) * (rank - own)]
    return tuple(moved), rank


def lent(arguments: Arguments) -> Arguments:
    """The arguments, as Rust is given them."""
    if PRIVATE:
        return detached(arguments)
    # With public names, Rust can hold memory only by forbidding its storage ever to be resized.
    # FSDP frees parameters' storages, so Rust gets a copy of whatever could be a view of one.
    copies = {
        at: it.detach().clone()
        for at, it in enumerate(arguments)
        if isinstance(it, torch.Tensor)
        and (it.requires_grad or isinstance(it, torch.nn.Parameter))
        and it.layout == torch.strided
        and it.untyped_storage().nbytes()
    }
    return replaced(detached(arguments), copies)


def are_row_major(function: Function, arguments: Arguments) -> bool:
    """Whether the results are sure to be row-major. Otherwise a real kernel must ask the fake one,
    since a compiled graph counts on the very strides that the fake kernel gave."""
    tensors = tensors_in(function, arguments).values()
    return all(it.layout != torch.strided or it.is_contiguous() for it in tensors)


class Forward(CustomOperator):
    apply_in_reverse: Any
    """Records a call more quickly than `apply`, if no input has a tangent."""

    def __init__(self, definition: Definition, library: Any) -> None:
        schema = schema_of(definition.forward)
        for at, default in enumerate(definition.defaults, len(schema) - len(definition.defaults)):
            # A schema's parser takes no float that is infinite, NaN or subnormal.
            size = abs(default) if isinstance(default, float) else 0
            if size == 0 or sys.float_info.min <= size <= sys.float_info.max:
                schema[at] += f"={default!r}"
            else:
                schema = [parameter.partition("=")[0] for parameter in schema]
        super().__init__(definition, definition.forward, library, definition.name, schema)
        for op in self.ops:
            for device, key in AUTOCAST_KEYS.items():
                library.impl(op, functools.partial(self.autocast, op, device), key)
        # A compiled graph from a cache can name any of these before the first call.
        self.derivatives: dict[Derivative, DerivativeOperator] = {}
        for family in definition.families:
            for function in family.functions:
                self.derivatives[function] = DerivativeOperator(self, function)
        self.apply = self.apply_in_reverse = None
        if definition.is_differentiable:
            self.apply_in_reverse, self.apply = recorders(self)

    def outlines(self, arguments: Arguments, dims: Arguments) -> Any:
        """Checks a call, and gives each result's shape and dtype. `dims` has the axis to leave out
        of each argument, or None."""
        inputs = [
            None if tensor is None else (unmapped(tensor, dims[at]), tensor.dtype)
            for at, tensor in [(it.position, arguments[it.position]) for it in self.function.inputs]
        ]
        return self.definition.native.results(Arithmetic, inputs, arguments, "int64")

    def check_devices(self, arguments: Arguments) -> None:
        served = ("cpu", "meta", "cuda")
        # A scalar can be on any device that holds its value.
        valueless = {
            it: value for it, value in self.scalar_tensors(arguments).items() if value.is_meta
        }
        first = None
        for parameter, tensor in (tensors_in(self.function, arguments) | valueless).items():
            if tensor.is_cuda and first is None and self.definition.gpu_refusal:
                raise TypeError(f"{self.definition.name}(): {self.definition.gpu_refusal}")
            if tensor.device.type not in served or tensor.device != (first or tensor.device):
                raise TypeError(
                    f"{self.definition.name}(): argument '{parameter.name}': expected a tensor on "
                    f"{first or 'cpu'}, got one on {tensor.device}; move it there first"
                )
            first = tensor.device

    def fake(self, *arguments: Any) -> Any:
        self.check_devices(arguments)
        outlines = self.outlines(arguments, (None,) * len(arguments))
        return as_returned(
            [
                allocate(self.function, arguments, it, getattr(torch, dtype))
                for it, dtype in outlines
            ]
        )

    def kernel(self, *given: Any) -> Any:
        arguments = self.completed(given)
        out = None if are_row_major(self.function, arguments) else self.fake(*arguments)
        return self.definition.native.run(lent(arguments), out)

    def mapped(self, dims: Arguments, arguments: Arguments) -> tuple[Any, Any]:
        # The dispatcher comes here before it comes to autocast.
        arguments = widened_if_autocast(self.definition, arguments)
        # The call is checked without the mapped axis, which must not be taken for part of a core.
        self.outlines(arguments, dims)
        results = self.call(mapped_first(self.function, dims, arguments)[0])
        return results, as_returned([0] * len(self.function.outputs))

    def leading_axes_of_results(self, arguments: Arguments, leading: list[int]) -> list[Any]:
        return [leading] * len(self.function.outputs)

    def autocast(self, op: Any, device: str, *arguments: Any) -> Any:
        cast = widened_if_autocast(self.definition, self.completed(arguments))
        torch.set_autocast_enabled(device, False)
        try:
            return op(*cast)
        finally:
            torch.set_autocast_enabled(device, True)


class DerivativeOperator(CustomOperator):
    """It takes a derivative function's arguments, and then the dtype and the shape of each output.
    Those are called gradients here, whichever slot they are in.

    A gradient that is not wanted has no dtype, and comes back empty. In a shape, a leading axis is
    either 1, if the gradient is summed along it, or `FULL_LENGTH`.
    """

    function: Derivative

    def __init__(self, forward: Forward, function: Derivative) -> None:
        definition = forward.definition
        self.siblings = forward.derivatives
        schema = schema_of(function)
        for it in function.outputs:
            # DTensor's cache tells calls apart only by what follows their first integer or dtype.
            schema += [f"ScalarType? {it.name}_dtype", f"SymInt[] {it.name}_shape"]
        # Two underscores leave a name such as `curve_tangent` free for an operator of the user's.
        name = f"{definition.name}{'__' if function.number else '_'}{function.name}"
        super().__init__(definition, function, forward.library, name, schema)
        self.apply = HigherOrders(self)

    def run(self, own: Arguments, shapes: Sequence[Any], wanted: Sequence[bool]) -> Any:
        """Each gradient that is wanted, or else None."""
        native = self.definition.native
        if native.is_derivative_direct(self.function.number, own):
            return native.run_derivative(self.function.number, own, shapes, wanted)
        return self.dispatch(own, shapes, wanted)

    def output_dtypes(self, arguments: Arguments) -> list[Any]:
        inputs = tensors_in(self.function, arguments).items()
        generic = next((name_of(value.dtype) for it, value in inputs if it.dtype is None), None)
        # A function that does not use `T` has only tensors of fixed dtypes.
        seen = self.definition.instances.get(generic)
        names = [
            generic if it.dtype is None else seen[it.origin] if seen else it.dtype
            for it in self.function.outputs
        ]
        return [getattr(torch, str(name)) for name in names]

    def dispatch(self, own: Arguments, shapes: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
        """Each gradient that is wanted, or else None, by way of the dispatcher."""
        arguments = [
            it.to_dense() if isinstance(it, torch.Tensor) and it.layout != torch.strided else it
            for it in own
        ]
        outputs = zip(self.function.outputs, self.output_dtypes(own), shapes, wanted, strict=True)
        for tensor, dtype, shape, is_wanted in outputs:
            rank = len(shape) - tensor.core_rank
            leading = [1 if is_one(length) else FULL_LENGTH for length in shape[:rank]]
            arguments += [dtype if is_wanted else None, [*leading, *shape[rank:]]]
        pairs = zip(as_tuple(self.call(tuple(arguments))), wanted, strict=True)
        return [gradient if is_wanted else None for gradient, is_wanted in pairs]

    def split(self, arguments: Arguments) -> tuple[Arguments, list[tuple[Any, Any, Any]]]:
        """The function's own arguments, and each gradient's parameter, dtype and shape."""
        count = len(self.function.arguments)
        dtypes = arguments[count::2]
        shapes = arguments[count + 1 :: 2]
        return arguments[:count], list(zip(self.function.outputs, dtypes, shapes, strict=True))

    def outlines(self, arguments: Arguments) -> list[tuple[Any, Any]]:
        """Each gradient's dtype, and the shape that it has in this call."""
        own, gradients = self.split(arguments)
        leading = leading_axes(self.function, own)
        outlines = []
        for tensor, dtype, shape in gradients:
            rank = len(shape) - tensor.core_rank
            lengths = [1 if is_one(shape[at]) else leading[at - rank] for at in range(rank)]
            outlines.append((dtype, (*lengths, *shape[rank:])))
        return outlines

    def fake(self, *arguments: Any) -> Any:
        outlines = self.outlines(arguments)
        return as_returned(
            [allocate(self.function, arguments, shape if it else [0], it) for it, shape in outlines]
        )

    def kernel(self, *arguments: Any) -> Any:
        own = self.split(arguments)[0]
        dtypes, shapes = zip(*self.outlines(arguments), strict=True)
        wanted = [dtype is not None for dtype in dtypes]
        native = self.definition.native
        gradients = native.run_derivative(self.function.number, lent(own), shapes, wanted)
        if all(wanted) and are_row_major(self.function, own):
            return as_returned(gradients)
        results = list(as_tuple(self.fake(*arguments)))
        for at, gradient in enumerate(gradients):
            if gradient is not None:
                is_alike = gradient.stride() == results[at].stride()
                results[at] = gradient if is_alike else results[at].copy_(gradient)
        return as_returned(results)

    def mapped(self, dims: Arguments, arguments: Arguments) -> tuple[Any, Any]:
        own, gradients = self.split(arguments)
        moved, rank = mapped_first(self.function, dims, own)
        paddings = [rank + tensor.core_rank - len(shape) for tensor, _, shape in gradients]
        for (_, dtype, shape), padding in zip(gradients, paddings, strict=True):
            moved += (dtype, [FULL_LENGTH, *[1] * padding, *shape])
        axes = [0 if dtype else None for _, dtype, _ in gradients]
        triples = zip(as_tuple(self.call(moved)), axes, paddings, strict=True)
        results = [it if axis is None else it.flatten(0, padding) for it, axis, padding in triples]
        return as_returned(results), as_returned(axes)

    def leading_axes_of_results(self, arguments: Arguments, leading: list[int]) -> list[Any]:
        return [
            shape[: len(shape) - tensor.core_rank] if dtype else None
            for tensor, dtype, shape in self.split(arguments)[1]
        ]
