"""Addresses, values and errors on a GPU. The sanitizer runs this file again."""

import dlferry
import dlferry_cuda_example as ex
import numpy as np
import pytest
import torch
from support.gpu import FRAMEWORKS, WITH_STREAMS, address, array, cupy, side_stream, values


@pytest.mark.parametrize("source", FRAMEWORKS)
@pytest.mark.parametrize("target", FRAMEWORKS)
def test_addresses_are_equal_across_frameworks(source, target):
    x = array(source, [1, 2, 3])
    # JAX's memory is read-only, and the others would be given a copy.
    tensor = dlferry.from_dlpack(x, assume_writable=True)
    y = dlferry.convert(tensor, target, copy=False)
    assert address(x) == tensor.data_ptr == ex.address(x) == address(y)
    assert values(y) == [1, 2, 3]


@pytest.mark.parametrize("target", WITH_STREAMS)
def test_a_framework_that_may_write_gets_a_copy_of_a_jax_array(target):
    x = array("jax", [1, 2, 3])
    y = dlferry.convert(x, target)
    assert address(y) != address(x)
    assert values(y) == [1, 2, 3]


@pytest.mark.parametrize("first", FRAMEWORKS)
@pytest.mark.parametrize("second", FRAMEWORKS)
@pytest.mark.parametrize("n", [0, 1, 257, 2**20 + 3])
def test_the_kernel_returns_the_same_kind(first, second, n):
    x, y = array(first, np.arange(n)), array(second, np.ones(n))
    out = ex.axpy(2, x, y)
    assert type(out) is type(x)
    assert values(out) == list(range(1, 2 * n, 2))


def test_outputs_come_from_the_callers_allocator():
    pools = {
        "torch": torch.cuda.memory_allocated,
        "cupy": cupy.get_default_memory_pool().used_bytes,
    }
    for framework, used in pools.items():
        x = array(framework, np.ones(2**20))
        before = used()
        out = ex.axpy(2, x, x)
        assert used() - before >= out.nbytes


@pytest.mark.parametrize("framework", WITH_STREAMS)
def test_the_kernel_is_on_the_current_stream(framework):
    x = array(framework, [1])
    assert ex.stream_for(x, x, x) == 0
    with side_stream(framework) as stream:
        assert ex.stream_for(x, x, x) == stream


def test_a_subclass_is_on_the_current_stream_too():
    class Subclass(torch.Tensor):
        pass

    x = array("torch", [1]).as_subclass(Subclass)
    with side_stream("torch") as stream:
        assert ex.stream_for(x, x, x) == stream
        assert values(ex.axpy(2, x, x)) == [3]


def test_autograd_notices_a_write():
    x = array("torch", [1, 2])
    loss = (torch.ones_like(x, requires_grad=True) * x).sum()
    ex.axpy_(2, torch.ones_like(x), x)
    assert values(x) == [3, 4]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_copies_between_host_and_device(framework):
    host = np.arange(24, dtype="float32").reshape(4, 6)
    tensor = dlferry.from_dlpack(array(framework, host))
    for index in [np.s_[:], np.s_[::-1, ::2], np.s_[:, 1]]:
        expected = host[index].tolist()
        assert dlferry.convert(tensor[index], "numpy").tolist() == expected
        assert np.from_dlpack(tensor[index], device="cpu").tolist() == expected
        assert values(dlferry.convert(tensor[index], framework, copy=True)) == expected
        assert values(dlferry.convert(tensor[index], framework, dtype="int32")) == expected
        capsule = dlferry.from_dlpack(host[index]).__dlpack__(max_version=(1, 0), dl_device=(2, 0))
        assert values(dlferry.convert(capsule, framework)) == expected
    assert values(dlferry.convert(host, "cupy")) == host.tolist()


def test_pinned_memory_is_read_in_place():
    x = torch.arange(3.0).pin_memory()
    host = dlferry.convert(x, "numpy", copy=False)
    assert (host.ctypes.data, host.tolist()) == (x.data_ptr(), [0, 1, 2])


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_slices_in_and_out(framework):
    assert values(dlferry.convert(ex.upload([1, 2]), framework)) == [1, 2]
    assert ex.download(array(framework, [3, 4])) == [3, 4]
    before, after = ex.round_trip(100)
    assert before == after


def test_bad_arguments_are_named():
    x = array("torch", [1, 2])
    with pytest.raises(TypeError, match="on cuda, got .* on cpu"):
        ex.axpy(2, x, x.cpu())
    with pytest.raises(BufferError, match="read-only"):
        ex.axpy_(2, x, array("jax", [1, 2]))
    with pytest.raises(BufferError, match="already borrowed"):
        ex.axpy_(2, x, cupy.from_dlpack(x))
    with pytest.raises(ValueError, match="invalid stream 0"):
        dlferry.from_dlpack(x).__dlpack__(stream=0)


def test_a_second_device():
    if torch.cuda.device_count() < 2:
        pytest.skip("only one CUDA device")
    x = array("torch", [1, 2])
    other = x.to("cuda:1")
    with pytest.raises(TypeError, match="on cuda:0, got one on cuda:1"):
        ex.axpy(2, x, other)
    out = ex.axpy(2, other, other)
    assert (out.device.index, values(out), torch.cuda.current_device()) == (1, [3, 6], 0)
