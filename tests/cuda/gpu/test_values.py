"""Addresses, values and errors on a GPU. The sanitizer runs this file again."""

import gc

import dlferry
import dlferry_cuda_example as ex
import numpy as np
import pytest
import torch
from support.gpu import (
    FRAMEWORKS,
    WITH_STREAMS,
    Subclass,
    Unordered,
    address,
    array,
    cupy,
    side_stream,
    values,
)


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


@pytest.mark.parametrize("framework", WITH_STREAMS)
def test_outputs_and_copies_come_from_the_callers_allocator(framework):
    is_torch = framework == "torch"
    used = torch.cuda.memory_allocated if is_torch else cupy.get_default_memory_pool().used_bytes
    x, immutable = array(framework, np.ones(2**16)), array("jax", np.ones(2**16))
    kept = []
    for make in [lambda: ex.axpy(0, x, x), lambda: dlferry.convert(immutable, framework)]:
        gc.collect()
        dlferry.zeros(1, "int8")  # Nothing that earlier tests left may be freed meanwhile.
        before = used()
        kept.append(make())
        assert used() - before >= x.nbytes - 2**12
        assert values(kept[-1]) == values(x)


def test_a_full_device_raises_pytorchs_error_and_pythons():
    x = array("torch", np.ones(2**23))
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1e-6)
    try:
        for make in [lambda: ex.axpy(2, x, x), lambda: dlferry.convert(x, "torch", copy=True)]:
            with pytest.raises(torch.OutOfMemoryError, match="Tried to allocate") as raised:
                make()
            assert isinstance(raised.value, MemoryError)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "complex128"])
def test_cupys_negative_strides(dtype):
    host = np.arange(24).astype(dtype).reshape(4, 6)
    for index in [np.s_[::-1], np.s_[::-2, ::-3], np.s_[0::-1], np.s_[0:0:-1]]:
        view = cupy.array(host)[index]
        assert dlferry.convert(view, "numpy").tolist() == host[index].tolist()


def test_bfloat16_to_cupy_and_back():
    x = torch.tensor([1.5, -2], dtype=torch.bfloat16, device="cuda")
    y = dlferry.convert(x, "cupy", copy=False)
    assert (y.dtype.name, address(y), y.get().tolist()) == ("bfloat16", address(x), [1.5, -2])
    assert values(dlferry.convert(y, "torch", copy=False)) == [1.5, -2]


def test_a_producers_own_refusal_is_not_retried_without_the_stream():
    class Refusal(TypeError):
        pass

    class Producer(Unordered):
        def __dlpack__(self, **keywords):
            if "stream" in keywords:
                raise Refusal
            return super().__dlpack__(**keywords)

    with pytest.raises(Refusal):
        dlferry.from_dlpack(Producer(array("torch", [1])))


def test_the_installed_nvrtc_compiles():
    assert ".entry clear" in ex.compile_ptx('extern "C" __global__ void clear(int* x) { *x = 0; }')
    with pytest.raises(ValueError, match='identifier "y" is undefined'):
        ex.compile_ptx("__global__ void f() { y = 0; }")


@pytest.mark.parametrize("framework", WITH_STREAMS)
def test_the_kernel_is_on_the_current_stream(framework):
    x = array(framework, [1])
    assert ex.stream_for(x, x, x) == 0
    with side_stream(framework) as stream:
        assert ex.stream_for(x, x, x) == stream


def test_a_subclass_is_on_the_current_stream_too():
    x = array("torch", [1]).as_subclass(Subclass)
    with side_stream("torch") as stream:
        assert ex.stream_for(x, x, x) == stream
        assert values(ex.axpy(2, x, x)) == [3]


def test_autograd_notices_a_write():
    x = array("torch", [1, 2])
    product = array("torch", [1, 1]).requires_grad_() * x
    ex.axpy_(2, array("torch", [1, 1]), x)
    assert values(x) == [3, 4]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward(x)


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
    if framework == "cupy":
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
        ex.axpy_(2, x, dlferry.from_dlpack(x))
    with pytest.raises(ValueError, match="invalid stream 0"):
        dlferry.from_dlpack(x).__dlpack__(stream=0)


def test_a_second_device():
    if torch.cuda.device_count() < 2:
        pytest.skip("only one CUDA device")
    x = array("torch", [1, 2])
    other = x.cpu().to("cuda:1")
    with pytest.raises(TypeError, match="on cuda:0, got one on cuda:1"):
        ex.axpy(2, x, other)
    for each in [other, other.as_subclass(Subclass)]:
        out = ex.axpy(2, each, each)
        assert (out.device.index, values(out), torch.cuda.current_device()) == (1, [3, 6], 0)
    with pytest.raises(BufferError, match="different CUDA device"):
        other.__dlpack__()
