"""Sources whose plain export has wrong values, or loses something on the way."""

import enum
import itertools
import warnings

import dlferry
import dlferry_example as ex
import dlferry_probe as probe
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image
from support.frameworks import aligned


def tensor_column(values, shape, permutation=None):
    kind = pa.fixed_shape_tensor(pa.float32(), shape, permutation=permutation)
    return pa.ExtensionArray.from_storage(kind, pa.array(values, kind.storage_type))


@pytest.mark.parametrize("permutation", [None, *map(list, itertools.permutations(range(3)))])
def test_an_arrow_tensor_column_has_the_specifications_values(permutation):
    stored = np.arange(72, dtype="f4").reshape(3, 2, 3, 4)
    column = tensor_column(stored.reshape(3, -1).tolist(), [2, 3, 4], permutation)
    # Logical axis i is the physical axis permutation[i].
    expected = stored.transpose(0, *(axis + 1 for axis in permutation or range(3)))
    for source, values in [
        (column, expected),
        (column[1:], expected[1:]),
        (column[2], expected[2]),
    ]:
        assert dlferry.convert(source, "numpy", copy=False).tolist() == values.tolist()
        assert dlferry.convert(source, "torch").tolist() == values.tolist()
        assert probe.borrowed(source)[3] == values.ravel().tolist()
    assert dlferry.from_dlpack(column[:0]).shape == expected[:0].shape


@pytest.mark.parametrize("first_row", [None, [1, None]])
def test_a_null_in_an_arrow_tensor_column_is_refused(first_row):
    column = tensor_column([first_row, [2, 3]], [2])
    for source in (column, column[0]):
        with pytest.raises(ValueError, match="null"):
            dlferry.convert(source, "numpy")
    assert dlferry.convert(column[1:], "numpy").tolist() == [[2, 3]]


def test_the_white_pixels_of_a_one_bit_image_count_as_one():
    image = Image.new("1", (4, 2), 1)
    assert dlferry.convert(image, "jax").sum() == 8
    assert dlferry.from_dlpack(image).tobytes() == bytes([1] * 8)


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.T, lambda x: x[:, ::-1]])
def test_jax_counts_any_true_byte_as_one(view):
    flags = view(aligned(np.uint8([[255, 2, 0], [1, 128, 0]])).view(bool))
    for options in ({}, {"copy": True}, {"dtype": "bool"}):
        assert dlferry.convert(flags, "jax", **options).sum() == 4
    assert probe.like(flags, jnp.ones(1)).astype("int32").tolist() == flags.astype("i4").tolist()
    assert dlferry.explain(flags, "jax").copies


def test_clean_bools_are_still_shared_with_jax():
    flags = aligned(np.array([True, False]))
    assert dlferry.convert(flags, "jax", copy=False).unsafe_buffer_pointer() == flags.ctypes.data


@pytest.mark.parametrize(
    ("name", "ours", "numpys"),
    [
        ("i8", "int8", "int64"),
        ("u8", "uint8", "uint64"),
        ("i4", "int4", "int32"),
        ("u4", "uint4", "uint32"),
    ],
)
def test_a_name_that_numpy_reads_otherwise_is_refused(name, ours, numpys):
    for make in [
        lambda: dlferry.convert(np.array([1]), "numpy", dtype=name),
        lambda: dlferry.zeros(2, name),
        lambda: dlferry.zeros(2, "float32").astype(name),
        lambda: dlferry.convert([np.array([1])], "numpy", dtype={name: "int32"}),
        lambda: dlferry.zeros(2, f" np.{name.upper()}"),
    ]:
        with pytest.raises(ValueError, match=f'write "{numpys}" or "{ours}"'):
            make()


@pytest.mark.parametrize("dtype", ["int8", "i32", "u16", "f32", "bf16", np.dtype("i8")], ids=repr)
def test_other_names_are_taken(dtype):
    with warnings.catch_warnings(action="error"):
        assert dlferry.zeros(2, dtype).shape == (2,)


@pytest.mark.parametrize(
    "shape", [(2, 1, 4, 4), (1, 1, 4, 4), (2, 3, 1, 1), (1, 3, 1, 5), (2, 1, 3, 4, 5)]
)
def test_a_channels_last_batch_keeps_its_strides(shape):
    form = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
    x = torch.empty(shape, memory_format=form).normal_()
    t = dlferry.from_dlpack(x)
    for back in [
        torch.from_dlpack(t),
        torch.from_dlpack(t.__dlpack__()),
        torch.from_dlpack(t[...]),
        dlferry.convert(t, "torch"),
        dlferry.convert(probe.kept(t), "torch"),
        probe.like(x, x),
        torch.from_numpy(dlferry.convert(x, "numpy")),
        torch.from_numpy(np.asarray(t)),
        dlferry.convert(x.numpy(), "torch"),
    ]:
        assert back.stride() == x.stride()
        assert torch.equal(back, x)


