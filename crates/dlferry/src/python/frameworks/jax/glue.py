"""Operators in JAX, as calls of native handlers through XLA's foreign function interface."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.sharding import NamedSharding, PartitionSpec

if TYPE_CHECKING:
    from definition import Definition, Function, Scalar, Tensor

Arguments = tuple[Any, ...]
Outline = tuple[tuple[Any, ...], Any]
Launch = Callable[[list[Outline], list[Any], list[Any]], list[Any]]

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


class Call(NamedTuple):
    """What a compiled call depends on, beside its arrays."""

    bits: tuple[int, ...]
    """Each scalar's, or 0 if it is traced."""
    results: tuple[Outline, ...]
    mesh: Any
    partitions: tuple[Any, ...]
    """The mesh's axes that each leading axis is split over."""


def mask(flags: Any) -> int:
    return sum(bool(flag) << at for at, flag in enumerate(flags))


def varying_axes(array: Any) -> frozenset[Any]:
    """Under `shard_map`, the mesh's axes along which its shards differ."""
    return frozenset(jax.typeof(array).manual_axis_type.varying)


def is_partial_sum(array: Any) -> bool:
    kind = jax.typeof(array)
    return bool(kind.manual_axis_type.unreduced or kind.sharding.spec.unreduced)


def varying_like(arrays: Any, models: Any) -> Any:
    axes = frozenset().union(*map(varying_axes, jax.tree.leaves(models)))

    def vary(array: Any) -> Any:
        missing = tuple(axes - varying_axes(array))
        return jax.lax.pcast(array, missing, to="varying") if missing else array

    return jax.tree.map(vary, arrays)


def partitioning(function: Function, tensors: list[Any], rank: int) -> tuple[Any, tuple[Any, ...]]:
    """The mesh that the inputs are known to be split over, and how their leading axes are.

    XLA would gather them whole on every device. It does for tracers, unless their types tell.
    """
    is_traced = any(isinstance(tensor, jax.core.Tracer) for tensor in tensors)
    partitions: list[Any] = [None] * rank
    mesh = None
    used = set[Any]()
    for parameter, tensor in zip(function.inputs, tensors, strict=True):
        sharding = (
            None if tensor is None else (jax.typeof(tensor) if is_traced else tensor).sharding
        )
        if not isinstance(sharding, NamedSharding) or not any(sharding.spec):
            continue
        mesh = mesh or sharding.mesh
        own = tensor.ndim - parameter.core_rank
        for axis, names in enumerate(tuple(sharding.spec)[:own], rank - own):
            names = (names,) if isinstance(names, str) else names
            if (
                names
                and partitions[axis] is None
                and used.isdisjoint(names)
                and sharding.mesh == mesh
            ):
                partitions[axis] = names
                used.update(names)
    return mesh, tuple(partitions)


