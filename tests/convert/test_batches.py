"""`convert` and `explain` on what people hold: mixed dtypes, labels, an environment's step."""

import datetime
import enum
import pathlib
import re
import types
import warnings

import array_api_compat.numpy
import array_api_compat.torch
import dlferry
import dlferry_probe as probe
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pytest
import torch
from support.frameworks import aligned
from support.pairs import jax_x64

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
both_calls = pytest.mark.parametrize("call", [dlferry.convert, dlferry.explain])


def dtypes_of(batch):
    return {name: dlferry.from_dlpack(array).dtype for name, array in batch.items()}


def one_of_each(*dtypes):
    return {dtype: np.ones(2, dtype) for dtype in dtypes}


@both_calls
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("token", [7, 50257])
@pytest.mark.parametrize(("dtype", "kind"), [("bfloat16", "float"), ("int64", "int")])
def test_one_dtype_for_integers_and_floats_is_refused(call, order, token, dtype, kind):
    batch = [{"ids": np.array([token])}, np.ones(1, "f4")][::order]
    with pytest.raises(ValueError, match=re.escape(f'dtype={{"{kind}": "{dtype}"}}')):
        call(batch, "torch", dtype=dtype)


LOSSES = [
    (np.int64([50256]), "int16", 32767),
    (np.int64([50256]), "bfloat16", 50176),
    (np.int32([-1]), "uint32", 0),
    (np.int64([2**24 + 1]), "float32", 2**24),
    (np.uint8([2]), "bool", True),
    (np.int32([70000]), "float16", 65504),
    (np.float32([70000]), "float16", 65504),
    (np.float64([-1e300]), "float32", float(np.finfo("f4").min)),
    (np.float32([500]), "float8_e4m3fn", 448),
    (np.float32([np.inf]), "float8_e4m3fn", 448),
    (np.float32([300]), "uint8", 255),
    (np.float32([np.nan]), "int32", 0),
    (np.complex128([1e300j]), "complex64", float(np.finfo("f4").max) * 1j),
]


@both_calls
@pytest.mark.parametrize(("bad", "dtype", "nearest"), LOSSES, ids=repr)
def test_a_cast_in_a_container_loses_no_value(call, bad, dtype, nearest):
    x = np.ones((700, 1500), bad.dtype)
    x[651, 1499] = bad[0]
    for layout in (x, x.T, x[::-1, 1::2], x.astype(x.dtype.newbyteorder()), torch.from_numpy(x)):
        with pytest.raises(ValueError, match=rf"item \['a'\]\[0\]: .* does not fit in {dtype}"):
            call({"a": [layout]}, "torch", dtype=dtype)
    call([x[:651]], "torch", dtype=dtype)
    clamped = call([bad], "torch", dtype=dtype, saturate=True)
    assert call is dlferry.explain or dlferry.from_dlpack(clamped[0]).item() == nearest


def test_a_cast_in_a_container_rounds_floats_and_keeps_what_is_not_finite():
    batch = {"x": np.float32([0.1, 65519, -np.inf, np.nan]), "ids": np.int64([-2048, 2**15])}
    result = dlferry.convert(batch, "numpy", dtype={"float": "f16", "int": "f16"})
    for name, array in batch.items():
        np.testing.assert_array_equal(result[name], array.astype("f2"), strict=True)


def test_one_arrays_own_cast_is_numpys():
    for dtype in ("int16", {"int": "int16"}):
        assert dlferry.convert(np.array([50256]), "torch", dtype=dtype).item() == -15280
    assert dlferry.convert(np.float32([70000]), "torch", dtype="f16").item() == np.inf


@both_calls
@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: {"x": x}])
def test_narrowing_makes_no_float_infinite(call, wrap):
    with pytest.raises(ValueError, match="1e300 does not fit in float32.*jax_enable_x64"):
        call(wrap(np.array([1.0, 1e300])), "jax", narrow=True)
    call(wrap(np.array([0.1, np.inf, np.nan])), "jax", narrow=True)


@pytest.mark.parametrize("dtypes", [("uint8", "int64"), ("float32", "float64", "bool")])
def test_one_dtype_for_one_kind_is_taken(dtypes):
    result = dlferry.convert(one_of_each(*dtypes), "torch", dtype="f16")
    assert set(dtypes_of(result).values()) == {"float16"}


