"""Operators in PyTorch: autograd, and custom operators for all that goes through the dispatcher."""

from __future__ import annotations

import functools
import hashlib
import re
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

if TYPE_CHECKING:
    from front import Definition, Function

Arguments = tuple[Any, ...]
Compute = Callable[[Arguments], Any]

NUMBERS = (float, int, torch.SymFloat, torch.SymInt, torch.SymBool)
KINDS = {"float": float, "int": int, "bool": bool}
# What each kind of scalar takes as it is. The dispatcher converts more than an eager call does.
TAKEN = {"float": NUMBERS, "int": (int, torch.SymInt, torch.SymBool), "bool": (bool, torch.SymBool)}


class Arithmetic:
    """For lengths that are ints or SymInts, which may depend on data."""

    min, max = staticmethod(torch.sym_min), staticmethod(torch.sym_max)

    @staticmethod
    def is_known(condition: Any) -> bool:
        if isinstance(condition, bool):
            return condition
        # Not at the top, since it imports SymPy.
        from torch.fx.experimental.symbolic_shapes import guard_or_false

        return guard_or_false(condition)

    @staticmethod
    def holds(condition: Any) -> bool:
        if isinstance(condition, bool):
            return condition
        if Arithmetic.is_known(torch.sym_not(condition)):
            return False
        torch._check(condition)
        return True


class CacheTag:
    """Makes this extension's operators part of the key of the compiler's caches on disk.

    The key holds only an operator's name, but a cached graph also holds its results' shapes and
    dtypes and its backward pass. A rebuild can change all of those.
    """

    def __init__(self) -> None:
        self.digest = hashlib.sha256()
        self.text = ""

    def include(self, contract: str) -> None:
        config = torch.compiler.config
        config.cache_key_tag = config.cache_key_tag.replace(self.text, "")
        self.digest.update(contract.encode())
        self.text = f"-{self.digest.hexdigest()[:16]}"
        self.apply()

    def apply(self) -> None:
        """Each trace calls this too, since a program can replace the setting, and newer releases
        keep one for each thread."""
        if self.text not in torch.compiler.config.cache_key_tag:
            torch.compiler.config.cache_key_tag += self.text


CACHE_TAG = CacheTag()


def as_tuple(results: Any) -> Arguments:
    return tuple(results) if isinstance(results, (tuple, list)) else (results,)


def as_returned(results: Sequence[Any]) -> Any:
    return tuple(results) if len(results) > 1 else results[0]


def detached(arguments: Arguments) -> Arguments:
    return tuple(it.detach() if isinstance(it, torch.Tensor) else it for it in arguments)


def tensors_in(function: Function, arguments: Arguments) -> list[Any]:
    return [arguments[tensor.position] for tensor in function.inputs]


def schema_of(function: Function) -> list[str]:
    kinds = {it.position: "Tensor?" if it.is_optional else "Tensor" for it in function.inputs}
    kinds |= {it.position: "SymInt" if it.kind == "int" else it.kind for it in function.scalars}
    return [f"{kinds[argument.position]} {argument.name}" for argument in function.arguments]


def can_be_spelled(default: Any) -> bool:
    """A schema's parser takes no float that is infinite, NaN or subnormal."""
    return not default or sys.float_info.min <= abs(default) <= sys.float_info.max


def returns(function: Function) -> str:
    return f"({', '.join(['Tensor'] * len(function.outputs))})"


def allocate(function: Function, inputs: list[Any], shape: Sequence[Any], dtype: Any) -> Any:
    """Row-major, or on the CPU, for an elementwise function, as the first input of its shape."""
    present = [tensor for tensor in inputs if tensor is not None]
    has_cores = any(tensor.core_rank for tensor in function.inputs + function.outputs)
    if not has_cores and not present[0].is_cuda:
        for model in present:
            pairs = zip(model.shape, shape, strict=False)
            if model.dim() == len(shape) and all(Arithmetic.is_known(a == b) for a, b in pairs):
                return torch.empty_like(model, dtype=dtype)
    return torch.empty(shape, dtype=dtype, device=present[0].device)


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


