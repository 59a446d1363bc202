"""The example extension's functions, on each framework's arrays."""

import array
import runpy
from pathlib import Path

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
from support import programs
from support.frameworks import JAX, LAYOUTS, NUMPY, TORCH, USUAL, aligned, sample
from support.pairs import jax_x64
from support.switch import USES_PRIVATE_APIS

every_framework = pytest.mark.parametrize("framework", USUAL, ids=str)
writable_frameworks = pytest.mark.parametrize("framework", [NUMPY, TORCH], ids=str)


@every_framework
def test_an_argument_is_the_callers_memory(framework):
    for layout in framework.layouts:
        x = framework.make(sample("float32"), layout)
        wanted = LAYOUTS[layout](sample("float32"), np.broadcast_to)
        address, shape, _, values, is_flat = probe.borrowed(x)
        assert (tuple(shape), values) == (wanted.shape, wanted.ravel().tolist())
        assert is_flat == wanted.flags.c_contiguous
        assert wanted.size == 0 or address == framework.address(x)


@every_framework
def test_first(framework):
    assert ex.first(framework.make(sample("float32") + 6, "contiguous")) == 7


@every_framework
def test_total_takes_every_real_dtype(framework):
    with jax_x64():
        for dtype in framework.dtypes:
            x = framework.make(sample(dtype), "contiguous")
            if "complex" in dtype:
                with pytest.raises(TypeError, match=f"expected one of the dtypes .*got {dtype}"):
                    ex.total(x)
            else:
                assert ex.total(x) == pytest.approx(sample(dtype).astype(float).sum(), rel=1e-15)


@pytest.mark.parametrize("dtype", ["int4", "float4_e2m1fn", "float6_e2m3fn"])
def test_total_takes_dtypes_of_under_a_byte(dtype):
    assert ex.total(np.array([1, 2, -6], getattr(ml_dtypes, dtype))) == -3


@pytest.mark.parametrize(
    ("x", "total"),
    [
        (np.arange(6).reshape(2, 3).T, 15),
        (np.arange(9)[::3], 9),
        (np.broadcast_to(7, (5,)), 35),
        (np.arange(4.0)[::-1], 6),
        (torch.empty(0, 3), 0),
        (np.array(2.5), 2.5),
        (np.float32(2.5), 2.5),
        (np.ones((1,) * 32), 1),
        (b"\x01\x02", 3),
        (bytearray([3, 4]), 7),
        (array.array("d", [0.5, 1]), 1.5),
        (memoryview(array.array("h", range(6)))[::-2], 9),
        (pa.array([1, 2, 3]).slice(1), 5),
    ],
)
def test_total_of_unusual_arrays(x, total):
    assert ex.total(x) == total


def test_any_byte_but_zero_is_true():
    flags = np.uint8([2, 0, 255]).view(bool)
    assert ex.count_true(flags) == ex.count_true(torch.from_numpy(flags)) == ex.total(flags) == 2
    assert dlferry.from_dlpack(flags).tolist() == [True, False, True]


@writable_frameworks
@pytest.mark.parametrize("layout", ["contiguous", "transposed", "stepped", "offset", "scalar"])
def test_scale_writes_the_view_and_nothing_else(framework, layout):
    whole, wanted = sample("float32"), sample("float32")
    ex.scale_(framework.make(whole, layout), 3)
    NUMPY.make(wanted, layout)[...] *= 3
    assert whole.tolist() == wanted.tolist()


@writable_frameworks
@pytest.mark.parametrize("other", USUAL, ids=str)
def test_add_into_mixes_frameworks(framework, other):
    whole = sample("float32")
    ex.add_into(framework.make(whole, "contiguous"), other.make(sample("float32"), "contiguous"))
    assert whole.tolist() == (2 * sample("float32")).tolist()


@every_framework
def test_add_returns_the_kind_of_its_first_argument(framework):
    a = framework.make(sample("float32"), "contiguous")
    result = ex.add(a, sample("float32")[::-1])
    assert type(result) is type(a)
    assert framework.read(result).tolist() == (sample("float32") + sample("float32")[::-1]).tolist()


@every_framework
def test_add_keeps_channels_last(framework):
    batch = np.arange(2 * 4 * 5 * 3, dtype="f4").reshape(2, 4, 5, 3).transpose(0, 3, 1, 2)
    a = dlferry.convert(batch, framework.name)
    result = ex.add(a, batch.copy())
    assert type(result) is type(a)
    assert framework.read(result).tolist() == (2 * batch).tolist()
    assert dlferry.from_dlpack(result).strides == dlferry.from_dlpack(a).strides


@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (1, 3, 4, 5), (2, 3, 1, 5), (2, 3, 4, 1)])
def test_add_gives_pytorch_its_own_channels_last_strides(shape):
    x = torch.empty(shape, memory_format=torch.channels_last).fill_(1)
    assert ex.add(x, x).stride() == x.stride()


def test_large_arrays_in_crossed_layouts():
    rng = np.random.default_rng(0)
    a, b = rng.random((700, 1030), "f4"), rng.random((1030, 700), "f4").T
    np.testing.assert_array_equal(ex.add(a, b), a + b)
    wanted = b + a
    ex.add_into(b, a)
    np.testing.assert_array_equal(b, wanted)
    for dtype in (np.float32, np.float16, ml_dtypes.bfloat16):
        x = b[::-1, 1:].astype(dtype)
        assert ex.total(x) == pytest.approx(x.astype(float).sum(), rel=1e-12)


def test_add_returns_a_tensor_for_a_plain_buffer():
    result = ex.add(array.array("f", [1, 2]), np.float32([3, 4]))
    assert (type(result).__name__, result.tolist()) == ("Tensor", [4, 6])


