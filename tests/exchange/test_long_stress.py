"""Lifetimes under load, at length."""

import gc
import mmap
import sys
from pathlib import Path

import dlferry
import dlferry_example as ex
import dlferry_probe as probe
import numpy as np
import pytest
import torch
from support import programs, stress

pytestmark = pytest.mark.slow


def through(framework):
    return lambda x: dlferry.convert(dlferry.convert(x, framework), "numpy")


# Ten million in all. JAX is some fifty times slower than the rest, and has one in a hundred.
ROUND_TRIPS = {
    "numpy and Rust": (3_000_000, lambda x: ex.add(x, x)),
    "numpy's capsules": (2_000_000, lambda x: np.from_dlpack(dlferry.from_dlpack(x))),
    "two extensions": (1_500_000, lambda x: np.asarray(probe.kept(dlferry.from_dlpack(x)))),
    "torch": (2_400_000, through("torch")),
    "torch's capsules": (500_000, lambda x: ex.add(x, torch.from_dlpack(probe.kept(x)))),
    "pyarrow": (500_000, through("pyarrow")),
    "jax": (100_000, through("jax")),
}
assert sum(count for count, _ in ROUND_TRIPS.values()) == 10_000_000


def resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def repeat(trip, x, count):
    for _ in range(count // 1000):
        for _ in range(1000):
            trip(x)
        # JAX frees some of its own memory only when the collector runs, as after its `from_dlpack`.
        gc.collect(0)


@pytest.mark.parametrize(("count", "trip"), ROUND_TRIPS.values(), ids=ROUND_TRIPS)
def test_round_trips_leave_memory_flat(count, trip):
    x = ex.ones_numpy(16)
    repeat(trip, x, 10_000)
    references, before = sys.getrefcount(x), resident_bytes()
    repeat(trip, x, count)
    # The smallest allocation is 16 bytes, so a leak of one in every fourth trip fails this.
    assert resident_bytes() - before < min(4 * count, 2 << 20)
    assert stress.eventually(lambda: sys.getrefcount(x) <= references)
    assert trip(x).tolist() in ([1] * 16, [2] * 16)


@pytest.mark.parametrize("link", stress.LINKS.values(), ids=stress.LINKS)
def test_a_chain_of_a_million_imports_is_dropped(link):
    stress.check_chain(link, 1_000_000)


def test_many_forks():
    stress.check_forks(200)


@pytest.mark.parametrize("statement", stress.BUSY_AT_EXIT.values(), ids=stress.BUSY_AT_EXIT)
def test_many_exits(statement):
    for _ in range(15):
        assert programs.run(stress.exiting_program(statement)) == "end"
