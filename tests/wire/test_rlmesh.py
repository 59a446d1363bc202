"""`dlferry.rlmesh`, against the `rlmesh` and `protobuf` packages."""

import pickle
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import rlmesh
import torch
from dlferry import rlmesh as wire
from dlferry.rlmesh import Spec
from support.rlmesh_messages import SpaceSpec, SpaceValue

FIXTURES = Path(__file__).parents[1] / "fixtures"
RELEASE, BETA = "0.1.0", "0.1.0-beta.3"
NAMES = {
    RELEASE: "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64",
    BETA: "bool uint8 int32 int64 float16 float32 float64 int8 int16 uint16 uint32 uint64 bfloat16",
}


@pytest.mark.parametrize("numbering", NAMES)
def test_dtype_numbers(numbering):
    names = ["unspecified", *NAMES[numbering].split()]
    for number, name in enumerate(names):
        assert wire.dtype_from_number(number, numbering) == name
        assert wire.dtype_to_number(name, numbering) == number
    assert wire.dtype_to_number(torch.float32, numbering) == names.index("float32")
    assert wire.dtype_from_number(np.int32(2), numbering) == "uint8"
    for number in (-1, len(names), 2**40):
        with pytest.raises(ValueError, match=f"unknown dtype number {number}"):
            wire.dtype_from_number(number, numbering)


def test_what_has_no_number_is_refused():
    with pytest.raises(TypeError, match="0.1.0 has no dtype bfloat16"):
        Spec((2,), "bfloat16").encode(RELEASE)
    with pytest.raises(TypeError, match="no dtype complex64"):
        wire.encode_leaf(np.ones(2, np.complex64))
    with pytest.raises(ValueError, match="0.1.0-beta.3"):
        wire.dtype_from_number(1, "latest")


@pytest.mark.parametrize("dtype", NAMES[RELEASE].split())
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3, 4)])
def test_leaves_agree_with_rlmesh(dtype, shape):
    array = np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype).T
    theirs = rlmesh.Tensor.from_dlpack(array)
    leaf = wire.encode_leaf(array)
    assert leaf == theirs.tobytes() == wire.encode_leaf(theirs)
    rebuilt = rlmesh.Tensor(leaf, array.shape, dtype)
    np.testing.assert_array_equal(np.from_dlpack(rebuilt), array, strict=True)
    ours = wire.decode_leaf(theirs.tobytes(), Spec.of(theirs))
    np.testing.assert_array_equal(np.from_dlpack(ours), array, strict=True)


def test_decoding_shares_aligned_memory():
    buffer = np.zeros(17, np.uint8)
    aligned = wire.decode_leaf(buffer[:16], Spec((2,), "float64"))
    shifted = wire.decode_leaf(buffer[1:], Spec((2,), "float64"))
    assert aligned.data_ptr == buffer.ctypes.data and shifted.data_ptr % 8 == 0
    assert aligned.readonly and shifted.readonly
    assert wire.decode_leaf(b"\2\0\xff", Spec((3,), "bool")).tolist() == [True, False, True]


def test_batches():
    members = [np.arange(3, dtype=np.int32)[::-1], torch.ones(3, dtype=torch.int32), jnp.arange(3)]
    batch, spec = wire.encode_batch(members), Spec((3,), "int32")
    assert batch == np.stack(members).tobytes()
    assert wire.decode_batch(batch, spec, 3).tolist() == [[2, 1, 0], [1, 1, 1], [0, 1, 2]]
    assert wire.decode_batch(wire.encode_batch([]), spec, 0).shape == (0, 3)
    for count, cause in [(2, "expected 24 bytes"), (-1, "negative"), (2**62, "overflows")]:
        with pytest.raises(ValueError, match=cause):
            wire.decode_batch(batch, spec, count)
    with pytest.raises(ValueError, match="one shape"):
        wire.encode_batch([np.ones(2), np.ones(3)])


LOW, HIGH = np.int16([[-1, -2, -3]]), np.int16([[1, 2, 300]])
BOXES = [
    ((None, None), {"unbounded": True}),
    ((-1, 300), {"uniform": {"low": b"\xff\xff", "high": b"\x2c\x01"}}),
    ((LOW, HIGH), {"elementwise": {"low": LOW.tobytes(), "high": HIGH.tobytes()}}),
]


