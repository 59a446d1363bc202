"""A slow fill on a side stream is seen complete, and is not when the wait is removed."""

import dlferry
import dlferry_cuda_example as ex
import jax
import numpy as np
import pytest
import torch
from support.double_run import double
from support.gpu import (
    FRAMEWORKS,
    NEW,
    OLD,
    WITH_STREAMS,
    Unordered,
    address,
    array,
    assert_race_is_closed,
    cupy,
    fill_slowly,
    is_busy,
    side_stream,
    stall,
    values,
    warmed,
)


def assert_only_the_wait_helps(scenario):
    """`scenario(wrap)` reads an array through `wrap`, while it is still being filled."""
    assert_race_is_closed(scenario, lambda x: x, Unordered)


@pytest.mark.parametrize("source", WITH_STREAMS)
@pytest.mark.parametrize("target", FRAMEWORKS)
def test_a_framework_waits_for_our_tensor(source, target):
    consume = {"torch": torch, "cupy": cupy, "jax": jax.numpy}[target].from_dlpack
    new = array(source, NEW)

    def scenario(wrap):
        x = array(source, OLD)
        with side_stream(source) as stream:
            fill_slowly(x, new, stream)
            tensor = dlferry.from_dlpack(x)
        with side_stream(target, "reader"):
            return values(consume(wrap(tensor)))

    assert_only_the_wait_helps(scenario)


def test_tensorflow_gets_finished_values():
    tf = pytest.importorskip("tensorflow")
    if not tf.config.list_physical_devices("GPU"):
        pytest.skip("needs a TensorFlow that has the GPU")
    new = array("torch", NEW)

    def scenario(convert):
        x = array("torch", OLD)
        with side_stream("torch") as stream:
            fill_slowly(x, new, stream)
            return tf.add(convert(x), 0).numpy().tolist()

    def without_waiting(x):
        return tf.experimental.dlpack.from_dlpack(x.__dlpack__(stream=-1))

    assert_race_is_closed(scenario, lambda x: dlferry.convert(x, "tensorflow"), without_waiting)


@pytest.mark.parametrize(
    ("source", "other"), [("torch", "cupy"), ("cupy", "torch"), ("torch", "jax")]
)
def test_our_kernel_waits_for_a_framework(source, other):
    new = array(source, NEW)

    def scenario(wrap):
        x, y = array(other, OLD), array(source, OLD)
        with side_stream(source) as stream, side_stream(other):
            fill_slowly(y, new, stream)
            return values(ex.axpy(1, x, wrap(y)))

    assert_only_the_wait_helps(scenario)


@pytest.mark.parametrize(("target", "other"), [("torch", "cupy"), ("cupy", "torch")])
def test_a_framework_waits_for_our_kernel(target, other):
    def scenario(wrap):
        x, y = array(other, NEW), array(target, OLD)
        with side_stream(other) as stream, side_stream(target):
            stall(stream)
            ex.axpy_(1, x, wrap(y))
            return values(y)

    assert_only_the_wait_helps(scenario)


def test_our_kernel_waits_for_jax():
    # XLA's kernels do not run on the double, so there an operator stands in for the product.
    side, step = (4, lambda x, y: ex.operators.axpy(0, y, x)) if double else (4096, jax.numpy.dot)
    x, identity = array("jax", np.full((side, side), 7)), array("jax", np.eye(side))

    def scenario():
        slow = x
        for _ in range(50):
            slow = step(slow, identity)
        return np.asarray(ex.axpy(1, slow, slow)).min()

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
    new = array("cupy", NEW)

    def scenario():
        with cupy.cuda.using_allocator(cupy.cuda.malloc_managed):
            x = array("cupy", OLD)
        with side_stream("cupy") as stream:
            fill_slowly(x, new, stream)
            host = dlferry.convert(x, "numpy", copy=False)
        return host.ctypes.data == address(x), host.tolist()

    assert warmed(scenario) == (True, NEW)
