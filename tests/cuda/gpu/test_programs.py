"""Graph capture and long runs, on a GPU."""

import time

import dlferry
import dlferry_cuda_example as ex
import jax
import numpy as np
import pytest
import torch
from support.double_run import double
from support.gpu import FRAMEWORKS, Subclass, address, array, cupy, eventually, is_allocated, values


@pytest.mark.parametrize("kind", [torch.Tensor, Subclass])
def test_pytorch_captures_and_replays_a_graph(kind):
    x, total = array("torch", [1, 2]).as_subclass(kind), array("torch", [0, 0])
    ex.axpy(1, x, x)  # This loads the kernel.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        temporary = ex.axpy(1, x, x)
        out = ex.axpy(1, x, temporary)
        ex.axpy_(1, out, total)
    pools = [
        segment["segment_pool_id"]
        for segment in torch.cuda.memory_snapshot()
        if 0 <= address(temporary) - segment["address"] < segment["total_size"]
    ]
    assert pools == [graph.pool()]
    del temporary
    assert values(total) == [0, 0]
    graph.replay()
    x.copy_(array("torch", [10, 10]))
    graph.replay()
    assert (values(out), values(total)) == ([30, 30], [33, 36])


def test_a_graph_keeps_the_drivers_memory_that_was_allocated_for_it():
    x, total = array("torch", np.ones(2**20)), array("torch", np.zeros(2**20))
    ex.axpy(1, x, x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tensor = dlferry.from_dlpack(x)
        temporary = ex.axpy(1, tensor, tensor)
        ex.axpy_(1, temporary, total)
    temporary_address = temporary.data_ptr
    del temporary
    time.sleep(0.05)
    assert is_allocated(temporary_address)
    graph.replay()
    assert values(total[-2:]) == [2, 2]
    del graph
    eventually(lambda: not is_allocated(temporary_address))


@pytest.mark.parametrize("is_per_thread", [False, True])
def test_cupy_captures_and_replays_a_graph(is_per_thread):
    x, total = array("cupy", [1, 2]), array("cupy", [0, 0])
    ex.axpy(1, x, x)
    with cupy.cuda.Stream.ptds if is_per_thread else cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        ex.axpy_(1, x, total)
        graph = stream.end_capture()
        assert values(total) == [0, 0]
        graph.launch(stream)
        graph.launch(stream)
        assert values(total) == [2, 4]


def test_round_trips_leak_no_device_memory():
    # On a GPU, a leak of one array on each trip would take 10 GiB.
    size, count = (2**12, 100) if double else (2**20, 10_000)
    slack = size * count // 10
    arrays = [array(framework, np.ones(size // 4)) for framework in FRAMEWORKS]
    pool = cupy.get_default_memory_pool()

    def in_pools():
        in_jax = jax.devices("cuda")[0].memory_stats()["bytes_in_use"]
        return torch.cuda.memory_allocated() + pool.used_bytes() + in_jax

    def free():
        torch.cuda.empty_cache()
        pool.free_all_blocks()
        return torch.cuda.mem_get_info()[0]

    def trips(count):
        for trip in range(count):
            x = arrays[trip % 3]
            for framework in FRAMEWORKS:
                x = dlferry.convert(ex.axpy(0, x, x), framework)
            if trip % 20 == 0:
                assert np.asarray(x)[-1] == 1

    pooled_before = in_pools()
    trips(30)
    free_before = free()
    trips(count)
    eventually(lambda: in_pools() < pooled_before + size and free() > free_before - slack)
