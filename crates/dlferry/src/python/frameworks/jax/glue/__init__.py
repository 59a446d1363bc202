"""Operators in JAX. This file reads a call's arguments, and binds the operator's primitive.

| File | Job |
|---|---|
| `calls.py` | what a call depends on, and how its operands are split over a mesh |
| `primitives.py` | the rules for `vmap` and for calls outside `jit` |
| `derivatives.py` | the rules for forward mode and for transposing, to the second order |
| `refusals.py` | a derivative that cannot be had, which raises once something needs it |
| `lowering.py` | how a compiled call is shared between devices |
| `handlers.py` | XLA's foreign function interface |
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from .calls import (
    SCALAR,
    Call,
    Core,
    Key,
    Operand,
    Outline,
    as_words,
    conformed,
    first_free,
    is_partial_sum,
    key_of,
    leading_partitions,
    mesh_of,
    partitions_of,
    resharded,
)
from .derivatives import Forward

if TYPE_CHECKING:
    from definition import Definition, Scalar, Tensor

Arguments = tuple[Any, ...]

# The dtypes that each kind of scalar takes beside bool, as it does in an eager call.
SCALAR_KINDS: dict[str, list[Any]] = {
    "float": [jnp.floating, jnp.integer],
    "int": [jnp.integer],
    "bool": [],
}


class Arithmetic:
    """For lengths that are ints, or symbolic under `jax.export`."""

    is_known = holds = staticmethod(bool)
    min = staticmethod(jax.core.min_dim)
    max = staticmethod(jax.core.max_dim)


class Rules:
    """JAX's way with arguments, for `Definition.promoted`."""

    @property
    def index_dtype(self) -> str:
        return "int64" if jax.enable_x64.value else "int32"

    @staticmethod
    def dtype_of(value: Any) -> str | None:
        return value.dtype.name if isinstance(value, jax.Array) else None

    @staticmethod
    def sample_of_list(widest: complex) -> Any:
        return jnp.result_type(widest)

    @staticmethod
    def result_type(*operands: Any) -> str:
        return str(jnp.result_type(*operands).name)

    @staticmethod
    def convert(value: Any, dtype: str | None, like: Any) -> Any:
        return jnp.asarray(value, dtype)


RULES = Rules()


def is_concrete(value: Any) -> bool:
    return not isinstance(value, jax.core.Tracer) or value.to_concrete_value() is not None


