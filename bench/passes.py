"""Forward and backward passes in PyTorch and JAX, as calls to time."""

from collections.abc import Callable
from typing import Any

import jax
import torch


def waiting(function: Callable[..., Any], *arguments: jax.Array) -> Callable[[], Any]:
    jitted = jax.jit(function)
    return lambda: jax.block_until_ready(jitted(*arguments))


def torch_training(function: Callable[..., Any], *tensors: torch.Tensor) -> Callable[[], Any]:
    """The last of `tensors` is the result's gradient. Returns the gradient of each float input."""
    inputs = [it.detach().requires_grad_(it.is_floating_point()) for it in tensors[:-1]]
    floats = [it for it in inputs if it.requires_grad]
    return lambda: torch.autograd.grad(function(*inputs), floats, tensors[-1])


def jax_training(function: Callable[..., Any], *arrays: jax.Array) -> tuple[jax.Array, Any]:
    """The last of `arrays` is the result's gradient. Returns the result and the gradients."""
    y, pull_back = jax.vjp(function, *arrays[:-1])
    return y, [it for it in pull_back(arrays[-1]) if it.dtype != jax.dtypes.float0]
