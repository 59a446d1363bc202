"""An operator as three of JAX's primitives: its function, its derivative and its backward function.

JAX gets a gradient by transposing the derivative, which is linear in the inputs' tangents. Nothing
computes the derivative itself, so it exists only to be transposed into the backward function.
"""

from __future__ import annotations

import itertools
from collections.abc import Container, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from .calls import (
    Call,
    Operand,
    Outline,
    Span,
    arrays_of,
    as_words,
    conformed,
    gradient_parts,
    leading_partitions,
    manual_type,
    mesh_of,
    sharding,
    spans_of,
    summed,
    unreduced_like,
)
from .handlers import new_target
from .lowering import Lowering

if TYPE_CHECKING:
    from definition import Definition, Function


class Operation:
    """A primitive that works on cores, and takes a `Call` as its parameter."""

    def __init__(self, definition: Definition, suffix: str) -> None:
        self.definition = definition
        self.primitive = Primitive(definition.name + suffix)
        self.primitive.multiple_results = True
        self.primitive.def_abstract_eval(self.result_types)
        batching.primitive_batchers[self.primitive] = self.batch
        ad.primitive_jvps[self.primitive] = self.differentiate

    def bind(self, call: Call, places: Sequence[Operand | None], **parameters: Any) -> list[Any]:
        """The results that are wanted."""
        call = call._replace(spans=spans_of(places))
        return list(self.primitive.bind(*arrays_of(places), call=call, **parameters))

    def result_types(self, *types: Any, call: Call, **_: Any) -> list[Any]:
        mesh = mesh_of(types)
        wanted = [(it.dtype, call.axes_of(it, mesh)) for it in call.results if it.span is not None]
        return [
            jax.core.ShapedArray(
                tuple(length for length, _ in axes),
                dtype,
                sharding=sharding(mesh, [names for _, names in axes]),
                manual_axis_type=manual_type(types),
            )
            for dtype, axes in wanted
        ]

    def batch(
        self, arrays: Sequence[Any], axes: Sequence[int | None], call: Call, **parameters: Any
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
        places = [it and moved(*it) for it in call.spread(pairs)]
        mapped = [Operand(it.array, (0,)) for it in places if it and 0 in it.span]
        call = Call(
            (size, *call.leading),
            leading_partitions((size,), mapped) + call.partitions,
            spans_of(places),
            call.bits,
            tuple(
                it
                if it.span is None
                else it._replace(span=shifted(it.span, True), shape=(size, *it.shape))
                for it in call.results
            ),
        )
        results = self.primitive.bind(*conformed(call, arrays_of(places)), call=call, **parameters)
        return results, [0] * len(results)

    def differentiate(self, primals: Any, tangents: Any, call: Call, **_: Any) -> Any:
        raise self.definition.refusal("second")


class Native(Operation):
    """One of the operator's Rust functions. Its operands are its inputs, and then its scalars."""

    def __init__(self, definition: Definition, function: Function) -> None:
        is_backward = function is definition.backward
        super().__init__(definition, "_backward" * is_backward)
        self.function = function
        self.primitive.def_impl(self.evaluate)
        target = new_target(definition, is_backward)
        mlir.register_lowering(self.primitive, Lowering(definition, function, target))

    def evaluate(self, *operands: Any, call: Call) -> Any:
        """A call outside `jit`. Its scalars become operands, so that one program serves for all
        their values. On a GPU they stay constants, since a CUDA body needs them on the host."""
        if self.definition.has_cuda_body and not is_on_cpu(operands):
            return xla.apply_primitive(self.primitive, *operands, call=call)
        places = call.spread(operands)
        for at, bits in enumerate(call.bits, len(self.function.inputs)):
            if places[at] is None and bits is not None:
                places[at] = Operand(as_words(bits), ())
        zeros = tuple(None if it is None else 0 for it in call.bits)
        call = call._replace(spans=spans_of(places), bits=zeros)
        return xla.apply_primitive(self.primitive, *arrays_of(places), call=call)


def is_on_cpu(operands: Sequence[Any]) -> bool:
    arrays = [it for it in operands if isinstance(it, jax.Array)]
    return {device.platform for it in arrays for device in it.devices()} == {"cpu"}


def has_tangent(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.inexact))


