"""Operators in PyTorch: autograd, and custom operators for all that goes through the dispatcher."""

from __future__ import annotations

import functools
import hashlib
import itertools
import re
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd import forward_ad

if TYPE_CHECKING:
    from definition import Definition, Function

# The private parts of PyTorch that `private.rs` lists for this file, by the names that it gives
# them. The loader fills this in. It stays empty unless all of them can be used.
PRIVATE: dict[str, Any] = {}

Arguments = tuple[Any, ...]
Compute = Callable[[Arguments], Any]

NUMBERS = (float, int, torch.SymFloat, torch.SymInt, torch.SymBool)
KINDS = {"float": float, "int": int, "bool": bool}
# What each kind of scalar takes as it is. The dispatcher converts more than an eager call does.
TAKEN = {"float": NUMBERS, "int": (int, torch.SymInt, torch.SymBool), "bool": (bool, torch.SymBool)}
AUTOCAST_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}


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


class CacheTag:
    """Makes this extension's operators part of the key of the compiler's caches on disk.

    The key holds only an operator's name, but a cached graph also holds its results' shapes and
    dtypes and its backward pass. A rebuild can change all of those.
    """

    digest = hashlib.sha256()
    text = ""

    def include(self, contract: str) -> None:
        config = torch.compiler.config
        config.cache_key_tag = config.cache_key_tag.replace(self.text, "")
        self.digest.update(contract.encode())
        self.text = f"-{self.digest.hexdigest()[:16]}"
        self.apply()

    def apply(self) -> None:
        """Adds the tag to PyTorch's setting. Each trace calls this too, since a program can replace
        the setting, and newer releases keep a setting for each thread."""
        if self.text not in torch.compiler.config.cache_key_tag:
            torch.compiler.config.cache_key_tag += self.text


CACHE_TAG = CacheTag()


def as_tuple(results: Any) -> Arguments:
    return tuple(results) if isinstance(results, (tuple, list)) else (results,)


def as_returned(results: Sequence[Any]) -> Any:
    return tuple(results) if len(results) > 1 else results[0]


def detached(arguments: Arguments) -> Arguments:
    return tuple(it.detach() if isinstance(it, torch.Tensor) else it for it in arguments)


def tensors_in(function: Function, arguments: Sequence[Any]) -> dict[Any, Any]:
    """The inputs that are present, by their parameters."""
    return {
        it: arguments[it.position] for it in function.inputs if arguments[it.position] is not None
    }


def schema_of(function: Function) -> list[str]:
    kinds = {it.position: "Tensor?" if it.is_optional else "Tensor" for it in function.inputs}
    kinds |= {it.position: "SymInt" if it.kind == "int" else it.kind for it in function.scalars}
    return [f"{kinds[argument.position]} {argument.name}" for argument in function.arguments]


def allocate(function: Function, arguments: Arguments, shape: Sequence[Any], dtype: Any) -> Any:
    """A result, which is row-major. On the CPU, the result of an elementwise function is laid out
    as the first input of its shape is."""
    inputs = list(tensors_in(function, arguments).values())
    has_cores = any(tensor.core_rank for tensor in function.inputs + function.outputs)
    if not has_cores and not inputs[0].is_cuda:
        for model in inputs:
            pairs = zip(model.shape, shape, strict=False)
            if model.dim() == len(shape) and all(Arithmetic.is_known(a == b) for a, b in pairs):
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


def is_followed(tensor: Any) -> bool:
    """Whether autograd follows a tensor, in reverse or in forward mode."""
    if tensor.requires_grad and torch.is_grad_enabled():
        return True
    # Outside the dispatcher, the wrapper of one transform can hide that of another.
    inner = tensor if PRIVATE else torch.func.debug_unwrap(tensor, recurse=False)
    has_tangent = forward_ad.unpack_dual(tensor).tangent is not None
    return has_tangent or (inner is not tensor and is_followed(inner))