class Adapter:
    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        self.name = definition.name
        self.native = definition.native
        self.forward = Forward(definition)
        self.jitted = jax.jit(self.apply, static_argnums=0, inline=True)

    def about(self, parameter: Tensor | Scalar) -> str:
        return f"{self.name}(): argument '{parameter.name}'"

    def prepare(self, arguments: Arguments, out: Any) -> Any:
        """A call whose inputs are not all JAX's arrays, of dtypes that the function takes."""
        return self.native.call_prepared(self.promoted(arguments), out)

    def promoted(self, arguments: Arguments) -> Arguments:
        values = list(arguments)
        for parameter in self.definition.forward.arguments:
            value = values[parameter.position]
            if isinstance(value, jax.Array) and is_partial_sum(value):
                raise ValueError(
                    f"{self.about(parameter)}: it is unreduced, so each shard holds only part of "
                    "each value; sum it first, with psum or reshard"
                )
        for parameter in self.definition.forward.inputs:
            if isinstance(values[parameter.position], (np.ndarray, np.generic)):
                values[parameter.position] = self.constant(parameter, values[parameter.position])
        return self.definition.promoted(values, RULES)

    def constant(self, parameter: Tensor, array: Any) -> Any:
        """A NumPy array as JAX takes it, except that no integer is wrapped to 32 bits."""
        dtype = jax.dtypes.canonicalize_dtype(array.dtype)
        if dtype != array.dtype and dtype.kind in "iu" and (array.astype(dtype) != array).any():
            raise OverflowError(
                f"{self.about(parameter)}: a value does not fit {dtype}; set jax_enable_x64"
            )
        try:
            return jnp.asarray(array)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{self.about(parameter)}: {error}") from None

    def dispatch(self, arguments: Arguments, out: Any) -> Any:
        """A call that JAX has to see."""
        function = self.definition.forward
        if out is not None:
            raise TypeError(
                f"{self.name}(): argument 'out': JAX arrays are immutable; use the result"
            )
        values = self.promoted(arguments)
        tensors = [values[it.position] for it in function.inputs]
        scalars = [self.operand(it, values[it.position]) for it in function.scalars]
        bits = [
            self.native.scalar_bits(at, values[scalar.position]) if scalars[at] is None else 0
            for at, scalar in enumerate(function.scalars)
        ]
        may_be_on_gpu = not self.definition.gpu_refusal and jax.default_backend() != "cpu"
        if may_be_on_gpu or not all(map(is_concrete, tensors + scalars)):
            return self.apply(tuple(bits), tensors, scalars)
        # An eager `grad` differentiates a jitted function only once. Its scalars must be operands,
        # or each new value would be another function.
        for at, scalar in enumerate(function.scalars):
            if scalars[at] is None and bits[at] is not None and not scalar.is_length:
                scalars[at] = as_words(bits[at])
                bits[at] = 0
        return self.jitted(tuple(bits), tensors, scalars)

    def apply(self, bits: tuple[int | None, ...], tensors: list[Any], scalars: list[Any]) -> Any:
        """Each scalar is an operand, or else it is None and has its value in `bits`."""
        function = self.definition.forward
        values: list[int | None] = [None] * len(function.arguments)
        for scalar, value in zip(function.scalars, bits, strict=True):
            values[scalar.position] = value if scalar.is_length else None
        inputs = [None if it is None else (it.shape, it.dtype) for it in tensors]
        planned = self.native.results(Arithmetic, inputs, tuple(values), RULES.index_dtype)
        rank = len(planned[0][0]) - function.outputs[0].core_rank
        leading = planned[0][0][:rank]
        whole = tuple(range(rank))
        operands = {}
        cores: list[Core | None] = []
        for parameter, tensor in zip(function.inputs, tensors, strict=True):
            if tensor is None:
                cores.append(None)
                continue
            own_rank = tensor.ndim - parameter.core_rank
            operands[key_of(parameter)] = Operand(tensor, whole[rank - own_rank :])
            cores.append(Core(tensor.shape[own_rank:], tensor.dtype))
        for origin, operand in enumerate(scalars):
            if operand is not None:
                operands[Key(SCALAR, origin)] = Operand(operand, ())
        outlines = tuple(
            Outline(key_of(parameter), whole, shape, jnp.dtype(dtype))
            for parameter, (shape, dtype) in zip(function.outputs, planned, strict=True)
        )
        cores += [Core(it.core, it.dtype) for it in outlines]
        partitions = leading_partitions(leading, operands.values())
        call = Call(leading, partitions, tuple(cores), bits, outlines)
        results = self.forward.bind(call, conformed(call, operands))
        typed = self.typed_like_inputs(call, results, tensors)
        return tuple(typed) if len(typed) > 1 else typed[0]

    def operand(self, scalar: Scalar, value: Any) -> Any:
        """A scalar as an operand, in a dtype that the handler reads, or None for a number."""
        if scalar.is_length and isinstance(value, jax.core.Tracer):
            raise TypeError(
                f"{self.about(scalar)}: it sets a shape, and must be static; see static_argnums"
            )
        if scalar.is_length or scalar.choices or not isinstance(value, jax.Array):
            return None
        is_taken = value.dtype == jnp.bool_ or any(
            jnp.issubdtype(value.dtype, kind) for kind in SCALAR_KINDS[scalar.kind]
        )
        if value.shape or not is_taken:
            got = f"{value.dtype}{list(value.shape)}"
            raise TypeError(f"{self.about(scalar)}: expected one {scalar.kind}, got {got}")
        # The handler reads whole bytes. XLA casts no more than it must, as it flushes subnormals.
        if jax.dtypes.itemsize_bits(value.dtype) >= 8:
            return value
        return value.astype(jnp.float32 if scalar.kind == "float" else jnp.int32)

    def typed_like_inputs(
        self, call: Call, results: Sequence[Any], tensors: Sequence[Any]
    ) -> Sequence[Any]:
        """Gives the results the types that a formula in `jnp` would, as a carry of `scan` needs.

        An axis of a core is split again as an input's axis of the same name was. A result is
        `reduced` where every input was.
        """
        function = self.definition.forward
        pairs = zip(function.inputs, tensors, strict=True)
        types = {parameter: jax.typeof(it) for parameter, it in pairs if it is not None}
        mesh = mesh_of(types.values())
        if not mesh.explicit_axes:
            return results
        named = [
            pair
            for parameter, kind in types.items()
            for pair in zip(parameter.axes[::-1], partitions_of(kind)[::-1], strict=False)
        ]
        reduced = frozenset.intersection(*[it.sharding.spec.reduced for it in types.values()])
        typed = []
        for parameter, result in zip(function.outputs, results, strict=True):
            choices = [[it for own, it in named if own and own == name] for name in parameter.axes]
            partitions = [*call.partitions, *first_free(choices, call.partitions)]
            typed.append(resharded(result, mesh, partitions, reduced))
        return typed
