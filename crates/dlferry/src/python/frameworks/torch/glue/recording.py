"""Makes autograd functions that work at every level of `torch.func`, in both modes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

from .tensors import Arguments

# The private parts of PyTorch that `private.rs` lists for the glue, by the names that it gives
# them. The loader fills this in. It stays empty unless all of them can be used.
PRIVATE: dict[str, Any] = {}

Compute = Callable[[Arguments], Any]


# PyTorch has one level of forward mode, which nested transforms share.
LEVEL = 0


class ForwardMode:
    """A graph of Dynamo's opens forward mode without telling `forward_ad`, which then finds no
    tangent unless it is given the level. That makes a view, which is slow. So it is done only
    under a transform, or once a tangent has been seen, as when Dynamo traces such a graph."""

    has_been_seen = False


def is_wrapped(tensor: Any) -> bool:
    """Whether a tensor belongs to a transform of `torch.func`."""
    return torch.func.debug_unwrap(tensor, recurse=False) is not tensor


def has_tangent(tensor: Any) -> bool:
    may_be_in_graph = ForwardMode.has_been_seen or is_wrapped(tensor)
    has_views = may_be_in_graph and tensor.layout == torch.strided and not tensor.is_inference()
    return forward_ad.unpack_dual(tensor, level=LEVEL if has_views else None).tangent is not None


def is_followed(tensor: Any) -> bool:
    """Whether autograd follows a tensor, in reverse or in forward mode."""
    if tensor.requires_grad and torch.is_grad_enabled():
        return True
    if PRIVATE or not is_wrapped(tensor):
        return has_tangent(tensor)
    # Outside the dispatcher, the wrapper of one transform can hide that of another.
    return is_followed(torch.func.debug_unwrap(tensor, recurse=False))


def is_in_forward_mode() -> bool:
    # Outside forward mode, a tensor is its own primal.
    probe = torch.empty(0, device="cpu")
    return forward_ad.unpack_dual(probe).primal is not probe


def autograd_function(name: str, save: Any, backward: Any, jvp: Any, batched: Any) -> Any:
    """The `apply` of a new autograd function. It takes a function that computes the results, and
    then that function's arguments. `save` is given the context, the arguments and the results.
    `jvp` is given the context, the tensors saved for it, and each argument's tangent."""

    def forward(ctx: Any, compute: Compute, *arguments: Any) -> Any:
        results = compute(arguments)
        save(ctx, arguments, results)
        return results

    def followed_jvp(ctx: Any, _: None, *tangents: Any) -> Any:
        ForwardMode.has_been_seen = True
        # PyTorch turns forward mode off here, so an outer `jvp` would take the tangents for
        # constants. Leaving inference mode is the public way to turn it on. This level's own
        # tangents must then be taken off the saved tensors, as PyTorch's own rules do.
        is_reverse = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(is_reverse):
            return jvp(ctx, tuple(map(primal_of, ctx.saved_tensors)), tangents)

    methods = {"backward": backward, "jvp": followed_jvp} if jvp else {"backward": backward}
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
    function: Any = type(name, (base,), members)
    return function.apply


def primal_of(tensor: Any) -> Any:
    if tensor is None or not tensor.is_floating_point():
        return tensor
    return forward_ad.unpack_dual(tensor, level=LEVEL).primal
