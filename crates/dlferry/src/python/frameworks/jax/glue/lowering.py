"""Compiles a call, so that each device computes the results for its own part of the leading axes.

XLA can share a custom call between devices along its first axes, if every operand and result has
those in full. A broadcast weight has not. So the leading axes are cut into *blocks*, as many as
there can be devices along them, and the axes that count the blocks go in front. Each block gets one
copy of the weight, and writes one part of its gradient. Summing the parts is then an ordinary
reduction.

    x: [8, 6, d]  ->  [4, 2, 2, 3, d]
    w: [1, 1, d]  ->  [4, 2, 1, 1, d]

On one device nothing is cut, unless `vmap` has given a scalar several values. Each of those then
has its own block.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.interpreters import mlir

from .calls import (
    RESULTS,
    SCALAR,
    Call,
    Core,
    Key,
    Names,
    Outline,
    Shape,
    key_of,
    mesh_of,
    partitions_of,
    sharding,
)
from .handlers import call_handler

if TYPE_CHECKING:
    from definition import Definition, Function, Scalar

# XLA needs a type even for the gradient of an input that is absent.
ABSENT = Core((), jnp.float32)


class Axis(NamedTuple):
    """How one leading axis is cut."""

    blocks: Any
    length: Any
    """Of each block."""
    names: Names

    @property
    def is_cut(self) -> bool:
        return bool(self.blocks != 1 or self.names)


class Blocks:
    def __init__(self, call: Call, scalars: Sequence[Any], mesh: Any, automatic: int) -> None:
        """`automatic` is the number of devices that XLA is free to use for any axis."""
        self.call = call
        self.mesh = mesh
        self.automatic = automatic
        self.is_shared = automatic > 1 or any(call.partitions)
        self.axes = []
        for axis, (length, names) in enumerate(zip(call.leading, call.partitions, strict=True)):
            if any(it is not None and it.shape[axis] != 1 for it in scalars):
                self.axes.append(Axis(length, 1, names))
                continue
            blocks = math.prod(mesh.shape[name] for name in names)
            if not jax.export.is_symbolic_dim(length) and length:
                blocks *= math.gcd(length // blocks, automatic)
            self.axes.append(Axis(blocks, length // blocks, names))
        self.cut = [it for it in self.axes if it.is_cut]
        self.counts = tuple(it.blocks for it in self.cut)

    def axes_of(self, shape: Shape) -> list[Axis]:
        """How an array of this shape is cut. A broadcast axis has one block of length 1."""
        axes = zip(self.axes, self.call.leading, shape, strict=False)
        return [axis if length == full else Axis(1, 1, ()) for axis, full, length in axes]

    def lengths(self, shape: Shape, is_dense: bool) -> Shape:
        """The leading axes within one block. A CUDA body takes them in full."""
        return tuple(it.length for it in (self.axes if is_dense else self.axes_of(shape)))

    def sharding(self, rank: int) -> Any:
        """That of an array whose first axes count the blocks, or None if there is no mesh."""
        names = [it.names for it in self.cut]
        return None if self.mesh.empty else sharding(self.mesh, names + [()] * (rank - len(names)))

    def type_of(self, inner: Shape, dtype: Any) -> Any:
        shape = self.counts + inner
        return jax.core.ShapedArray(shape, jnp.dtype(dtype), sharding=self.sharding(len(shape)))

    def order(self, rank: int) -> list[int]:
        """The permutation that moves the axes which count blocks to the front."""
        cut = [at for at, axis in enumerate(self.axes) if axis.is_cut]
        front = [at + earlier for earlier, at in enumerate(cut)]
        return front + [at for at in range(rank) if at not in front]

    def reshaped(self, array: Any, axes: Sequence[tuple[Any, Names]]) -> Any:
        """`axes` has the length and the partition of each new axis."""
        shape = [length for length, _ in axes]
        wanted = sharding(self.mesh, [names for _, names in axes])
        return jax.lax.reshape(array, shape, out_sharding=None if self.mesh.empty else wanted)

    def liveness(self) -> Any:
        """An array that is positive for each real block, or None if no block can be padding.

        XLA may share blocks between more devices than they divide by, as after a slice, and then
        pads them. The function could fail on those values. XLA either computes this array's padding
        by the same formula or fills it with zeros, so the handler can tell which blocks to skip.
        """
        remaining = []
        for at, axis in enumerate(self.cut):
            devices = self.automatic * math.prod(self.mesh.shape[it] for it in axis.names)
            if axis.blocks % devices != 0:
                wanted = self.sharding(len(self.cut))
                index = jax.lax.broadcasted_iota(jnp.int32, self.counts, at, out_sharding=wanted)
                remaining.append(axis.blocks - index)
        return functools.reduce(jnp.minimum, remaining) if remaining else None

    def split(self, array: Any, is_dense: bool) -> Any:
        core = array.shape[len(self.axes) :]
        inner = self.lengths(array.shape, is_dense) + core
        if self.cut:
            axes = []
            for axis, own in zip(self.axes, self.axes_of(array.shape), strict=True):
                axes += [(own.blocks, own.names)] * axis.is_cut + [(own.length, ())]
            array = self.reshaped(array, axes + [(length, ()) for length in core])
            array = array.transpose(self.order(array.ndim))
        counts = self.counts if self.is_shared or is_dense else array.shape[: len(self.cut)]
        if array.shape == counts + inner:
            return array
        return jnp.broadcast_to(array, counts + inner, out_sharding=self.sharding(array.ndim))

    def join(self, array: Any, result: Outline) -> Any:
        """Undoes `split`, and sums along the axes where that would have broadcast."""
        span = result.span
        if self.cut:
            inner = array.shape[len(self.cut) :]
            order = self.order(array.ndim)
            array = array.transpose(sorted(range(array.ndim), key=order.__getitem__))
            pairs = zip(self.axes, inner, strict=False)
            axes = [(axis.blocks * length, axis.names) for axis, length in pairs]
            array = self.reshaped(array, axes + [(length, ()) for length in result.core])
        lengths = zip(self.call.aligned(result.shape, span), self.call.leading, strict=False)
        summed = [at for at, (own, full) in enumerate(lengths) if own != full or at not in span]
        if result.parts:
            array = self.sum_in_parts(array, summed, result.parts)
        elif any(array.shape[at] != 1 or self.axes[at].names for at in summed):
            array = array.sum(summed)
        return self.reshaped(array, self.call.axes_of(result, self.mesh))

    def sum_in_parts(self, array: Any, summed: list[int], parts: Names) -> Any:
        """Sums along axes, but not across the mesh's axes `parts`, which become the last axes."""
        kept = []
        factors: list[tuple[Any, Names]] = []
        for at, axis in enumerate(zip(array.shape, partitions_of(jax.typeof(array)), strict=True)):
            length, names = axis
            if at in summed:
                factors += [(self.mesh.shape[name], (name,)) for name in names]
                factors.append((length // math.prod(self.mesh.shape[it] for it in names), ()))
            else:
                kept.append(axis)
        front = jnp.moveaxis(array, summed, range(len(summed)))
        idle = [name for name in parts if not any(name in names for _, names in factors)]
        array = self.reshaped(front, [(1, ())] * len(idle) + factors + kept)
        factors = [(self.mesh.shape[name], (name,)) for name in idle] + factors
        shape = [length for length, _ in factors + kept]
        split = sharding(self.mesh, [names for _, names in factors + kept])
        # The devices along an axis that splits nothing hold equal values, so only the first counts.
        for at in range(len(idle)):
            index = jax.lax.broadcasted_iota(jnp.int32, shape, at, out_sharding=split)
            array = jnp.where(index == 0, array, 0)
        places = [[names for _, names in factors].index((name,)) for name in parts]
        array = jnp.moveaxis(array, places, range(-len(parts), 0))
        return array.sum(tuple(range(len(factors) - len(parts))))


def from_words(words: Any, scalar: Scalar) -> Any:
    """Undoes `as_words`. No arithmetic touches the value, so even a subnormal one is kept."""
    with jax.enable_x64(True):
        return jax.lax.bitcast_convert_type(words, "float64" if scalar.kind == "float" else "int64")


class Lowering:
    """The lowering rule of one of an operator's functions."""

    def __init__(
        self, definition: Definition, function: Function, target: str, number: int
    ) -> None:
        self.definition = definition
        self.function = function
        self.target = target
        self.number = number

    def __call__(self, context: Any, *operands: Any, call: Call) -> Any:
        mesh = mesh_of(context.avals_in, call.mesh)
        # Arrays that only `in_shardings` splits have no mesh in their types.
        devices = getattr(context.module_context.axis_context, "num_devices", 1)
        automatic = devices if mesh.empty else math.prod(mesh.shape[it] for it in mesh.auto_axes)

        def on_any_platform(*operands: Any) -> Any:
            launch = functools.partial(self.launch, call, mesh, automatic)
            on_cpu, on_gpu = functools.partial(launch, False), functools.partial(launch, True)
            with jax.sharding.use_abstract_mesh(mesh):
                if not self.definition.has_cuda_body:
                    return on_cpu(*operands)
                return jax.lax.platform_dependent(*operands, cuda=on_gpu, default=on_cpu)

        # The rest of a type matters only to JAX's transforms, which are over by now.
        types = [
            jax.core.ShapedArray(it.shape, it.dtype, sharding=sharding(mesh, partitions_of(it)))
            for it in context.avals_in
        ]
        return mlir.lower_fun(on_any_platform)(context.replace(avals_in=types), *operands)

    def launch(self, call: Call, mesh: Any, automatic: int, is_cuda: bool, *operands: Any) -> Any:
        function = self.function
        arrays = self.aligned(call, operands)
        tensors: list[Any] = [arrays.get(key_of(it)) for it in function.inputs]
        scalars: list[Any] = [arrays.get(Key(SCALAR, it.origin)) for it in function.scalars]
        blocks = Blocks(call, scalars, mesh, automatic)
        generic = self.generic_dtype(call, arrays, is_cuda)
        for at, parameter in enumerate(function.inputs):
            if tensors[at] is not None:
                tensor = tensors[at] if parameter.dtype else tensors[at].astype(generic)
                tensors[at] = blocks.split(tensor, is_cuda)
        for at, scalar in enumerate(function.scalars):
            if scalars[at] is not None:
                first = (slice(None),) * len(blocks.cut) + (0,) * len(call.leading)
                value = blocks.split(scalars[at], False)[first]
                scalars[at] = from_words(value, scalar) if value.ndim > len(blocks.cut) else value
        wanted = {it.key: it for it in call.results}
        types = []
        unwanted = []
        for parameter in function.outputs:
            key = key_of(parameter)
            core = call.cores[key.origin] or ABSENT
            result = wanted.get(key, Outline(key, (), *core))
            # A CUDA body needs memory for each gradient that it cannot skip, wanted or not.
            unwanted.append(key not in wanted and (parameter.is_optional or not is_cuda))
            shape = call.aligned(result.shape, result.span)
            is_dense = is_cuda or key.role == RESULTS
            lengths = (0,) if unwanted[-1] else blocks.lengths(shape, is_dense)
            dtype = result.dtype if parameter.dtype else generic
            types.append(blocks.type_of(lengths + result.core, dtype))
        split_axes = len(blocks.cut) if blocks.is_shared else 0
        scalars.append(None if is_cuda else blocks.liveness())
        bits = [call.bits[it.origin] for it in function.scalars]
        inputs = [None if it is None else (it.shape, it.dtype, True) for it in tensors]
        outputs = [
            (it.shape, it.dtype, not is_left) for it, is_left in zip(types, unwanted, strict=True)
        ]
        known = [
            it if operand is None else None for it, operand in zip(bits, scalars, strict=False)
        ]
        workspace = functools.partial(self.workspace, bool(blocks.cut), inputs + outputs, known)
        computed = call_handler(
            self.target, self.number, tensors, scalars, bits, types, unwanted, split_axes, workspace
        )
        written = dict(zip(map(key_of, function.outputs), computed, strict=True))
        return [blocks.join(written[it.key], it).astype(it.dtype) for it in call.results]

    def workspace(self, is_cut: bool, tensors: list[Any], bits: list[int | None]) -> int | None:
        """The bytes that the kernels need on a GPU. It is None if the shapes that the handler will
        get are not yet known."""
        if not self.definition.has_kernels:
            return 0
        lengths = [length for it in tensors if it for length in it[0]]
        if is_cut or any(map(jax.export.is_symbolic_dim, lengths)):
            return None
        number = None if self.function is self.definition.forward else self.number
        size: int = self.definition.native.workspace_bytes(number, tensors, bits)
        return size

    def aligned(self, call: Call, operands: Sequence[Any]) -> dict[Key, Any]:
        """Each operand with all the leading axes, and zeros for each tensor that is not an operand
        but cannot be left out. Making those so late keeps them out of what a gradient saves."""
        arrays = {
            key: jnp.expand_dims(array, sorted({*range(len(call.leading))} - {*span}))
            for key, (array, span) in call.spread(operands).items()
        }
        for parameter in self.function.inputs:
            core = call.cores[parameter.origin]
            if core and not parameter.is_optional and key_of(parameter) not in arrays:
                arrays[key_of(parameter)] = jnp.zeros(call.aligned(core.shape, ()), core.dtype)
        return arrays

    def generic_dtype(self, call: Call, arrays: dict[Key, Any], is_cuda: bool) -> Any:
        """The dtype that the handler gets for `T`.

        Unrounded results stand beside 16-bit tensors. The CPU's function sees float32 either way,
        but a CUDA body widens nothing, and may not take float32.
        """
        typed = arrays | {it.key: it for it in call.results}
        dtypes = [
            jnp.dtype(it.dtype)
            for parameter in self.function.inputs + self.function.outputs
            for it in (call.cores[parameter.origin], typed.get(key_of(parameter)))
            if it is not None and not parameter.dtype
        ]
        dtypes.sort(key=lambda it: it.itemsize, reverse=not is_cuda)
        return dtypes[0] if dtypes else jnp.float32
