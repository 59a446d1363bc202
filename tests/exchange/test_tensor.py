"""The Python class Tensor."""

import ctypes
import io
import types

import dlferry
import dlferry_example as ex
import dlferry_probe as probe
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
import tvm_ffi
from hypothesis import given, settings
from hypothesis.extra.numpy import basic_indices
from PIL import Image
from support import forge
from support.frameworks import DTYPES, LAYOUTS, NUMPY, STANDARD, sample

VERSIONED = {"max_version": (1, 4)}


def tensor_of(values, read_only=False):
    values.flags.writeable = not read_only
    return dlferry.from_dlpack(values)


def test_attributes():
    x = sample("int16")[:, ::-2]
    t = dlferry.from_dlpack(x)
    assert (t.shape, t.strides, t.ndim, t.nbytes, len(t)) == ((4, 3), (6, -2), 2, 24, 4)
    assert (str(t.dtype), str(t.device), t.__dlpack_device__()) == ("int16", "cpu", (1, 0))
    assert (t.data_ptr, t.readonly, t.is_contiguous) == (x.ctypes.data, False, False)


@pytest.mark.parametrize("dtype", DTYPES)
def test_values(dtype):
    for layout in LAYOUTS:
        x = NUMPY.make(sample(dtype), layout)
        t = dlferry.from_dlpack(x)
        assert (t.dtype, t.tolist(), t.tobytes()) == (dtype, x.tolist(), x.tobytes())


@settings(max_examples=300, deadline=None, derandomize=True)
@given(basic_indices((3, 4, 5), allow_newaxis=True))
def test_indexing_is_numpys(index):
    x = np.arange(60).reshape(3, 4, 5)
    view, wanted = dlferry.from_dlpack(x)[index], x[index]
    assert (view.shape, view.tolist()) == (wanted.shape, wanted.tolist())
    assert not view.nbytes or np.shares_memory(np.asarray(view), x)


@pytest.mark.parametrize(
    ("index", "error", "message"),
    [
        (4, IndexError, "index 4 is out of bounds"),
        (-5, IndexError, "index -5 is out of bounds"),
        (2**70, IndexError, "out of bounds"),
        ((0, 0, 0), IndexError, "too many indices"),
        ((..., ...), IndexError, "one ellipsis"),
        (True, IndexError, "got bool"),
        ([0, 1], IndexError, "got list"),
        (1.0, IndexError, "got float"),
        (slice(None, None, 0), ValueError, "zero"),
        ((None,) * 63, ValueError, "64"),
    ],
)
def test_bad_indices(index, error, message):
    with pytest.raises(error, match=message):
        tensor_of(sample("int8"))[index]


def test_a_huge_step():
    assert tensor_of(np.arange(3))[:: -(2**70)].tolist() == [2]


def test_reshape_and_permute():
    x = sample("int32")
    t = dlferry.from_dlpack(x)
    assert t.reshape((2, -1, 3)).tolist() == x.reshape(2, -1, 3).tolist()
    assert t.reshape(-1).data_ptr == t.permute((-1, 0)).data_ptr == t.data_ptr
    assert t.permute((1, 0)).reshape(24).tolist() == x.T.ravel().tolist()
    for shape in [(5, 5), (-1, -1), (-1, 5), (-2, -12), (0, -1), (2**80,)]:
        with pytest.raises(ValueError):
            t.reshape(shape)
    for axes in [(0,), (0, 0), (0, 2)]:
        with pytest.raises(ValueError, match="each axis"):
            t.permute(axes)


def test_iteration_and_single_values():
    t = tensor_of(np.array([[1.5], [0]]))
    assert [row.tolist() for row in t] == [[1.5], [0]]
    assert (float(t[0]), int(t[0]), bool(t[1])) == (1.5, 1, False)
    with pytest.raises(ValueError, match="one value"):
        bool(t)
    with pytest.raises(TypeError, match="no axes"):
        iter(t[0, 0])


@pytest.mark.parametrize(
    ("x", "text"),
    [
        (np.float32([0.1, 2]), "Tensor([0.1, 2.0], dtype=float32, shape=(2,))"),
        (
            np.arange(100, dtype="u1"),
            "Tensor([0, 1, 2, ..., 97, 98, 99], dtype=uint8, shape=(100,))",
        ),
        (np.zeros((0, 2), bool), "Tensor([], dtype=bool, shape=(0, 2))"),
        (np.int8(3), "Tensor(3, dtype=int8, shape=(), readonly=True)"),
    ],
)
def test_repr(x, text):
    assert repr(dlferry.from_dlpack(x)) == text


def test_repr_stays_short():
    assert len(repr(dlferry.from_dlpack(np.broadcast_to(1, (4,) * 25)))) < 1000


@pytest.mark.parametrize(
    ("max_version", "version"),
    [(None, None), ((0, 8), None), ((1, 0), (1, 4)), ((1, 4), (1, 4)), ((2, 0), (1, 4))],
)
def test_max_version_picks_the_capsule(max_version, version):
    x = sample("float32")[1:, ::2]
    fields = forge.read(dlferry.from_dlpack(x).__dlpack__(max_version=max_version))
    assert fields == {
        "version": version,
        "flags": version and 0,
        "data": x.ctypes.data,
        "byte_offset": 0,
        "device": (1, 0),
        "dtype": (2, 32, 1),
        "ndim": 2,
        "has_deleter": True,
        "shape": (3, 3),
        "strides": (6, 2),
    }