def test_a_mapping_casts_by_kind_and_a_dtype_comes_before_its_kind():
    batch = one_of_each("float32", "float64", "float16", "int64", "uint8", "bool", "complex128")
    rules = {np.float16: torch.float16, "float": "bf16", "int": "int32", "complex": "complex64"}
    assert list(dtypes_of(dlferry.convert(batch, "torch", dtype=rules)).values()) == [
        *("bfloat16", "bfloat16", "float16", "int32", "int32", "bool", "complex64")
    ]
    ids = dlferry.convert(batch, "torch", dtype=types.MappingProxyType({"float": "f16"}))["int64"]
    assert ids.data_ptr() == batch["int64"].ctypes.data
    assert dlferry.convert(batch["float64"], "numpy", dtype={"f64": "f32"}).dtype == "f4"
    explained = dlferry.explain(batch, "torch", dtype={"bool": "uint8"})
    assert [name for name, why in explained.items() if why.copies] == ["bool"]


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"floats": "f16"}, '"float", "int" and "complex"'),
        ({float: "f16"}, '"float", "int" and "complex"'),
        ({"float": "float"}, "dtype"),
        ({"f32": "f16", "float32": "bf16"}, "both float16 and bfloat16"),
    ],
)
def test_a_mapping_that_is_unclear_is_refused(rules, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dlferry.convert({"x": np.ones(1)}, "torch", dtype=rules)


def test_a_cast_keeps_tied_weights_tied():
    w = torch.arange(4.0).reshape(2, 2)
    views = {"a": w.detach(), "b": w.detach(), "turned": w.T, "row": w[0], "copy": w.clone()}
    result = dlferry.convert(views, "torch", dtype="bf16")
    assert result["a"] is result["b"]
    assert len({array.data_ptr() for array in result.values()}) == 4
    assert all(result[name].tolist() == view.tolist() for name, view in views.items())


@pytest.mark.parametrize("to", ["jax", "torch"])
def test_a_copy_that_the_target_needs_keeps_tied_weights_tied(to):
    w = np.arange(4, dtype="f4")
    result = dlferry.convert({"a": w[::-1], "b": w[::-1], "other": w}, to)
    assert result["a"] is result["b"]
    assert (result["a"].tolist(), result["other"].tolist()) == ([3, 2, 1, 0], [0, 1, 2, 3])


def vector_step():
    environments = gymnasium.make_vec("Taxi-v4", 3), gymnasium.make_vec("CartPole-v1", 3, "sync")
    for environment in environments:
        environment.reset(seed=0)
        yield environment.step(np.zeros(3, int))
        environment.close()


def test_a_vector_environments_step_reaches_jax_and_pytorch():
    for step in vector_step():
        with pytest.raises(BufferError, match="narrow=True"):
            dlferry.convert(step, "jax")
        ours, theirs = dlferry.convert(step, "jax", narrow=True), jax.device_put(step)
        assert jax.tree.structure(ours) == jax.tree.structure(theirs)
        for got, expected in zip(*map(jax.tree.leaves, (ours, theirs)), strict=True):
            np.testing.assert_array_equal(got, expected, strict=True)
        shared = jax.tree.leaves(dlferry.convert(step, "torch", narrow=True))
        assert [x.data_ptr() for x in shared] == [x.ctypes.data for x in jax.tree.leaves(step)]


def test_narrowing_happens_only_where_64_bits_are_lacking():
    batch = one_of_each("float64", "int64", "uint64", "complex128", "int16")
    narrowed = dtypes_of(dlferry.convert(batch, "jax", narrow=True))
    assert list(narrowed.values()) == ["float32", "int32", "uint32", "complex64", "int16"]
    assert "int64 to int32" in dlferry.explain(batch, "jax", narrow=True)["int64"].reason
    with jax_x64():
        assert list(dtypes_of(dlferry.convert(batch, "jax", narrow=True)).values()) == list(batch)
    with pytest.raises(BufferError, match="copy=False"):
        dlferry.convert(batch, "jax", narrow=True, copy=False)


@pytest.mark.parametrize(
    "layout",
    [lambda x: x, lambda x: x.T[::-1], lambda x: aligned(x, skew=1), lambda x: x.astype(">i8")],
)
def test_narrowing_keeps_every_integer_that_fits(layout):
    x = layout(np.linspace(-(2**31), 2**31 - 1, 6000).astype("i8").reshape(60, 100))
    assert dlferry.convert(x, "jax", narrow=True).tolist() == x.tolist()


@both_calls
@pytest.mark.parametrize(
    ("dtype", "value"), [("i8", 2**40), ("i8", 2**31), ("i8", -(2**31) - 1), ("u8", 2**32)]
)
def test_an_integer_that_does_not_fit_raises(call, dtype, value):
    for position in (0, 517, 1000):
        x = np.zeros(1001, dtype)
        x[position] = value
        with pytest.raises(ValueError, match=f"{value} does not fit.*jax_enable_x64"):
            call({"x": x}, "jax", narrow=True)


def test_narrowing_beside_the_other_options():
    large = np.array([2.0**40])
    with pytest.raises(ValueError, match="does not fit"):
        dlferry.convert(large, "jax", dtype="int64", narrow=True)
    clamped = dlferry.convert(large.astype("i8"), "jax", narrow=True, saturate=True)
    assert clamped.tolist() == [2**31 - 1]
    assert dlferry.convert(np.uint64([2**32 - 1]), "jax", narrow=True).tolist() == [2**32 - 1]
    small = aligned(np.int32([3]))
    shared = dlferry.convert(small, "jax", dtype="int64", narrow=True, copy=False)
    assert shared.unsafe_buffer_pointer() == small.ctypes.data


@pytest.mark.parametrize(("xp", "dtype"), [(np, "int64"), (torch, "int64"), (jnp, "int32")])
def test_rust_returns_indices_in_the_dtype_that_a_framework_indexes_with(xp, dtype):
    x = xp.asarray([5.0, 6.0, 7.0])
    indices = probe.indices_like([2, 0], x)
    assert (dlferry.from_dlpack(indices).dtype, x[indices].tolist()) == (dtype, [7, 5])
    with pytest.raises(ValueError, match="does not fit"):
        probe.indices_like([2**31 if xp is jnp else 2**63], x)


def test_an_extensions_errors_advise_no_keyword_of_convert():
    for x, example in [(np.ones(1), jnp.ones(1)), (np.ones(1, bool), pa.array([1]))]:
        with pytest.raises(BufferError, match="cast it first") as caught:
            probe.like(x, example)
        assert "=" not in str(caught.value)


class Colour(enum.IntEnum):
    RED = 1


LABELS = [
    Colour.RED,
    enum.Enum("Mode", "TRAIN").TRAIN,
    pathlib.Path("cat.png"),
    datetime.date(2024, 1, 2),
    datetime.datetime(2024, 1, 2),
    datetime.timedelta(1),
    np.array(["cat", "dog"]),
    np.array([b"cat"]),
    np.array([None, np.ones(1)], object),
    np.array(["2024-01-02"], "M8[D]"),
    np.datetime64("2024"),
    pa.array(["cat", None]),
    jax.random.key(0),
]


@both_calls
@pytest.mark.parametrize("label", LABELS, ids=lambda label: type(label).__name__)
def test_a_label_passes_through_a_container_but_is_no_array(call, label):
    assert call({"x": np.ones(1), "label": label}, "torch")["label"] is label
    with pytest.raises((TypeError, BufferError)):
        call(label, "torch")


@both_calls
@pytest.mark.parametrize("other", [object(), len, {1}, range(3), np.float32, torch.float32])
def test_any_other_object_passes_through_on_request(call, other):
    batch = [np.ones(1), other]
    with pytest.raises(TypeError, match='others="keep"'):
        call(batch, "torch")
    assert call(batch, "torch", others="keep")[1] is other


def test_bytes_are_an_array_unless_others_are_kept():
    batch = {"jpeg": b"ab", "buffer": bytearray(b"ab"), "class": np.ndarray}
    assert dlferry.convert(batch, "torch", others="keep") == batch
    assert dlferry.convert([b"ab"], "torch")[0].tolist() == [97, 98]


def test_keeping_others_hides_no_fault_of_an_array():
    for x in (np.ones(1, np.longdouble), np.ma.array([1], "i4", mask=[1]), np.ones(1)):
        with pytest.raises(BufferError):
            dlferry.convert([x], "jax", others="keep")
    with pytest.raises(ValueError, match='others="keep"'):
        dlferry.convert([], "jax", others="skip")


@pytest.mark.parametrize(
    ("to", "kind"),
    [
        (torch, torch.Tensor),
        ("pt", torch.Tensor),
        (array_api_compat.torch, torch.Tensor),
        (np, np.ndarray),
        (array_api_compat.numpy, np.ndarray),
        (jnp, jax.Array),
        (jax, jax.Array),
        (pa, pa.Tensor),
        (dlferry, dlferry.Tensor),
        (types.SimpleNamespace(from_dlpack=np.from_dlpack), np.ndarray),
    ],
    ids=lambda value: getattr(value, "__name__", None),
)
def test_the_target_may_be_a_module_or_a_namespace(to, kind):
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        result = dlferry.convert(np.arange(3, dtype="f4")[::-1], to)
    assert isinstance(result, kind)
    assert dlferry.from_dlpack(result).tolist() == [2, 1, 0]


def test_a_module_of_no_arrays_is_refused():
    with pytest.raises(TypeError, match="got module pathlib"):
        dlferry.convert(np.ones(1), pathlib)
