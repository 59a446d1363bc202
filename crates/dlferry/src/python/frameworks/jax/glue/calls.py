"""What a call depends on beside its operands, and how those must be split over a mesh.

A mesh axis is explicit, manual or automatic. The first two kinds show in an array's type, so they
are dealt with here, while JAX traces. XLA settles the third kind, as `lowering.py` describes.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

if TYPE_CHECKING:
    from definition import Tensor

Shape = tuple[Any, ...]
# The explicit axes of a mesh that one axis of an array is split over.
Names = tuple[Any, ...]
# Which of a call's leading axes an array has, in front of its core.
Span = tuple[int, ...]

# The slots of a derivative function, by their values in `definition.Slot`.
RESULTS, INPUTS, SAVED = "g", "u", "v"
# What the operands outside the slots are: the very values of a tensor, or a scalar.
VALUE, SCALAR = "value", "scalar"


class Key(NamedTuple):
    """Names an operand or a result in the same way for all of an operator's functions."""

    role: str
    """A slot, `VALUE` or `SCALAR`."""
    origin: int

    def __repr__(self) -> str:
        return f"{self.role}{self.origin}"


def key_of(tensor: Tensor) -> Key:
    return Key(VALUE if tensor.slot is None else tensor.slot.value, tensor.origin)


class Operand(NamedTuple):
    array: Any
    span: Span


Operands = dict[Key, Operand]


class Core(NamedTuple):
    shape: Shape
    dtype: Any


class Outline(NamedTuple):
    """A result, before it is computed. A gradient is summed along the leading axes that it lacks,
    or has with length 1."""

    key: Key
    span: Span
    shape: Shape
    dtype: Any
    parts: Names = ()
    """The explicit axes along which each device keeps its own part of that sum. The result gets one
    more axis for each, after its core."""

    @property
    def core(self) -> Shape:
        return self.shape[len(self.span) :]


class Call(NamedTuple):
    leading: Shape
    """The axes in front of the cores, to which those of the operands broadcast."""
    partitions: tuple[Names, ...]
    """One for each leading axis."""
    cores: tuple[Core | None, ...]
    """One for each of the operator's inputs and then results, or None for an absent input."""
    bits: tuple[int | None, ...]
    """The value of each of the operator's scalars, or 0 if the scalar is an operand, or None if it
    is left out."""
    results: tuple[Outline, ...]
    """Only those that are wanted."""
    spans: tuple[tuple[Key, Span], ...] = ()
    """One for each operand. A tensor of a slot is zero if it is not an operand."""
    mesh: Any = None
    """The last mesh that an operand had. Outside `jax.set_mesh`, a derivative function may have
    only operands that are on no mesh, and results that are split."""

    def spread(self, arrays: Iterable[Any]) -> Operands:
        pairs = zip(self.spans, arrays, strict=True)
        return {key: Operand(array, span) for (key, span), array in pairs}

    def taking(self, operands: Operands) -> Call:
        spans = tuple((key, it.span) for key, it in operands.items())
        mesh = mesh_of(map(jax.typeof, arrays_of(operands)), self.mesh)
        return self._replace(spans=spans, mesh=mesh)

    def aligned(self, shape: Shape, span: Span) -> Shape:
        """An operand's or a result's shape, with length 1 for each leading axis that it lacks."""
        lengths = dict(zip(span, shape, strict=False))
        return (*[lengths.get(axis, 1) for axis in range(len(self.leading))], *shape[len(span) :])

    def axes_of(self, result: Outline, mesh: Any) -> list[tuple[Any, Names]]:
        """The length and the partition of each axis of a result."""
        partitions = self.partitions_for(result.shape, result.span)
        parts = [(mesh.shape[name], (name,)) for name in result.parts]
        return [*zip(result.shape, partitions, strict=True), *parts]

    def partitions_for(self, shape: Shape, span: Span) -> list[Names]:
        """How an operand or a result is split: like the call, except where it is broadcast."""
        pairs = zip(span, shape, strict=False)
        own = [self.partitions[at] if length == self.leading[at] else () for at, length in pairs]
        return own + [()] * (len(shape) - len(own))


def as_words(bits: int) -> Any:
    """A Python scalar as an operand. Two words hold its 64 bits even without `jax_enable_x64`."""
    return np.array([bits], np.int64).view(np.uint32)


def arrays_of(operands: Operands) -> list[Any]:
    return [it.array for it in operands.values()]


def mesh_of(types: Iterable[Any], otherwise: Any = None) -> Any:
    current = jax.sharding.get_abstract_mesh()
    meshes = [current, *(it.sharding.mesh for it in types)]
    return next((mesh for mesh in meshes if not mesh.empty), otherwise or current)


def sharding(mesh: Any, partitions: Iterable[Names], **sums: frozenset[Any]) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(*[names or None for names in partitions], **sums))


def partitions_of(kind: Any) -> list[Names]:
    """How each axis of a type is split."""
    # JAX 0.10.0 lacks this attribute, and later releases refuse to iterate over a reduced spec.
    listed = getattr(kind.sharding.spec, "partitions", kind.sharding.spec)
    return [() if it is None else it if isinstance(it, tuple) else (it,) for it in listed]