def is_untraced(arguments: Arguments) -> bool:
    """Whether, as far as PyTorch's public names can tell, nothing records a call."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    jit: Any = torch.jit
    return not (jit.is_tracing() or get_proxy_mode()) and all(
        type(it) in (torch.Tensor, torch.nn.Parameter) and torch.func.debug_unwrap(it) is it
        for it in arguments
        if isinstance(it, torch.Tensor)
    )


class CustomOperator:
    """A forward or a backward function, as PyTorch's dispatcher knows it."""

    def __init__(
        self,
        library: Any,
        name: str,
        parameters: list[str],
        function: Function,
        apply: Any,
        *kernels: Any,
    ) -> None:
        """`apply` records a call for autograd, or is None if the results are constants. `kernels`
        are the real one, the one for fake tensors, and the rule for `vmap`."""
        kernel, fake, batched = kernels
        self.apply = apply
        namespace = getattr(torch.ops, library.ns)
        # Another copy of this extension may have taken the name.
        others = (f"{name}_{count}" for count in itertools.count(2))
        chosen = next(it for it in itertools.chain([name], others) if not hasattr(namespace, it))
        returns = ", ".join(["Tensor"] * len(function.outputs))
        schema = f"{chosen}({', '.join(parameters)}) -> ({returns})"
        library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
        self.op = getattr(namespace, chosen).default

        def tagged_fake(*arguments: Any) -> Any:
            CACHE_TAG.apply()
            return fake(*arguments)

        library.impl(self.op, kernel, "CompositeExplicitAutograd")
        # `torch.library.register_autograd` would fail under `torch.func.grad`, and drop tangents.
        library.impl(self.op, self.autograd_kernel, "Autograd", with_keyset=True)
        torch.library.register_fake(self.op, tagged_fake, lib=library)
        torch.library.register_vmap(self.op, batched, lib=library)

    def call(self, arguments: Arguments) -> Any:
        # `torch.func` can follow a public autograd function only from outside the dispatcher.
        if PRIVATE or torch.compiler.is_dynamo_compiling():
            return self.op(*arguments)
        return self.differentiated(lambda it: self.op(*it), arguments)

    def autograd_kernel(self, keys: Any, *arguments: Any) -> Any:
        if not PRIVATE:
            below = keys.remove(keys.highestPriorityTypeId())
            return self.differentiated(lambda it: self.op.redispatch(below, *it), arguments)
        is_reverse = torch.is_grad_enabled()
        is_forward = PRIVATE["is_forward_mode"]()

        def compute(arguments: Arguments) -> Any:
            # `apply` turns both modes off, and an outer transform would then miss the call.
            with (
                torch.set_grad_enabled(is_reverse),
                PRIVATE["forward_mode"](is_forward),
                PRIVATE["below_autograd"](),
            ):
                return self.op(*arguments)

        with PRIVATE["allow_function"]():
            return self.differentiated(compute, arguments)

    def differentiated(self, compute: Compute, arguments: Arguments) -> Any:
        """Computes the results, and records the call if autograd follows any of its tensors."""
        if self.apply and any(is_followed(it) for it in arguments if isinstance(it, torch.Tensor)):
            return self.apply(compute, *arguments)
        return compute(arguments)


