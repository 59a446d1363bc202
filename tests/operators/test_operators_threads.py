"""Whose threads an operator runs on, how many there are, and how a signal stops them."""

import os

import dlferry_operators as ops
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import programs

START = """
    import os
    os.environ.pop("OMP_NUM_THREADS", None)
    {setting}
    import dlferry, dlferry_probe_operators as probe, numpy as np

    slow = np.full((12, 70_000), 0.02, np.float32)

    def threads_used(call, x):
        return len(set(call(x).tolist()))

    def own_threads():
        tasks = os.scandir("/proc/self/task")
        names = [open(task.path + "/comm").read() for task in tasks]
        return sum(name.startswith("dlferry") for name in names)
"""
needs_proc = pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="no /proc")


def run(program, setting=""):
    return programs.run(START.format(setting=setting) + program.replace("\n    ", "\n")).split()


@needs_proc
def test_pytorch_lends_its_own_threads():
    program = """
        import torch
        for count in (3, 1):
            torch.set_num_threads(count)
            print(threads_used(probe.thread_number, torch.tensor(slow)))
        torch.set_num_threads(3)
        print(threads_used(torch.ops.dlferry_probe_operators.thread_number, torch.tensor(slow)))
        dlferry.set_num_threads(2)
        print(threads_used(probe.thread_number, torch.tensor(slow)), own_threads())
    """
    assert run(program) == ["3", "1", "3", "2", "0"]


@needs_proc
def test_xla_lends_its_own_threads():
    program = """
        import jax
        call = jax.jit(probe.thread_number)
        print(threads_used(call, slow) > 1, own_threads())
        dlferry.set_num_threads(1)
        print(threads_used(call, slow))
    """
    assert run(program, 'os.environ["PJRT_NPROC"] = "4"') == ["True", "0", "1"]


def test_handlers_that_fill_xlas_pool_do_not_wait_for_each_other():
    x = jnp.ones((16, 8192))
    many = jax.jit(lambda x: [ops.axpy(float(a), x, x)[-1, -1] for a in range(32)])
    results = [many(x) for _ in range(4)]
    assert [[float(it) for it in result] for result in results] == [list(range(1, 33))] * 4


@needs_proc
@pytest.mark.parametrize(("variable", "count"), [("1", 1), ("3", 3), (" 3,2", 3)])
def test_omp_num_threads_is_the_default(variable, count):
    program = """
        print(threads_used(probe.thread_number, slow), dlferry.get_num_threads(), own_threads() + 1)
    """
    assert run(program, f'os.environ["OMP_NUM_THREADS"] = "{variable}"') == [str(count)] * 3


@needs_proc
def test_one_limit_holds_for_every_extension():
    program = """
        dlferry.set_num_threads(1)
        print(threads_used(probe.thread_number, slow), own_threads())
        dlferry.set_num_threads(3)
        print(threads_used(probe.thread_number, slow))
        probe.set_num_threads(5)
        print(dlferry.get_num_threads())
    """
    assert run(program) == ["1", "0", "3", "5"]


def test_results_do_not_depend_on_whose_threads_there_are():
    x, w = (np.random.default_rng(0).standard_normal(it, np.float32) for it in [(3001, 257), 257])
    pulled = jax.jit(lambda x, w: jax.vjp(ops.rms_norm, x, w)[1](x))(x, w)
    before = torch.get_num_threads()
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            leaves = [torch.tensor(it, requires_grad=True) for it in (x, w)]
            y = ops.rms_norm(*leaves)
            np.testing.assert_array_equal(y.detach(), ops.rms_norm(x, w))
            for ours, theirs in zip(
                torch.autograd.grad(y, leaves, leaves[0].detach()), pulled, strict=True
            ):
                np.testing.assert_array_equal(ours, theirs)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("array", ["np.array", "__import__('torch').tensor"])
def test_a_signal_stops_long_work(array):
    """The whole call would sleep for over an hour on each thread."""
    program = f"""
        import signal
        x = {array}(np.full((1, 9000), 0.01, np.float32))
        x = np.broadcast_to(x, (10**7, 9000)) if isinstance(x, np.ndarray) else x.expand(10**7, -1)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        try:
            probe.thread_number(x)
        except KeyboardInterrupt:
            print("interrupted", probe.thread_number(x[:2]).shape[0])
    """
    assert run(program) == ["interrupted", "2"]


@pytest.mark.parametrize("array", ["np.array", "__import__('torch').tensor"])
def test_a_process_can_exit_while_a_daemon_thread_is_in_an_operator(array):
    program = f"""
        import threading, time
        x = {array}(np.full((1, 9000), 0.01, np.float32))
        x = np.broadcast_to(x, (10**7, 9000)) if isinstance(x, np.ndarray) else x.expand(10**7, -1)
        probe.thread_number(x[:2])
        thread = threading.Thread(target=probe.thread_number, args=(x,), daemon=True)
        thread.start()
        time.sleep(0.3)
        print(thread.is_alive())
    """
    assert run(program) == ["True"]
