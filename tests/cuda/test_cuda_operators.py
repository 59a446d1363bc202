"""What an operator does around its CUDA body, where tests/cuda/gpu needs a GPU or cannot look."""

import os

import dlferry
import dlferry_cuda_example as ex
import dlferry_probe_operators as probe
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support.fake_cuda import on_double

axpy = ex.operators.axpy


@on_double
def test_a_call_queues_one_kernel_and_nothing_else(gpu):
    a = gpu.stream("a")
    y, x = gpu.tensor([1, 2], a), gpu.tensor([0, 0], a, fill=3)
    gpu.trace()
    out = axpy(2, x, y)
    assert (gpu.trace(), gpu.live_events.value) == (["kernel on a"], 0)
    assert out.tolist() == [7, 8]


@on_double
def test_cupy_gets_its_own_stream_and_allocator(gpu):
    cupy = gpu.install_cupy()
    cupy.use("cupy")
    x, y = cupy.array([0, 0]).fill(3), cupy.array([1, 2])
    gpu.trace()
    out = axpy(2, x, y)
    assert (gpu.trace(), type(out), out.values()) == (["kernel on cupy"], cupy.ndarray, [7, 8])


@on_double
def test_a_failed_launch_is_raised_and_leaks_nothing(gpu):
    x = gpu.tensor([1], gpu.stream("a"))
    before, gpu.launch_status.value = torch.cuda.memory_allocated(), 719
    with pytest.raises(RuntimeError, match=r"axpy\(\): the CUDA driver failed"):
        axpy(2, x, x)
    assert torch.cuda.memory_allocated() == before


@on_double
def test_pytorch_is_asked_to_broadcast_gather_and_sum(gpu):
    def on_host(tensor):
        return torch.tensor(dlferry.convert(tensor.detach(), "numpy").copy())

    # PyTorch's kernels do not run on the double, so the host does their work.
    sum_to_size = torch.Tensor.sum_to_size
    torch.Tensor.contiguous = lambda tensor: on_host(tensor).cuda()
    torch.Tensor.sum_to_size = lambda tensor, shape: sum_to_size(on_host(tensor), shape).cuda()
    a = gpu.stream("a")
    x, y = gpu.tensor([[1], [2]], a).requires_grad_(), gpu.tensor([10, 20, 30], a).requires_grad_()
    out = axpy(2, x, y)
    assert out.tolist() == [[12, 22, 32], [14, 24, 34]]
    out.backward(gpu.tensor([[1, 2, 3], [4, 5, 6]], a))
    assert (x.grad.tolist(), y.grad.tolist()) == ([[12], [30]], [5, 7, 9])
    square = gpu.tensor([[1, 2], [3, 4]], a)
    # PyO3 0.27 leaves the parent out of a submodule's name.
    for call in [axpy, getattr(torch.ops, axpy.__module__.replace(".", "_")).axpy]:
        out = call(10, square.T, square)
        assert (out.tolist(), out.is_contiguous()) == ([[11, 32], [23, 44]], True)
    with torch._subclasses.FakeTensorMode() as mode:
        assert axpy(10, mode.from_tensor(square).T, mode.from_tensor(square)).is_contiguous()


@on_double
def test_a_copy_that_is_not_dense_never_reaches_the_kernel(gpu):
    torch.Tensor.contiguous = lambda tensor: tensor
    a = gpu.stream("a")
    x, y = gpu.tensor([1], a), gpu.tensor([1, 2, 3], a)
    with pytest.raises(BufferError, match=r"asked for a contiguous float32\[3\]"):
        axpy(2, x, y)


@on_double
def test_results_that_overlap_each_other_are_refused(gpu):
    a = gpu.stream("a")
    x, y, b = gpu.tensor([1, 2], a), gpu.tensor([3, 4], a), gpu.tensor([0] * 4, a)
    for first in [x, x.as_subclass(type("Subclass", (torch.Tensor,), {}))]:
        for out in [(x, x), (b[:2], b[:2]), (b[:2], b[1:3]), (b[::2], b[1:3])]:
            with pytest.raises(BufferError, match=r"swap\(\): argument 'out'"):
                probe.swap(first, y, out=out)
    assert (x.tolist(), b.tolist()) == ([1, 2], [0] * 4)
    probe.swap(x, y, out=(b[:2], b[2:]))
    probe.swap(x, y, out=(x, y))
    assert (x.tolist(), y.tolist(), b.tolist()) == ([3, 4], [1, 2], [3, 4, 1, 2])


@on_double
def test_a_body_with_an_optional_input_and_two_results_in_each_dtype(gpu):
    for dtype in [torch.float32, torch.float16, torch.bfloat16]:
        x, y = (torch.tensor(it, dtype=dtype).cuda() for it in [[1, 2, 3], [4, 5, 6]])
        for call in [probe.swap, torch.ops.dlferry_probe_operators.swap]:
            for given, first in [(y, [4, 5, 6]), (None, [1, 2, 3])]:
                results = [(it.dtype, it.tolist()) for it in call(x, given)]
                assert results == [(dtype, first), (dtype, [1, 2, 3])]
    with pytest.raises(TypeError, match="no CUDA body takes 'x' of float64, 'first' of float64"):
        probe.swap(torch.ones(1, dtype=torch.float64).cuda(), None)


@on_double
def test_a_body_that_panics_raises_and_holds_its_arrays_for_the_work_it_queued(gpu):
    x = gpu.array([1] * 13)
    x.frees_when_released = True
    # Rust prints the panic, which would count as a complaint.
    errors = os.dup(2)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    try:
        with pytest.raises(RuntimeError, match=r"swap\(\): .*13 is unlucky"):
            probe.swap(x, None)
    finally:
        os.dup2(errors, 2)
    assert "copy on default" in gpu.trace()
    gpu.eventually(lambda: gpu.live_bytes.value == 0)


def test_jax_broadcasts_and_sums_around_a_cuda_body(monkeypatch):
    """The CPU's handler takes dense tensors too, so it can stand in for the GPU's."""
    chosen = []

    def as_on_a_gpu(*operands, cuda, default):
        chosen.append(cuda)
        return cuda(*operands)

    monkeypatch.setattr(jax.lax, "platform_dependent", as_on_a_gpu)
    x, y = jnp.float32([[1], [2]]), jnp.arange(12.0).reshape(4, 3)
    for wanted in [(0,), (1,), (0, 1)]:
        results = []
        for function in [axpy, lambda a, x, y: a * x + y]:
            loss = jax.value_and_grad(lambda x, y, f=function: (f(2, x, y) ** 2).sum(), wanted)
            results.append(jax.jit(jax.vmap(loss, (None, 0)))(x, y))
        jax.tree.map(np.testing.assert_array_equal, *results)
    jax.clear_caches()
    assert chosen
