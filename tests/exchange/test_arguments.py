"""Arguments that convert (`TensorLike`), ignore autograd (`NoGrad`) or hold several (`Items`)."""

import array
import collections
import enum
import math
import pickle
import types

import dlferry_probe as probe
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
from dlferry_probe import converted
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from PIL import Image
from support import programs
from support.forge import Forged
from support.switch import USES_PRIVATE_APIS
from torch.autograd import forward_ad

X = np.arange(6, dtype="f4").reshape(2, 3)


def seen(x, dtype="float32"):
    return converted.seen_as(x, dtype)[0].tolist()


def address(x):
    return converted.seen_as(x, "float32")[1]


def misaligned(x):
    copy = np.zeros(x.nbytes + 1, "u1")[1:].view(x.dtype).reshape(x.shape)
    copy[...] = x
    return copy


def field(x):
    records = np.zeros(x.shape, [("flag", "u1"), ("value", x.dtype)])
    records["value"] = x
    return records["value"]


def described(error):
    return "\n".join([str(error), *getattr(error, "__notes__", [])])


SHARED = {
    "numpy": lambda: X,
    "reversed": lambda: X[::-1, ::2],
    "broadcast": lambda: np.broadcast_to(X, (4, 2, 3)),
    "torch": lambda: torch.tensor(X).T,
    "jax": lambda: jnp.asarray(X),
    "buffer": lambda: array.array("f", [1, 2]),
    "Tensor": lambda: probe.kept(X),
}


@pytest.mark.parametrize("name", SHARED)
def test_what_can_be_shared_is(name):
    x = SHARED[name]()
    assert address(x) == probe.borrowed(x)[0]
    assert seen(x) == x.tolist()


def test_sharing_allocates_nothing_and_keeps_writers_out():
    for x in (X.copy(), torch.tensor(X)):
        converted.allocations_to_share(x)
        is_direct = USES_PRIVATE_APIS or isinstance(x, np.ndarray)
        assert converted.allocations_to_share(x) == 0 or not is_direct
        with pytest.raises(BufferError, match="borrow"):
            converted.while_reading(x, lambda x=x: probe.while_writing(x, int))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_memory_that_is_being_written_is_neither_shared_nor_copied(dtype):
    x = np.zeros(4, dtype)
    for source in (x, [x]):
        with pytest.raises(BufferError, match="borrow"):
            probe.while_writing(x.view("f4"), lambda source=source: seen(source))


COPIED = {
    "float64": lambda: X.astype("f8"),
    "int64, transposed": lambda: X.T.astype("i8").T,
    "bfloat16": lambda: X.astype(ml_dtypes.bfloat16),
    "fp4": lambda: (X * 0 + [[0, 1, 2], [3, 4, 6]]).astype(ml_dtypes.float4_e2m1fn),
    "misaligned": lambda: misaligned(X),
    "misaligned float64": lambda: misaligned(X.astype("f8")),
    "big-endian": lambda: X.astype(">f4"),
    "field": lambda: field(X),
    "torch": lambda: torch.tensor(X).half(),
    "negated": lambda: (torch.tensor(X) * -1j).conj().imag,
    "jax": lambda: jnp.asarray(X, "int32"),
}


@pytest.mark.parametrize("name", COPIED)
def test_what_cannot_be_shared_is_copied(name):
    x = COPIED[name]()
    assert seen(x) == x.tolist()
    with pytest.raises((TypeError, BufferError)):
        probe.borrowed(x)


class Level(enum.IntEnum):
    HIGH = 2


@pytest.mark.parametrize(
    "x",
    [
        1.5,
        7,
        True,
        Level.HIGH,
        np.float64(0.1),
        np.int8(-3),
        [],
        [[], []],
        [np.zeros((0, 3))] * 2,
        [1, 2.5, False, np.float16(4), torch.tensor(5), np.array(6)],
        ((1, 2), [3, 4]),
        [X[0], [7, 8, 9], torch.arange(3), range(3), X[1, ::-1]],
        [[X, X], [X + 1, X.astype(">f8")]],
        range(2000),
        collections.deque([1, 2]),
        torch.Size([2, 3]),
        Image.new("RGB", (2, 1), (1, 2, 3)),
        [1e-40, -0.0, 1e300, math.inf, 2**70, -(2**200)],
    ],
    ids=lambda x: type(x).__name__,
)
@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64"])
def test_numbers_and_sequences_are_read_as_numpy_reads_them(x, dtype):
    with np.errstate(over="ignore"):
        expected = np.asarray(x, dtype)
    result = np.asarray(converted.seen_as(x, dtype)[0])
    assert (result.shape, result.tobytes()) == (expected.shape, expected.tobytes())


def test_a_capsule_in_a_list_is_read_once():
    assert seen([X.__dlpack__(), X]) == [X.tolist()] * 2