@pytest.mark.parametrize(("bounds", "box"), BOXES)
@pytest.mark.parametrize(("numbering", "number"), [(RELEASE, 7), (BETA, 9)])
def test_specs_agree_with_protobuf(bounds, box, numbering, number):
    spec = Spec((1, 3), np.int16, *bounds)
    theirs = SpaceSpec(shape=[1, 3], dtype=number, box=box).SerializeToString()
    assert spec.encode(numbering) == theirs
    unknown_field = b"\xf8\x07\x01"
    decoded = Spec.decode(theirs + unknown_field, numbering)
    assert decoded == spec == pickle.loads(pickle.dumps(spec)) != Spec((1, 3), "int16", 0, 1)
    assert (decoded.shape, decoded.dtype) == ((1, 3), "int16")
    if bounds[1] is not None:
        assert decoded.high.tolist() == np.asarray(bounds[1]).tolist()


def test_bounds_are_checked():
    assert Spec((), "float32", -np.inf, 1).low.tolist() == -np.inf
    assert Spec((), "uint64", 0.0, 2**64 - 1).high.tolist() == 2**64 - 1
    assert Spec((), "float16", np.int64(0), np.float32(0.5)) == Spec((), "float16", 0, 0.5)
    for low, high, error in [
        (0, None, ValueError),
        (0, 40_000, ValueError),
        (0.5, 1, ValueError),
        (LOW[0], HIGH[0], ValueError),
        (LOW.astype(float), HIGH, TypeError),
    ]:
        with pytest.raises(error):
            Spec((1, 3), "int16", low, high)


def test_values_agree_with_protobuf():
    arrays = [np.arange(300.0).reshape(3, 100).T, np.empty(0, bool), np.array(7, np.uint8)]
    theirs = SpaceValue(leaves=[array.tobytes() for array in arrays]).SerializeToString()
    specs = [Spec.of(array) for array in arrays]
    assert wire.encode_value(arrays) == theirs
    assert [x.tolist() for x in wire.decode_value(theirs, specs)] == [a.tolist() for a in arrays]
    for end in range(len(theirs)):
        with pytest.raises(ValueError, match="truncated|leaves"):
            wire.decode_value(theirs[:end], specs)
    with pytest.raises(ValueError, match="leaf 0: wrong length"):
        wire.decode_value(theirs, specs[::-1])
    with pytest.raises(ValueError, match="truncated"):
        wire.decode_value(b"\x0a" + b"\xff" * 8 + b"\x7f", specs)
    with pytest.raises(TypeError, match="list of arrays"):
        wire.encode_value(arrays[0])


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"shape": [2, -1]}, "negative"),
        ({"shape": [2**40, 2**40]}, "overflows"),
        ({"shape": [1] * 65}, "64 axes"),
        ({"shape": [1] * 100_000}, "64 axes, got a shape of 100004 bytes"),
        ({"dtype": 13}, "unknown dtype number 13"),
        ({"dtype": 0}, "unspecified"),
        ({"box": None}, "no known kind"),
        ({"box": None, "discrete": {"n": 3}}, "Discrete"),
        ({"shape": [2**40], "box": {"elementwise": {"low": b"0"}}}, "bound has the wrong length"),
    ],
)
def test_a_bad_spec_is_named(fields, cause):
    message = SpaceSpec(**{"shape": [2], "dtype": 11, "box": {"unbounded": True}} | fields)
    with pytest.raises(ValueError, match=cause):
        Spec.decode(message.SerializeToString(), RELEASE)


def test_stored_messages_still_decode():
    spec = Spec.decode((FIXTURES / "rlmesh-0.1.0-spec.pb").read_bytes(), RELEASE)
    assert spec == Spec((2, 2), "float32", -1, 1)
    [x] = wire.decode_value((FIXTURES / "rlmesh-0.1.0-value.pb").read_bytes(), [spec])
    assert x.tolist() == [[-1, -0.5], [0.25, 1]]
