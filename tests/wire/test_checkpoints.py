"""`load` and `save` with frameworks, casts and ties, and the files of earlier releases."""

import os
import re
from collections import Counter, defaultdict, deque
from pathlib import Path, PurePosixPath
from types import SimpleNamespace

import dlferry
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
import safetensors.numpy
import safetensors.torch
import torch

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def mapped_file(address):
    """The file that is mapped at an address."""
    with open("/proc/self/maps") as maps:
        for span, *_, name in map(str.split, maps):
            start, end = (int(edge, 16) for edge in span.split("-"))
            if start <= address < end:
                return name


@pytest.mark.parametrize("to", ["torch", np])
def test_loaded_arrays_are_mapped_and_writable_and_the_file_stays(path, to):
    dlferry.save(path, {"w": np.ones((64, 64), "f4"), "none": np.ones(0), "step": np.array(7)})
    before = path.read_bytes()
    loaded = dlferry.load(path, to=to)
    if os.path.exists("/proc/self/maps"):
        assert mapped_file(dlferry.from_dlpack(loaded["w"]).data_ptr) == str(path)
    loaded["w"] *= 3
    assert (loaded["w"].sum(), loaded["none"].shape, loaded["step"]) == (3 * 4096, (0,), 7)
    assert path.read_bytes() == before
    assert dlferry.load(path)["step"] == 7 and dlferry.load(path, to=to)["w"].sum() == 4096


@pytest.mark.parametrize("shards", [None, 1])
@pytest.mark.parametrize("to", [None, "torch", "numpy", "jax"])
def test_a_copy_outlasts_a_change_to_the_files(path, to, shards):
    dlferry.save(path, {name: np.ones(5000, "f4") for name in "ab"}, max_shard_size=shards)
    loaded = dlferry.load(path, to=to, copy=True)
    for file in path.parent.iterdir():
        file.write_bytes(bytes(file.stat().st_size))
    assert [x.tolist() for x in loaded.values()] == [[1] * 5000] * 2


def test_autograd_notices_a_write_to_a_loaded_weight(path):
    dlferry.save(path, {"w": torch.ones(3)})
    w = dlferry.load(path, to="torch")["w"]
    loss = (torch.ones(3, requires_grad=True) * w).sum()
    dlferry.copyto(w, np.zeros(3))
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_load_converts_as_convert_does(path):
    dlferry.save(path, {"ids": np.array([50257]), "w": np.ones(16)})
    cast = dlferry.load(path, dtype={"float": "bf16"})
    assert [(type(x), x.dtype) for x in cast.values()] == [
        (dlferry.Tensor, "int64"),
        (dlferry.Tensor, "bfloat16"),
    ]
    with pytest.raises(BufferError, match="(?s)narrow=True.*ids"):
        dlferry.load(path, to="jax")
    narrowed, metadata = dlferry.load(path, to=jnp, narrow=True, with_metadata=True)
    assert (narrowed["ids"].tolist(), narrowed["w"].dtype, metadata) == ([50257], "float32", {})
    with pytest.raises(ValueError, match="unknown framework"):
        dlferry.load(path, to="cuda")


def test_one_dtype_for_integers_and_floats_is_refused(path):
    tensors = {"ids": np.array([7]), "w": np.ones(1)}
    remedy = re.escape('dtype={"float": "bfloat16"}')
    with pytest.raises(ValueError, match=remedy):
        dlferry.save(path, tensors, dtype="bf16")
    assert not path.exists()
    dlferry.save(path, tensors)
    for options in ({}, {"to": "torch"}, {"like": tensors}):
        with pytest.raises(ValueError, match=remedy):
            dlferry.load(path, dtype="bf16", **options)


