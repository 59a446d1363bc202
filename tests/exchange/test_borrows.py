"""Aliases are caught by address: across arguments, frameworks and extensions."""

import dlferry
import dlferry_example as ex
import dlferry_probe as probe
import numpy as np
import pytest
import torch
from support import programs


def square():
    return np.arange(16, dtype="f4").reshape(4, 4)


@pytest.mark.parametrize(
    "alias",
    [lambda a: a, lambda a: a.T, lambda a: a[::-1], torch.from_numpy, memoryview, probe.kept],
)
def test_writing_beside_an_alias_is_refused(alias):
    a = square()
    with pytest.raises(BufferError, match="already borrowed"):
        ex.add_into(a, alias(a))
    assert a.tolist() == square().tolist()
    ex.add_into(a, square())


def test_views_that_share_one_element_conflict():
    a = square().ravel()
    with pytest.raises(BufferError, match="already borrowed"):
        ex.add_into(a[:4], a[3:7])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (np.s_[::2], np.s_[1::2]),
        (np.s_[:, :2], np.s_[:, 2:]),
        (np.s_[:2], np.s_[2:]),
        (np.s_[::-2, ::2], np.s_[1::2, 1::2]),
    ],
)
def test_views_that_interleave_can_be_written_together(first, second):
    a, wanted = square(), square()
    ex.add_into(a[first], a[second])
    wanted[first] += wanted[second]
    assert a.tolist() == wanted.tolist()


def test_readers_share():
    a = square()
    assert ex.add(a, a.T).tolist() == (a + a.T).tolist()


def test_extensions_see_each_others_borrows():
    a = square()
    assert probe.while_reading(a, lambda: ex.first(a.T)) == 0
    probe.while_writing(a[::2], lambda: ex.scale_(a[1::2], 1))
    for hold, call in [
        (probe.while_writing, lambda: ex.first(torch.from_numpy(a))),
        (probe.while_writing, lambda: dlferry.from_dlpack(a).tolist()),
        (probe.while_reading, lambda: ex.scale_(a[3, 3:], 2)),
        (probe.while_reading, lambda: dlferry.copyto(a, square())),
    ]:
        with pytest.raises(BufferError, match="already borrowed"):
            hold(a, call)


def test_an_extension_loaded_during_a_borrow_sees_it():
    program = """
        import array, dlferry_probe as probe
        a = array.array("f", [1])
        try:
            probe.while_writing(a, lambda: __import__("dlferry_example").total(a))
        except BufferError as error:
            print(error)
    """
    assert "already borrowed" in programs.run(program)


def test_a_borrow_is_seen_when_the_first_exchange_is_a_bare_capsule():
    """TensorFlow is given one. The stand-in passes it straight to another extension."""
    program = """
        import sys, dlferry_example as ex, dlferry_probe as probe
        from types import ModuleType, SimpleNamespace
        tensorflow = sys.modules["tensorflow"] = ModuleType("tensorflow")
        tensorflow.experimental = SimpleNamespace(dlpack=SimpleNamespace(from_dlpack=lambda x: x))
        try:
            probe.while_writing_for("tensorflow", ex.total)
        except BufferError as error:
            print(error)
    """
    assert "already borrowed" in programs.run(program)


@pytest.mark.parametrize("make", [lambda: np.ones(64, "f4"), lambda: torch.ones(64)])
def test_a_forgotten_borrow_causes_no_conflict_on_reused_memory(make):
    for _ in range(200):
        probe.forget_borrow(make())
        ex.scale_(make(), 2)
