"""The rules for differentiating an operator's functions, by the slots of `definition.Slot`.

JAX needs a primitive's tangent, and the transposes of the linear primitives in that tangent.

- The operator's tangent comes from each family's tangent function.
- A derivative function's tangent along a slot is the same function. Along the saved values, it is
  the second-order function that writes the same slot.
- A derivative function's transpose for a slot is the function of that order which writes the slot.

So a gradient is the transpose of the tangent function. A family that lacks a function still has a
primitive for it, which can be transposed but not computed.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad, mlir

from .calls import (
    INPUTS,
    RESULTS,
    SAVED,
    SCALAR,
    VALUE,
    Call,
    Key,
    Operand,
    Operands,
    Outline,
    conformed,
    cotangent_operand,
    gradient_parts,
    key_of,
    unreduced_like,
)
from .handlers import new_target
from .primitives import Operation
from .refusals import incomplete, is_moving

if TYPE_CHECKING:
    from definition import Definition, Family

STOP = "jax.lax.stop_gradient"
# The functions of a full family, by the slot that each writes and by whether its order is second.
NAMES = {
    (INPUTS, False): "backward",
    (RESULTS, False): "tangent",
    (INPUTS, True): "backward_tangent",
    (RESULTS, True): "second_tangent",
    (SAVED, True): "second_backward",
}


class Forward(Operation):
    """The operator's own function."""

    def __init__(self, definition: Definition) -> None:
        super().__init__(definition, definition.name)
        self.implement(definition.forward, new_target(definition, False), 0)
        target = new_target(definition, True) if definition.families else ""
        self.families = [Derivatives(definition, it, target) for it in definition.families]
        ad.primitive_jvps[self.primitive] = self.differentiate
        ad.primitive_transposes[self.primitive] = lambda *_, **__: refuse_transpose(definition)

    def differentiate(self, primals: Any, tangents: Any, call: Call) -> Any:
        exact = self.primitive.bind(*primals, call=self.unrounded(call))
        results = [
            it if it.dtype == outline.dtype else it.astype(outline.dtype)
            for it, outline in zip(exact, call.results, strict=True)
        ]
        moving = moving_operands(call, tangents)
        if not self.definition.is_differentiable or not moving:
            return results, [*map(zero_tangent, results)]
        values = call.spread(primals)
        values |= {
            it.key: Operand(own, it.span) for it, own in zip(call.results, exact, strict=True)
        }
        computed: dict[int, Any] = {}
        for family in self.families:
            computed |= family.tangents(call, values, moving)
        return results, [
            self.checked(outline.key, result, computed, moving)
            for outline, result in zip(call.results, results, strict=True)
        ]

    def unrounded(self, call: Call) -> Call:
        """The backward function must see the results as they were before they were rounded."""
        lossy = self.definition.lossy_dtypes
        results = tuple(
            result._replace(dtype=np.dtype(np.float32))
            if parameter.dtype is None and result.dtype.name in lossy
            else result
            for parameter, result in zip(self.function.outputs, call.results, strict=True)
        )
        return call._replace(results=results)

    def checked(self, key: Key, result: Any, computed: dict[int, Any], moving: Operands) -> Any:
        """A result's tangent, which raises if it needs a term that no family computes."""
        tangent = computed.get(key.origin, zero_tangent(result))
        if not jnp.issubdtype(result.dtype, jnp.inexact):
            return tangent
        family = next((it for it in self.families if Key(RESULTS, key.origin) in it.keys), None)
        served = family.in_slot(INPUTS, moving) if family else {}
        for cause, (array, _) in moving.items():
            if cause.role == SCALAR or Key(INPUTS, cause.origin) not in served:
                tangent = incomplete(result, tangent, [array], self.why_not(cause, key))
        return tangent

    def why_not(self, cause: Key, result: Key) -> str:
        """Why a result has no derivative for an input or a scalar."""
        try:
            self.definition.check_gradients(
                [key_of(it) == cause for it in self.function.inputs],
                [key_of(it) == result for it in self.function.outputs],
                STOP,
            )
        except NotImplementedError as error:
            return str(error)
        return why_not_through(self.definition, cause, "derivative")


class Derivatives:
    """The primitives of one family."""

    def __init__(self, definition: Definition, family: Family, target: str) -> None:
        self.keys = {key_of(it) for own in family.functions for it in own.inputs + own.outputs}
        self.keys |= {Key(SCALAR, it.origin) for it in family.backward.scalars}
        self.has_second_order = any(it.is_second for it in family.functions)
        prefix = f"{definition.name}_{family.backward.name.removesuffix('backward')}"
        self.functions = {
            kind: Derivative(definition, prefix + name, self, *kind) for kind, name in NAMES.items()
        }
        for function in family.functions:
            kind = key_of(function.outputs[0]).role, function.is_second
            self.functions[kind].implement(function, target, function.number)

    def in_slot(self, slot: str, tangents: Operands) -> Operands:
        """Puts the tangents of values in a slot, without those that it has no place for."""
        moved = {Key(slot, key.origin): it for key, it in tangents.items() if key.role == VALUE}
        return {key: it for key, it in moved.items() if key in self.keys}

    def tangents(self, call: Call, values: Operands, moving: Operands) -> dict[int, Any]:
        """The tangents of the results that this family serves, by their origins."""
        outlines = [it._replace(key=Key(RESULTS, it.key.origin)) for it in call.results]
        wanted = tuple(it for it in outlines if it.key in self.keys)
        directions = self.in_slot(INPUTS, moving)
        if not wanted or not directions:
            return {}
        saved = {key: it for key, it in values.items() if key in self.keys}
        call = call._replace(results=wanted)
        computed = self.functions[RESULTS, False].bind(call, saved | directions)
        return {it.key.origin: own for it, own in zip(wanted, computed, strict=True)}