class Adapter:
    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        self.native = definition.native
        self.name = definition.name
        self.target = self.register(is_backward=False)
        self.backward_target = self.register(is_backward=True) if definition.backward else ""
        # So that eager calls, and those under an eager `grad`, are traced once.
        self.jitted = jax.jit(self.apply, static_argnums=0, inline=True)

    def register(self, is_backward: bool) -> str:
        """Another copy of this extension may have taken the name, and noted that in the module."""
        taken = vars(jax.ffi).setdefault("_dlferry_targets", set())
        target = f"{self.definition.home}.{self.name}" + ".backward" * is_backward
        while target in taken:
            target += "_"
        taken.add(target)
        jax.ffi.register_ffi_target(target, self.native.handler(False, is_backward), platform="cpu")
        if self.definition.has_cuda_body:
            jax.ffi.register_ffi_target(
                target, self.native.handler(True, is_backward), platform="CUDA"
            )
        return target

    def prepare(self, arguments: Arguments, out: Any) -> Any:
        """A call whose inputs are not all arrays of dtypes that the function takes."""
        return self.native.call_prepared(arguments, out)

    def dispatch(self, arguments: Arguments, out: Any) -> Any:
        forward = self.definition.forward
        values = list(arguments)
        if out is not None:
            raise TypeError(
                f"{self.name}(): argument 'out': JAX arrays are immutable; use the result"
            )
        for argument, value in zip(forward.arguments, values, strict=True):
            if isinstance(value, jax.Array) and is_partial_sum(value):
                raise ValueError(
                    f"{self.name}(): argument '{argument.name}': it is unreduced, so each shard "
                    "holds only part of each value; sum it first, with psum or reshard"
                )
        bits = []
        traced = []
        for index, scalar in enumerate(forward.scalars):
            traced.append(self.traced(scalar, values[scalar.position]))
            bits.append(
                0
                if traced[-1] is not None
                else self.native.scalar_bits(index, values[scalar.position])
            )
            if scalar.is_length:
                values[scalar.position] = bits[-1]
        tensors = [values[tensor.position] for tensor in forward.inputs]
        inputs = [None if it is None else (it.shape, it.dtype) for it in tensors]
        index_dtype = jax.dtypes.canonicalize_dtype(np.int64)
        results = self.native.results(Arithmetic, inputs, tuple(values), index_dtype)
        rank = len(results[0][0]) - forward.outputs[0].core_rank
        call = Call(tuple(bits), tuple(results), *partitioning(forward, tensors, rank))
        results = self.jitted(call, tensors, traced)
        return tuple(results) if len(results) > 1 else results[0]

    def traced(self, scalar: Scalar, value: Any) -> Any:
        """A scalar as an operand, in a dtype that the handler reads, or None for a constant."""
        about = f"{self.name}(): argument '{scalar.name}'"
        if scalar.is_length and isinstance(value, jax.core.Tracer):
            raise TypeError(f"{about}: it sets a shape, and must be static; see static_argnums")
        if scalar.is_length or not isinstance(value, jax.Array):
            return None
        is_taken = value.dtype == jnp.bool_ or any(
            jnp.issubdtype(value.dtype, kind) for kind in SCALAR_KINDS[scalar.kind]
        )
        if value.shape or not is_taken:
            raise TypeError(
                f"{about}: expected one {scalar.kind}, got {value.dtype}{list(value.shape)}"
            )
        # The handler reads whole bytes. XLA casts no more than it must, as it flushes subnormals.
        if jax.dtypes.itemsize_bits(value.dtype) >= 8:
            return value
        return value.astype(jnp.float32 if scalar.kind == "float" else jnp.int32)

    def apply(self, call: Call, tensors: list[Any], traced: list[Any]) -> list[Any]:
        # With equal ranks, an axis that `vmap` puts in front of each lines up with the others.
        rank = len(call.partitions)
        forward = self.definition.forward
        tensors = [
            None if it is None else jnp.expand_dims(it, range(rank + parameter.core_rank - it.ndim))
            for parameter, it in zip(forward.inputs, tensors, strict=True)
        ]
        if call.mesh is None:
            return self.on_each_device(call, tensors, traced)

        def spec(tensor: Any) -> Any:
            pairs = zip(call.partitions, tensor.shape, strict=False)
            return PartitionSpec(*[None if length == 1 else names for names, length in pairs])

        specs = jax.tree.map(spec, tensors)
        mesh = call.mesh
        if mesh.explicit_axes:
            tensors = jax.tree.map(
                lambda it: jax.reshard(it, NamedSharding(mesh, spec(it))), tensors
            )
        return jax.shard_map(
            functools.partial(self.on_each_device, call),
            mesh=mesh,
            in_specs=(specs, PartitionSpec()),
            out_specs=PartitionSpec(*call.partitions),
            axis_names=frozenset(mesh.axis_names) - frozenset(mesh.manual_axes),
        )(tensors, traced)

    def on_each_device(self, call: Call, tensors: list[Any], traced: list[Any]) -> list[Any]:
        definition = self.definition
        rank = len(call.partitions)
        leading = jnp.broadcast_shapes(*[it.shape[:rank] for it in tensors if it is not None])
        results = [((*leading, *shape[rank:]), dtype) for shape, dtype in call.results]
        # Out here, so that JAX sums the gradient of an input that all shards share.
        operands = varying_like((tensors, traced), (tensors, traced))
        if not definition.is_differentiable:
            return self.launch(False, call.bits, results, *jax.lax.stop_gradient(operands))
        return self.differentiable(call, results, *operands)

    def differentiable(
        self, call: Call, results: list[Outline], tensors: list[Any], traced: list[Any]
    ) -> list[Any]:
        definition = self.definition
        outlines = [None if it is None else (it.shape, it.dtype) for it in tensors] + results
        # The backward function must see the results as they were before they were rounded.
        unrounded = [
            (shape, "float32" if it.dtype is None and dtype in definition.lossy_dtypes else dtype)
            for it, (shape, dtype) in zip(definition.forward.outputs, results, strict=True)
        ]

        @jax.custom_vjp
        def function(tensors: list[Any], traced: list[Any]) -> list[Any]:
            return self.launch(False, call.bits, results, tensors, traced)

        def forward(*primals: Any) -> tuple[Any, Any]:
            tensors, traced = jax.tree.map(lambda primal: primal.value, primals)
            wanted = [mask(it is not None and it.perturbed for it in group) for group in primals]
            if unrounded == results:
                exact = function(tensors, traced)
            else:
                exact = self.differentiable(call, unrounded, tensors, traced)
            listed = definition.backward.inputs if definition.backward else []
            saved = [None if it.is_gradient else [*tensors, *exact][it.origin] for it in listed]
            # An empty array's shape carries the masks. The residuals' structure cannot: JAX 0.10
            # keeps just the last one, though it traces this once for each set of wanted gradients.
            return cast_to(results, exact), (saved, traced, jnp.zeros((0, *wanted), bool))

        function.defvjp(
            forward, functools.partial(self.backward, call, outlines), symbolic_zeros=True
        )
        return function(tensors, traced)

    def backward(
        self, call: Call, outlines: list[Any], residuals: Any, given: list[Any]
    ) -> Arguments:
        definition = self.definition
        backward = self.definition.backward
        saved, traced, masks = residuals
        wanted = [bool(masks.shape[1] >> at & 1) for at in range(len(definition.forward.inputs))]
        gradients: list[Any] = [None] * len(wanted)
        flows = [not isinstance(it, SymbolicZero) and it.dtype != jax.dtypes.float0 for it in given]
        if not any(flows):
            return gradients, None
        definition.check_gradients(wanted, flows, "jax.lax.stop_gradient")
        assert backward is not None
        for at, scalar in enumerate(definition.forward.scalars):
            if masks.shape[2] >> at & 1:
                raise NotImplementedError(
                    f"{self.name}() has no gradient for the scalar '{scalar.name}'; use "
                    "jax.lax.stop_gradient on it"
                )
        tensors = list(saved)
        for at, tensor in enumerate(backward.inputs):
            if tensor.is_gradient:
                output = tensor.origin - len(wanted)
                tensors[at] = (
                    given[output] if flows[output] else jnp.zeros(*outlines[tensor.origin])
                )
        results = []
        for tensor in backward.outputs:
            shape, dtype = outlines[tensor.origin] or ((), np.float32)
            core = shape[len(shape) - tensor.core_rank :]
            results.append((shape if wanted[tensor.origin] else (0, *core), dtype))
        bits = tuple(call.bits[scalar.origin] for scalar in backward.scalars)
        unwanted = mask(not wanted[tensor.origin] for tensor in backward.outputs)

        @jax.custom_jvp
        def function(tensors: list[Any], traced: list[Any]) -> list[Any]:
            return self.launch(True, bits, results, tensors, traced, unwanted)

        @function.defjvp
        def refuse(*_: Any) -> Any:
            raise definition.refusal("second")

        operands = tensors, [traced[scalar.origin] for scalar in backward.scalars]
        computed = function(*varying_like(operands, operands))
        for tensor, gradient in zip(backward.outputs, computed, strict=True):
            gradients[tensor.origin] = gradient if wanted[tensor.origin] else None
        return gradients, None

    def launch(
        self,
        is_backward: bool,
        bits: tuple[int, ...],
        results: list[Outline],
        tensors: list[Any],
        traced: list[Any],
        unwanted: int = 0,
    ) -> list[Any]:
        """One call of a function, on whichever platform it is compiled for."""
        definition = self.definition
        target = self.backward_target if is_backward else self.target
        function = definition.backward if is_backward else definition.forward
        assert function is not None
        on_cpu: Launch = functools.partial(launch, target, bits, unwanted=unwanted)
        on_gpu: Launch = functools.partial(launch_dense, function, target, bits, unwanted)
        dtypes = generic_dtypes(function, results, tensors)
        narrow = dtypes.intersection(definition.lossy_dtypes)
        if narrow and "float32" in dtypes:
            # Unrounded results stand beside 16-bit tensors. The CPU's function sees float32 either
            # way, but a CUDA body widens nothing, and may not take float32.
            on_cpu = functools.partial(launch_as, "float32", function, on_cpu)
            on_gpu = functools.partial(launch_as, narrow.pop(), function, on_gpu)
        if not definition.has_cuda_body:
            return on_cpu(results, tensors, traced)
        cpu, gpu = [functools.partial(it, results) for it in (on_cpu, on_gpu)]
        return list(jax.lax.platform_dependent(tensors, traced, cuda=gpu, default=cpu))