def test_those_that_need_row_major_strides_get_them_on_axes_of_length_one():
    x = torch.empty((2, 1, 4, 4), memory_format=torch.channels_last).zero_()
    t = dlferry.from_dlpack(x)
    for array in (dlferry.convert(x, "jax"), jnp.from_dlpack(t)):
        assert memoryview(array).c_contiguous
    assert dlferry.convert(x, "pyarrow").is_contiguous
    for back in (dlferry.convert(t, "torch", contiguous=True), torch.from_dlpack(t.contiguous())):
        assert back.stride() == (16, 16, 4, 1)
    assert dlferry.convert(np.ones((1, 5))[:, 2], pa.array([1.0])) == pa.array([1.0])


def test_views_of_a_tensor_keep_the_strides_that_pytorch_would():
    x = torch.ones(2, 4, 4, 3)
    t = dlferry.from_dlpack(x)
    for view in [
        lambda y: y.permute((0, 3, 1, 2))[:, :1],
        lambda y: y[..., 1:2].permute((0, 3, 1, 2)),
    ]:
        assert torch.from_dlpack(view(t)).stride() == view(x).stride()


def test_an_array_that_numpy_warns_about_writing_to_is_refused():
    source = np.ones(3, "f4")
    x, _ = np.broadcast_arrays(source, np.ones((1, 3)))
    for write in [
        lambda: ex.scale_(x, 2),
        lambda: ex.scale_(x[0], 2),
        lambda: ex.scale_(dlferry.from_dlpack(x), 2),
        lambda: dlferry.copyto(x, np.zeros((1, 3), "f4")),
    ]:
        with pytest.raises(BufferError, match="read-only"):
            write()
    dlferry.convert(x, "torch").zero_()
    assert ex.total(x) == source.sum() == 3


@pytest.mark.parametrize("dtype", ["int4", "uint4"])
def test_four_bit_integers_reach_jax_and_come_back(dtype):
    values = [[1, 7, 0], [2, 3, 5]]
    padded = np.array(values, getattr(ml_dtypes, dtype))
    for source in (padded, dlferry.from_dlpack(np.array(values)).astype(dtype)):
        result = dlferry.convert(source, "jax")
        assert (result.dtype, result.astype("int32").tolist()) == (padded.dtype, values)
    assert dlferry.convert(result, "numpy").astype("i4").tolist() == values
    assert dlferry.convert(result, "jax") is result
    assert "4-bit" in dlferry.explain(result, "numpy").reason


def test_every_column_of_a_wide_matrix_can_be_written_at_once():
    matrix = np.zeros((3, 20_000), "f4")
    probe.number_columns(matrix)
    assert (matrix == np.arange(20_000)).all()


class Metres(np.ndarray):
    def __array_ufunc__(self, *arguments, **keywords):
        return NotImplemented


@pytest.mark.parametrize("wrap", [lambda x: x, np.ma.array], ids=["alone", "masked"])
def test_a_subclass_with_arithmetic_of_its_own_is_refused(wrap):
    x = np.ones((2, 2), "f4").view(Metres)
    for use in [
        ex.first,
        dlferry.from_dlpack,
        lambda x: dlferry.convert(x, "numpy"),
        lambda x: dlferry.convert({"x": x}, "torch", others="keep"),
        lambda x: dlferry.dumps({"x": x}),
    ]:
        with pytest.raises(BufferError, match=r"Metres overrides.*np\.asarray\(x\)"):
            use(wrap(x))
        use(np.asarray(wrap(x)))


def test_a_device_type_may_be_a_plain_enum():
    cpu = enum.Enum("DeviceType", {"CPU": 1}).CPU

    class Producer:
        def __dlpack__(self, **keywords):
            return np.arange(3).__dlpack__(**keywords)

        def __dlpack_device__(self):
            return cpu, 0

    tensor = dlferry.from_dlpack(Producer())
    assert dlferry.from_dlpack(tensor.__dlpack__(dl_device=(cpu, 0))).tolist() == [0, 1, 2]


def test_a_consumer_of_dlpack_1_0_gets_packed_elements():
    tensor = dlferry.from_dlpack(np.array([1, -2, 3, -4], ml_dtypes.int4))
    for version, nbytes in [((1, 0), 2), ((1, 1), 4)]:
        exported = dlferry.from_dlpack(tensor.__dlpack__(max_version=version))
        assert (exported.nbytes, exported.tolist()) == (nbytes, [1, -2, 3, -4])
    with pytest.raises(BufferError, match=r"DLPack 1\.0"):
        tensor.__dlpack__(max_version=(1, 0), copy=False)