class Adapter:
    def __init__(self, definition: Definition) -> None:
        forward = definition.forward
        backward = definition.backward
        self.definition = definition
        self.native = definition.native
        self.name = definition.name
        self.positions = tuple(it.position for it in forward.inputs)
        self.scalars = tuple((it.name, it.position, TAKEN[it.kind]) for it in forward.scalars)
        self.lossy_dtypes = [getattr(torch, name) for name in definition.lossy_dtypes]
        self.apply = first_derivative(self) if definition.is_differentiable else None
        if self.lossy_dtypes:
            self.apply = functools.partial(self.apply_unrounded, self.apply)
        CACHE_TAG.include(definition.contract())
        library = self.library = torch.library.Library(
            re.sub(r"\W", "_", definition.home), "FRAGMENT"
        )

        schema = schema_of(forward)
        for at, default in enumerate(definition.defaults, len(schema) - len(definition.defaults)):
            # A schema's parser takes no float that is infinite, NaN or subnormal.
            if not default or sys.float_info.min <= abs(default) <= sys.float_info.max:
                schema[at] += f"={default!r}"
            else:
                schema = [parameter.partition("=")[0] for parameter in schema]
        self.forward = CustomOperator(
            library, self.name, schema, forward, self.apply, self.kernel, self.fake, self.batched
        )
        for device, key in AUTOCAST_KEYS.items():
            library.impl(self.forward.op, functools.partial(self.autocast, device), key)

        if backward is not None:
            # A gradient that is not wanted has no dtype, and comes back empty.
            outlines = [
                f"SymInt[] {it.name}_shape, ScalarType? {it.name}_dtype" for it in backward.outputs
            ]
            self.backward = CustomOperator(
                library,
                f"{self.name}_backward",
                schema_of(backward) + outlines,
                backward,
                no_derivative(self),
                self.backward_kernel,
                self.backward_fake,
                self.backward_batched,
            )

    def completed(self, arguments: Arguments) -> Arguments:
        """Adds the last arguments, which the dispatcher leaves out if they have their defaults."""
        missing = len(self.definition.forward.arguments) - len(arguments)
        return arguments + self.definition.defaults[-missing:] if missing else arguments

    # The ways in.

    def prepare(self, arguments: Arguments, out: Any) -> Any:
        """A call whose inputs are not all tensors of dtypes that the function takes."""
        return self.native.call_prepared(self.widened_if_autocast(arguments), out)

    def record(self, arguments: Arguments, _: None) -> Any:
        """A call on plain tensors that autograd follows."""
        if self.apply is None:
            return self.native.run(detached(arguments))
        return self.apply(self.native.run, *arguments)

    def apply_unrounded(self, apply: Any, compute: Compute, *arguments: Any) -> Any:
        """Records a call on 16-bit floats as a call on float32, so that autograd saves its results
        before they are rounded. The function sees float32 either way, so the values are the same.
        """
        forward = self.definition.forward
        values = list(self.completed(arguments))
        generic = [it.position for it in tensors_in(forward, values) if it.dtype is None]
        model = values[generic[0]]
        if (
            model.dtype not in self.lossy_dtypes
            # A CUDA body widens nothing, and may not take float32.
            or model.is_cuda
            or any(values[at].dtype != model.dtype for at in generic)
        ):
            return apply(compute, *arguments)
        for at in generic:
            values[at] = values[at].float()
        pairs = zip(forward.outputs, as_tuple(apply(compute, *values)), strict=True)
        return as_returned([wide if it.dtype else wide.to(model.dtype) for it, wide in pairs])

    def trace(self, arguments: Arguments, out: Any) -> Any:
        """A call under Dynamo, which takes NumPy arrays too."""
        if not any(isinstance(arguments[at], torch.Tensor) for at in self.positions):
            return self.native.call(arguments, out)
        numbers = list(arguments)
        for _, at, _ in self.scalars:
            # Dynamo would make a tensor of a NumPy scalar.
            if not isinstance(numbers[at], (*NUMBERS, torch.Tensor)) and hasattr(
                numbers[at], "item"
            ):
                numbers[at] = numbers[at].item()
        return self.dispatch(tuple(numbers), out)

    def dispatch(self, arguments: Arguments, out: Any) -> Any:
        """A call that goes through the dispatcher."""
        for index, (name, position, taken) in enumerate(self.scalars):
            if isinstance(arguments[position], torch.Tensor):
                raise TypeError(
                    f"{self.name}(): argument '{name}': expected a number, got torch.Tensor, whose "
                    "gradient would be lost; pass its item()"
                )
            if not isinstance(arguments[position], taken):
                # Only a check. PyTorch would take the real part of a complex NumPy scalar.
                self.native.scalar_bits(index, arguments[position])
        if not PRIVATE and not torch.compiler.is_compiling():
            arguments = self.widened_if_autocast(arguments)
            # Only a direct call can check that several arrays do not overlap.
            if len(as_tuple(out)) > 1 and is_untraced(arguments):
                return self.native.run(arguments, out)
        results = self.forward.call(arguments)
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

    def outlines(self, arguments: Arguments, dims: Arguments) -> Any:
        """Checks a call, and gives each result's shape and dtype. `dims` has the axis to leave out
        of each argument, or None."""
        inputs = {
            it.position: (unmapped(tensor, dims[it.position]), tensor.dtype)
            for it, tensor in tensors_in(self.definition.forward, arguments).items()
        }
        return self.native.results(
            Arithmetic, [*map(inputs.get, self.positions)], arguments, "int64"
        )

    def fake(self, *arguments: Any) -> Any:
        forward = self.definition.forward
        arguments = self.completed(arguments)
        served = ("cpu", "meta", "cuda") if self.definition.has_cuda_body else ("cpu", "meta")
        first = None
        for parameter, tensor in tensors_in(forward, arguments).items():
            if tensor.device.type not in served or tensor.device != (first or tensor.device):
                raise TypeError(
                    f"{self.name}(): argument '{parameter.name}': expected a tensor on "
                    f"{first or 'cpu'}, got one on {tensor.device}; move it there first"
                )
            first = tensor.device
        outlines = self.outlines(arguments, (None,) * len(arguments))
        return as_returned(
            [
                allocate(forward, arguments, shape, getattr(torch, dtype))
                for shape, dtype in outlines
            ]
        )

    def kernel(self, *arguments: Any) -> Any:
        arguments = detached(self.completed(arguments))
        tensors = tensors_in(self.definition.forward, arguments).values()
        if all(it.layout != torch.strided or it.is_contiguous() for it in tensors):
            return self.native.run(arguments)
        # A compiled graph counts on the very strides that the fake kernel gave.
        return self.native.run(arguments, self.fake(*arguments))

    def batched(self, _: Any, dims: Arguments, *arguments: Any) -> tuple[Any, Any]:
        arguments = self.completed(arguments)
        dims += (None,) * (len(arguments) - len(dims))
        # The dispatcher comes here before it comes to autocast.
        arguments = self.widened_if_autocast(arguments)
        # The call is checked without the mapped axis, which must not be taken for part of a core.
        self.outlines(arguments, dims)
        results = self.forward.call(mapped_first(self.definition.forward, dims, arguments)[0])
        return results, (0,) * len(results) if isinstance(results, tuple) else 0

    def autocast(self, device: str, *arguments: Any) -> Any:
        cast = self.widened_if_autocast(self.completed(arguments))
        torch.set_autocast_enabled(device, False)
        try:
            return self.forward.op(*cast)
        finally:
            torch.set_autocast_enabled(device, True)

    def widened_if_autocast(self, arguments: Arguments) -> Arguments:
        """Autocast mixes widths, so 16-bit floats are widened to what the operator takes."""
        if not any(map(torch.is_autocast_enabled, AUTOCAST_KEYS)):
            return arguments
        cast = list(arguments)
        inputs = tensors_in(self.definition.forward, arguments).items()
        generic = {
            str(tensor.dtype).removeprefix("torch.") for it, tensor in inputs if not it.dtype
        }
        is_served = len(generic) == 1 and generic <= set(self.definition.dtypes)
        for parameter, tensor in inputs:
            needs_float32 = parameter.dtype == "float32" if parameter.dtype else not is_served
            if needs_float32 and tensor.dtype in (torch.float16, torch.bfloat16):
                cast[parameter.position] = tensor.float()
        return tuple(cast)

    # The backward operator's kernels.

    def split(self, arguments: Arguments) -> tuple[Function, Arguments, list[tuple[Any, Any]]]:
        """The backward function, its own arguments, and each gradient's shape and dtype."""
        backward = self.definition.backward
        assert backward is not None
        count = len(backward.arguments)
        outlines = zip(arguments[count::2], arguments[count + 1 :: 2], strict=True)
        return backward, arguments[:count], list(outlines)

    def backward_fake(self, *arguments: Any) -> Any:
        backward, own, outlines = self.split(arguments)
        return as_returned(
            [allocate(backward, own, shape if it else [0], it) for shape, it in outlines]
        )

    def backward_kernel(self, *arguments: Any) -> Any:
        arguments = detached(arguments)
        _, own, outlines = self.split(arguments)
        gradients = self.backward_fake(*arguments)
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
            moved += ([info.batch_size, *padding, *shape], dtype)
        pairs = zip(as_tuple(self.backward.call(moved)), outlines, strict=True)
        gradients = [
            it.reshape(info.batch_size, *shape) if dtype else it for it, (shape, dtype) in pairs
        ]
        return as_returned(gradients), as_returned([0 if dtype else None for _, dtype in outlines])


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


