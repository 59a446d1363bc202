"""Each thread has a default stream of its own, and those do not wait for each other."""

from concurrent.futures import ThreadPoolExecutor

import dlferry
import dlferry_cuda_example as ex
import dlferry_probe_operators as probe
import pytest
import torch
from support.gpu import (
    NEW,
    OLD,
    Unordered,
    array,
    assert_race_is_closed,
    cupy,
    fill_slowly,
    stall,
    values,
    warmed,
)

PER_THREAD = 2


@pytest.fixture(scope="module")
def on_another_thread():
    """Runs a function on one other thread, whose own stream is current in PyTorch and CuPy."""

    def run(function):
        torch.cuda.set_device(0)
        with cupy.cuda.Stream.ptds, torch.cuda.stream(torch.cuda.ExternalStream(PER_THREAD)):
            return function()

    with ThreadPoolExecutor(1) as thread:
        yield lambda function: thread.submit(run, function).result()


READERS = {
    "cupy.from_dlpack": lambda tensor, _: values(cupy.from_dlpack(tensor)),
    "convert to CuPy": lambda tensor, _: values(dlferry.convert(tensor, "cupy")),
    "convert to PyTorch": lambda tensor, _: values(dlferry.convert(tensor, "torch")),
    "convert to NumPy": lambda tensor, _: dlferry.convert(tensor, "numpy").tolist(),
    "a launch": lambda tensor, zeros: values(ex.axpy(1, zeros, tensor)),
    "a launch on the Tensor": lambda tensor, _: values(
        cupy.from_dlpack(ex.axpy(0, tensor, tensor))
    ),
    "a slice": lambda tensor, _: probe.read_on_the_threads_stream(tensor, False),
    "import_on_stream": lambda tensor, _: probe.read_on_the_threads_stream(tensor, True),
}


@pytest.mark.parametrize("reader", READERS)
def test_a_reader_waits_for_another_threads_stream(reader, on_another_thread):
    new, zeros = array("cupy", NEW), array("torch", OLD)

    def scenario(read):
        x = array("cupy", OLD)
        with cupy.cuda.Stream.ptds:
            fill_slowly(x, new, PER_THREAD)
            tensor = dlferry.from_dlpack(x)
        return on_another_thread(lambda: read(tensor, zeros))

    def without_waiting(tensor, _):
        return values(cupy.from_dlpack(Unordered(tensor)))

    assert_race_is_closed(scenario, READERS[reader], without_waiting)


@pytest.mark.parametrize("framework", ["torch", "cupy"])
def test_a_framework_waits_for_a_kernel_that_another_thread_launched(framework, on_another_thread):
    new = array(framework, NEW)

    def scenario():
        x = array("cupy", OLD)
        with cupy.cuda.Stream.ptds:
            tensor = dlferry.from_dlpack(x)
            on_another_thread(lambda: (stall(PER_THREAD), ex.axpy_(1, new, tensor)))
            return values(x)

    assert warmed(scenario) == NEW


def test_managed_memory_is_read_after_another_threads_stream(on_another_thread):
    new = array("cupy", NEW)

    def scenario():
        with cupy.cuda.using_allocator(cupy.cuda.malloc_managed):
            x = array("cupy", OLD)
        with cupy.cuda.Stream.ptds:
            fill_slowly(x, new, PER_THREAD)
            tensor = dlferry.from_dlpack(x)
        return on_another_thread(lambda: dlferry.convert(tensor, "numpy", copy=False).tolist())

    assert warmed(scenario) == NEW


def test_pytorch_serves_a_reader_on_the_threads_stream():
    """Its own `__dlpack__` refuses that stream."""
    assert probe.read_on_the_threads_stream(array("torch", NEW), True) == NEW