def test_add_returns_another_extensions_own_tensor_class():
    a = dlferry.zeros(2, "float32")
    assert type(ex.add(a, a)) is dlferry.Tensor


@pytest.mark.parametrize("n", [0, 1, 16, 100_000])
def test_ones(n):
    made = ex.ones(n)
    assert (made.shape, made.dtype, made.readonly) == ((n,), "float32", False)
    for ones in (ex.ones_numpy(n), ex.ones_torch(n), np.from_dlpack(made), jnp.from_dlpack(made)):
        assert ones.tolist() == [1] * n
    assert type(ex.ones_numpy(n)) is np.ndarray and ex.ones_numpy(n).flags.writeable
    assert type(ex.ones_torch(n)) is torch.Tensor
    assert n == 0 or made.data_ptr % 64 == 0


@pytest.mark.parametrize("ones", [ex.ones, ex.ones_numpy, ex.ones_torch])
def test_impossible_sizes(ones):
    with pytest.raises(MemoryError, match="cannot allocate"):
        ones(2**60)
    with pytest.raises(ValueError, match="overflows"):
        ones(2**62)


@pytest.mark.parametrize("framework", [NUMPY, TORCH, JAX], ids=str)
def test_preprocess(framework):
    pixels = np.random.default_rng(0).integers(0, 256, (50, 70, 3), np.uint8)
    wanted = (pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    got = framework.read(ex.preprocess(framework.make(pixels, "contiguous")))
    assert got.dtype == np.float32
    np.testing.assert_allclose(got, wanted.transpose(2, 0, 1), atol=1e-6)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: ex.first(np.zeros(16)),
            TypeError,
            r"expected a 2-D float32 tensor on cpu, got float64\[16\] on cpu",
        ),
        (lambda: ex.first(torch.zeros(16)), TypeError, r"a 2-D float32 .* got float32\[16\]"),
        (lambda: ex.first([[1.0]]), TypeError, "expected a tensor .* got list"),
        (lambda: ex.first(None), TypeError, "expected a tensor .* got NoneType"),
        (lambda: ex.first(np.zeros((0, 3), "f4")), IndexError, "empty"),
        (lambda: ex.scale_(np.arange(3), 2), TypeError, "float32 tensor on cpu, got int64"),
        (lambda: ex.scale_(np.frombuffer(b"abcd", "f4"), 2), BufferError, "read-only"),
        (lambda: ex.scale_(jnp.ones(3), 2), BufferError, "read-only"),
        (lambda: ex.scale_(pa.array([1], pa.float32()), 2), BufferError, "read-only"),
        (lambda: ex.scale_(torch.ones(1).expand(4), 2), BufferError, "overlap itself"),
        (lambda: ex.add(np.ones(2, "f4"), np.ones(3, "f4")), ValueError, r"\[2\] and \[3\]"),
        (lambda: ex.add(np.ones(2, "f4"), np.ones(1, "f4")), ValueError, r"'b'.*\[2\] and \[1\]"),
        (lambda: ex.add_into(np.ones(2, "f4"), np.ones(1, "f4")), ValueError, "'src'"),
        (lambda: ex.total(np.ones(2, "c8")), TypeError, "argument 'x': expected one of"),
        (lambda: ex.preprocess(np.zeros((2, 2, 4), "u1")), ValueError, r"\[H, W, 3\]"),
        (lambda: ex.total(np.zeros(17, "u1")[1:].view("f8")), BufferError, "misaligned"),
        (lambda: ex.total(np.zeros(2, ">f4")), BufferError, "big-endian"),
        (lambda: ex.first(np.zeros((2, 2), ">f4")), BufferError, "big-endian"),
        (lambda: ex.total(np.zeros(2, "f4,u1")["f0"]), BufferError, "not a multiple of the item"),
        (lambda: ex.total(np.zeros(2, "M8[s]")), BufferError, "datetime64"),
        (lambda: ex.total(np.array([None])), BufferError, "object"),
        (lambda: ex.total(np.ma.array([1, 2], mask=[0, 1])), BufferError, "mask"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_an_error_names_the_argument():
    with pytest.raises(TypeError, match="'src'"):
        ex.add_into(np.ones(2, "f4"), np.ones(2))


def test_a_copy_mends_misalignment():
    skewed = aligned(np.arange(3.0), skew=1)
    assert ex.total(dlferry.from_dlpack(skewed, copy=True)) == 3


def test_a_jax_tracer_is_refused():
    with pytest.raises((TypeError, BufferError), match="(?i)trace"):
        jax.jit(ex.total)(jnp.ones(3))


@pytest.mark.parametrize("framework", [NUMPY, TORCH] if USES_PRIVATE_APIS else [NUMPY], ids=str)
def test_an_import_allocates_nothing_up_to_rank_6(framework):
    for rank in range(7):
        x = framework.make(np.ones((2,) * 6, "f4"), "contiguous")[(0,) * (6 - rank) + (...,)]
        probe.allocations_to_keep(x)
        # A kept PyTorch tensor has one record, of whom to tell about writes.
        kept = int(framework is TORCH)
        assert (probe.allocations_to_borrow(x), probe.allocations_to_keep(x)) == (0, kept)
    assert probe.allocations_to_borrow(np.ones((1,) * 20, "f4")) > 0


def test_an_extension_imports_no_framework_and_not_the_package():
    program = """
        import array, sys, dlferry_example as ex
        result = ex.add(array.array("f", [1]), ex.ones(1))
        print(result.tolist(), {"numpy", "torch", "jax", "dlferry"} & set(sys.modules))
    """
    assert programs.run(program) == "[2.0] set()"


def test_the_demo(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples/demo.py"), run_name="__main__")
    assert capsys.readouterr().out.count("no copy") == 6