class Adapter:
    def __init__(self, definition: Definition) -> None:
        self.definition, self.native, self.name = definition, definition.native, definition.name
        forward, backward = definition.forward, definition.backward
        self.inputs = tuple((it.name, it.position) for it in forward.inputs)
        self.scalars = tuple((it.name, it.position, TAKEN[it.kind]) for it in forward.scalars)
        self.kinds = {it.position: KINDS[it.kind] for it in forward.scalars}
        self.lossy_dtypes = [getattr(torch, name) for name in definition.lossy_dtypes]
        self.apply = first_derivative(self) if definition.is_differentiable else None
        if self.lossy_dtypes:
            self.apply = functools.partial(self.apply_unrounded, self.apply)
        CACHE_TAG.include(definition.contract())
        self.library = torch.library.Library(re.sub(r"\W", "_", definition.home), "FRAGMENT")

        schema = schema_of(forward)
        for at, default in enumerate(definition.defaults, len(schema) - len(definition.defaults)):
            if can_be_spelled(default):
                schema[at] += f"={default!r}"
            else:
                schema = [parameter.partition("=")[0] for parameter in schema]
        self.op = self.define(self.name, f"({', '.join(schema)}) -> {returns(forward)}")
        kernel, fake = self.with_defaults(self.kernel), self.with_defaults(self.fake)
        self.implement(self.op, self.apply, kernel, fake, self.batched)
        for key in ("AutocastCPU", "AutocastCUDA"):
            self.library.impl(self.op, functools.partial(self.autocast, key), key)

        if backward is not None:
            # A gradient that is not wanted has no dtype, and comes back empty.
            outlines = [
                f"SymInt[] {it.name}_shape, ScalarType? {it.name}_dtype" for it in backward.outputs
            ]
            parameters = ", ".join(schema_of(backward) + outlines)
            self.backward_op = self.define(
                f"{self.name}_backward", f"({parameters}) -> {returns(backward)}"
            )
            kernels = self.backward_kernel, self.backward_fake, self.backward_batched
            self.implement(self.backward_op, no_derivative(definition), *kernels)

    def define(self, name: str, schema: str) -> Any:
        """Another copy of this extension may have taken the name."""
        namespace, chosen, count = getattr(torch.ops, self.library.ns), name, 1
        while hasattr(namespace, chosen):
            count += 1
            chosen = f"{name}_{count}"
        self.library.define(chosen + schema, tags=[torch.Tag.pt2_compliant_tag])
        return getattr(namespace, chosen).default

    def implement(self, op: Any, apply: Any, kernel: Any, fake: Any, batched: Any) -> None:
        def tagged_fake(*arguments: Any) -> Any:
            CACHE_TAG.apply()
            return fake(*arguments)

        self.library.impl(op, kernel, "CompositeExplicitAutograd")
        self.library.impl(op, functools.partial(autograd_kernel, op, apply), "Autograd")
        torch.library.register_fake(op, tagged_fake, lib=self.library)
        torch.library.register_vmap(op, batched, lib=self.library)

    def completed(self, arguments: Arguments) -> Arguments:
        """The dispatcher leaves out the last arguments if they have their defaults."""
        missing = len(self.definition.forward.arguments) - len(arguments)
        return arguments + self.definition.defaults[-missing:] if missing else arguments

    def with_defaults(self, kernel: Compute) -> Callable[..., Any]:
        return lambda *arguments: kernel(self.completed(arguments))

    # The ways in.

    def record(self, arguments: Arguments, _: None) -> Any:
        """A call on plain tensors that autograd follows."""
        if self.apply is None:
            return self.native.run(detached(arguments))
        return self.apply(self.native.run, *arguments)

    def apply_unrounded(self, apply: Any, compute: Compute, *arguments: Any) -> Any:
        """Records a call on 16-bit floats as one on float32, so that autograd saves its results
        before they are rounded. The function sees float32 either way, so the values are the same.
        """
        forward = self.definition.forward
        values = list(self.completed(arguments))
        present = [it for it in forward.inputs if values[it.position] is not None]
        generic = [it.position for it in present if it.dtype is None]
        model = values[generic[0]]
        if (
            model.dtype not in self.lossy_dtypes
            # A CUDA body widens nothing, and may not take float32.
            or model.is_cuda
            or any(values[at].dtype != model.dtype for at in generic)
            or not any(values[it.position].requires_grad for it in present)
        ):
            return apply(compute, *arguments)
        for at in generic:
            values[at] = values[at].float()
        pairs = zip(forward.outputs, as_tuple(apply(compute, *values)), strict=True)
        return as_returned([wide if it.dtype else wide.to(model.dtype) for it, wide in pairs])

    def trace(self, arguments: Arguments, out: Any) -> Any:
        """A call under Dynamo, which takes NumPy arrays too."""
        if not any(isinstance(arguments[position], torch.Tensor) for _, position in self.inputs):
            return self.native.call(arguments, out)
        numbers = list(arguments)
        for _, at, _ in self.scalars:
            # Dynamo would make a tensor of a NumPy scalar.
            if not isinstance(numbers[at], (*NUMBERS, torch.Tensor)):
                numbers[at] = numbers[at].item() if hasattr(numbers[at], "item") else numbers[at]
        return self.dispatch(tuple(numbers), out)

    def dispatch(self, arguments: Arguments, out: Any) -> Any:
        for index, (name, position, taken) in enumerate(self.scalars):
            if isinstance(arguments[position], torch.Tensor):
                raise TypeError(
                    f"{self.name}(): argument '{name}': expected a number, got torch.Tensor, whose "
                    "gradient would be lost; pass its item()"
                )
            if not isinstance(arguments[position], taken):
                # Only a check. PyTorch would take the real part of a complex NumPy scalar.
                self.native.scalar_bits(index, arguments[position])
        results = self.op(*arguments)
        return results if out is None else self.copy_out(as_tuple(results), as_tuple(out))

    def copy_out(self, results: Arguments, out: Arguments) -> Any:
        about = f"{self.name}(): argument 'out'"
        if len(out) != len(results):
            raise ValueError(f"{about}: expected a tuple of {len(results)} arrays, got {len(out)}")
        if len(out) > 1:
            raise BufferError(
                f"{about}: several arrays are refused where PyTorch traces or intercepts the call, "
                "since a graph could later be given ones that overlap; leave it out, and use the "
                "results or copy_() them"
            )
        [result] = results
        [place] = out
        if not isinstance(place, torch.Tensor):
            raise TypeError(f"{about}: expected a torch.Tensor, got {type(place).__name__}")
        if torch.is_grad_enabled() and (result.requires_grad or place.requires_grad):
            raise RuntimeError(f"{about}: autograd cannot follow it; use the result instead")
        if place.device != result.device:
            raise TypeError(
                f"{about}: expected a tensor on {result.device}, got one on {place.device}"
            )
        if place.dtype != result.dtype:
            raise TypeError(f"{about}: expected {result.dtype}, got {place.dtype}")
        if place.shape != result.shape:
            raise ValueError(
                f"{about}: expected shape {list(result.shape)}, got {list(place.shape)}"
            )
        if may_overlap_itself(place):
            raise BufferError(f"{about}: the array may overlap itself; pass a contiguous one")
        place.copy_(result)
        return place

    # The forward operator's kernels.

    def outlines(self, shapes: list[Any], arguments: Arguments) -> list[tuple[Any, str]]:
        tensors = tensors_in(self.definition.forward, arguments)
        inputs = [
            None if it is None else (shape, it.dtype)
            for it, shape in zip(tensors, shapes, strict=True)
        ]
        return self.native.results(Arithmetic, inputs, arguments, "int64")  # type: ignore[no-any-return]

    def fake(self, arguments: Arguments) -> Any:
        forward = self.definition.forward
        tensors = tensors_in(forward, arguments)
        devices = [
            (name, it.device)
            for (name, _), it in zip(self.inputs, tensors, strict=True)
            if it is not None
        ]
        served = ("cpu", "meta", "cuda") if self.definition.has_cuda_body else ("cpu", "meta")
        for name, device in devices:
            if device.type not in served or device != devices[0][1]:
                expected = "cpu" if name == devices[0][0] else devices[0][1]
                raise TypeError(
                    f"{self.name}(): argument '{name}': expected a tensor on {expected}, got one "
                    f"on {device}; move it there first"
                )
        outlines = self.outlines([None if it is None else it.shape for it in tensors], arguments)
        results = [
            allocate(forward, tensors, shape, getattr(torch, dtype)) for shape, dtype in outlines
        ]
        return as_returned(results)

    def kernel(self, arguments: Arguments) -> Any:
        arguments = detached(arguments)
        tensors = tensors_in(self.definition.forward, arguments)
        if all(it is None or (it.layout != torch.strided or it.is_contiguous()) for it in tensors):
            return self.native.run(arguments)
        # A compiled graph counts on the very strides that the fake kernel gave.
        return self.native.run(arguments, self.fake(arguments))

    def batched(self, info: Any, dims: Arguments, *arguments: Any) -> tuple[Any, Any]:
        arguments, forward = self.completed(arguments), self.definition.forward
        dims += (None,) * (len(arguments) - len(dims))
        # The dispatcher comes here before it comes to autocast.
        if torch._C._is_any_autocast_enabled():
            arguments = self.widened(arguments)
        # Checked without the mapped axis, which must not be taken for part of a core.
        pairs = zip(tensors_in(forward, arguments), tensors_in(forward, dims), strict=True)
        self.outlines([None if it is None else unmapped(it, dim) for it, dim in pairs], arguments)
        results = self.op(*mapped_first(forward, dims, arguments)[0])
        return results, (0,) * len(results) if isinstance(results, tuple) else 0

    def autocast(self, key: str, *arguments: Any) -> Any:
        cast = self.widened(self.completed(arguments))
        with torch._C._ExcludeDispatchKeyGuard(
            torch.DispatchKeySet(getattr(torch.DispatchKey, key))
        ):
            return self.op(*cast)

    def widened(self, arguments: Arguments) -> Arguments:
        """Autocast mixes widths, so 16-bit floats are widened to what the operator takes."""
        cast, definition = list(arguments), self.definition
        inputs = [it for it in definition.forward.inputs if cast[it.position] is not None]
        generic = {
            str(cast[it.position].dtype).removeprefix("torch.") for it in inputs if not it.dtype
        }
        is_served = len(generic) == 1 and generic <= set(definition.dtypes)
        for tensor in inputs:
            needs_float32 = tensor.dtype == "float32" if tensor.dtype else not is_served
            if needs_float32 and cast[tensor.position].dtype in (torch.float16, torch.bfloat16):
                cast[tensor.position] = cast[tensor.position].float()
        return tuple(cast)

    # The backward operator's kernels.

    def split(self, arguments: Arguments) -> tuple[Function, Arguments, list[tuple[Any, Any]]]:
        """The backward function, its own arguments, and each gradient's shape and dtype."""
        backward = self.definition.backward
        assert backward is not None
        own, rest = arguments[: len(backward.arguments)], arguments[len(backward.arguments) :]
        return backward, own, list(zip(rest[::2], rest[1::2], strict=True))

    def backward_fake(self, *arguments: Any) -> Any:
        backward, own, outlines = self.split(arguments)
        inputs = tensors_in(backward, own)
        gradients = [allocate(backward, inputs, shape if it else [0], it) for shape, it in outlines]
        return as_returned(gradients)

    def backward_kernel(self, *arguments: Any) -> Any:
        arguments = detached(arguments)
        (_, own, outlines), gradients = self.split(arguments), self.backward_fake(*arguments)
        pairs = zip(as_tuple(gradients), outlines, strict=True)
        self.native.run_backward(
            own, [it if dtype else tuple(shape) for it, (shape, dtype) in pairs]
        )
        return gradients

    def backward_batched(self, info: Any, dims: Arguments, *arguments: Any) -> tuple[Any, Any]:
        backward, own, outlines = self.split(arguments)
        moved, rank = mapped_first(backward, dims, own)
        for tensor, (shape, dtype) in zip(backward.outputs, outlines, strict=True):
            padding = [1] * (rank + tensor.core_rank - len(shape))
            moved += [[info.batch_size, *padding, *shape], dtype]
        pairs = zip(as_tuple(self.backward_op(*moved)), outlines, strict=True)
        gradients = [
            it.reshape(info.batch_size, *shape) if dtype else it for it, (shape, dtype) in pairs
        ]
        return as_returned(gradients), as_returned([0 if dtype else None for _, dtype in outlines])


