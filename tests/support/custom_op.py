"""Checks of the example's PyTorch operator, for any device and backend."""

import functools
import runpy
from pathlib import Path

import torch


@functools.cache
def operator():
    return runpy.run_path(str(Path(__file__).parents[2] / "examples/cuda/custom_op.py"))["axpy"]


def inputs(device):
    """Two leaves, one of them not contiguous."""
    x = torch.arange(6.0, device=device).reshape(2, 3).requires_grad_()
    return x, torch.arange(6.0, device=device).reshape(3, 2).T.requires_grad_()


def check_values_and_gradients(device, wrap):
    """`wrap` compiles a function, or leaves it as it is."""
    axpy = operator()
    results = []
    for loss in [
        wrap(lambda x, y: axpy(2.0, x + 1, y).square().sum()),
        lambda x, y: (2.0 * (x + 1) + y).square().sum(),
    ]:
        leaves = inputs(device)
        value = loss(*leaves)
        results.append((value, *torch.autograd.grad(value, leaves)))
    torch.testing.assert_close(*results, rtol=0, atol=0)
