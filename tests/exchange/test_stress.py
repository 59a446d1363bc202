"""Lifetimes under load, briefly. `make test-stress` runs the same at length."""

import os
import sys

import dlferry
import dlferry_example as ex
import dlferry_probe as probe
import numpy as np
import pytest
import torch
from support import programs, stress
from support.forge import Forged


@pytest.mark.parametrize("link", stress.LINKS.values(), ids=stress.LINKS)
def test_a_long_chain_of_imports_is_dropped(link):
    stress.check_chain(link, 10_000)


def test_a_write_through_a_long_chain_reaches_autograd():
    end = root = torch.ones(4)
    for _ in range(10_000):
        end = stress.LINKS["two extensions"](end)
    ex.scale_(end, 2)
    assert root._version > 0


def test_many_threads_release_on_foreign_threads():
    sources = [np.ones(4), torch.ones(4).untyped_storage(), bytearray(4)]
    tensor = torch.empty(0).set_(sources[1])
    forged = Forged(bytes(12), (3,))
    capsules = [forged.capsule((1, 4)) for _ in range(8 * 25)]

    def counts():
        return [sys.getrefcount(source) for source in (*sources, tensor)]

    def work(index):
        for capsule in capsules[index::8]:
            probe.drop_on_thread(capsule)
            probe.drop_on_thread(sources[0])
            probe.drop_later(tensor, 0)
            probe.drop_later(dlferry.from_dlpack(sources[2]), 0)

    before = counts()
    stress.together(work)
    assert stress.eventually(lambda: counts() == before and len(forged.threads) == len(capsules))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_fork_while_other_threads_borrow_and_release():
    stress.check_forks(5)


@pytest.mark.parametrize("statement", stress.BUSY_AT_EXIT.values(), ids=stress.BUSY_AT_EXIT)
def test_exit_with_busy_daemon_threads(statement):
    assert programs.run(stress.exiting_program(statement)) == "end"
