"""Operators in PyTorch: the ways in, for each call that Rust cannot simply run.

| Module | Job |
|---|---|
| `arguments` | take numbers, lists, mixed floats and scalars as PyTorch would |
| `autograd` | record a call, and give its gradients and its tangents |
| `dispatcher` | register a function as a custom operator, and call it |
| `higher_orders` | record a call of a derivative function, and differentiate that in turn |
| `kernels` | the real, fake and mapped kernels of the forward and the derivative operators |
| `recording` | make an autograd function that every transform can follow |
| `sharding` | DTensor's rules |
| `slots` | call a derivative function, with zeros for the tensors that are missing |
| `tensors` | lengths and layouts |
"""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

import torch

from .arguments import is_accepted, promoted, with_checked_scalars
from .dispatcher import CACHE_TAG
from .kernels import Forward
from .recording import PRIVATE
from .tensors import Arguments, as_tuple, detached, may_overlap_itself

if TYPE_CHECKING:
    from definition import Definition


def is_untraced(arguments: Arguments) -> bool:
    """Whether, as far as PyTorch's public names can tell, nothing records a call."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    jit: Any = torch.jit
    return not (jit.is_tracing() or get_proxy_mode()) and all(
        type(it) in (torch.Tensor, torch.nn.Parameter) and torch.func.debug_unwrap(it) is it
        for it in arguments
        if isinstance(it, torch.Tensor)
    )


class Adapter:
    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        self.name = definition.name
        self.inputs = definition.forward.inputs
        self.run = definition.native.run
        CACHE_TAG.include(definition.contract())
        library = torch.library.Library(re.sub(r"\W", "_", definition.home), "FRAGMENT")
        self.forward = Forward(definition, library)

    def prepare(self, arguments: Arguments, out: Any) -> Any:
        """A call whose inputs are not all tensors of dtypes that the function takes."""
        if any(isinstance(it, torch.fx.Proxy) for it in arguments):
            return self.dispatch(arguments, out)
        return self.definition.native.call_prepared(promoted(self.definition, arguments), out)

    def record(self, arguments: Arguments, _: None) -> Any:
        """A call on plain tensors and plain numbers that autograd follows in reverse mode."""
        apply = self.forward.apply_in_reverse
        return apply(self.run, *arguments) if apply else self.run(detached(arguments))

    def trace(self, arguments: Arguments, out: Any) -> Any:
        """A call under Dynamo, which takes NumPy arrays too."""
        if any([isinstance(arguments[it.position], torch.Tensor) for it in self.inputs]):
            return self.dispatch(arguments, out)
        return self.definition.native.call(arguments, out)

    def dispatch(self, arguments: Arguments, out: Any) -> Any:
        """A call that goes through the dispatcher."""
        for value in arguments:
            # `fx.symbolic_trace` knows no dtype, so its graph gets the call as the user made it.
            if isinstance(value, torch.fx.Proxy):
                keywords = {} if out is None else {"out": out}
                function = self.definition.function
                return value.tracer.create_proxy("call_function", function, arguments, keywords)
        for parameter in self.inputs:
            value = arguments[parameter.position]
            if isinstance(value, torch.Tensor) and value.is_nested:
                raise BufferError(
                    f"{self.name}(): argument '{parameter.name}': a nested tensor has no shape; "
                    "pass x.to_padded_tensor(value), or pass a jagged x.values() and give the "
                    "result to torch.nested.nested_tensor_from_jagged with x.offsets()"
                )
        arguments = with_checked_scalars(self.definition, arguments)
        if not is_accepted(self.definition, arguments):
            arguments = promoted(self.definition, arguments)
        # Only a direct call can check that several arrays do not overlap.
        may_be_direct = not PRIVATE and not torch.compiler.is_compiling()
        if may_be_direct and len(as_tuple(out)) > 1 and is_untraced(arguments):
            return self.run(arguments, out)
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
