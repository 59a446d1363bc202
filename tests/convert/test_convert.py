"""`convert` and `explain`, beyond the pairs of frameworks."""

import array
import collections

import dlferry
import dlferry_example as ex
import dlferry_probe as probe
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image
from support import programs
from support.frameworks import USUAL, aligned, sample
from support.pairs import jax_x64

every_target = pytest.mark.parametrize("target", USUAL, ids=str)


@every_target
def test_the_target_may_be_an_example(target):
    example = target.make(sample("int8"), "contiguous")
    for result in (dlferry.convert(sample("int32"), example), probe.like(sample("int32"), example)):
        assert target.read(result).tolist() == sample("int32").tolist()


def test_an_arrow_array_as_the_example_gives_one():
    x = np.arange(4)
    result = dlferry.convert(x, pa.array([1]))
    assert (result, result.buffers()[1].address) == (pa.array(range(4)), x.ctypes.data)
    assert dlferry.convert(x[::2], pa.array([1])) == pa.array([0, 2])


@pytest.mark.parametrize("name", ["torch", "PyTorch", " torch\n", "TORCH"])
def test_names_are_forgiving(name):
    assert type(dlferry.convert(np.ones(1), name)) is torch.Tensor


@pytest.mark.parametrize(
    "dtype",
    [
        "float16",
        "f16",
        "torch.half",
        np.float16,
        np.dtype("f2"),
        torch.half,
        jnp.float16,
        pa.float16(),
    ],
    ids=repr,
)
def test_dtype_may_be_any_frameworks(dtype):
    assert dlferry.convert(np.arange(2), "torch", dtype=dtype).dtype == torch.float16


@pytest.mark.parametrize(
    "dtype", ["float", "", float, 4, np.dtype(">f4"), np.dtype("U3")], ids=repr
)
def test_a_dtype_that_is_unclear_is_refused(dtype):
    with pytest.raises((TypeError, ValueError), match="dtype"):
        dlferry.convert(np.arange(2), "torch", dtype=dtype)


def test_saturate():
    x = np.float32([448, 464, 465, 1000])
    cast = dlferry.convert(x, "torch", dtype="float8_e4m3fn").float().numpy()
    np.testing.assert_equal(cast, [448, 448, np.nan, np.nan])
    assert dlferry.convert(x, "torch", dtype="float8_e4m3fn", saturate=True).tolist() == [448] * 4


TO_JAX = {
    "convert": lambda x: dlferry.convert(x, "jax"),
    "container": lambda x: dlferry.convert({"x": x}, jnp)["x"],
    "Tensor.to": lambda x: dlferry.from_dlpack(x).to("jax"),
    "read-only": lambda x: dlferry.convert(memoryview(x).toreadonly(), "jax"),
    "into_like": lambda x: probe.like(x, jnp.ones(1)),
}


@pytest.mark.parametrize("to_jax", TO_JAX.values(), ids=TO_JAX)
@pytest.mark.parametrize("owner", [lambda: aligned(np.zeros(16, "f4")), lambda: ex.ones(16)])
def test_a_jax_array_does_not_change_with_its_source(to_jax, owner):
    source = owner()
    result = to_jax(source)
    before = result.tolist()
    np.asarray(source)[:] = 5
    assert result.tolist() == before


def test_jax_shares_a_fresh_result_and_whatever_copy_false_asks_for():
    planes, _, written = ex.preprocess_traced(jnp.zeros((4, 4, 3), "uint8"))
    assert planes.unsafe_buffer_pointer() == written
    x = sample("float32")
    assert dlferry.convert(x, "jax", copy=False).unsafe_buffer_pointer() == x.ctypes.data
    assert "copy=False shares it" in dlferry.explain(x, "jax").reason


@every_target
def test_contiguous(target):
    x = sample("float32")
    shared = dlferry.convert(x, target.name, contiguous=True, copy=False)
    assert target.address(shared) == x.ctypes.data
    result = dlferry.convert(x.T, target.name, contiguous=True)
    assert dlferry.from_dlpack(result).is_contiguous
    assert target.read(result).tolist() == x.T.tolist()


@pytest.mark.parametrize("dtype", ["int64", "uint64", "float64", "complex128"])
def test_jax_never_narrows_silently(dtype):
    x = np.array([2**40 + 5], dtype)
    for call in (dlferry.convert, dlferry.explain):
        with pytest.raises(BufferError, match=f"narrow {dtype}.*jax_enable_x64"):
            call(x, "jax")
    with jax_x64():
        assert dlferry.convert(x, "jax").tolist() == [2**40 + 5]