@pytest.mark.parametrize(
    ("read_only", "options", "shared", "flags"),
    [
        (False, dict(VERSIONED, copy=False), True, 0),
        (False, dict(VERSIONED, copy=True), False, forge.IS_COPIED),
        (False, dict(VERSIONED, dl_device=(1, 0), stream=None), True, 0),
        (False, dict(copy=True), False, None),
        (True, VERSIONED, True, forge.READ_ONLY),
        (True, dict(VERSIONED, copy=True), False, forge.IS_COPIED),
        (True, {}, False, None),
    ],
)
def test_copy_and_flags(read_only, options, shared, flags):
    t = tensor_of(sample("int8"), read_only)
    capsule = t.__dlpack__(**options)
    fields = forge.read(capsule)
    assert (fields["data"] == t.data_ptr, fields["flags"]) == (shared, flags)
    assert dlferry.from_dlpack(capsule).tolist() == t.tolist()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (dict(copy=False), BufferError, "legacy capsule cannot say that it is read-only"),
        (dict(stream=1), ValueError, "stream"),
        (dict(dl_device=(8, 0)), BufferError, "metal"),
        (dict(max_version=1), TypeError, "max_version"),
    ],
)
def test_dlpack_refusals(options, error, message):
    with pytest.raises(error, match=message):
        tensor_of(sample("int8"), read_only=True).__dlpack__(**options)


def test_frameworks_import_it_themselves():
    t = ex.ones(16)
    assert np.from_dlpack(t).ctypes.data == t.data_ptr
    assert torch.from_dlpack(t).data_ptr() == t.data_ptr
    assert jnp.from_dlpack(t).unsafe_buffer_pointer() == t.data_ptr


def test_tvm_ffi_uses_the_exchange_table():
    t = ex.ones(16)
    echoed = tvm_ffi.get_global_func("testing.echo")(t)
    assert type(echoed) is type(t)
    assert (echoed.data_ptr, echoed.shape) == (t.data_ptr, (16,))


def table_function(slot, *argtypes):
    table = forge._pointer(dlferry.Tensor.__dlpack_c_exchange_api__, b"dlpack_exchange_api")
    address = ctypes.c_void_p.from_address(table + 16 + 8 * slot).value
    return ctypes.PYFUNCTYPE(ctypes.c_int, *argtypes)(address)


def test_the_table_lends_a_description():
    lend = table_function(3, ctypes.py_object, ctypes.POINTER(forge.DLTensor))
    t, out = tensor_of(sample("int8").T), forge.DLTensor()
    assert lend(t, out) == 0
    assert (out.data, out.shape[:2], out.strides[:2]) == (t.data_ptr, [6, 4], [1, 6])
    with pytest.raises(TypeError):
        lend("no tensor", out)


def test_the_table_allocates():
    on_error = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_char_p)
    pointer = ctypes.POINTER(ctypes.c_void_p)
    allocate = table_function(0, ctypes.POINTER(forge.DLTensor), pointer, ctypes.c_void_p, on_error)
    wrap = table_function(2, ctypes.c_void_p, ctypes.POINTER(ctypes.py_object))
    managed, made, errors = ctypes.c_void_p(), ctypes.py_object(), []
    report = on_error(lambda _, kind, message: errors.append(kind))
    assert allocate(forge.Forged(shape=(2, 3)).tensor, managed, None, report) == 0
    assert wrap(managed, made) == 0
    assert made.value.tolist() == [[0] * 3] * 2
    for shape in [(-1,), (2**58,)]:
        assert allocate(forge.Forged(shape=shape).tensor, managed, None, report) == -1
    assert errors == [b"ValueError", b"MemoryError"]


@pytest.mark.parametrize("dtype", STANDARD)
def test_the_buffer_protocol(dtype):
    for layout in LAYOUTS:
        x = NUMPY.make(sample(dtype), layout)
        view = memoryview(dlferry.from_dlpack(x))
        assert (view.shape, view.tobytes()) == (x.shape, x.tobytes())
        assert (np.asarray(view).dtype, view.readonly) == (x.dtype, not x.flags.writeable)


def test_buffer_requests_that_cannot_be_met():
    with pytest.raises(BufferError, match="contiguous"):
        np.frombuffer(tensor_of(sample("uint8").T), "u1")
    with pytest.raises(TypeError, match="read-write"):
        io.BytesIO(b"ab").readinto(dlferry.from_dlpack(b"cd"))
    with pytest.raises(BufferError, match="bfloat16"):
        memoryview(dlferry.zeros(2, "bfloat16"))


