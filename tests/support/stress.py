"""Loads that the quick tests run briefly and the full ones at length."""

import os
import signal
import threading
import time
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import dlferry
import dlferry_example as ex
import dlferry_probe as probe
import numpy as np
import pytest
import torch


def together(work, threads=8):
    """Runs `work(index)` on threads that start at once, and returns the results."""
    start = threading.Barrier(threads)

    def run(index):
        start.wait()
        return work(index)

    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(run, range(threads)))


def eventually(is_true, seconds=120):
    """Waits for releases that were left to the main thread, and prompts none of them."""
    deadline = time.monotonic() + seconds
    while not is_true() and time.monotonic() < deadline:
        time.sleep(0)
    return is_true()


# Each imports an array again, so that the result holds the argument.
LINKS = {
    "one extension": lambda x: dlferry.from_dlpack(x.__dlpack__(max_version=(1, 4))),
    "two extensions": lambda x: probe.kept(dlferry.from_dlpack(x)),
    "numpy": lambda x: dlferry.convert(dlferry.from_dlpack(x), "numpy"),
    "numpy's import": lambda x: np.from_dlpack(probe.kept(x)),
    "buffer": lambda x: memoryview(dlferry.from_dlpack(x)),
    "torch": lambda x: dlferry.convert(dlferry.from_dlpack(x), "torch"),
    "everything": lambda x: np.asarray(probe.kept(torch.from_dlpack(dlferry.from_dlpack(x)))),
}


def check_chain(link, length):
    """Builds a chain, writes through it, and drops it."""
    end = np.ones(4, "f4")
    root = weakref.ref(end)
    for _ in range(length):
        end = link(end)
    ex.scale_(end, 2)
    assert root().tolist() == [2] * 4
    del end
    assert eventually(lambda: root() is None)


def check_forks(count):
    """Forks while other threads borrow, release and copy, and uses all three in each child."""
    stop = threading.Event()
    held, big = np.ones(4, "f4"), np.ones((1024, 1024), "f4")

    def use_everything():
        x = np.ones(16, "f4")
        probe.fill_on_thread(x, 3)
        ex.drop_on_thread(x)
        # A conflict between threads takes every lock of the registry.
        with pytest.raises(BufferError):
            ex.total(held)
        assert ex.total(dlferry.convert(dlferry.from_dlpack(x), "torch")) == 48

    def copy():
        assert dlferry.from_dlpack(big.T).contiguous()[-1, -1].tolist() == 1

    def repeat(work):
        while not stop.is_set():
            work()

    def fork():
        with warnings.catch_warnings(action="ignore"):  # Python and JAX advise against this.
            child = os.fork()
        if child:
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        try:
            signal.alarm(60)
            use_everything()
            copy()
            os._exit(0)
        finally:
            os._exit(1)

    def while_held():
        # A child cannot finish another thread's first import.
        use_everything()
        users = [pool.submit(repeat, work) for work in (use_everything, use_everything, copy)]
        try:
            # From another thread than the one that holds the borrow.
            assert pool.submit(lambda: not any(fork() for _ in range(count))).result()
        finally:
            stop.set()
        for user in users:
            user.result()

    with ThreadPoolExecutor(4) as pool:
        probe.while_writing(held, while_held)


# Statements that daemon threads repeat while the interpreter exits.
BUSY_AT_EXIT = {
    "calls": "ex.add(x, x); np.from_dlpack(dlferry.from_dlpack(x))",
    "detached": "ex.preprocess(image); probe.fill_detached(x, 1); dlferry.copyto(big, big.T)",
    "foreign threads": "probe.drop_later(x, 0.001); probe.fill_on_thread(x, 1)",
    "python producer": "ex.total(Producer())",
    "python consumer": "probe.like(x, Consumer())",
}


def exiting_program(statement):
    return f"""
        import threading, time
        import dlferry, dlferry_example as ex, dlferry_probe as probe, numpy as np

        class Producer:
            def __dlpack__(self, **options):
                time.sleep(0.001)
                return np.ones(4).__dlpack__(**options)

            def __dlpack_device__(self):
                time.sleep(0.001)
                return 1, 0

        class Consumer:
            def __dlpack__(self, **options):
                return np.ones(4).__dlpack__(**options)

            def __array_namespace__(self):
                return self

            def from_dlpack(self, x):
                time.sleep(0.001)

        class SlowExit:
            def __del__(self, sleep=time.sleep):
                sleep(0.05)

        def work():
            x, image, big = np.ones(4, "f4"), np.ones((16, 16, 3), "u1"), np.ones((512, 512))
            while True:
                {statement}
                busy.release()

        # It dies late, so that the threads wake in an interpreter that is being torn down.
        time.slow_exit = SlowExit()
        busy = threading.Semaphore(0)
        for _ in range(4):
            threading.Thread(target=work, daemon=True).start()
        for _ in range(20):
            busy.acquire()
        print("end")
    """