def autograd_function(definition: Definition, save: Any, backward: Any, batched: Any) -> Any:
    """The `apply` of a new autograd function. It takes a function that computes the results, and
    then that function's arguments. `save` is given the context, the arguments and the results."""

    def forward(ctx: Any, compute: Compute, *arguments: Any) -> Any:
        results = compute(arguments)
        save(ctx, arguments, results)
        return results

    def jvp(*_: Any) -> None:
        raise definition.refusal("forward-mode")

    methods = {"backward": backward, "jvp": jvp}
    if PRIVATE:
        methods |= {"forward": forward, PRIVATE["graph_key"].__name__: PRIVATE["graph_key"]}
    else:
        methods |= {
            "forward": lambda compute, *arguments: compute(arguments),
            "setup_context": lambda ctx, inputs, results: save(ctx, inputs[1:], results),
            "vmap": lambda info, dims, _, *arguments: batched(info, dims[1:], *arguments),
        }
    base = PRIVATE.get("Function", torch.autograd.Function)
    members = {name: staticmethod(method) for name, method in methods.items()}
    function: Any = type(definition.name, (base,), members)
    return function.apply


def no_derivative(adapter: Adapter) -> Any:
    def backward(*_: Any) -> None:
        raise adapter.definition.refusal("second")

    return autograd_function(
        adapter.definition, lambda *_: None, backward, adapter.backward_batched
    )


