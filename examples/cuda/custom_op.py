"""A Rust function as a PyTorch operator, with autograd and torch.compile, on the CPU or a GPU.

Run it after `make example cuda-example`.
"""

from typing import Any

import dlferry_cuda_example
import dlferry_example
import torch


@torch.library.custom_op("dlferry_example::axpy", mutates_args=(), device_types="cpu")
def axpy(a: float, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """`a * x + y`, for float32 tensors of one shape."""
    # Autograd is outside the operator, so detaching loses nothing.
    out = x.detach().clone(memory_format=torch.contiguous_format)
    dlferry_example.scale_(out, a)
    dlferry_example.add_into(out, y.detach())
    return out


@axpy.register_kernel("cuda")
def _axpy_cuda(a: float, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return dlferry_cuda_example.axpy(a, x.detach().contiguous(), y.detach().contiguous())


@axpy.register_fake
def _axpy_fake(a: float, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """The compiler traces with tensors that have no memory. The strides must be the real ones."""
    return x.new_empty(x.shape)


def _save(ctx: Any, inputs: tuple[float, torch.Tensor, torch.Tensor], output: torch.Tensor) -> None:
    ctx.a = inputs[0]


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[None, torch.Tensor, torch.Tensor]:
    # The compiler traces this too, so it reaches Rust only through operators.
    return None, axpy(ctx.a, grad, torch.zeros_like(grad)), grad


axpy.register_autograd(_backward, setup_context=_save)


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x = torch.arange(4.0, device=device, requires_grad=True)
    loss = torch.compile(lambda x: axpy(2.0, x, x).square().sum(), fullgraph=True)(x)
    loss.backward()
    print(f"on {device}: loss {loss.item()}, gradient {x.grad}")