@pytest.mark.parametrize("shards", [None, 1])
@pytest.mark.parametrize(
    ("value", "dtype", "clamped"),
    [(50256, "int16", 32767), (50256, "bfloat16", 50176), (70000.0, "float16", 65504)],
)
def test_a_cast_that_loses_a_value_names_the_entry(path, value, dtype, clamped, shards):
    # The value lies in the last of several pieces.
    x = np.zeros(3 << 20, np.asarray(value).dtype)
    x[-1] = value
    state, rule = {"first": x[:1], "batch": {"x": x}}, {x.dtype: dtype}
    dlferry.save(path, state, max_shard_size=shards)
    files = sorted(os.listdir(path.parent))
    with pytest.raises(ValueError, match=rf'"batch\.x": {int(value)}.*saturate=True'):
        dlferry.save(path, state, dtype=rule, max_shard_size=shards)
    assert sorted(os.listdir(path.parent)) == files
    with pytest.raises(ValueError, match=rf"'batch\.x'.*{int(value)}.*saturate=True"):
        dlferry.load(path, dtype=rule)
    assert dlferry.load(path, dtype=rule, saturate=True)["batch"]["x"][-1].item() == clamped
    dlferry.save(path, state, dtype=rule, saturate=True, max_shard_size=shards)
    assert dlferry.load(path)["batch"]["x"][-1].item() == clamped


@pytest.mark.parametrize("options", [{"to": "jax"}, {"like": {"w": jnp.ones(1)}}])
def test_narrowing_is_checked_too(path, options):
    dlferry.save(path, {"w": np.array([1e300])})
    with pytest.raises(ValueError, match="'w'.*does not fit in float32"):
        dlferry.load(path, narrow=True, **options)
    loaded = dlferry.load(path, narrow=True, saturate=True, **options)
    assert loaded["w"] == np.finfo("f4").max


@pytest.mark.parametrize("dtype", [{"float": "bf16"}, "bf16"])
def test_a_kinds_cast_leaves_an_optimisers_step_alone(path, dtype):
    weight = torch.nn.Parameter(torch.ones(2))
    weight.grad = torch.ones(2)
    optimiser = torch.optim.Adam([weight])
    for _ in range(301):
        optimiser.step()
    for saving, loading in [(dtype, None), (None, dtype)]:
        dlferry.save(path, optimiser.state_dict(), dtype=saving)
        state = dlferry.load(path, to="torch", dtype=loading)["state"][0]
        assert (state["step"].item(), state["exp_avg"].dtype) == (301, torch.bfloat16)
    assert dlferry.load(path, dtype={"float32": "bf16"})["state"][0]["step"].item() == 300


@pytest.mark.parametrize("options", [{"to": "jax"}, {"like": {"n": jnp.ones(())}}])
def test_a_spared_tensor_is_narrowed_for_a_target_that_lacks_its_dtype(path, options):
    for value, dtype in [(301, {"int": "int8"}), (301.0, "bf16"), (301.0, {"float": "float32"})]:
        dlferry.save(path, {"n": np.array(value)})
        n = dlferry.load(path, dtype=dtype, **options)["n"]
        assert (n.item(), n.itemsize) == (301, 4)
    dlferry.save(path, {"n": np.array(2**40)})
    with pytest.raises(ValueError, match="'n'.*does not fit in int32"):
        dlferry.load(path, dtype={"int": "int32"}, **options)
    with pytest.raises((TypeError, BufferError), match="narrow=True"):
        dlferry.load(path, dtype={"float": "float32"}, **options)


def test_the_advice_for_both_kinds_reaches_an_integer_with_no_axes(path):
    state = {"w": np.ones(2), "n": np.array(3)}
    dlferry.save(path, state)
    for call in (dlferry.load, lambda path, dtype: dlferry.save(path, state, dtype=dtype)):
        with pytest.raises(ValueError, match='{"float": "float32"}.*add "int64": "float32"'):
            call(path, dtype="float32")
    loaded = dlferry.load(path, dtype={"float": "float32", "int64": "float32"})
    assert loaded["w"].dtype == loaded["n"].dtype == "float32"


