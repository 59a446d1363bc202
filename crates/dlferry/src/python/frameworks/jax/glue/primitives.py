"""Each of an operator's functions is one of JAX's primitives. This file has what they all do alike:
their results' types, their rule for `vmap`, and their calls outside `jit`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir, xla

from .calls import (
    SCALAR,
    Call,
    Key,
    Operand,
    Operands,
    Span,
    arrays_of,
    as_words,
    conformed,
    leading_partitions,
    manual_type,
    mesh_of,
    sharding,
)
from .lowering import Lowering

if TYPE_CHECKING:
    from definition import Definition, Function


class Operation:
    """A primitive that works on cores, and takes a `Call` as its parameter."""

    def __init__(self, definition: Definition, name: str) -> None:
        self.definition = definition
        self.primitive = Primitive(name)
        self.primitive.multiple_results = True
        self.primitive.def_abstract_eval(result_types)
        batching.primitive_batchers[self.primitive] = self.batch

    def implement(self, function: Function, target: str, number: int) -> None:
        """Makes the primitive run one of the operator's Rust functions."""
        self.function = function
        self.primitive.def_impl(self.evaluate)
        mlir.register_lowering(self.primitive, Lowering(self.definition, function, target, number))

    def bind(self, call: Call, operands: Operands) -> list[Any]:
        return list(self.primitive.bind(*arrays_of(operands), call=call.taking(operands)))

    def batch(
        self, arrays: Sequence[Any], axes: Sequence[int | None], call: Call
    ) -> tuple[Sequence[Any], list[int]]:
        """The mapped axis becomes the first leading one."""

        def shifted(span: Span, is_mapped: bool) -> Span:
            return (0,) * is_mapped + tuple(axis + 1 for axis in span)

        def moved(pair: tuple[Any, int | None], span: Span) -> Operand:
            array, axis = pair
            array = array if axis is None else jnp.moveaxis(array, axis, 0)
            return Operand(array, shifted(span, axis is not None))

        pairs = list(zip(arrays, axes, strict=True))
        size = next(array.shape[axis] for array, axis in pairs if axis is not None)
        operands = {key: moved(*it) for key, it in call.spread(pairs).items()}
        mapped = [Operand(it.array, (0,)) for it in operands.values() if 0 in it.span]
        call = call._replace(
            leading=(size, *call.leading),
            partitions=leading_partitions((size,), mapped) + call.partitions,
            results=tuple(
                it._replace(span=shifted(it.span, True), shape=(size, *it.shape))
                for it in call.results
            ),
        )
        results = self.bind(call, conformed(call, operands))
        return results, [0] * len(results)

    def evaluate(self, *arrays: Any, call: Call) -> Any:
        """A call outside `jit`. Its scalars become operands, so that one program serves for all
        their values. On a GPU they stay constants, since each would take an upload."""
        if not self.definition.gpu_refusal and not is_on_cpu(arrays):
            return xla.apply_primitive(self.primitive, *arrays, call=call)
        operands = call.spread(arrays)
        for scalar in self.function.scalars:
            if (bits := call.bits[scalar.origin]) is not None:
                operands.setdefault(Key(SCALAR, scalar.origin), Operand(as_words(bits), ()))
        zeros = tuple(None if it is None else 0 for it in call.bits)
        call = call.taking(operands)._replace(bits=zeros)
        return xla.apply_primitive(self.primitive, *arrays_of(operands), call=call)


def result_types(*types: Any, call: Call) -> list[Any]:
    mesh = mesh_of(types, call.mesh)
    results = [(it.dtype, call.axes_of(it, mesh)) for it in call.results]
    return [
        jax.core.ShapedArray(
            tuple(length for length, _ in axes),
            dtype,
            sharding=sharding(mesh, [names for _, names in axes]),
            manual_axis_type=manual_type(types),
        )
        for dtype, axes in results
    ]


def is_on_cpu(operands: Sequence[Any]) -> bool:
    arrays = [it for it in operands if isinstance(it, jax.Array)]
    return {device.platform for it in arrays for device in it.devices()} == {"cpu"}
