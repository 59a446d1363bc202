"""What is saved beside the tensors comes back: containers, settings and, by example, classes."""

import collections
import dataclasses
import datetime
import enum
import functools
import json
import sys
from collections import Counter, OrderedDict, UserList, defaultdict, deque
from pathlib import Path
from types import MappingProxyType, SimpleNamespace

import dlferry
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy
import torch
from support import programs
from torch.ao.quantization import MinMaxObserver

KEY = "dlferry.structure"
Moments = collections.namedtuple("Moments", "mean rate")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture(params=["message", "file", "shards", "index"])
def round_trip(request, path):
    def run(state, **options):
        if request.param == "message":
            return dlferry.loads(dlferry.dumps(state), **options)
        target = f"{path}.index.json" if request.param == "index" else path
        dlferry.save(target, state, max_shard_size=1 if request.param == "shards" else None)
        return dlferry.load(path.parent, **options)

    return run


def test_a_nested_dict_is_saved_under_dotted_names(path):
    state = {"params": {"dense": {"kernel": jnp.ones((2, 3))}}, "": jnp.ones(1)}
    dlferry.save(path, state)
    assert set(safetensors.numpy.load_file(path)) == {"params.dense.kernel", ""}
    assert list(dlferry.load(path, nested=False)) == ["params.dense.kernel", ""]
    for nested in (None, True):
        loaded, metadata = dlferry.load(path, to="jax", nested=nested, with_metadata=True)
        assert jax.tree.all(jax.tree.map(jnp.array_equal, loaded, state)) and metadata == {}


def test_a_flat_checkpoint_stays_flat_unless_it_is_split(round_trip):
    state = torch.nn.Sequential(torch.nn.Linear(1, 1)).state_dict()
    for flat in (state, dict(state)):
        assert list(round_trip(flat)) == ["0.weight", "0.bias"]
        assert list(round_trip(flat, nested=True)["0"]) == ["weight", "bias"]


@pytest.mark.parametrize("shards", [None, 32])
@pytest.mark.parametrize("by_example", [False, True])
def test_training_resumes_from_a_checkpoint_that_was_loaded_and_saved(path, shards, by_example):
    def start(rate):
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))
        optimiser = torch.optim.Adam(model.parameters(), lr=rate)
        schedule = torch.optim.lr_scheduler.MultiStepLR(optimiser, [2])
        return {"model": model, "optimiser": optimiser, "schedule": schedule}

    def train(model, optimiser, schedule):
        optimiser.zero_grad()
        model(torch.ones(4)).square().sum().backward()
        optimiser.step()
        schedule.step()
        return [parameter.tolist() for parameter in model.parameters()]

    def state_of(parts, epoch):
        return {name: part.state_dict() for name, part in parts.items()} | {"epoch": epoch}

    first, second = start(0.1), start(0.5)
    train(**first)
    dlferry.save(path, state_of(first, 7), max_shard_size=shards)
    dlferry.save(path, dlferry.load(path), max_shard_size=shards)
    dlferry.save(path, *dlferry.load(path, nested=False, with_metadata=True), max_shard_size=shards)

    loaded = dlferry.load(path, **({"like": state_of(second, 0)} if by_example else {"to": torch}))
    assert loaded["epoch"] == 7
    for name, part in second.items():
        part.load_state_dict(loaded[name])
    assert [train(**second) for _ in range(3)] == [train(**first) for _ in range(3)]


def test_a_modules_state_keeps_the_versions_of_its_layers(path):
    dlferry.save(path, MinMaxObserver(eps=1e-3).state_dict())
    for options in ({"to": "torch"}, {"like": MinMaxObserver().state_dict()}):
        observer = MinMaxObserver()
        observer.load_state_dict(dlferry.load(path, **options))
        assert observer.eps.item() == pytest.approx(1e-3)