def test_array():
    t = tensor_of(np.ones(3, ml_dtypes.bfloat16), read_only=True)
    shared = np.asarray(t)
    assert (shared.dtype, shared.ctypes.data) == (ml_dtypes.bfloat16, t.data_ptr)
    assert not shared.flags.writeable
    assert np.array(t).ctypes.data != t.data_ptr
    assert np.asarray(t, "f8").tolist() == [1, 1, 1]
    with pytest.raises(ValueError, match="copy"):
        t.__array__("f8", copy=False)


@pytest.mark.parametrize("skew", [0, 1])
def test_a_vec_is_copied_for_jax_only_if_it_must_be(skew):
    result, address = probe.vec_like(16, skew, jnp.ones(1))
    assert result.tolist() == [1] * 16
    assert (result.unsafe_buffer_pointer() == address) == (skew == 0)


def test_it_has_no_constructor():
    with pytest.raises(TypeError):
        dlferry.Tensor()


def test_size_transposition_and_spread_arguments():
    x = np.arange(24).reshape(2, 3, 4)
    t = dlferry.from_dlpack(x)
    assert (t.size, t.T.tolist(), t.T.data_ptr) == (24, x.T.tolist(), t.data_ptr)
    assert t.reshape(4, -1).tolist() == t.reshape(shape=(4, 6)).tolist() == x.reshape(4, 6).tolist()
    assert t.permute(1, -1, 0).tolist() == x.transpose(1, 2, 0).tolist()
    assert (t[0, 0, 0].T.shape, t[:0].size) == ((), 0)
    with pytest.raises(TypeError):
        t.reshape((4,), 6)


def test_to():
    t = dlferry.zeros(16, "float32")
    assert t.to("pt").data_ptr() == t.to(np).ctypes.data == t.data_ptr
    assert t.to(jnp.ones(1)).tolist() == [0] * 16
    with pytest.raises(BufferError, match="cast it first"):
        dlferry.zeros(1, "int64").to("jax")


def test_is_shared():
    own = dlferry.zeros(4, "float32")
    shared = own.share()
    assert (own.is_shared, shared.is_shared, shared[1:].is_shared) == (False, True, True)
    assert (ex.ones(2).is_shared, probe.kept(shared).is_shared) == (False, True)


@pytest.mark.parametrize("shape", [(), (1,), (1, 1)])
@pytest.mark.parametrize("dtype", ["int64", "uint8", "bfloat16", "float64"])
def test_one_element_acts_as_a_number(shape, dtype):
    t = dlferry.from_dlpack(np.full(shape, 7)).astype(dtype)
    assert t.item() == 7 and t == 7 and t == 7.0 and t == 7 + 0j and (t != 7) is False
    assert 6 < t <= 7 and 7.5 > t >= 7 and t != 8 and not t < 7
    assert f"{t:5.1f}" == "  7.0"


def test_numbers_compare_exactly():
    assert dlferry.from_dlpack(np.array(2**63 + 1, "u8")) > 2.0**63
    nan = dlferry.from_dlpack(np.array(np.nan))
    assert nan != float("nan") and not nan >= 0


def test_hashing_and_comparing_tensors_go_by_identity():
    a, b, many = dlferry.zeros((), "int8"), dlferry.zeros((), "int8"), dlferry.zeros(2, "int8")
    assert (a == a, a == b, a != b, a == "0", many == 0) == (True, False, True, False, False)
    assert (hash(a), len({a, b}), f"{a}") == (object.__hash__(a), 2, str(a))
    assert (many == np.zeros(2)).tolist() == [True, True]
    for refused in (lambda: a < b, lambda: many < 1, lambda: f"{many:d}"):
        with pytest.raises(TypeError):
            refused()
    with pytest.raises(ValueError, match="one value"):
        many.item()


@pytest.mark.parametrize("dtype", STANDARD)
def test_the_array_interface(dtype):
    for layout in LAYOUTS:
        x = NUMPY.make(sample(dtype), layout)
        t = dlferry.from_dlpack(x)
        seen = np.asarray(types.SimpleNamespace(__array_interface__=t.__array_interface__))
        np.testing.assert_array_equal(seen, x, strict=True)
        assert seen.flags.writeable == x.flags.writeable
    assert not hasattr(dlferry.zeros(1, "bfloat16"), "__array_interface__")


@pytest.mark.parametrize("dtype", ["float32", "int16", "bool", "bfloat16"])
def test_numpy_and_jax_read_its_dtype(dtype):
    t = dlferry.from_dlpack(np.arange(2)).astype(dtype)
    assert t.__numpy_dtype__ == np.asarray(t).dtype
    if np.lib.NumpyVersion(np.__version__) >= "2.4.0":
        assert np.result_type(t) == jnp.asarray(t).dtype == t.__numpy_dtype__
        assert jnp.asarray(t).tolist() == [0, 1]
    assert not hasattr(dlferry.zeros(1, "int128"), "__numpy_dtype__")


@pytest.mark.parametrize("shape", [(2, 4), (2, 4, 3), (2, 4, 4)])
def test_pil_makes_an_image_of_it(shape):
    x = np.arange(np.prod(shape), dtype="u1").reshape(shape)
    for view in (x, x[::-1, ::2]):
        assert np.asarray(Image.fromarray(dlferry.from_dlpack(view))).tolist() == view.tolist()