def test_a_list_is_rounded_once_whatever_the_float_mode():
    assert seen([2**60 + 2**36 + 1]) == [2**60 + 2**37]
    assert seen([1 + 2**-8 + 2**-40], "bfloat16") == [1 + 2**-7]
    assert torch.set_flush_denormal(True)
    try:
        result = converted.seen_as([1e-40], "float32")[0]
    finally:
        torch.set_flush_denormal(False)
    assert result.tobytes() == np.float32(1e-40).tobytes()


def test_elements_of_several_lanes_take_the_last_axis():
    for x in ([[1, 2, 3, 4]], np.array([[1, 2, 3, 4]])):
        result = converted.seen_as(x, "float32_x2")[0]
        assert (result.shape, result.tobytes()) == ((1, 2), np.float32([1, 2, 3, 4]).tobytes())
    with pytest.raises(ValueError, match="whole elements"):
        seen([1, 2, 3], "float32_x2")


RANGES = {"bool": (0, 1), "int128": (-(2**127), 2**127 - 1)} | {
    name: (int(np.iinfo(name).min), int(np.iinfo(name).max))
    for name in ["uint8", "int8", "int32", "int64", "uint64"]
}


def check_exact(x, values, dtype):
    least, most = RANGES[dtype]
    if all(least <= value <= most and value == int(value) for value in values):
        assert seen(x, dtype) == values
    else:
        with pytest.raises(ValueError, match=f"does not fit in {dtype}|expected bools"):
            seen(x, dtype)


@pytest.mark.parametrize("dtype", RANGES)
def test_an_integer_is_exact_or_refused_at_the_ends_of_its_range(dtype):
    least, most = RANGES[dtype]
    for value in [least - 1, least, most, most + 1, 2**128, 0.5, -0.0, math.nan, math.inf]:
        check_exact([value], [value], dtype)
        check_exact([float(value)], [float(value)], dtype)
        for source in ["f2", "f4", "f8", "i2", "i8", "u8"]:
            if source[0] == "f" or np.iinfo(source).min <= value <= np.iinfo(source).max:
                with np.errstate(over="ignore"):
                    x = np.array([value, 0], source)
                for layout in (x, misaligned(x), x.repeat(2)[::2], list(x)):
                    check_exact(layout, x.tolist(), dtype)


@given(
    hnp.arrays(st.sampled_from([*"?bBhHiIqQefd"]), st.integers(0, 3)), st.sampled_from([*RANGES])
)
def test_any_integer_is_exact_or_refused(x, dtype):
    check_exact(x, x.tolist(), dtype)
    check_exact(x.tolist(), x.tolist(), dtype)