def first_derivative(adapter: Adapter) -> Any:
    definition = adapter.definition
    own = definition.forward
    other = definition.backward
    count = len(own.arguments)
    has_several = len(own.outputs) > 1
    # Where each of the operator's tensors is, in its arguments followed by its results.
    places = [it.position for it in own.inputs] + [count + it.position for it in own.outputs]
    listed = other.inputs + other.outputs if other else []
    saved = [places[it.origin] for it in listed if not it.is_gradient]
    gradients_at = [places[it.origin] for it in listed if it.is_gradient]
    outlined = [at for at in gradients_at if at < count or has_several]
    scalars = [(own.scalars[it.origin].position, it) for it in other.scalars] if other else []

    def save(ctx: Any, arguments: Arguments, results: Any) -> None:
        if len(arguments) < count:
            arguments = adapter.completed(arguments)
        values = arguments + (results if has_several else (results,))
        if saved:
            ctx.save_for_backward(*[values[at] for at in saved])
        if has_several:
            ctx.set_materialize_grads(False)
        ctx.kept = kept = {}
        for at, scalar in scalars:
            # A NumPy array of one number could change before the backward pass.
            value = values[at]
            kept[at] = value if isinstance(value, NUMBERS) else KINDS[scalar.kind](value)
        for at in outlined:
            value = values[at]
            kept[at] = ((), None) if value is None else (value.shape, value.dtype)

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
        for at, scalar in scalars:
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
        if is_direct:
            computed = adapter.backward_kernel(*arguments)
        else:
            computed = adapter.backward.call(tuple(arguments))
        for tensor, gradient in zip(other.outputs, as_tuple(computed), strict=True):
            if wanted[tensor.origin]:
                gradients[places[tensor.origin]] = gradient
        return None, *gradients

    return autograd_function(definition, save, backward, adapter.batched)