def test_read_only_memory_is_shared_with_torch_only_on_request():
    x = np.frombuffer(bytes(16), "f4")
    assert dlferry.convert(x, "torch").data_ptr() != x.ctypes.data
    with pytest.raises(BufferError, match="read-only.*assume_writable"):
        dlferry.convert(x, "torch", copy=False)
    opted_in = dlferry.from_dlpack(x, assume_writable=True)
    assert dlferry.convert(opted_in, "torch").data_ptr() == x.ctypes.data


@every_target
@pytest.mark.parametrize(
    "x",
    [
        aligned(np.int32([[1, 2]]))[::-1],
        np.lib.stride_tricks.as_strided(aligned(np.int32([[1, 2]])), strides=(3, 4)),
        aligned(np.ulonglong([[1, 2]])),
        aligned(np.longlong([[1, 2]])),
    ],
)
def test_quirks_that_from_numpy_may_refuse(target, x):
    with jax_x64():
        result = dlferry.convert(x, target.name, copy=False)
    assert (target.read(result).tolist(), target.address(result)) == ([[1, 2]], x.ctypes.data)


def test_read_only_memory_stays_so_in_numpy_and_pyarrow():
    assert not dlferry.convert(jnp.ones(2), "numpy").flags.writeable
    assert not dlferry.convert(b"ab", "pyarrow").is_mutable
    assert not dlferry.convert(np.frombuffer(b"ab", "u1"), "pyarrow").is_mutable


@every_target
@pytest.mark.parametrize(
    ("x", "reason"),
    [
        (np.arange(6, dtype=">i4").reshape(2, 3).T, "big-endian"),
        (memoryview(np.arange(6, dtype=">f4")), "big-endian"),
        (np.array([(1, 2), (3, 4)], "f4,u1")["f0"], "multiple of the item size"),
        (np.array([(1, 2), (3, 4)], ">f4,u1")["f0"], "big-endian"),
    ],
)
def test_what_dlpack_cannot_describe_is_copied(target, x, reason):
    assert target.read(dlferry.convert(x, target.name)).tolist() == np.asarray(x).tolist()
    assert reason in dlferry.explain(x, target.name).reason
    with pytest.raises(BufferError, match=reason):
        dlferry.convert(x, target.name, copy=False)


def test_big_endian_complex_numbers_keep_their_parts():
    assert dlferry.convert(np.array([1 + 2j], ">c8"), "torch").tolist() == [1 + 2j]


@every_target
def test_misaligned_data(target):
    x = aligned(sample("float32"), skew=1)
    result = dlferry.convert(x, target.name)
    assert target.read(result).tolist() == x.tolist()
    assert (target.address(result) == x.ctypes.data) == (target.name in ("numpy", "torch"))


def test_pytorch_gets_complex128_aligned_to_16_bytes():
    x = aligned(sample("complex128"), skew=8)
    result = dlferry.convert(x, "torch")
    assert result.data_ptr() % 16 == 0
    assert result[0, 1].item() == x[0, 1]


@every_target
def test_a_mask_is_never_dropped(target):
    with pytest.raises(BufferError, match="mask"):
        dlferry.convert(np.ma.array([1, 2], "i4", mask=[0, 1]), target.name)
    with pytest.raises(TypeError, match="null"):
        dlferry.convert(pa.array([1, None], pa.int32()), target.name)
    assert ex.total(dlferry.convert(np.ma.array([1, 2], "i4"), target.name)) == 3


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_ml_dtypes_cross_with_the_same_pointer_and_bits(dtype):
    x = np.array([1, -2, 0.5], getattr(ml_dtypes, dtype))
    there = dlferry.convert(x, "torch", copy=False)
    back = dlferry.convert(there, "numpy", copy=False)
    assert there.data_ptr() == back.ctypes.data == x.ctypes.data
    assert (there.dtype, there.tolist(), back.dtype) == (
        getattr(torch, dtype),
        [1, -2, 0.5],
        x.dtype,
    )


def test_the_spellings_of_fp4():
    values = [[0.5, 1, -1.5, 2], [3, 4, -6, 0]]
    padded = np.array(values, ml_dtypes.float4_e2m1fn)
    pairs = dlferry.convert(padded, "torch")
    assert (pairs.dtype, pairs.shape) == (torch.float4_e2m1fn_x2, (2, 2))
    assert pairs.view(torch.uint8).tolist() == [[0x21, 0x4B], [0x65, 0x0F]]
    for source in (padded, pairs, jnp.asarray(padded)):
        assert dlferry.convert(source, "jax").astype("float32").tolist() == values
        assert dlferry.convert(source, "numpy").astype("float32").tolist() == values
        assert torch.equal(
            dlferry.convert(source, "torch").view(torch.uint8), pairs.view(torch.uint8)
        )
    assert dlferry.convert(padded[:0], "jax").shape == (0, 4)
    is_repacked = "sub-byte" in dlferry.explain(pairs, "jax").reason
    assert is_repacked == (jax.__version_info__ < (0, 12))
    with pytest.raises(ValueError, match="last axis"):
        dlferry.convert(padded[:, :3], "torch")