def holding_itself():
    x = []
    x.append(x)
    return x


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        ([[1, 2], [3]], ValueError, r"item \[1\]: expected shape \[2\], .* a sequence of 1"),
        ([[1, 2], 3], ValueError, r"item \[1\]: expected shape \[2\], .* got a number"),
        ([[1, [2]]], ValueError, r"item \[0\]\[1\]: expected a number, .* a sequence of 1"),
        ([X, X.T], ValueError, r"item \[1\]: expected shape \[2, 3\], .* got shape \[3, 2\]"),
        ([[], [1]], ValueError, r"item \[1\]: expected shape \[0\]"),
        ([np.zeros((0, 3)), []], ValueError, r"item \[1\]: expected shape \[0, 3\]"),
        ([[1, None]], TypeError, r"item \[0\]\[1\]: expected an array, .* got NoneType"),
        ([1, np.ma.masked], BufferError, r"item \[1\]: a masked array"),
        ([2j], TypeError, r"item \[0\]: cannot store 2j as float32"),
        ([10**400], OverflowError, r"item \[0\]: int too large"),
        (X * 1j, TypeError, "imaginary part"),
        ("12", TypeError, "a number or a sequence of those, got str"),
        ({1: 2}, TypeError, "got dict"),
        ({1}, TypeError, "got set"),
        (holding_itself(), ValueError, "nested over 64 deep"),
        ([np.zeros((1,) * 32).tolist(), 1], ValueError, r"item \[1\]"),
        ([[[[[0] * 4000] * 4000] * 4000] * 4000] * 1000, MemoryError, "allocate"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_what_cannot_be_read_is_refused(x, error, message):
    with pytest.raises(error, match=message):
        seen(x)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_memory_on_a_gpu_is_refused_and_not_fetched(dtype):
    for wrap in (lambda x: x, lambda x: [x]):
        with pytest.raises(TypeError, match="on cpu, got .* on cuda:1"):
            seen(wrap(Forged(X.tobytes(), X.shape, device=(2, 1))), dtype)


def test_a_list_that_changes_meanwhile_is_read_as_it_was():
    class Clearing:
        def __array__(self, dtype=None, copy=None):
            x.clear()
            return np.array(2)

    x = [1, Clearing(), 3]
    assert seen(x) == [1, 2, 3]


def test_a_function_of_one_rank():
    boxes = [[0, 0, 2, 3]]
    for make in (np.array, torch.tensor):
        result = converted.areas(make(boxes))
        assert (type(result), result.tolist()) == (type(make(boxes)), [6])
    assert converted.areas(boxes).tolist() == [6]
    with pytest.raises(TypeError, match=r"expected a 2-D tensor on cpu, got int64\[4\]"):
        converted.areas(np.array(boxes[0]))


def test_converting_needs_no_package_and_a_list_no_numpy():
    programs.run(
        """
        import sys
        sys.modules["dlferry"] = None
        from dlferry_probe import converted
        assert converted.areas([range(4)]).tolist() == [4]
        assert "numpy" not in sys.modules
        import numpy as np, pyarrow as pa
        boxes = pa.array([[0, 1, 2, 3]], pa.list_(pa.int8(), 4))
        assert np.asarray(converted.areas(pa.chunked_array([boxes]))).tolist() == [4]
        """
    )


def test_the_error_for_labels_can_go_to_another_process():
    class Labels:
        def __array__(self, dtype=None, copy=None):
            return np.array(["cat"])

    with pytest.raises(TypeError) as caught:
        seen([Labels()])
    copy = pickle.loads(pickle.dumps(caught.value))
    assert described(copy) == "expected an array of numbers, got one of <U3\nin item [0]"


class Subclass(torch.Tensor):
    pass


TRACKED = {
    "leaf": lambda: torch.ones(2, requires_grad=True),
    "parameter": lambda: torch.nn.Parameter(torch.ones(2)),
    "result": lambda: torch.ones(2, requires_grad=True) * 1,
    "subclass": lambda: torch.ones(2, requires_grad=True).as_subclass(Subclass),
    "dual": lambda: forward_ad.make_dual(torch.ones(2), torch.ones(2)),
}


@pytest.mark.parametrize("name", TRACKED)
def test_no_grad_covers_its_own_argument_and_no_other(name):
    with forward_ad.dual_level():
        x = TRACKED[name]()
        assert converted.dot(x, X[0, 1:]) == (3, x.data_ptr())
        assert converted.kept(x).data_ptr == x.data_ptr()
        with pytest.raises(TypeError):
            converted.dot(x.double(), x)
        for refused in (lambda: converted.dot(x, x), lambda: seen(x), lambda: seen([x])):
            with pytest.raises(BufferError, match=r"x\.detach\(\)"):
                refused()


def test_no_grad_reaches_into_lists_and_copies():
    box = torch.tensor([0.0, 0, 2, 3], requires_grad=True)
    assert converted.areas([box, 2 * box]).tolist() == [6, 24]
    result = converted.areas((box[None] * -1j).conj().imag)
    assert (result.tolist(), result.requires_grad) == ([6], False)


def test_autograd_hears_of_a_write_under_no_grad():
    layer = torch.nn.Linear(2, 1)
    expected = [(weight / 2).tolist() for weight in layer.parameters()]
    loss = layer(torch.ones(2, requires_grad=True)).sum() + (layer.bias**2).sum()
    converted.halve_(layer.parameters())
    assert [weight.tolist() for weight in layer.parameters()] == expected
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_items_take_any_iterable_or_mapping():
    arrays = [X, torch.ones(2), jnp.ones(3)]
    assert converted.sums(arrays) == converted.sums(iter(arrays)) == [15, 2, 3]
    assert converted.sums(()) == []
    assert converted.sizes(types.MappingProxyType({"a": X, "b": b"x"})) == {"a": 6, "b": 1}
    assert converted.flattened({2: [[3], 4], 1: [np.array([1, 2])]}) == b"\1\2\3\4"


@pytest.mark.parametrize(
    ("function", "x", "error", "message"),
    [
        ("sums", [X, X.astype("f8")], TypeError, r"item \[1\]: expected a float32 tensor"),
        ("sums", [misaligned(X)], BufferError, r"item \[0\]: the data .* is misaligned"),
        ("halve_", [X.copy()] * 2, BufferError, r"item \[1\]: .*borrow"),
        ("sizes", {"a": X, "b": None}, TypeError, r"item \['b'\]: expected a tensor"),
        ("sizes", {7: X}, TypeError, r"item \[7\]: .*'int'"),
        ("flattened", {5: [1, [2, 256]]}, ValueError, r"item \[5\]: item \[1\]: item \[1\]: 256"),
        ("sums", {"a": X}, TypeError, "another iterable of items, got dict"),
        ("sums", "ab", TypeError, "another iterable of items, got str"),
        ("sums", 3, TypeError, "not iterable"),
        ("sizes", [X], TypeError, "another mapping, got list"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_an_error_names_the_item(function, x, error, message):
    with pytest.raises(error, match=message):
        getattr(converted, function)(x)


def test_a_producers_own_error_is_kept_with_a_note_and_earlier_borrows_end():
    class Failing:
        def __dlpack__(self, **_):
            raise LookupError("its own")

    x = X.copy()
    with pytest.raises(LookupError, match=r"its own\nin item \[1\]"):
        converted.halve_([x, Failing()])
    assert converted.sums([x]) == [15]