class Forward(Native):
    def __init__(self, definition: Definition) -> None:
        super().__init__(definition, definition.forward)
        self.derivative = Derivative(definition)
        inputs = definition.backward.inputs if definition.backward else []
        self.saved = {it.origin for it in inputs if not it.is_gradient}

    def differentiate(self, primals: Any, tangents: Any, call: Call, **_: Any) -> Any:
        definition = self.definition
        # The backward function must see the results as they were before they were rounded.
        unrounded = tuple(
            result._replace(dtype=np.dtype(np.float32))
            if definition.lossy_dtypes
            and parameter.dtype is None
            and result.dtype.name in definition.lossy_dtypes
            else result
            for parameter, result in zip(self.function.outputs, call.results, strict=True)
        )
        exact = self.primitive.bind(*primals, call=call._replace(results=unrounded))
        results = [
            it if it.dtype == result.dtype else it.astype(result.dtype)
            for it, result in zip(exact, call.results, strict=True)
        ]
        moving = [it if it and is_moving(it.array) else None for it in call.spread(tangents)]
        if not definition.is_differentiable or not any(moving):
            return results, [*map(zero_tangent, results)]
        places = call.spread(primals)
        inputs = places[: len(self.function.inputs)]
        whole = tuple(range(len(call.leading)))
        tensors = [*inputs, *[Operand(it, whole) for it in exact]]
        saved = [it if at in self.saved else None for at, it in enumerate(tensors)]
        outlines = [it if has_tangent(it.dtype) else it._replace(span=None) for it in call.results]
        computed = self.derivative.bind(
            call._replace(results=tuple(outlines)),
            [*saved, *places[len(inputs) :], *moving],
            unwanted=tuple(map(unwanted_gradient, inputs)),
        )
        pairs = zip(outlines, results, strict=True)
        return results, [
            zero_tangent(it) if own.span is None else computed.pop(0) for own, it in pairs
        ]


def is_moving(tangent: Any) -> bool:
    return not isinstance(tangent, ad.Zero) and tangent.dtype != jax.dtypes.float0


def zero_tangent(array: Any) -> Any:
    return ad.Zero(jax.typeof(array).to_tangent_aval())


def unwanted_gradient(place: Operand | None) -> Outline:
    if place is None:
        return Outline(None, (), np.dtype(np.float32))
    kind = jax.typeof(place.array)
    return Outline(None, kind.shape[len(place.span) :], kind.dtype)


class Derivative(Operation):
    """Its operands are the inputs and results that the backward function reads, the scalars, and
    the tangents of the inputs and the scalars. Its parameter `unwanted` outlines each input's
    gradient, for when that is not wanted."""

    def __init__(self, definition: Definition) -> None:
        super().__init__(definition, "_derivative")
        self.backward = Native(definition, definition.backward) if definition.backward else None
        self.primitive.def_impl(self.refuse)
        mlir.register_lowering(self.primitive, self.refuse)
        ad.primitive_transposes[self.primitive] = self.transpose

    def refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise self.definition.refusal("forward-mode")

    def transpose(
        self, cotangents: Sequence[Any], *arrays: Any, call: Call, unwanted: Sequence[Outline]
    ) -> list[Any]:
        flowing = [not isinstance(it, ad.Zero) for it in cotangents]
        if not any(flowing):
            return [None] * len(arrays)
        count = len(unwanted)
        places = call.spread(arrays)
        scalars = places[count + len(call.results) :][: len(call.bits)]
        first_tangent = count + len(call.results) + len(scalars)
        wanted = {
            at: it
            for at, it in enumerate(places[first_tangent:])
            if it and ad.is_undefined_primal(it.array)
        }
        origins = [at for at, it in enumerate(call.results, count) if it.span is not None]
        self.check(wanted.keys(), {*itertools.compress(origins, flowing)})
        assert self.backward is not None
        function = self.backward.function
        given = dict(zip(origins, cotangents, strict=True))
        whole = tuple(range(len(call.leading)))
        tensors = [
            Operand(summed(ad.instantiate_zeros(given[it.origin])), whole)
            if it.is_gradient
            else places[it.origin]
            for it in function.inputs
        ]
        results = tuple(
            wanted_gradient(wanted[it.origin]) if it.origin in wanted else unwanted[it.origin]
            for it in function.outputs
        )
        bits = tuple(call.bits[it.origin] for it in function.scalars)
        computed = self.backward.bind(
            call._replace(bits=bits, results=results),
            tensors + [scalars[it.origin] for it in function.scalars],
        )
        written = [it.origin for it in function.outputs if it.origin in wanted]
        gradients = {
            first_tangent + origin: unreduced_like(wanted[origin].array.aval, gradient)
            for origin, gradient in zip(written, computed, strict=True)
        }
        return [gradients.get(at) for at, it in enumerate(places) if it]

    def check(self, wanted: Container[int], flowing: Container[int]) -> None:
        """Raises unless the backward function serves these gradients. `wanted` counts the inputs
        and then the scalars, and `flowing` counts the inputs and then the results."""
        forward = self.definition.forward
        self.definition.check_gradients(
            [it.origin in wanted for it in forward.inputs],
            [it.origin in flowing for it in forward.outputs],
            "jax.lax.stop_gradient",
        )
        for at, scalar in enumerate(forward.scalars, len(forward.inputs)):
            if at in wanted:
                raise NotImplementedError(
                    f"{self.definition.name}() has no gradient for the scalar '{scalar.name}'; use "
                    "jax.lax.stop_gradient on it"
                )


def wanted_gradient(tangent: Operand) -> Outline:
    kind = tangent.array.aval
    return Outline(tangent.span, kind.shape, kind.dtype, gradient_parts(kind.sharding.spec))
