"""Launches beside cudarc's slices and each other, against a test double and not a GPU."""

import signal
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import dlferry
import dlferry_probe_operators as probe
import pytest
from support import programs
from support.fake_cuda import CUDA, DEFAULT, PER_THREAD, build, on_double


@on_double
def test_a_slice_of_another_stream_is_ordered_with_the_launch(gpu):
    x = gpu.tensor([0], gpu.stream("a"))
    assert probe.by_way_of_a_slice(x, [1, 2]).tolist() == [1, 2]
    out = probe.by_way_of_a_slice(x, [3, 4])
    gpu.c.cuStreamSynchronize(DEFAULT)  # The slice is freed there.
    assert out.tolist() == [3, 4]
    assert gpu.device_waits.value == 0


@on_double
def test_a_captured_kernel_waits_for_no_slice(gpu):
    """A wait for work outside a capture would ruin it. This capture has the very first call."""
    a, b = gpu.stream("a"), gpu.stream("b")
    captured, eager = gpu.table_library(a)(gpu.array([0], a)), gpu.tensor([0], b)
    gpu.c.cuStreamBeginCapture_v2(a, 0)
    assert not probe.kernels_wait_for_slices(captured)
    assert probe.kernels_wait_for_slices(eager)


@on_double
def test_a_launch_keeps_to_its_device_beside_another(gpu):
    like, other = gpu.array([0]), gpu.array([0], device=(CUDA, 1))
    a = gpu.stream("a")
    x = gpu.table_library(a)(gpu.array([0], a).fill(7))
    gpu.trace()
    out = probe.copy_beside(like, x, other)
    trace = ["default waits for a", "allocate", "copy on default", "a waits for default"]
    assert gpu.trace() == trace
    assert (out.device, gpu.c.fake_device_of(out.data_ptr)) == ("cuda:0", 0)
    assert gpu.consume(out, DEFAULT) == [7]


@on_double
def test_the_threads_device_is_put_back_whatever_happened_meanwhile(gpu):
    x, other = gpu.array([0]), gpu.array([0], device=(CUDA, 1))
    for current in [0, 1, -1]:
        gpu.c.fake_set_device(current)
        probe.visit(x, 1)
        assert gpu.c.fake_current_device() == current
        probe.copy_beside(x, x, other)
        assert gpu.c.fake_current_device() == current


@on_double
def test_releasing_a_slice_and_its_stream_leaves_the_threads_device(gpu):
    tensor = probe.zeros_on_a_new_stream(1)
    gpu.c.fake_set_device(0)
    del tensor
    assert (gpu.c.fake_current_device(), gpu.trace()[-1]) == (0, "free on own")


@on_double
def test_a_slice_that_another_thread_frees_waits_for_its_makers_stream(gpu):
    held = []

    def make():
        gpu.c.fake_set_device(0)
        held.append(probe.zeros_on_the_threads_stream(1))
        gpu.c.fake_fill(PER_THREAD, held[0].data_ptr, 1, 7)

    # With no GIL, an object is freed by the thread that made it, unless that thread has ended.
    with ThreadPoolExecutor(1) as pool:
        pool.submit(make).result()
    gpu.c.fake_set_device(0)
    held.clear()
    gpu.c.cuStreamSynchronize(PER_THREAD)
    assert gpu.live_bytes.value == 0


@on_double
def test_the_legacy_stream_stands_in_for_a_per_thread_one(gpu):
    """A worker thread that used the launch's stream would otherwise get one of its own."""
    x = gpu.table_library(PER_THREAD)(gpu.array([0], PER_THREAD).fill(7))
    gpu.trace()
    out = probe.copy_to_a_slice(x)
    assert "copy on default" in gpu.trace()
    assert gpu.consume(out, PER_THREAD) == [7]


@on_double
def test_a_slice_of_the_launchs_stream_keeps_that_stream(gpu):
    cupy = gpu.install_cupy()
    cupy.use("first")
    first = weakref.ref(cupy.stream)
    tensor = probe.copy_to_a_slice(cupy.array([0]).fill(7))
    for _ in range(8):
        cupy.use("later")
        probe.copy_to_a_slice(cupy.array([0]))
    assert first() is not None
    assert gpu.consume(tensor, DEFAULT) == [7]
    del tensor
    gpu.eventually(lambda: first() is None)


