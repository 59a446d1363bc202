"""A slow fill on a side stream is seen complete, and is not when the wait is removed."""

import dlferry
import dlferry_cuda_example as ex
import jax
import numpy as np
import pytest
import torch
from support.gpu import (
    FRAMEWORKS,
    WITH_STREAMS,
    address,
    array,
    cupy,
    fill_slowly,
    is_busy,
    side_stream,
    stall,
    values,
    warmed,
)

OLD, NEW = [0] * 4, [7] * 4


class Unordered:
    """A producer that drops the consumer's request to wait."""

    def __init__(self, tensor):
        self.tensor, self.__dlpack_device__ = tensor, tensor.__dlpack_device__

    def __dlpack__(self, *, stream=None, **keywords):
        return self.tensor.__dlpack__(stream=-1, **keywords)


def assert_only_the_wait_helps(scenario):
    """`scenario(wrap)` reads an array through `wrap`, while it is still being filled."""
    assert warmed(lambda: scenario(lambda x: x)) == NEW
    assert any(warmed(lambda: scenario(Unordered)) == OLD for _ in range(3))


@pytest.mark.parametrize("source", WITH_STREAMS)
@pytest.mark.parametrize("target", FRAMEWORKS)
def test_a_framework_waits_for_our_tensor(source, target):
    consume = {"torch": torch, "cupy": cupy, "jax": jax.numpy}[target].from_dlpack

    def scenario(wrap):
        x = array(source, OLD)
        with side_stream(source) as stream:
            fill_slowly(x, 7, stream)
            tensor = dlferry.from_dlpack(x)
        with side_stream(target, "reader"):
            return values(consume(wrap(tensor)))

    assert_only_the_wait_helps(scenario)


@pytest.mark.parametrize("source", WITH_STREAMS)
def test_our_kernel_waits_for_a_framework(source):
    other = "cupy" if source == "torch" else "torch"

    def scenario(wrap):
        x, y = array(other, OLD), array(source, OLD)
        with side_stream(source) as stream, side_stream(other):
            fill_slowly(y, 7, stream)
            return values(ex.axpy(1, x, wrap(y)))

    assert_only_the_wait_helps(scenario)


@pytest.mark.parametrize("target", WITH_STREAMS)
def test_a_framework_waits_for_our_kernel(target):
    other = "cupy" if target == "torch" else "torch"

    def scenario(wrap):
        x, y = array(other, NEW), array(target, OLD)
        with side_stream(other) as stream, side_stream(target):
            stall(stream)
            ex.axpy_(1, x, wrap(y))
            return values(y)

    assert_only_the_wait_helps(scenario)


def test_our_kernel_waits_for_jax():
    x, identity = array("jax", np.full((4096, 4096), 7)), array("jax", np.eye(4096))

    def scenario():
        slow = x
        for _ in range(50):
            slow = slow @ identity
        return float(ex.axpy(1, slow, slow).min())

    assert warmed(scenario) == 14


@pytest.mark.parametrize("framework", WITH_STREAMS)
def test_a_call_does_not_block_the_host(framework):
    x = array(framework, NEW)
    with side_stream(framework) as stream:

        def scenario():
            stall(stream)
            out = ex.axpy(1, x, x)
            return is_busy(stream), values(out)

        assert warmed(scenario) == (True, [14] * 4)


def test_a_jax_argument_is_held_while_the_kernel_is_queued():
    x = array("torch", OLD)
    with side_stream("torch") as stream:

        def scenario():
            y = array("jax", NEW)
            held = address(y)
            stall(stream)
            out = ex.axpy(1, x, y)
            del y
            # JAX would give these the memory that it had just got back.
            others = [array("jax", OLD) for _ in range(8)]
            return is_busy(stream) and held in map(address, others), values(out)

        assert warmed(scenario) == (False, NEW)


def test_managed_memory_is_read_after_synchronising():
    def scenario():
        with cupy.cuda.using_allocator(cupy.cuda.malloc_managed):
            x = array("cupy", OLD)
        with side_stream("cupy") as stream:
            fill_slowly(x, 7, stream)
            host = dlferry.convert(x, "numpy", copy=False)
        return host.ctypes.data == address(x), host.tolist()

    assert warmed(scenario) == (True, NEW)