VALUES = [
    *(None, True, 0, -0.0, 0.1, "", "é\ud800", 1 + 2j, float("nan"), -float("inf"), -(2**64)),
    *(b"ab", b"", bytearray(b"\0\xff"), range(1, 9, 2), Path("runs/a")),
    *(np.float64(0.1), np.float16(0.5), np.int8(-3), np.uint64(2**64 - 1), np.True_),
    *(np.complex64(1j), np.complex128(0.1j), np.str_("a"), ml_dtypes.bfloat16(1.5), np.dtype("f4")),
    *(torch.Size([2, 3]), torch.Size([]), torch.float16, torch.device("cuda:1")),
    *([], (), {}, [1, [2.0, (3,)]], {3, 1}, frozenset({(1, "a")}), deque([1, 2], maxlen=5)),
    *(Counter({30: 2, 80: 1}), Counter(np.array([4, 4])), OrderedDict(b=1, a=2)),
    *(defaultdict(list, a=[1]), defaultdict(None), SimpleNamespace(rate=np.float32(0.5))),
    {None: 1, True: 2, 2.5: 3, (1, ("a", b"b")): 4, 2**70: 5, "a.b": 6, torch.int8: np.int8(7)},
    {"tensor": "x", "version": 3},
]


@pytest.mark.parametrize("value", VALUES, ids=ascii)
def test_a_value_comes_back_equal_and_of_its_type(round_trip, value):
    for state in ({"value": value}, [{"inner": value}]):
        for loaded in (round_trip(state), round_trip(round_trip(state), like=state)):
            assert repr(loaded) == repr(state)
    assert type(round_trip([value])[0]) is type(value)


def test_the_structure_is_strict_json_even_for_odd_numbers():
    state = {"values": [float("nan"), float("inf"), 10**5000]}
    message = dlferry.dumps(state)
    text = dlferry.loads(message, nested=False, with_metadata=True)[1][KEY]
    json.loads(text, parse_constant=pytest.fail)
    assert dlferry.loads(message)["values"][1:] == state["values"][1:]


def test_no_cast_or_target_changes_a_value_that_is_stored_as_a_tensor(path):
    values = {"text": b"ab", "best": np.float64(0.1), "key": jax.random.key(1)}
    state = values | {"w": np.ones(2)}
    for dtype in ("bf16", {"int": "int8", "float64": "bf16"}):
        dlferry.save(path, state, dtype=dtype)
        saved = dlferry.load(path, to="jax")
        dlferry.save(path, state)
        for loaded in (saved, dlferry.load(path, to="torch", dtype=dtype)):
            assert "bfloat16" in str(loaded.pop("w").dtype) and repr(loaded) == repr(values)
    assert safetensors.numpy.load_file(path)["text"].tolist() == [97, 98]


@pytest.mark.parametrize("algorithm", ["threefry2x32", "rbg"])
def test_random_keys_go_on_where_they_were(round_trip, algorithm):
    keys = jax.random.split(jax.random.key(3, impl=algorithm))
    loaded = round_trip({"keys": keys})["keys"]
    assert loaded.dtype == keys.dtype
    assert jax.random.normal(loaded[1]) == jax.random.normal(keys[1])


class Colour(enum.IntEnum):
    RED = 1


def with_attributes(container, **attributes):
    vars(container).update(attributes)
    return container