@on_double
def test_a_slice_keeps_another_extensions_tensor_no_longer_than_it_must(gpu):
    """Only that tensor can keep its stream."""
    cupy = gpu.install_cupy()
    cupy.use("first")
    x = cupy.array([0]).fill(7)
    tensor = probe.copy_to_a_slice(dlferry.from_dlpack(x))
    cupy.use("later")
    assert (gpu.consume(tensor, DEFAULT), x.deleter_calls) == ([7], 0)
    del tensor

    def is_released():
        dlferry.zeros(1, "int8")  # Each crossing empties the release queue.
        return x.deleter_calls == 1

    gpu.eventually(is_released)


@on_double
def test_a_full_device_does_not_wait_forever_for_an_owner_that_needs_the_gil(gpu):
    signal.alarm(30)
    gpu.memory_limit.value = 100
    with pytest.raises(MemoryError, match="cannot allocate 400 bytes"):
        probe.allocate_while_an_owner_attaches(gpu.array([1]), 100)


@on_double
def test_an_error_that_cudarc_has_kept_does_not_cancel_a_wait(gpu):
    a, x = gpu.stream("a"), gpu.array([1])
    out = probe.swap(x)[0]  # The driver's memory.
    gpu.eventually(lambda: gpu.live_bytes.value == 8)
    capsule = out.__dlpack__(stream=a)
    gpu.c.fake_fill(a, out.data_ptr, 1, 7)
    probe.leave_an_error(0)
    del out, capsule
    time.sleep(0.1)
    assert gpu.live_bytes.value == 8
    gpu.eventually(lambda: gpu.live_bytes.value == 4)
    with pytest.raises(RuntimeError, match="the CUDA driver failed"):
        probe.take_the_error(0)


@on_double
def test_a_slice_that_could_not_be_ordered_is_not_given_back(gpu):
    with pytest.raises(RuntimeError, match="the CUDA driver failed"):
        probe.take_a_slice_back_after_an_error(0)


@on_double
def test_slices_that_are_made_from_each_other_keep_only_their_stream(gpu):
    cupy = gpu.install_cupy()
    cupy.use("first")
    first = weakref.ref(cupy.stream)
    tensor = probe.copy_to_a_slice(cupy.array([0]).fill(7))
    cupy.use("later")
    before = probe.count_handles(0)
    for _ in range(50):
        tensor = probe.copy_to_a_slice(tensor)
    gpu.eventually(lambda: probe.count_handles(0) < before + 10)
    assert first() is not None
    assert gpu.consume(tensor, DEFAULT) == [7]
    del tensor
    gpu.eventually(lambda: first() is None)


def test_the_process_exits_while_an_owner_waits_for_the_gil():
    program = f"""
        import ctypes, sys
        from support.fake_cuda import Double
        x, libc = Double({build()!r}).array([1]), ctypes.PyDLL(None)
        import dlferry_probe_operators as probe
        sys.setswitchinterval(1000)
        probe.allocate_while_an_owner_attaches(x, 1)
        libc.exit(0)  # With the GIL.
    """
    programs.run(program, timeout=60)


def check_a_loop_between_extensions(gpu, step):
    """Each result must keep the stream of its input, and nothing else of it."""
    cupy = gpu.install_cupy()
    cupy.use("first")
    first = weakref.ref(cupy.stream)
    tensor = dlferry.from_dlpack(cupy.array([0] * 4).fill(7))
    cupy.use("later")
    handles, memory = probe.count_handles(0), gpu.live_bytes.value
    for _ in range(50):
        tensor = dlferry.from_dlpack(step(tensor))
    gpu.eventually(lambda: gpu.live_bytes.value == memory + 16)
    gpu.eventually(lambda: probe.count_handles(0) < handles + 10)
    assert first() is not None
    assert gpu.consume(tensor, DEFAULT) == [7] * 4
    del tensor
    gpu.eventually(lambda: first() is None)


@on_double
def test_a_loop_between_extensions_frees_its_results(gpu):
    check_a_loop_between_extensions(gpu, lambda tensor: probe.swap(tensor)[0])


@on_double
def test_a_loop_between_extensions_frees_its_slices(gpu):
    check_a_loop_between_extensions(gpu, probe.copy_to_a_slice)


@on_double
def test_another_extension_holds_the_first_input_if_its_stream_has_no_known_owner(gpu):
    """That input may be all that keeps the stream."""
    stream = gpu.stream("a")
    x = gpu.array([1], stream)
    tensor = dlferry.from_dlpack(gpu.table_library(stream)(x))
    for _ in range(50):
        tensor = dlferry.from_dlpack(probe.swap(tensor)[0])
    gpu.eventually(lambda: gpu.live_bytes.value == 8)
    assert x.deleter_calls == 0
    del tensor
    gpu.eventually(lambda: x.deleter_calls == 1)