def unmapped(tensor: Any, dim: int | None) -> list[Any]:
    return [length for axis, length in enumerate(tensor.shape) if axis != dim]


def mapped_first(
    function: Function, dims: Arguments, arguments: Arguments
) -> tuple[list[Any], int]:
    """The arguments with the mapped axis in front of all leading axes, and how many those are."""
    moved = list(arguments)
    ranks = {
        it.position: len(unmapped(moved[it.position], dims[it.position])) - it.core_rank
        for it in function.inputs
        if moved[it.position] is not None
    }
    rank = max(ranks.values())
    for at, own in ranks.items():
        if dims[at] is not None:
            moved[at] = moved[at].movedim(dims[at], 0)[(slice(None),) + (None,) * (rank - own)]
    return moved, rank


def autograd_kernel(op: Any, apply: Any, *arguments: Any) -> Any:
    """`torch.library.register_autograd` of PyTorch 2.16 fails under `torch.func.grad`."""
    is_reverse, is_forward = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()

    def compute(arguments: Arguments) -> Any:
        # `apply` turns both modes off, and an outer transform would then miss the call.
        with (
            torch.set_grad_enabled(is_reverse),
            forward_ad._set_fwd_grad_enabled(is_forward),
            torch._C._AutoDispatchBelowAutograd(),
        ):
            return op(*arguments)

    if apply is None or not (is_reverse or forward_ad._current_level >= 0):
        return compute(arguments)
    with enable_single_level_autograd_function():
        return apply(compute, *arguments)