def first_free(choices: Iterable[Iterable[Names]], taken: Iterable[Names] = ()) -> list[Names]:
    """For each axis, the first of its choices that names no mesh axis which is in use already."""
    used = set[Any]().union(*taken)
    chosen = []
    for options in choices:
        chosen.append(next((it for it in options if it and used.isdisjoint(it)), ()))
        used.update(chosen[-1])
    return chosen


def leading_partitions(leading: Shape, operands: Iterable[Operand]) -> tuple[Names, ...]:
    """Each leading axis is split as it is in the first operand that splits it."""
    choices: list[list[Names]] = [[] for _ in leading]
    for array, span in operands:
        kind = jax.typeof(array)
        for axis, length, names in zip(span, kind.shape, partitions_of(kind), strict=False):
            if length == leading[axis]:
                choices[axis].append(names)
    return tuple(first_free(choices))


def is_partial_sum(array: Any) -> bool:
    kind = jax.typeof(array)
    return bool(kind.manual_axis_type.unreduced or kind.sharding.spec.unreduced)


# Outside `jax.set_mesh`, only a jitted function can find the devices of an abstract mesh.
jitted_reshard = jax.jit(jax.reshard, static_argnums=1, inline=True)


def resharded(array: Any, mesh: Any, partitions: list[Names], reduced: frozenset[Any]) -> Any:
    kind = jax.typeof(array)
    if (partitions_of(kind), kind.sharding.spec.reduced) == (partitions, reduced):
        return array
    return jitted_reshard(array, sharding(mesh, partitions, reduced=reduced))


def manual_type(types: Sequence[Any]) -> Any:
    """Under `shard_map`, how the results of a call differ between the devices."""
    kinds = [it.manual_axis_type for it in types]
    varying = frozenset().union(*[it.varying for it in kinds])
    reduced = frozenset().union(*[it.reduced for it in kinds]) - varying
    return kinds[0].update(varying=varying, reduced=reduced)


def conformed(call: Call, operands: Operands) -> Operands:
    """The operands, each with whole cores, and split as the call is.

    JAX transposes these casts by itself. That gives a gradient the type of its input, and under
    `shard_map` it sums the gradient of an input that the devices share.
    """
    types = [*map(jax.typeof, arrays_of(operands))]
    mesh = mesh_of(types)
    if not mesh.explicit_axes and not mesh.manual_axes:
        return operands
    common = manual_type(types)

    def conform(array: Any, span: Span) -> Operand:
        kind = jax.typeof(array)
        own = kind.manual_axis_type
        partitions = call.partitions_for(kind.shape, span)
        # This asks for a gradient whose parts are left on their devices, and not summed.
        reduced = kind.sharding.spec.reduced.difference(*partitions)
        array = resharded(array, mesh, partitions, reduced)
        for axes, to in [
            (common.varying & own.reduced, "varying"),
            (common.varying - own.reduced - own.varying, "varying"),
            (common.reduced - own.reduced, "reduced"),
        ]:
            array = jax.lax.pcast(array, tuple(axes), to=to) if axes else array
        return Operand(array, span)

    return {key: conform(*it) for key, it in operands.items()}


# The gradient of a `reduced` input is `unreduced`. JAX 0.12 stores such an array in a way of its
# own, so no primitive of ours takes or gives one, and JAX's own operations convert them.


def gradient_parts(kind: Any) -> Names:
    """The axes along which a gradient is unreduced, by a partition spec or a manual axis type.
    Releases of JAX differ in whether they give the tangent's or the cotangent's."""
    return tuple(sorted(kind.reduced | kind.unreduced, key=str))


def cotangent_operand(result: Outline, cotangent: Any) -> Operand:
    """The cotangent of a result, as a derivative function takes it."""
    # Under `shard_map`, a result of `reduced` inputs alone is `reduced` too.
    if axes := tuple(jax.typeof(cotangent).manual_axis_type.unreduced):
        cotangent = jax.lax.psum(cotangent, axes)
    # Nothing reads a gradient's parts but the sum below, so they all have the same cotangent.
    if result.parts:
        cotangent = cotangent.mean(range(len(result.shape), cotangent.ndim))
    return Operand(cotangent, result.span)


def unreduced_like(kind: Any, gradient: Any) -> Any:
    """Gives a result of a derivative function the type of the gradient that it is."""
    if parts := gradient_parts(kind.sharding.spec):
        wanted = sharding(kind.sharding.mesh, partitions_of(kind), unreduced=frozenset(parts))
        gradient = jax.lax.reduce_sum(
            gradient, range(kind.ndim, gradient.ndim), out_sharding=wanted
        )
    if axes := gradient_parts(kind.manual_axis_type):
        # Every device has the whole gradient, so only the first one's counts.
        whole = jax.lax.pcast(gradient, axes, to="varying")
        part = jnp.where(jax.lax.axis_index(axes) == 0, whole, 0)
        gradient = jax.lax.pcast(part, axes, to="unreduced")
    return gradient