def generic_dtypes(function: Function, results: list[Outline], tensors: list[Any]) -> set[str]:
    """The names of the dtypes that the tensors of `T` have in one call."""
    dtypes = [None if it is None else it.dtype for it in tensors] + [it for _, it in results]
    pairs = zip(function.inputs + function.outputs, dtypes, strict=True)
    return {jnp.dtype(dtype).name for it, dtype in pairs if it.dtype is None and dtype is not None}


def cast_to(outlines: list[Outline], arrays: list[Any]) -> list[Any]:
    return [it.astype(dtype) for it, (_, dtype) in zip(arrays, outlines, strict=True)]


def launch_as(
    dtype: str,
    function: Function,
    run: Launch,
    results: list[Outline],
    tensors: list[Any],
    traced: list[Any],
) -> list[Any]:
    """Runs the function with `dtype` for `T`, casting its tensors on the way in and out."""
    inputs = [
        it if it is None or parameter.dtype else it.astype(dtype)
        for parameter, it in zip(function.inputs, tensors, strict=True)
    ]
    outlines = [
        (shape, own if parameter.dtype else dtype)
        for parameter, (shape, own) in zip(function.outputs, results, strict=True)
    ]
    return cast_to(results, run(outlines, inputs, traced))


def launch_dense(
    function: Function,
    target: str,
    bits: tuple[int, ...],
    unwanted: int,
    results: list[Outline],
    tensors: list[Any],
    traced: list[Any],
) -> list[Any]:
    """`launch` for a CUDA body, whose tensors all have the same leading axes."""

    def split(parameter: Tensor, shape: tuple[Any, ...]) -> tuple[Any, Any]:
        rank = len(shape) - parameter.core_rank
        return shape[:rank], shape[rank:]

    inputs = list(zip(function.inputs, tensors, strict=True))
    outputs = [
        (parameter, shape, dtype, bool(unwanted >> at & 1))
        for at, (parameter, (shape, dtype)) in enumerate(
            zip(function.outputs, results, strict=True)
        )
    ]
    leading = jnp.broadcast_shapes(
        *[split(parameter, it.shape)[0] for parameter, it in inputs if it is not None],
        *[split(parameter, shape)[0] for parameter, shape, _, is_spare in outputs if not is_spare],
    )
    dense = [
        None if it is None else jnp.broadcast_to(it, leading + split(parameter, it.shape)[1])
        for parameter, it in inputs
    ]
    skipped = [is_spare and parameter.is_optional for parameter, _, _, is_spare in outputs]
    outlines = [
        (shape if is_skipped else leading + split(parameter, shape)[1], dtype)
        for (parameter, shape, dtype, _), is_skipped in zip(outputs, skipped, strict=True)
    ]
    computed = launch(target, bits, outlines, dense, traced, mask(skipped), "broadcast_all")

    def reduced(result: Any, shape: Any, is_spare: bool) -> Any:
        if is_spare:
            return varying_like(jnp.zeros(shape, result.dtype), result)
        summed = [axis for axis, length in enumerate(shape) if length != result.shape[axis]]
        return result.sum(summed, keepdims=True) if summed else result

    pairs = zip(computed, outputs, strict=True)
    return [reduced(result, shape, is_spare) for result, (_, shape, _, is_spare) in pairs]


def launch(
    target: str,
    bits: tuple[int, ...],
    results: list[Outline],
    tensors: list[Any],
    traced: list[Any],
    unwanted: int = 0,
    vmap_method: str = "expand_dims",
) -> list[Any]:
    """One call of a handler, in the form that `op/xla/handler.rs` describes."""
    left_out = mask(it is None for it in tensors) | unwanted << len(tensors)
    words = np.array([left_out, mask(it is not None for it in traced), *bits], np.int64)
    operands = [it for it in tensors + traced if it is not None]
    outlines = [jax.ShapeDtypeStruct(shape, jnp.dtype(dtype)) for shape, dtype in results]
    call = jax.ffi.ffi_call(target, outlines, vmap_method=vmap_method)
    return varying_like(list(call(*operands, words=words)), operands)  # type: ignore[no-any-return]