@pytest.mark.parametrize(
    "value",
    [
        *(object(), len, int, Colour.RED, datetime.date(2020, 1, 1), range(2**2000)),
        *(np.datetime64("2020-01-01"), np.bytes_(b"a"), np.dtype(ml_dtypes.float8_e5m2)),
        *({Moments(1, 2): 0}, {Moments(1, 2)}, {Colour.RED: 0}, {torch.ones(1): 0}),
        *(with_attributes(OrderedDict(), both=[np.ones(1), len]), type("Blob", (bytes,), {})(b"a")),
        with_attributes(OrderedDict(), keys=np.ones(1)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_could_not_come_back_is_refused_with_its_place_and_a_remedy(path, value):
    with pytest.raises(TypeError, match=r"(?s)'run\.odd.*in its place"):
        dlferry.save(path, {"run": {"odd": value}})
    assert not list(path.parent.iterdir())


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["w", "moments"], meta_fields=["name", "apply"]
)
@dataclasses.dataclass(frozen=True)
class Registered:
    w: object
    moments: Moments
    name: str
    apply: object


@jax.tree_util.register_pytree_node_class
class Pair:
    def __init__(self, first, second):
        self.first, self.second = first, second

    def tree_flatten(self):
        return (self.first, self.second), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


@dataclasses.dataclass
class Progress:
    best: object

    def __post_init__(self):
        self.seen = 0


class Config(dict):
    pass


def test_an_example_restores_the_classes_and_the_file_the_values(round_trip):
    def make(n):
        moments = Moments(jnp.full(2, n), 0.5 * n)
        return Registered(Pair(jnp.full(3, 2.0 * n), None), moments, f"run {n}", jnp.sin)

    loaded = round_trip(make(1), like=make(0))
    assert jax.tree.structure(loaded) == jax.tree.structure(make(1))
    assert jax.tree.all(jax.tree.map(np.array_equal, loaded, make(1)))
    assert isinstance(loaded.w.first, jax.Array) and loaded.apply is jnp.sin
    assert round_trip(make(1), like=jax.eval_shape(lambda: make(0))).moments.mean.devices()

    plain = round_trip(make(1))
    assert (plain.keys(), plain["moments"]["rate"]) == ({"w", "moments", "name"}, 0.5)
    assert round_trip(plain, like=make(0)).name == "run 1"


def test_an_example_restores_other_containers_and_each_framework(round_trip):
    def make(n):
        progress, config = Progress(np.full(1, n)), Config(dict.fromkeys(range(n), "grown"))
        progress.seen, config.note = n, f"note {n}"
        weight = torch.nn.Parameter(torch.full((1,), float(n)))
        counts = defaultdict(lambda: "default", a=n)
        return progress, config, counts, MappingProxyType({"in": weight, "out": weight}), [0.5] * n

    progress, config, counts, weights, losses = round_trip(make(2), like=make(0))
    assert (type(progress), type(progress.best)) == (Progress, np.ndarray)
    assert (progress.best, progress.seen, losses) == (2, 2, [0.5, 0.5])
    assert (type(config), config, config.note) == (Config, {0: "grown", 1: "grown"}, "note 2")
    assert (counts["a"], counts["b"], type(weights)) == (2, "default", MappingProxyType)
    assert weights["in"] is weights["out"] and weights["in"].requires_grad and weights["in"] == 2
    assert round_trip(make(1), like=make(3))[-1] == [0.5]


def test_an_example_places_arrays_on_its_devices():
    program = """
        import dlferry, jax, numpy as np
        jax.config.update("jax_num_cpu_devices", 2)
        mesh = jax.sharding.Mesh(np.array(jax.devices()), ("x",))
        sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("x"))
        state = {"w": jax.device_put(jax.numpy.arange(4), sharding)}
        for like in (state, {"w": jax.ShapeDtypeStruct((4,), "int32", sharding=sharding)}):
            w = dlferry.loads(dlferry.dumps(state), like=like)["w"]
            print(w, w.sharding == sharding)
    """
    assert programs.run(program).splitlines() == ["[0 1 2 3] True"] * 2


def test_jax_does_not_share_a_buffer_that_can_be_refilled():
    message = dlferry.dumps({"w": np.ones(16, "f4")})
    buffer = dlferry.zeros(len(message), "uint8")
    dlferry.copyto(buffer, message)
    loaded = dlferry.loads(buffer, like={"w": jnp.ones(1)})
    dlferry.copyto(buffer, bytes(len(message)))
    assert loaded["w"].sum() == 16


def test_an_example_goes_with_a_target_and_with_casts(path):
    like = Moments(jnp.zeros(2), 0)
    dlferry.save(path, Moments(np.ones(2), 3))
    assert type(dlferry.load(path, like=like, to="torch").mean) is torch.Tensor
    assert dlferry.load(path, like=like, dtype="bf16").mean.dtype == jnp.bfloat16
    assert dlferry.load(path, like=like, narrow=True).mean.dtype == jnp.float32
    with pytest.raises(ValueError, match="cannot go with like="):
        dlferry.load(path, like=like, nested=False)


X = np.ones(1)


@pytest.mark.parametrize(
    ("saved", "like", "fault"),
    [
        ({"a": X}, {"a": X, "b": X}, "'b' in like= is not in the file"),
        ([X], [X, X], "'1' in like= is not in the file"),
        ({"m": {"mean": X}}, {"m": Moments(X, 1)}, "'m.rate' in like= is not in the file"),
        ({"mean": X, "rate": 1, "more": 2}, Moments(X, 1), "no place for 'more'"),
        ({"a": X}, {"a": {"b": X}}, "'a' in like= is a dict"),
        ({"a": [X]}, {"a": X}, "'a' in like= is an array"),
        ({"a": 1}, {"a": X}, "'a' in like= is an array"),
        ({"a": "text"}, {"a": np.array(1)}, "'a' in like= is an array"),
        ({"a": None}, {"a": X}, "'a' in like= holds an array"),
        ({"ema": None}, {"ema": {"w": X}}, "'ema' in like= holds an array"),
        (OrderedDict(), with_attributes(OrderedDict(), x=X), "'x' in like= is not in the file"),
        (with_attributes(OrderedDict(mean=1, rate=2), x=X), Moments(1, 2), "no place for 'x'"),
    ],
)
def test_an_example_that_does_not_fit_is_refused(saved, like, fault):
    with pytest.raises(ValueError, match=fault):
        dlferry.loads(dlferry.dumps(saved), like=like)


def test_a_setting_may_differ_from_its_example(round_trip):
    state = {"step": 7, "best": np.float32(1), "tags": None}
    like = {"step": jnp.int32(0), "best": torch.zeros(()), "tags": ["a"]}
    assert round_trip(state, like=like) == state


def test_arrays_that_the_example_lacks_return_to_their_frameworks(round_trip):
    state = {"seen": X, "new": [torch.ones(1), jnp.ones(1), X, torch.from_numpy(X)]}
    for like in ({"seen": X, "new": []}, {}):
        assert list(map(type, round_trip(state, like=like)["new"])) == list(map(type, state["new"]))
    assert set(map(type, round_trip(state)["new"])) == {dlferry.Tensor}


def test_an_unknown_or_unimported_framework_gives_way_to_the_examples_usual_one(path, monkeypatch):
    like = {"seen": X, "model": [torch.ones(1), torch.ones(1)]}
    dlferry.save(path, like | {"new": [dlferry.zeros(1, "float32"), jnp.ones(1)]})
    monkeypatch.delitem(sys.modules, "jax")
    assert set(map(type, dlferry.load(path, like=like)["new"])) == {torch.Tensor}
    assert "jax" not in sys.modules


@pytest.mark.parametrize("base", [dict, OrderedDict, list, tuple, deque, UserList])
def test_attributes_are_stored_where_they_can_be(round_trip, base):
    kind = type("Batch", (base,), {})
    members = {"w": 1} if issubclass(base, dict) else ["w"]
    state = with_attributes(kind(members), fn=len, tag="saved", mask=np.ones(1))
    state.itself = state
    plain = round_trip(state)
    assert isinstance(plain, list if base is UserList else base) and list(plain) == ["w"]
    assert vars(plain).keys() == {"tag", "mask"}
    for saved in (state, plain):
        loaded = round_trip(saved, like=with_attributes(kind(members), fn=abs, mask=np.zeros(1)))
        assert (type(loaded), loaded.fn, loaded.tag) == (kind, abs, "saved")
        assert type(loaded.mask) is np.ndarray and loaded.mask == 1


def test_a_dict_may_compute_its_attributes(round_trip):
    class Munch(dict):
        __dict__ = property(lambda self: {key: dict(value) for key, value in self.items()})

    state = Munch(a={"w": X})
    assert type(round_trip(state)) is dict and type(round_trip(state, like=state)) is Munch


def test_a_subclass_of_str_is_text_and_a_user_list_a_list(round_trip):
    state = {"torch": torch.__version__, "losses": UserList([1])}
    assert repr(round_trip(state)) == repr({"torch": str(torch.__version__), "losses": [1]})
    losses = round_trip(state, like={"losses": UserList()})["losses"]
    assert (type(losses), losses) == (UserList, [1])


def test_dotted_names_that_collide_are_refused(path):
    for state in ({"a.b": X, "a": {"b": X}}, {"a": {1: X, "1": X}}):
        with pytest.raises(ValueError, match="two tensors get the dotted name 'a.[b1]'"):
            dlferry.save(path, state)
    for names in (["a", "a.b.c"], ["a.b.c", "a"]):
        dlferry.save(path, dict.fromkeys(names, X))
        with pytest.raises(ValueError, match="'a' and 'a.b.c' collide"):
            dlferry.load(path, nested=True)
        assert list(dlferry.load(path)) == names


def test_nesting_has_a_limit():
    loop = {}
    loop["self"] = loop
    with pytest.raises(RecursionError, match="100 deep"):
        dlferry.dumps(loop)
    deep = functools.reduce(lambda inner, _: OrderedDict(a=inner), range(100), 1)
    assert dlferry.loads(dlferry.dumps(deep), like=deep) == deep
    with pytest.raises(ValueError, match="100 deep"):
        dlferry.loads(dlferry.dumps({"." * 10**6: X}), nested=True)


def with_structure(structure):
    return safetensors.numpy.save({"x": X}, {KEY: structure})


@pytest.mark.parametrize(
    "node",
    [
        *('{"tensor":"y"}', "[]", "{", '{"dict":[1]}', '{"dict":[[[],1]]}', "[" * 10**5),
        *('{"this":[]}', '{"defaultdict":[[],"this"]}', '{"torch.dtype":["onnx"]}'),
        *('{"stored":["x","bytes"]}', '{"stored":["x","bytearray"]}'),
        *('{"numpy.dtype":["O"]}', '{"stored":["x","this"]}', '{"stored":["x","jax.key","no"]}'),
        *('{"deque":[{"range":[1000000000000]}]}', '{"numpy.scalar":["|i1",999]}', '{"int":[]}'),
    ],
    ids=lambda node: node[:30],
)
def test_a_bad_structure_is_refused_and_imports_nothing(node):
    before = set(sys.modules)
    message = with_structure(f'{{"dict":[["x",{node}]]}}')
    with pytest.raises(ValueError, match="nested=False"):
        dlferry.loads(message)
    assert not {"this", "torch.onnx"} & (set(sys.modules) - before)
    assert list(dlferry.loads(message, nested=False)) == ["x"]


VAST = {"range": [0, 10**12, 1]}
COLLIDING = [n * sys.hash_info.modulus for n in range(40_000)]


@pytest.mark.parametrize(
    "node",
    [
        *({tag: [pairs]} for tag in ("Counter", "SimpleNamespace") for pairs in (VAST, [VAST])),
        *({"OrderedDict": it} for it in ([[VAST], []], [[], VAST], [[], [VAST]])),
        *({"OrderedDict": [[], [[name, 1]]]} for name in ("keys", "__dlpack__", 1)),
        *({tag: [VAST]} for tag in ("dict", "bytes", "torch.Size", "Path")),
        *({"defaultdict": [[VAST], None]}, {"deque": [VAST, None]}, {"attributed": [VAST, []]}),
        *({"dict": [[n, 0] for n in COLLIDING]}, {"set": COLLIDING}, {"frozenset": COLLIDING}),
        {"range": [0, {"int": ["f" * 10**6]}, {"int": ["f" * 500_000]}]},
    ],
    ids=lambda node: json.dumps(node)[:50],
)
def test_a_structure_that_would_be_slow_or_misbehave_is_refused(node):
    with pytest.raises(ValueError, match="it is corrupt"):
        dlferry.loads(with_structure(json.dumps({"dict": [["x", {"tensor": "x"}], ["y", node]]})))


def test_keys_that_could_not_be_loaded_are_not_saved():
    for value in (set(COLLIDING[:200]), dict.fromkeys(COLLIDING[:200])):
        with pytest.raises(ValueError, match="keys have one hash"):
            dlferry.dumps([value])


@pytest.mark.parametrize("value", [b"12", bytearray(b"12")])
def test_tied_bytes_are_decoded_once(path, value):
    dlferry.save(path, [value] * 3, ties="once")
    first, *others = dlferry.load(path)
    assert first == value and all(other is first for other in others)
    tensors = dlferry.load(path, nested=False)
    parsed = [{"float": [{"stored": [name, "bytes"]}]} for name in tensors]
    with pytest.raises(ValueError, match="it is corrupt"):
        dlferry.loads(dlferry.dumps(tensors, {KEY: json.dumps(parsed)}))


def test_a_later_format_asks_for_an_upgrade():
    with pytest.raises(ValueError, match="format 3.*upgrade dlferry"):
        dlferry.loads(with_structure('{"version":3}'))


def test_a_structure_that_outlives_its_tensors():
    message = dlferry.dumps({"a": {"w": X}, "epoch": 7})
    tensors, metadata = dlferry.loads(message, nested=False, with_metadata=True)
    assert dlferry.loads(dlferry.dumps(tensors | {"new": X}, metadata)).keys() == {
        "a",
        "epoch",
        "new",
    }
    for other in ({}, tensors | {"epoch": 8}):
        with pytest.raises(ValueError, match="describes another state"):
            dlferry.dumps(other, metadata)