@pytest.mark.parametrize("dtype", ["bfloat16", "float64", "float8_e5m2"])
def test_a_cast_while_saving_is_pytorchs(path, dtype):
    large = torch.randn(1500, 1501)
    floats = {"large": large, "turned": large.T, "one": large[0, :1], "none": large[:0]}
    dlferry.save(path, floats | {"ids": torch.arange(3)}, dtype={"float": dtype})
    stored = safetensors.torch.load_file(path)
    assert stored.pop("ids").tolist() == [0, 1, 2]
    for name, x in floats.items():
        expected = x.to(getattr(torch, dtype))
        assert stored[name].dtype == expected.dtype
        assert torch.equal(stored[name].double(), expected.double())


def test_an_impossible_cast_is_refused_before_anything_is_written(path):
    for x, dtype in [
        (np.ones(1, "c8"), "f32"),
        (np.ones(1), "int128"),
        (np.ones(3), "float4_e2m1fn"),
    ]:
        with pytest.raises((TypeError, ValueError), match='tensor "x"'):
            dlferry.save(path, {"x": x}, dtype=dtype)
    assert not os.listdir(path.parent)


def test_parameters_are_saved(path):
    layer = torch.nn.Linear(2, 3)
    parameters = dict(layer.named_parameters())
    dlferry.save(path, parameters)
    assert path.read_bytes() == dlferry.dumps(parameters) == dlferry.dumps(dict(layer.state_dict()))


def tied_weights():
    w = torch.arange(4096.0).reshape(64, 64)
    return {"in": w.detach(), "turned": w.T, "row": w[0], "out": w.detach(), "a": w[:0], "b": w[:0]}


@pytest.mark.parametrize("shards", [None, 1])
@pytest.mark.parametrize("dtype", [None, "float64"])
def test_tied_weights_are_stored_once_and_come_back_tied(path, dtype, shards):
    tensors = tied_weights()
    dlferry.save(path, tensors, {"a": "b"}, dtype=dtype, ties="once", max_shard_size=shards)
    files = path.parent.glob("*.safetensors")
    stored = [name for file in files for name in safetensors.torch.load_file(file)]
    assert sorted(stored) == ["a", "b", "in", "row", "turned"]
    for options in ({}, {"to": "torch"}, {"to": "jax", "dtype": "float32"}):
        loaded, metadata = dlferry.load(path, with_metadata=True, **options)
        assert loaded["in"] is loaded["out"] and metadata == {"a": "b"}
        assert {k: x.tolist() for k, x in loaded.items()} == {
            k: x.tolist() for k, x in tensors.items()
        }


@pytest.mark.parametrize("shards", [None, 1])
@pytest.mark.parametrize("dtype", [None, "float64"])
def test_by_default_tied_weights_are_stored_under_each_name_and_come_back_tied(path, dtype, shards):
    tensors = tied_weights() | {"twin": tied_weights()["in"]}
    dlferry.save(path, tensors, dtype=dtype, max_shard_size=shards)
    files = path.parent.glob("*.safetensors")
    assert {name for file in files for name in safetensors.torch.load_file(file)} == tensors.keys()
    for options in ({}, {"to": "torch"}, {"to": "numpy", "copy": True}, {"dtype": "float32"}):
        loaded, metadata = dlferry.load(path, with_metadata=True, **options)
        assert (list(loaded), metadata) == (list(tensors), {})
        assert loaded["in"] is loaded["out"] and loaded["twin"] is not loaded["in"]
    loaded = dlferry.loads(dlferry.dumps(tensors))
    assert loaded["in"] is loaded["out"]


def test_weights_that_another_program_has_trained_apart_are_not_tied_again(path):
    dlferry.save(path, tied_weights())
    with safetensors.safe_open(path, "np") as file:
        tensors, metadata = {name: file.get_tensor(name) for name in file.keys()}, file.metadata()  # noqa: SIM118
    tensors["out"][-1, -1] = -1
    loaded = dlferry.loads(safetensors.numpy.save(tensors, metadata))
    assert (loaded["in"][-1, -1].item(), loaded["out"][-1, -1].item()) == (4095, -1)


