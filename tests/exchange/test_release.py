"""Memory is released as soon as its last user lets go, and no sooner."""

import gc
import mmap
import os
import weakref

import dlferry
import dlferry_example as ex
import dlferry_probe as probe
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import programs
from support.forge import Forged
from support.frameworks import aligned
from support.switch import USES_PRIVATE_APIS
from support.threads import on_a_joined_thread


class Subclass(torch.Tensor):
    pass


CROSSINGS = {
    "from_numpy": lambda x, kept: dlferry.convert(x, "torch"),
    "import": lambda x, kept: dlferry.from_dlpack(x),
    "new tensor": lambda x, kept: dlferry.zeros(1, "int8"),
    "view": lambda x, kept: kept[1:],
    "capsule": lambda x, kept: kept.__dlpack__(),
    "__array__": lambda x, kept: kept.__array__(),
    "buffer": lambda x, kept: memoryview(kept),
}


@pytest.mark.parametrize("cross", CROSSINGS.values(), ids=CROSSINGS)
def test_every_crossing_on_a_worker_thread_empties_the_queue(cross):
    def work():
        source, x, kept = Forged(bytes(12), (3,)), np.ones(2), dlferry.zeros(2, "int8")
        # Nothing says who takes a bare capsule, so its release is queued.
        torch.from_dlpack(dlferry.from_dlpack(source).__dlpack__())
        before = source.deleter_calls
        cross(x, kept)
        return before, source.deleter_calls

    assert on_a_joined_thread(work) == (0, 1)


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs Linux")
@pytest.mark.parametrize(
    "consume", [torch.from_dlpack, lambda t: torch.from_dlpack(t.__dlpack__())]
)
def test_files_loaded_on_a_worker_thread_do_not_pile_up(tmp_path, consume):
    path = tmp_path / "x.safetensors"
    dlferry.save(path, {"x": np.ones(4)})

    def work():
        for _ in range(50):
            consume(dlferry.from_dlpack(dlferry.load(path)["x"], assume_writable=True))
        with open("/proc/self/maps") as maps:
            return maps.read().count(str(path))

    assert on_a_joined_thread(work) <= 1


def test_sources_converted_on_a_worker_thread_do_not_pile_up():
    def work():
        alive = []
        for _ in range(50):
            x = np.ones((3, 2))
            alive.append(weakref.ref(x))
            dlferry.convert(x.T, "torch")
        del x
        return sum(reference() is not None for reference in alive)

    assert on_a_joined_thread(work) == 0


EXPORTS = {
    "torch": lambda x: dlferry.convert(x, "torch"),
    "torch, a view": lambda x: dlferry.convert(dlferry.from_dlpack(x)[1:], "torch")[1:],
    "into_like": lambda x: probe.like(x, torch.ones(1)),
    "torch.from_dlpack": lambda x: torch.from_dlpack(probe.kept(x)),
    "jax": lambda x: dlferry.convert(x, "jax", copy=False if len(x) == 4096 else None),
    "jnp.from_dlpack": lambda x: jnp.from_dlpack(dlferry.from_dlpack(x)),
    "numpy": lambda x: dlferry.convert(x, "numpy"),
    "pyarrow": lambda x: dlferry.convert(x, "pyarrow"),
}


@pytest.mark.parametrize("export", EXPORTS.values(), ids=EXPORTS)
@pytest.mark.parametrize("run", [lambda work: work(), on_a_joined_thread], ids=["main", "worker"])
def test_a_buffer_is_free_on_the_line_after_its_export_is_deleted(export, run):
    def work():
        data, pages = bytearray(b"abc"), mmap.mmap(-1, 4096)
        x = export(data)
        del x
        data += b"0"
        x = export(pages)
        del x
        if not USES_PRIVATE_APIS and export is EXPORTS["jax"]:
            gc.collect()  # JAX was given a NumPy array, and lets go of those only at such times.
        pages.close()
        return data

    assert run(work) == b"abc0"


LARGE = 1 << 20
MOVES = {
    "out=": lambda x: torch.cat([torch.zeros(LARGE)] * 2, out=x.resize_(0)),
    "resize_": lambda x: x.resize_(4 * LARGE).zero_(),
    "storage": lambda x: x.untyped_storage().resize_(0),
    "share_memory_": lambda x: x.share_memory_().zero_(),
    "set_": lambda x: x.set_(torch.zeros(1)),
    "data": lambda x: setattr(x, "data", torch.zeros(1)),
    "_lazy_clone": lambda x: (torch._lazy_clone(x), x.zero_()),
}
if not USES_PRIVATE_APIS:
    # A pinned storage is safe from all the others. These two move it, as after `Tensor.numpy()`.
    del MOVES["share_memory_"], MOVES["_lazy_clone"]