def autograd_function(definition: Definition, forward: Any, backward: Any) -> Any:
    """The `apply` of a new function of autograd."""

    def jvp(*_: Any) -> None:
        raise definition.refusal("forward-mode")

    methods = {"forward": forward, "backward": backward, "jvp": jvp}
    methods["_compiled_autograd_key"] = torch.autograd.Function._compiled_autograd_key
    members = {name: staticmethod(method) for name, method in methods.items()}
    function: Any = type(definition.name, (_SingleLevelFunction,), members)
    return function.apply


def no_derivative(definition: Definition) -> Any:
    def forward(_: Any, compute: Compute, *arguments: Any) -> Any:
        return compute(arguments)

    def backward(*_: Any) -> None:
        raise definition.refusal("second")

    return autograd_function(definition, forward, backward)


def first_derivative(adapter: Adapter) -> Any:
    definition = adapter.definition
    own, other = definition.forward, definition.backward
    count, reads, has_several = len(own.arguments), len(own.inputs), len(own.outputs) > 1
    # Where each of the operator's tensors is, in its arguments followed by its results.
    places = [it.position for it in own.inputs] + [count + it.position for it in own.outputs]
    listed = other.inputs + other.outputs if other else []
    saved = [places[it.origin] for it in listed if not it.is_gradient]
    outlined = [
        places[it.origin] for it in listed if it.is_gradient and (it.origin < reads or has_several)
    ]
    scalars = [own.scalars[it.origin].position for it in other.scalars] if other else []

    def forward(ctx: Any, compute: Compute, *arguments: Any) -> Any:
        results = compute(arguments)
        if len(arguments) < count:
            arguments = adapter.completed(arguments)
        values = arguments + (results if has_several else (results,))
        if saved:
            ctx.save_for_backward(*[values[at] for at in saved])
        if has_several:
            ctx.set_materialize_grads(False)
        ctx.kept = kept = {}
        for at in scalars:
            # A NumPy array of one number could change before the backward pass.
            value = values[at]
            kept[at] = value if isinstance(value, NUMBERS) else adapter.kinds[at](value)
        for at in outlined:
            value = values[at]
            kept[at] = ((), None) if value is None else (value.shape, value.dtype)
        return results

    def backward(ctx: Any, *given: Any) -> Arguments:
        needs = ctx.needs_input_grad[1:]
        gradients: list[Any] = [None] * len(needs)
        example = next((gradient for gradient in given if gradient is not None), None)
        if example is None:
            return None, *gradients
        wanted = [it.position < len(needs) and needs[it.position] for it in own.inputs]
        definition.check_gradients(wanted, [it is not None for it in given], "detach()")
        assert other is not None
        known = ctx.kept | dict(zip(saved, ctx.saved_tensors, strict=True))
        arguments: list[Any] = [None] * len(other.arguments)
        for scalar, at in zip(other.scalars, scalars, strict=True):
            arguments[scalar.position] = known[at]
        for tensor in other.inputs:
            at = places[tensor.origin]
            value = given[at - count] if tensor.is_gradient else known[at]
            if value is None and tensor.is_gradient:
                shape, dtype = ctx.kept[at]
                value = torch.zeros((), dtype=dtype, device=example.device).expand(shape)
            arguments[tensor.position] = value
        is_direct = adapter.native.is_backward_direct(tuple(arguments))
        for tensor in other.outputs:
            shape, dtype = ctx.kept[places[tensor.origin]]
            arguments += [shape, dtype if wanted[tensor.origin] else None]
        computed = (adapter.backward_kernel if is_direct else adapter.backward_op)(*arguments)
        for tensor, gradient in zip(other.outputs, as_tuple(computed), strict=True):
            if wanted[tensor.origin]:
                gradients[places[tensor.origin]] = gradient
        return None, *gradients

    return autograd_function(definition, forward, backward)