@every_target
@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "I;16", "I;16B", "I", "F"])
def test_pil_images(target, mode):
    image = Image.frombytes(mode, (3, 2), bytes(range(24)))
    assert target.read(dlferry.convert(image, target.name)).tolist() == np.asarray(image).tolist()
    with pytest.raises(BufferError, match="PIL"):
        dlferry.convert(image, target.name, copy=False)


@pytest.mark.parametrize("size", [(1, 1), (3, 2)])
def test_an_image_gives_a_private_copy_and_cannot_be_written_in_place(size):
    image = Image.new("L", size, 7)
    dlferry.convert(image, "numpy")[...] = 9
    assert image.tobytes() == bytes([7] * size[0] * size[1])
    assert image.tobytes()[0] == 7  # Python keeps one object for each single byte.
    with pytest.raises(BufferError, match="read-only"):
        ex.scale_(image.convert("F"), 2)


@every_target
@pytest.mark.parametrize(
    "x",
    [b"\x01\x02", array.array("f", [1, 2]), pa.array([0, 1, 2], pa.int8())[1:]],
    ids=["bytes", "array", "arrow array"],
)
def test_buffers_and_columns(target, x):
    assert target.read(dlferry.convert(x, target.name)).tolist() == [1, 2]


@every_target
def test_rlmesh_tensors(target):
    import rlmesh  # Here, since it has no free-threaded wheel.

    x = rlmesh.Tensor(sample("float32").tobytes(), [4, 6], "float32")
    assert target.read(dlferry.convert(x, target.name)).tolist() == sample("float32").tolist()


def test_containers_keep_their_types_and_plain_values():
    Pair = collections.namedtuple("Pair", "left right")
    x = np.arange(2)
    batch = collections.OrderedDict(a=[x, (x,)], b=Pair(x, None), name="cat", step=3)
    result = dlferry.convert(batch, "torch")
    assert (type(result), type(result["a"][1]), type(result["b"])) == (type(batch), tuple, Pair)
    assert (result["b"].right, result["name"], result["step"]) == (None, "cat", 3)
    for tensor in (result["a"][0], result["a"][1][0], result["b"].left):
        assert tensor.data_ptr() == x.ctypes.data
    assert batch["a"][0] is x
    explained = dlferry.explain({"same": x, "reversed": x[::-1]}, "torch")
    assert {key: why.copies for key, why in explained.items()} == {"same": False, "reversed": True}


def test_an_error_in_a_container_says_where():
    with pytest.raises(TypeError, match=r"(?s)got object.*\[1\].*\['a'\]"):
        dlferry.convert({"a": [np.ones(1), object()]}, "torch")


def test_a_container_that_holds_itself():
    loop = []
    loop.append(loop)
    with pytest.raises(RecursionError):
        dlferry.convert(loop, "torch")


@pytest.mark.parametrize(
    ("x", "to", "options", "error", "message"),
    [
        (np.ones(1), "pandas", {}, ValueError, "valid names are numpy, torch"),
        (np.ones(1), 3, {}, TypeError, "`to`"),
        ([1.0, 2.0], "torch", {}, TypeError, "make an array"),
        (1.0, "torch", {}, TypeError, "got float"),
        (np.ones(1, "c8"), "torch", {"dtype": "float32"}, TypeError, "complex"),
        (np.ones(1), "torch", {"dtype": "float32", "copy": False}, BufferError, "cast"),
        (np.ones(1, bool), "pyarrow", {}, BufferError, "PyArrow has no dtype bool"),
        (np.ones(1, np.longdouble), "torch", {}, BufferError, "no DLPack"),
    ],
)
def test_bad_calls(x, to, options, error, message):
    with pytest.raises(error, match=message):
        dlferry.convert(x, to, **options)


@pytest.mark.parametrize("name", ["torch", "jax", "pyarrow", "tensorflow", "mlx", "cupy", "numpy"])
def test_a_missing_framework_is_named(name):
    program = f"""
        import sys, dlferry
        sys.modules["{name}"] = None
        try:
            dlferry.convert(b"abc", "{name}")
        except ModuleNotFoundError as error:
            print(error)
    """
    assert f"needs the package {name}" in programs.run(program)


def test_importing_the_package_imports_nothing_else():
    program = """
        import sys
        # PyO3 needs `types` to make a submodule.
        before = {*sys.modules, *sys.builtin_module_names, "types"}
        import dlferry
        print(sorted(name for name in set(sys.modules) - before if "dlferry" not in name))
    """
    assert programs.run(program) == "[]"
