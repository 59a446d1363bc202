"""Eight threads at once. `make test-free-threaded` runs these with no GIL to take turns by."""

import sys
import sysconfig

import dlferry
import dlferry_example as ex
import dlferry_probe as probe
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import programs
from support.forge import Forged
from support.stress import eventually, together

FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))


def test_the_modules_leave_the_gil_as_it_was(monkeypatch):
    monkeypatch.delenv("PYTHON_GIL", raising=False)
    program = """
        import sys, dlferry, dlferry_cuda_example, dlferry_example, dlferry_probe
        print(getattr(sys, "_is_gil_enabled", lambda: True)())
    """
    assert programs.run(program) == str(not FREE_THREADED)


def test_without_a_gil_results_share_no_reference_count():
    for result in ex.ones(1), ex.ones_numpy(1).base:
        assert (sys.getrefcount(type(result)) > 1 << 30) == FREE_THREADED


@pytest.mark.parametrize("version", [None, (1, 4)])
def test_one_thread_wins_each_capsule(version):
    source = Forged(np.float32([1, 2, 3]).tobytes(), (3,))
    capsules = [source.capsule(version) for _ in range(3000)]
    consumers = [ex.total, lambda x: ex.total(probe.kept(x)), lambda x: sum(probe.borrowed(x)[3])]
    consumers.append(lambda x: sum(dlferry.from_dlpack(x).tolist()))
    front = 0

    def work(index):
        nonlocal front
        won = []
        # All go for the first capsule that is not known to be taken, so that they collide.
        while (number := front) < len(capsules):
            try:
                assert consumers[index % 4](capsules[number]) == 6
                won.append(number)
            except BufferError as error:
                assert "already been consumed" in str(error)
            front = max(front, number + 1)
        return won

    assert sorted(sum(together(work), [])) == list(range(len(capsules)))
    assert len(source.threads) == len(capsules)


@pytest.mark.parametrize("make", [np.float32, torch.tensor, jnp.array], ids=["np", "torch", "jax"])
def test_one_array_is_imported_and_exported_by_all(make):
    x = make([1.0, 2.0, 3.0])
    before = sys.getrefcount(x)
    shared = [dlferry.from_dlpack(x)]

    def work(_):
        for _ in range(100):
            for source in (x, shared[0]):
                assert ex.total(source) == 6
                assert np.from_dlpack(probe.kept(source)).tolist() == [1, 2, 3]
                assert dlferry.convert(source, "torch").tolist() == [1, 2, 3]

    together(work)
    shared.clear()
    assert eventually(lambda: sys.getrefcount(x) == before)


def test_writers_to_one_array_exclude_each_other():
    total, one = np.zeros(256, "f4"), np.ones(256, "f4")

    def work(index):
        done = 0
        for _ in range(500):
            try:
                if index % 2:
                    ex.add_into(total, one)
                else:
                    probe.while_writing(total, lambda: np.add(total, one, out=total))
                done += 1
            except BufferError:
                pass
        return done

    done = sum(together(work))
    assert done and set(total) == {done}


def test_autograd_learns_of_every_write():
    def work(_):
        x = torch.zeros(4)
        for writes in range(1, 301):
            ex.scale_(x, 2)
            assert x._version == writes
        for _ in range(300):
            probe.fill_detached(x, 1)
        # Another thread may have taken the last notice, and not yet delivered it.
        assert eventually(lambda: x._version == 600)

    together(work)


def test_first_uses_race():
    program = """
        import dlferry, dlferry_example as ex, dlferry_probe as probe
        import ml_dtypes, numpy as np, pytest, torch
        from support.stress import together

        x = np.ones(4, "f4")
        first_uses = [
            lambda: ex.total(x),
            lambda: ex.total(ex.ones_numpy(4)),
            lambda: ex.total(ex.ones_torch(4)),
            lambda: ex.total(probe.kept(torch.ones(4))),
            lambda: sum(probe.borrowed(x)[3]),
            lambda: ex.total(np.ones(4, ml_dtypes.bfloat16)),
            lambda: dlferry.convert(x, "numpy", dtype="bfloat16").sum(),
            lambda: dlferry.convert(x, "torch").sum(),
        ]
        print(together(lambda i: all(use() == 4 for use in first_uses[i:] + first_uses[:i])))
        # All three extensions ended up with one borrow table.
        for read in (ex.total, lambda x: dlferry.from_dlpack(x).tolist()):
            with pytest.raises(BufferError, match="already borrowed"):
                probe.while_writing(x, lambda: read(x))
    """
    assert programs.run(program) == str([True] * 8)
