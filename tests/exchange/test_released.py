"""An extension built from the last release works beside one built from the working tree.

Both are tests/extensions/probe. `make test-released` builds them, and runs this once for each
value of FIRST_LOADED, since the first extension in a process tracks the borrows of all.
"""

import gc
import os
import pickle
import weakref

import dlferry
import numpy as np
import pytest
import torch
from support import programs, releases
from support.fake_cuda import on_double

pytestmark = pytest.mark.slow

BOTH_WAYS = [("released", "current"), ("current", "released")]


@pytest.fixture(scope="module")
def builds():
    first = os.environ["FIRST_LOADED"]
    loaded = {}
    for name in (first, dict(BOTH_WAYS)[first]):
        loaded[name] = releases.load(name)
        loaded[name].borrowed(square())
    assert type(loaded["released"].from_vec(1, 0)) is not type(loaded["current"].from_vec(1, 0))
    return loaded


@pytest.fixture(params=BOTH_WAYS, ids="-then-".join)
def pair(request, builds):
    return [builds[name] for name in request.param]


def square():
    return np.arange(16, dtype="f4").reshape(4, 4)


@pytest.mark.parametrize(
    ("held", "wanted"),
    [
        (np.s_[:], np.s_[:]),
        (np.s_[:2], np.s_[1:]),
        (np.s_[:], np.s_[3, 3:]),
        (np.s_[:, ::2], np.s_[::-2, 2:]),
        (np.s_[::2, 1], np.s_[2]),
    ],
)
def test_an_alias_is_refused_if_either_writes(pair, held, wanted):
    one, other = pair
    a = square()
    for hold, take in [
        (one.while_writing, other.while_writing),
        (one.while_writing, other.while_reading),
        (one.while_reading, other.while_writing),
    ]:
        with pytest.raises(BufferError, match="already borrowed"):
            hold(a[held], lambda take=take: take(a[wanted], list))
    assert one.while_reading(a[held], lambda: other.while_reading(a[wanted], list)) == []
    assert other.while_writing(a, list) == []


@pytest.mark.parametrize(
    ("held", "wanted"),
    [
        (np.s_[:2], np.s_[2:]),
        (np.s_[::2], np.s_[1::2]),
        (np.s_[:, :2], np.s_[:, 2:]),
        (np.s_[::-2, ::2], np.s_[::2, 1::2]),
    ],
)
def test_views_that_interleave_can_be_written_together(pair, held, wanted):
    one, other = pair
    a = square()
    assert one.while_writing(a[held], lambda: other.while_writing(a[wanted], list)) == []


def test_a_view_with_gaps_along_eight_axes_is_described_exactly(pair):
    """That is as many as the pattern that extensions share can hold."""
    one, other = pair
    a = np.zeros([4] * 8, "f4")
    view = a[(np.s_[::3],) * 7 + (np.s_[::2],)]
    last, gap = a.ravel()[-2:-1], a.ravel()[1:2]
    assert one.while_writing(view, lambda: other.while_writing(gap, list)) == []
    with pytest.raises(BufferError, match="already borrowed"):
        one.while_writing(view, lambda: other.borrowed(last))


@pytest.mark.parametrize(("first", "second"), BOTH_WAYS)
def test_an_extension_loaded_during_a_borrow_sees_it(first, second):
    program = f"""
        import array
        from support.releases import load
        a = array.array("f", [1])
        try:
            load({first!r}).while_writing(a, lambda: load({second!r}).borrowed(a))
        except BufferError as error:
            print(error)
    """
    assert "already borrowed" in programs.run(program)


@pytest.mark.parametrize(("first", "second"), BOTH_WAYS)
def test_a_borrow_from_before_an_extension_joined_is_seen(first, second):
    program = f"""
        import array
        from support.releases import load
        host = load({first!r})
        host.borrowed(array.array("f", [1]))
        try:
            load({second!r}).while_writing_for("numpy", host.borrowed)
        except BufferError as error:
            print(error)
    """
    assert "already borrowed" in programs.run(program)


def test_a_tensor_crosses_with_its_address_and_strides(pair):
    one, other = pair
    view = square()[::-1, 1::2]
    tensor = one.kept(view)
    wanted = (view.ctypes.data, [4, 2], [-4, 2], view.ravel().tolist(), False)
    assert other.borrowed(tensor) == other.borrowed(other.kept(tensor)) == wanted
    assert type(other.like(other.from_vec(2, 0), tensor)).__name__ == "Tensor"


def test_a_tensor_is_written_unless_it_is_read_only(pair):
    one, other = pair
    tensor = one.from_vec(3, 0)
    other.fill_detached(tensor, 5)
    assert tensor.tolist() == [5, 5, 5]
    with pytest.raises(BufferError, match="read-only"):
        other.fill_detached(one.kept(np.frombuffer(bytes(8), "f4")), 5)


def test_memory_is_released_with_the_last_tensor(pair, builds):
    one, other = pair
    token = set()
    alive = weakref.ref(token)
    tensor = other.kept(one.holding(token))
    del token
    gc.collect()
    assert alive() is not None and tensor.tolist() == [0, 1, 2, 3]
    del tensor
    builds["released"].kept(b"")  # It drops an owner's references at its next call.
    assert alive() is None


@pytest.mark.parametrize(
    "write",
    [
        lambda one, other, x: other.fill_detached(one.kept(x)[1:], 2),
        lambda one, other, x: one.fill_on_thread(other.kept(one.kept(x)), 2),
    ],
    ids=["one way", "there and back"],
)
def test_autograd_notices_a_write_through_the_other(builds, write):
    """The extension that imports the tensor watches its addresses, whoever writes to them."""
    one = builds["current"]
    other = builds["released"]
    saved = torch.ones(3)
    loss = (torch.ones(3, requires_grad=True) * saved).sum()
    other.borrowed(one.kept(saved))
    assert saved._version == 0
    write(one, other, saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_released_tensor_pickles_and_shares_through_the_current_package(builds):
    tensor = builds["released"].from_vec(3, 0)
    assert pickle.loads(pickle.dumps(tensor)).tolist() == tensor.share().tolist() == [1, 1, 1]


@on_double
def test_a_gpu_tensor_crosses_in_order(gpu):
    cupy = gpu.install_cupy()
    released = releases.load("released")
    cupy.use("first")
    stream = cupy.stream.ptr
    tensor = released.kept(dlferry.from_dlpack(cupy.array([0]).fill(7)))
    assert gpu.consume(dlferry.from_dlpack(tensor), stream) == [7]


@on_double
def test_within_one_release_a_tensor_crosses_with_its_stream_and_keeps_that_alive(gpu):
    cupy = gpu.install_cupy()
    builds = [releases.load(name) for name in BOTH_WAYS[0]]
    # The capsule's name, which its repr shows in quotes, has the release.
    tables = [repr(getattr(build.from_vec(1, 0), "_sibling_table", "")) for build in builds]
    if tables[0].split('"')[1:2] != tables[1].split('"')[1:2]:
        return
    for one, other in (builds, builds[::-1]):
        for cross in (other.kept, lambda x, one=one, other=other: one.like(x, other.kept(x))):
            cupy.use("first")
            first, stream = weakref.ref(cupy.stream), cupy.stream.ptr
            tensor = cross(one.kept(cupy.array([0]).fill(7)))
            cupy.use("later")
            assert first() is not None
            assert gpu.consume(tensor, stream) == [7]
            del tensor
            gpu.eventually(lambda first=first: first() is None)
