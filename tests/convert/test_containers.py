"""`convert` gives back the same kind of container with every array converted, or refuses."""

import collections
import configparser
import dataclasses
import signal
import types

import dlferry
import jax
import numpy as np
import pytest
import torch
from torch.fx.immutable_collections import immutable_list


@pytest.mark.parametrize("call", [dlferry.convert, dlferry.explain])
@pytest.mark.parametrize(
    "x", [[[1.0, 2.0], [3.0, 4.0]], ((1,), [2]), [[[True]]], [1, [2, 3]], [[], [1]]]
)
def test_nested_sequences_of_plain_values_are_refused(call, x):
    with pytest.raises(TypeError, match="make an array of them first"):
        call(x, "torch")


def test_plain_values_beside_an_array_pass_through():
    x, labels = dlferry.convert([np.ones(1), [[1, 2], [3]]], "torch")
    assert (type(x), labels) == (torch.Tensor, [[1, 2], [3]])
    assert dlferry.convert([[], []], "torch") == [[], []]


class OwnAttributes(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


class Mirrored(dict):
    def __init__(self, **items):
        super().__init__(**items)
        vars(self).update(items)


class InSlots(dict):
    __slots__ = ("step", "x")

    def __init__(self, **items):
        super().__init__(**items)
        self.x, self.step = items["x"], items["step"]


class ByGetattr(dict):
    def __getattr__(self, name):
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None

    __setattr__ = dict.__setitem__


@pytest.mark.parametrize("kind", [OwnAttributes, Mirrored, InSlots, ByGetattr])
def test_a_dict_whose_items_are_attributes_too(kind):
    x = np.ones(2)
    batch = kind(x=x, step=3)
    result = dlferry.convert(batch, "torch")
    assert (type(result), list(result), result.step) == (kind, ["x", "step"], 3)
    assert result.x is result["x"]
    assert type(result.x) is torch.Tensor
    assert batch.x is batch["x"] is x


class Pair(tuple):
    def __new__(cls, *items):
        pair = super().__new__(cls, items)
        pair.first = items[0]
        return pair


class Row(list):
    def __init__(self, *items):
        super().__init__(items)
        self.first = items[0]


@pytest.mark.parametrize("kind", [Pair, Row])
def test_a_sequence_that_is_built_from_separate_arguments(kind):
    x = np.ones(2)
    original = kind(x, np.zeros(1))
    result = dlferry.convert(original, "torch")
    assert (type(result), [type(item) for item in result]) == (kind, [torch.Tensor] * 2)
    assert result.first is result[0]
    assert original.first is original[0] is x


def test_a_sequence_whose_constructor_takes_the_members_is_built_by_it():
    class Indexed(list):
        def __init__(self, items):
            super().__init__(items)
            self.by_index = dict(enumerate(self))

    result = dlferry.convert(Indexed([np.ones(1)]), "torch")
    assert type(result.by_index[0]) is torch.Tensor
    frozen = dlferry.convert(immutable_list([np.ones(1)]), "torch")
    assert (type(frozen), type(frozen[0])) == (immutable_list, torch.Tensor)


def test_containers_with_state_or_written_in_c():
    best = dlferry.convert(torch.ones(2, 3).max(0), "numpy")
    assert (type(best), type(best.values)) == (torch.return_types.max, np.ndarray)
    groups = dlferry.convert(collections.defaultdict(list, x=np.ones(1)), "torch")
    assert (type(groups["x"]), groups["new"]) == (torch.Tensor, [])


class CopiesAsItself(dict):
    def __copy__(self):
        return self


class KeepsFirstValue(dict):
    __setitem__ = dict.setdefault


@pytest.mark.parametrize("kind", [CopiesAsItself, KeepsFirstValue])
def test_a_container_that_cannot_be_rebuilt_is_refused_untouched(kind):
    x = np.ones(1)
    batch = kind(x=x)
    with pytest.raises(TypeError, match=r"pass dict\(x\)"):
        dlferry.convert(batch, "torch")
    assert batch["x"] is x
    assert type(dlferry.convert(dict(batch), "torch")["x"]) is torch.Tensor


class Stored(collections.abc.Mapping):
    """Its constructor takes no mapping, and a shallow copy shares its store."""

    def __init__(self, source, x):
        self.source, self._store = source, {"x": x}

    def __getitem__(self, key):
        return self._store[key]

    def __iter__(self):
        return iter(self._store)

    def __len__(self):
        return len(self._store)


class Writable(Stored, collections.abc.MutableMapping):
    def __setitem__(self, key, value):
        self._store[key] = value

    def __delitem__(self, key):
        del self._store[key]


class Encoding(collections.UserDict):
    def __init__(self, source, x):
        super().__init__(x=x)
        self.source = source


@pytest.mark.parametrize("kind", [Stored, Writable, Encoding])
def test_any_mapping_keeps_its_type_and_state(kind):
    x = np.ones(2)
    batch = kind("camera", x)
    result = dlferry.convert(batch, "torch")
    assert (type(result), result.source, list(result)) == (kind, "camera", ["x"])
    assert result["x"].data_ptr() == x.ctypes.data
    assert batch["x"] is x


@pytest.mark.parametrize("kind", [types.MappingProxyType, collections.ChainMap])
def test_the_standard_librarys_mappings(kind):
    store = {"x": np.ones(2), 1: None}
    result = dlferry.convert(kind(store), "torch")
    assert (type(result), type(result["x"]), result[1]) == (kind, torch.Tensor, None)
    assert type(store["x"]) is np.ndarray


@pytest.mark.parametrize("options", [{}, {"frozen": True}, {"frozen": True, "slots": True}])
def test_a_dataclass(options):
    @dataclasses.dataclass(**options)
    class Sample:
        x: object
        scale: dataclasses.InitVar[int]
        scaled: object = dataclasses.field(init=False)
        name: str = "cat"

        def __post_init__(self, scale):
            object.__setattr__(self, "scaled", self.x * scale)

    sample = Sample(np.ones(1), 3)
    result = dlferry.convert(sample, "torch")
    assert (type(result), type(result.x), result.name) == (Sample, torch.Tensor, "cat")
    assert torch.equal(result.scaled, torch.tensor([3.0], dtype=torch.float64))
    assert type(sample.x) is type(sample.scaled) is np.ndarray
    assert not dlferry.explain(sample, "torch").x.copies


def test_a_deque_a_user_list_and_a_namespace():
    x = np.ones(1)
    batch = [collections.deque([x], 4), collections.UserList([x]), types.SimpleNamespace(x=x)]
    frames, items, record = result = dlferry.convert(batch, "torch")
    assert [type(item) for item in result] == [type(item) for item in batch]
    assert (frames.maxlen, type(frames[0])) == (4, torch.Tensor)
    assert frames[0] is items[0] is record.x
    assert batch[0][0] is batch[1][0] is batch[2].x is x


@pytest.mark.parametrize(
    "register",
    [
        lambda kind: jax.tree_util.register_pytree_node(
            kind, lambda n: ([n.x, None], n.static), lambda static, xs: kind(xs[0], static)
        ),
        lambda kind: torch.utils._pytree.register_pytree_node(
            kind, lambda n: ([n.x, None], n.static), lambda xs, static: kind(xs[0], static)
        ),
    ],
    ids=["jax", "torch"],
)
def test_a_registered_pytree_node(register):
    class Node:
        def __init__(self, x, static):
            self.x, self.static = x, static

    register(Node)
    result = dlferry.convert(Node(Node({"y": np.ones(1)}, b"in"), len), "torch")
    assert (type(result), result.static, result.x.static) == (Node, len, b"in")
    assert type(result.x.x["y"]) is torch.Tensor


def test_an_object_met_twice_is_converted_once():
    nest = [np.ones(1)]
    for _ in range(80):
        nest = [nest, nest]
    result = dlferry.convert(nest, "torch", dtype="float32")
    for _ in range(80):
        assert result[0] is result[1]
        result = result[0]
    assert result[0].tolist() == [1]
    with pytest.raises(ValueError, match="over 250000 more times"):
        dlferry.convert(nest, "numpy", copy=True)


@pytest.mark.parametrize("dtype", [None, "float32"])
@pytest.mark.parametrize("make", [np.ones, torch.ones, lambda n: memoryview(np.ones(n))])
def test_copy_gives_each_entry_memory_of_its_own(make, dtype):
    a = make(2)
    layer = {"w": a}
    batch = {"online": a, "target": a, "view": a[:], "layers": [layer, layer]}
    result = dlferry.convert(batch, "torch", copy=True, dtype=dtype)
    arrays = [result[name] for name in ("online", "target", "view")]
    arrays += [layer["w"] for layer in result["layers"]]
    assert len({array.data_ptr() for array in arrays}) == 5
    assert all(array.tolist() == [1, 1] for array in arrays)


def test_copy_separates_members_that_are_attributes_too():
    class Aliased(dict):
        def __init__(self, **members):
            super().__init__(members)
            self.__dict__ = self

    class Mirrored(dict):
        def __init__(self, **members):
            super().__init__(members)
            vars(self).update(members)

    a = np.ones(2)
    for kind in (Aliased, Mirrored):
        result = dlferry.convert(kind(online=a, target=a), "torch", copy=True)
        assert result.online is result["online"] and result.target is result["target"]
        assert result.online.data_ptr() != result.target.data_ptr()


def test_plain_values_met_twice_are_refused_at_once():
    nest = [1.0]
    for _ in range(80):
        nest = [nest, nest]
    with pytest.raises(TypeError, match="make an array"):
        dlferry.convert(nest, "torch")


def test_ctrl_c_is_heard_between_arrays():
    # Casting these runs no Python code, which would hear the signal by itself.
    many = [np.broadcast_to(np.float32(i), 1 << 18) for i in range(2000)]
    end = dlferry.zeros(1, "int8").__dlpack__()
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            dlferry.convert([*many, end], "numpy", dtype="uint8")
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    # It stopped before it had consumed the capsule.
    assert dlferry.from_dlpack(end).tolist() == [0]


def test_a_mapping_without_arrays_need_not_be_rebuilt():
    settings = configparser.ConfigParser({"rate": "0.1"})["DEFAULT"]
    assert dlferry.convert([np.ones(1), settings], "torch")[1] is settings