IMPORTS = {
    "numpy": lambda x: dlferry.convert(x, "numpy"),
    "view": lambda x: dlferry.convert(x[LARGE // 2 :], "numpy"),
    "jax": lambda x: dlferry.convert(x, "jax", copy=False),
    "Tensor": dlferry.from_dlpack,
    "extension": probe.kept,
    "subclass": lambda x: dlferry.convert(x.as_subclass(Subclass), "numpy"),
}


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
@pytest.mark.parametrize("take", IMPORTS.values(), ids=IMPORTS)
def test_an_import_stays_valid_when_pytorch_moves_its_memory(move, take):
    x = torch.full((LARGE,), 7.0)
    imported = take(x)
    try:
        move(x)
    except RuntimeError as error:
        assert not USES_PRIVATE_APIS and "not resizable" in str(error)
    reusers = [torch.zeros(LARGE) for _ in range(4)]
    assert np.unique(np.from_dlpack(imported)).tolist() == [7]
    del reusers


def lazily_cloned(x, keep):
    clone = x._lazy_clone()
    x.clone_to_keep = clone if keep else None
    return x


def memory_mapped(x, folder):
    torch.save(x, folder / "x.pt")
    return torch.load(folder / "x.pt", mmap=True)


ORIGINS = {
    "lazily cloned": lambda x, _: lazily_cloned(x, keep=False),
    "beside its lazy clone": lambda x, _: lazily_cloned(x, keep=True),
    "a result of Rust's": lambda x, _: ex.add(x, torch.zeros(LARGE)),
    "a copy by convert": lambda x, _: dlferry.convert(x, "torch", copy=True),
    "from NumPy": lambda x, _: torch.from_numpy(aligned(x.numpy())),
    "converted from NumPy": lambda x, _: dlferry.convert(aligned(x.numpy()), "torch"),
    "shared": lambda x, _: x.share_memory_(),
    "mapped": memory_mapped,
}


@pytest.mark.parametrize("origin", ORIGINS.values(), ids=ORIGINS)
@pytest.mark.parametrize("take", IMPORTS.values(), ids=IMPORTS)
def test_an_import_stays_valid_wherever_pytorch_got_the_memory(origin, take, tmp_path):
    for name in sorted(MOVES.keys() & {"resize_", "storage", "share_memory_"}):
        x = origin(torch.full((LARGE,), 7.0), tmp_path)
        # Another extension's hold comes first, and has gone by the time of the move.
        probe.kept(x), dlferry.from_dlpack(x)
        imported = take(x)
        try:
            MOVES[name](x if name != "share_memory_" or not x.is_shared() else x.clone())
        except RuntimeError as error:
            assert "not resizable" in str(error)
        del x
        reusers = [torch.zeros(LARGE) for _ in range(4)], [np.zeros(LARGE) + 1 for _ in range(4)]
        assert np.unique(np.from_dlpack(imported)).tolist() == [7], name
        del reusers, imported


@pytest.mark.holds_memory
def test_a_result_can_be_resized_as_pytorchs_own_can():
    x = torch.full((4,), 3.5)
    for result in (ex.add(x, x), dlferry.convert(np.full(4, 7), "torch", dtype="f32")):
        assert result.resize_(LARGE)[:4].tolist() == [7] * 4
        assert torch.cat([torch.ones(LARGE)] * 2, out=result.resize_(0)).sum() == 2 * LARGE
    with pytest.raises(RuntimeError, match="not resizable"):
        dlferry.convert(np.ones(4), "torch").resize_(LARGE)


def test_the_torch_table_takes_shared_memory_under_a_transform():
    shared = torch.ones(4).share_memory_()
    assert torch.func.grad(lambda w: w * ex.total(shared))(torch.ones(())) == 4


@pytest.mark.holds_memory
def test_a_lazy_view_stays_resizable():
    x = torch.ones(2, dtype=torch.complex64)
    assert dlferry.convert(x.conj().imag, "numpy").tolist() == [0, 0]
    assert x.untyped_storage().resizable()


class Intercepting(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, arguments=(), keywords=None):
        return super().__torch_function__(function, types, arguments, keywords)


@pytest.mark.parametrize("kind", [torch.Tensor, Subclass, Intercepting])
@pytest.mark.parametrize(
    "take",
    [
        *IMPORTS.values(),
        lambda x: probe.like(x, np.ones(1)),
        lambda x: probe.like(x, x),
        lambda x: dlferry.convert({"x": x}, "pyarrow"),
    ],
)
def test_an_import_that_is_stored_on_its_tensor_is_freed_with_it(kind, take):
    x = torch.ones(LARGE).as_subclass(kind)
    x.cache = take(x)
    is_alive = weakref.ref(x)
    del x
    assert is_alive() is None


@pytest.mark.holds_memory
@pytest.mark.parametrize("take", IMPORTS.values(), ids=IMPORTS)
def test_a_tensor_resizes_once_its_import_has_gone(take):
    x = torch.full((LARGE,), 7.0)
    take(x)
    assert x.resize_(2 * LARGE)[:LARGE].unique().tolist() == [7]


@pytest.mark.holds_memory
@pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="needs Linux")
def test_moved_memory_is_freed_by_the_last_import_in_any_extension():
    program = """
        import itertools, torch, dlferry, dlferry_probe as probe
        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * 4096 >> 26
        dlferry.from_dlpack(torch.ones(1)), probe.kept(torch.ones(1)), torch.ones(1 << 26)
        for order in itertools.permutations(range(3)):
            before, x = resident(), torch.ones(1 << 26)
            holders, held = [x, dlferry.from_dlpack(x), probe.kept(x)], []
            x.untyped_storage().resize_(0)
            del x
            for index in order:
                holders[index] = None
                held.append(resident() - before >= 3)
            last_import = max(order.index(1), order.index(2))
            assert held == [step < last_import for step in range(3)], (order, held)
        print("freed")
    """
    assert programs.run(program) == "freed"


def test_an_import_still_shares_with_its_tensor():
    x = torch.ones(4)
    array = dlferry.convert(x, "numpy")
    x.add_(1)
    ex.scale_(array, 2)
    assert x.tolist() == array.tolist() == [4] * 4
    assert (x.is_shared(), x.untyped_storage().resizable()) == (False, USES_PRIVATE_APIS)


def test_an_owner_is_released_with_the_last_tensor_of_another_extension():
    token = set()
    is_alive = weakref.ref(token)
    tensor = dlferry.from_dlpack(probe.holding(token))
    del token, tensor
    assert is_alive() is None