class Derivative(Operation):
    """One function of a family. It refuses to be computed until it is implemented."""

    def __init__(
        self, definition: Definition, name: str, family: Derivatives, writes: str, is_second: bool
    ) -> None:
        super().__init__(definition, name)
        self.family = family
        self.writes = writes
        self.is_second = is_second
        self.primitive.def_impl(self.refuse)
        mlir.register_lowering(self.primitive, self.refuse)
        ad.primitive_jvps[self.primitive] = self.differentiate
        ad.primitive_transposes[self.primitive] = self.transpose

    def refuse(self, *_: Any, **__: Any) -> NoReturn:
        # The gradient of a gradient needs the tangent function too, as a transpose.
        raise self.definition.refusal("second" if self.is_second else "forward-mode or second")

    def differentiate(self, primals: Any, tangents: Any, call: Call) -> Any:
        results = self.primitive.bind(*primals, call=call)
        operands = call.spread(primals)
        moving = moving_operands(call, tangents)
        terms = []
        for slot in (RESULTS, INPUTS, SAVED):
            if along := {key: it for key, it in moving.items() if key.role == slot}:
                terms.append(self.bind(call, without(slot, operands) | along))
        served = {} if self.is_second else self.family.in_slot(SAVED, moving)
        if served:
            terms.append(self.family.functions[self.writes, True].bind(call, operands | served))
        sums = [functools.reduce(operator.add, it) for it in zip(*terms, strict=True)]
        sums = sums or [*map(zero_tangent, results)]
        for cause, (array, _) in moving.items():
            if (
                cause.role == SCALAR
                or cause.role == VALUE
                and Key(SAVED, cause.origin) not in served
            ):
                reason = self.why_not(cause)
                sums = [incomplete(*it, [array], reason) for it in zip(results, sums, strict=True)]
        return results, sums

    def why_not(self, cause: Key) -> str:
        """Why this function has no derivative for a saved value or a scalar."""
        if cause.role == VALUE and self.is_second:
            return (
                f"{self.definition.name}() has no third derivative, since operators have two "
                "orders; write its first derivative as an operator too, or write it in jax.numpy"
            )
        if cause.role == VALUE and not self.family.has_second_order:
            return str(self.definition.refusal("second"))
        return why_not_through(self.definition, cause, "second derivative")

    def transpose(self, cotangents: Sequence[Any], *arrays: Any, call: Call) -> list[Any]:
        given = {
            outline.key: cotangent_operand(outline, it)
            for outline, it in zip(call.results, cotangents, strict=True)
            if not isinstance(it, ad.Zero)
        }
        if not given:
            return [None] * len(arrays)
        operands = call.spread(arrays)
        linear = {key: it for key, it in operands.items() if ad.is_undefined_primal(it.array)}
        slot, *others = {key.role for key in linear}
        if others or slot in (VALUE, SCALAR):
            refuse_transpose(self.definition)
        call = call._replace(results=tuple(gradient_of(*it) for it in linear.items()))
        known = conformed(call, without(slot, operands) | given)
        computed = self.family.functions[slot, self.is_second].bind(call, known)
        gradients = {
            key: unreduced_like(it.array.aval, gradient)
            for (key, it), gradient in zip(linear.items(), computed, strict=True)
        }
        return [*map(gradients.get, operands)]


def moving_operands(call: Call, tangents: Sequence[Any]) -> Operands:
    return {key: it for key, it in call.spread(tangents).items() if is_moving(it.array)}


def without(slot: str, operands: Operands) -> Operands:
    return {key: it for key, it in operands.items() if key.role != slot}


def zero_tangent(array: Any) -> Any:
    return ad.Zero(jax.typeof(array).to_tangent_aval())


def gradient_of(key: Key, tangent: Operand) -> Outline:
    kind = tangent.array.aval
    return Outline(key, tangent.span, kind.shape, kind.dtype, gradient_parts(kind.sharding.spec))


def why_not_through(definition: Definition, cause: Key, derivative: str) -> str:
    """Why a scalar has no derivative, or a tensor for which a family has no place in a slot."""
    forward = definition.forward
    if cause.role == SCALAR:
        name = forward.scalars[cause.origin].name
        return f"{definition.name}() has no gradient for the scalar '{name}'; use {STOP} on it"
    name = (forward.inputs + forward.outputs)[cause.origin].name
    return (
        f"{definition.name}() has no {derivative} through '{name}', since its elements are not T; "
        "declare them as T or T::Wide"
    )


def refuse_transpose(definition: Definition) -> NoReturn:
    raise NotImplementedError(
        f"{definition.name}() cannot be transposed, since it is not known to be linear; use "
        "jax.vjp, or transpose the function that jax.linearize gives"
    )
