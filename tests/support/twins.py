"""Runs each call of an operator on the GPU too, and compares that with the CPU's results.

PyTorch's own kernels do not run on the double, so whole computations cannot either. Instead a
computation runs on the CPU, and every call that reaches one of dlferry's custom operators is
repeated on copies of its arguments that have the same strides and alignment.
"""

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

# Sums have another order on a GPU. These allow for that, and for one rounding of the result.
TOLERANCES = {
    torch.float64: 1e-11,
    torch.float32: 2e-5,
    torch.float16: 2e-3,
    torch.bfloat16: 1.6e-2,
}


def whole(x):
    """All the memory that a tensor lies in."""
    return x.as_strided([x.untyped_storage().nbytes() // x.element_size()], [1], 0)


def to_gpu(x):
    """A copy with the same strides and offset. Only plain copies work on the double."""
    if not isinstance(x, torch.Tensor):
        return x
    return whole(x.detach()).cuda().as_strided(x.shape, x.stride(), x.storage_offset())


def to_cpu(x):
    return whole(x.detach()).cpu().as_strided(x.shape, x.stride(), x.storage_offset())


def assert_agree(got, expected, exactly=False):
    """`got` is on the GPU. An error counts against the largest value, since a sum can cancel."""
    assert got.is_cuda and (got.dtype, got.shape) == (expected.dtype, expected.shape)
    got, expected = to_cpu(got), expected.detach()
    if not got.is_floating_point():
        assert torch.equal(got, expected)
        return
    tolerance = TOLERANCES[got.dtype]
    got, expected = got.double().numpy(), expected.double().numpy()
    if exactly:
        np.testing.assert_array_equal(got, expected)
        assert (np.signbit(got) == np.signbit(expected))[~np.isnan(got)].all()
    else:
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * max(scale, 1e-3))


def as_tuple(results):
    return tuple(results) if isinstance(results, (tuple, list)) else (results,)


class Twins(TorchDispatchMode):
    """`seen` lists the operators that have been compared. `refused` has those that raised."""

    def __init__(self, exactly=False, may_refuse=False):
        super().__init__()
        self.exactly, self.may_refuse = exactly, may_refuse
        self.seen, self.refused = set(), {}

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        results = op(*arguments, **(keywords or {}))
        if op.namespace.startswith("dlferry"):
            name = op.name().partition("::")[2]
            try:
                twins = op(*map(to_gpu, arguments))
            except BufferError as error:
                if not self.may_refuse:
                    raise
                self.refused[name] = str(error)
                return results
            for twin, result in zip(as_tuple(twins), as_tuple(results), strict=True):
                assert_agree(twin, result, self.exactly)
            self.seen.add(name)
        return results


def randoms(*shape, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed + 31 * sum(shape) + len(shape))
    return torch.randn(shape, generator=generator, dtype=torch.float64).to(dtype)


def differentiate(function, *inputs, wanted=None, orders=1):
    """Calls a function and takes its gradient. With two orders, it takes every derivative."""
    wanted = (
        [at for at, it in enumerate(inputs) if it.is_floating_point()] if wanted is None else wanted
    )

    def of_wanted(*own):
        given = dict(zip(wanted, own, strict=True))
        results = as_tuple(function(*[given.get(at, it) for at, it in enumerate(inputs)]))
        return tuple(it for it in results if it.is_floating_point())

    def like(tensors, seed):
        return tuple(
            randoms(*it.shape, dtype=it.dtype, seed=seed + at) for at, it in enumerate(tensors)
        )

    own = tuple(inputs[at].detach().requires_grad_() for at in wanted)
    results = of_wanted(*own)
    cotangents = tuple(it.requires_grad_() for it in like(results, 10))
    gradients = torch.autograd.grad(results, own, cotangents, create_graph=orders > 1)
    if orders > 1:
        torch.autograd.grad(gradients, own + cotangents, like(gradients, 20), allow_unused=True)
        own = tuple(it.detach().clone() for it in own)

        def tangents(*own):
            return torch.func.jvp(of_wanted, own, like(own, 30))[1]

        def gradient(*own):
            return torch.func.vjp(of_wanted, *own)[1](like(results, 40))

        torch.func.jvp(tangents, own, like(own, 50))
        torch.func.jvp(gradient, own, like(own, 60))