def test_ties_that_are_stored_once_survive_other_programs(path):
    dlferry.save(path, tied_weights(), ties="once")
    assert dlferry.loads(path.read_bytes())["out"].shape == (64, 64)
    with safetensors.safe_open(path, "np") as file:
        metadata = file.metadata()
    untied = safetensors.numpy.save({"in": np.ones(1), "out": np.zeros(1)}, metadata)
    assert dlferry.loads(untied)["out"].tolist() == [0]
    assert dlferry.loads(safetensors.numpy.save({}, metadata)) == {}
    with pytest.raises(ValueError, match="dlferry.ties"):
        dlferry.loads(safetensors.numpy.save({}, {"dlferry.ties": "[1]"}))
    with pytest.raises(ValueError, match="reserved"):
        dlferry.save(path, {}, metadata)
    with pytest.raises(ValueError, match='ties="once"'):
        dlferry.save(path, {}, ties=True)


def test_a_descriptor_is_no_link_to_replace(path):
    with open(path, "w+b") as file:
        dlferry.save(f"/dev/fd/{file.fileno()}", {})
        assert os.pread(file.fileno(), 1000, 0) == dlferry.dumps({})


def test_the_order_of_safetensors_arguments_is_named(path):
    with pytest.raises(TypeError, match=re.escape("save(path, tensors)")):
        dlferry.save({"x": np.ones(1)}, path)


FIXTURES = Path(__file__).parents[1] / "fixtures"


def as_lists(state):
    if isinstance(state, dict):
        return {key: as_lists(value) for key, value in state.items()}
    if isinstance(state, (list, tuple)):
        return type(state)(map(as_lists, state))
    return state.tolist() if hasattr(state, "tolist") else state


def test_checkpoints_of_format_1_load_whole():
    state = dlferry.load(FIXTURES / "checkpoint-1")
    assert state == {"model": {"in.w": 2, "out.w": 2}, "state": {0: (3, [0.5, None])}, "step": 7}
    assert state["model"]["in.w"] is state["model"]["out.w"]

    def load(name, **options):
        return as_lists(dlferry.load(FIXTURES / "aaf5a78" / name, **options))

    w, b = [1, 2], [3]
    assert load("ties-once.safetensors", with_metadata=True) == (
        {"in": w, "out": w, "b": b},
        {"epoch": "7"},
    )
    assert load("structure.safetensors") == {
        "chain": ({"mean": w, "count": 3}, [b, {}]),
        "by_id": {2: 0.5, "a.b": None},
        "limits": [np.inf, 2**70, True, "é"],
    }
    # This file does not say that it was nested.
    assert load("dicts.safetensors") == {"dense.kernel": w, "dense.bias": b}
    nested = {"dense": {"kernel": w, "bias": b}}
    assert load("dicts.safetensors", nested=True) == nested
    assert load("dicts.safetensors", like={"dense": {"bias": np.ones(1)}}) == nested
    for options in ({}, {"variant": "fp16"}):
        assert load("variant", **options) == {"w": w, "b": b}


def test_the_checkpoint_of_format_2_loads_whole_and_is_still_what_we_write(tmp_path):
    stored = FIXTURES / "checkpoint-2"
    state = dlferry.load(stored)
    assert state["model"] == {"in.w": 2, "out.w": 2}
    assert state["model"]["in.w"] is state["model"]["out.w"]
    assert state["model"]._metadata == {"": {"version": 3}}
    assert repr(state["values"]) == repr(
        [b"ab", bytearray(b"c"), np.float32(0.5), np.complex128(1j), np.dtype("<i2"), 2**70]
        + [np.nan, 2j, range(3), {(1, b"k")}, frozenset(), Path("a/b"), PurePosixPath("c")]
        + [torch.Size([2]), torch.bfloat16, torch.device("cpu"), Counter("aab"), deque([1], 2)]
        + [defaultdict(list), SimpleNamespace(rate=0.1)]
    )
    assert state["key"] == jax.random.key(7)
    # With an example, each array goes back to the framework that the file records.
    dlferry.save(tmp_path, dlferry.load(stored, like={}), max_shard_size=4)
    ours, theirs = ({f.name: f.read_bytes() for f in it.iterdir()} for it in (tmp_path, stored))
    assert ours == theirs
