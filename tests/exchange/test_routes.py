"""Each tuned route sees the tensor that the plain protocol does, and is left when in doubt."""

import array
import ctypes

import dlferry
import dlferry_example as ex
import dlferry_probe as probe
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as shapes
from support import programs
from support.frameworks import BASIC, STANDARD, sample

seeded = settings(max_examples=150, deadline=None, derandomize=True)


class Plain:
    """Hides an array's type, which leaves only `__dlpack__`."""

    def __init__(self, x):
        self.__dlpack__, self.__dlpack_device__ = x.__dlpack__, x.__dlpack_device__


@st.composite
def arrays(draw, dtypes=STANDARD, steps=(1, 1, 2, 3, -1, -2)):
    """A NumPy view with any order, steps, offsets, new axes and repeats."""
    shape = draw(shapes.array_shapes(min_dims=0, max_dims=8, min_side=0, max_side=3))
    dtype = draw(st.sampled_from(dtypes) | st.just("float32"))
    x = np.arange(np.prod(shape, dtype=int)).astype(dtype).reshape(shape)
    starts, steps = st.sampled_from([None, None, 1]), st.sampled_from(steps)
    x = x[(*(slice(draw(starts), None, draw(steps)) for _ in shape), ...)]
    x = x.transpose(draw(st.permutations(range(x.ndim))))
    if draw(st.booleans()):
        x = np.lib.stride_tricks.as_strided(x, (draw(st.integers(1, 3)), *x.shape), (0, *x.strides))
    return x


def seen(x):
    tensor = dlferry.from_dlpack(x, copy=False)
    address = tensor.data_ptr if tensor.nbytes else None
    facts = [address, tensor.dtype, tensor.device, tensor.shape, tensor.strides, tensor.tobytes()]
    if tensor.dtype == "float32":
        # Typed arguments have routes of their own.
        assert probe.borrowed(x)[1:3] == (list(tensor.shape), list(tensor.strides))
        facts.append(probe.borrowed(x))
    return facts, tensor.readonly


@seeded
@given(arrays(), st.booleans())
def test_numpy_struct_and_buffer(x, read_only):
    plain, _ = seen(Plain(x))
    assert plain[5] == x.tobytes()
    if read_only:
        x.flags.writeable = False
    assert seen(x) == seen(memoryview(x)) == (plain, read_only)


@seeded
@given(arrays(steps=(1, 1, 2, 3)))
def test_torch_table(x):
    tensor = torch.from_numpy(x)
    assert seen(tensor) == seen(Plain(tensor))
    assert seen(tensor)[0][5] == x.tobytes()


@seeded
@given(arrays(BASIC, steps=(1, 1, 2, 3)), st.booleans())
def test_pyarrow_buffer(x, read_only):
    if read_only:
        x.flags.writeable = False
    tensor = pa.Tensor.from_numpy(x)
    assert seen(tensor) == seen(x)
    # Older releases export a read-only tensor without its data.
    assert read_only or seen(Plain(tensor))[0] == seen(x)[0]


@settings(seeded, max_examples=60)
@given(arrays(["int8", "uint16", "int32", "float16", "bool", "complex64"]), st.booleans())
def test_jax_buffer(x, as_bfloat16):
    x = jnp.asarray(x.real.astype(jnp.bfloat16) if as_bfloat16 else x)
    assert seen(x) == seen(Plain(x))


def test_a_jax_array_that_is_not_row_major():
    transposed = sample("float32").T
    x = dlferry.convert(transposed, "jax")
    assert seen(x) == seen(Plain(x))
    assert dlferry.from_dlpack(x).tolist() == (x + 0).tolist() == transposed.tolist()


@seeded
@given(arrays(), st.booleans())
def test_tensors_of_this_and_another_extension(x, read_only):
    if read_only:
        x.flags.writeable = False
    for tensor in (dlferry.from_dlpack(x), probe.kept(x)):
        assert seen(tensor) == seen(Plain(tensor)) == seen(x)


@pytest.mark.parametrize("code", "bBhHiIlLqQfd")
def test_array_module(code):
    x = array.array(code, [1, 2, 3])
    tensor = dlferry.from_dlpack(x)
    assert (tensor.dtype, tensor.tolist()) == (np.dtype(code).name, [1, 2, 3])
    assert tensor.data_ptr == x.buffer_info()[0]


def test_ctypes_arrays():
    x = (ctypes.c_int16 * 2 * 2)((1, 2), (3, 4))
    assert dlferry.from_dlpack(x).tolist() == [[1, 2], [3, 4]]


def test_the_tuned_routes_do_not_call_the_protocol(monkeypatch):
    arrays = [torch.ones(2, 2), jnp.ones((2, 2))]
    for x in arrays:
        ex.first(x)
        monkeypatch.setattr(type(x), "__dlpack__", None)
        assert ex.first(x) == ex.total(x) / 4 == 1


def test_a_subclass_with_its_own_dlpack_is_asked():
    class Array(np.ndarray):
        def __dlpack__(self, **options):
            return np.full((1, 1), 7, "f4").__dlpack__(**options)

    class Tensor(torch.Tensor):
        __dlpack__ = Array.__dlpack__

    assert ex.first(np.ones((2, 2), "f4").view(Array)) == 7
    assert ex.first(torch.ones(2, 2).as_subclass(Tensor)) == 7


def test_a_memory_map(tmp_path):
    x = np.memmap(tmp_path / "x", "f4", "w+", shape=(2, 2))
    ex.add_into(x, np.ones((2, 2), "f4"))
    assert (tmp_path / "x").read_bytes() == np.ones(4, "f4").tobytes()


def test_more_types_than_the_cache_holds():
    program = """
        import dlferry_example as ex, numpy as np
        kinds = [type("Array", (np.ndarray,), {}) for _ in range(1000)]
        print({ex.first(np.float32([[3]]).view(kind)) for kind in kinds})
    """
    assert programs.run(program) == "{3.0}"


@pytest.mark.parametrize(
    "change",
    [
        "del torch.Tensor.__dlpack_c_exchange_api__",
        "torch.Tensor.__dlpack_c_exchange_api__ = table(major=2)",
        "torch.__version__ = '3.0.0'",
    ],
)
def test_an_unfamiliar_torch(change):
    program = f"""
        import ctypes, torch, dlferry_example as ex, pytest
        from support import forge
        def table(major):
            global header
            header = (ctypes.c_uint32 * 32)(major)
            return forge._new(ctypes.addressof(header), NAME, None)
        NAME = b"dlpack_exchange_api"
        {change}
        x = torch.ones(2, 2)
        ex.scale_(x, 2)
        with pytest.raises(BufferError, match="resolve_neg"):
            ex.total(torch.tensor([1j]).conj().imag)
        print(ex.add(x, x).sum().item(), x._version)
    """
    assert programs.run(program) == "16.0 1"


@pytest.mark.parametrize("version", ["2.99.0", "3.0.0"])
def test_an_untested_release_of_torch_still_hears_of_writes_and_keeps_its_memory(version):
    program = f"""
        import weakref, dlferry, dlferry_example as ex, numpy as np, torch
        torch.__version__ = {version!r}
        x, a = torch.ones(1 << 20), np.ones(4, "f4")
        alias, converted = dlferry.convert(x, "numpy"), dlferry.convert(a, "torch").detach()
        ex.scale_(alias, 2), ex.scale_(a, 2)
        print(x._version, converted._version)
        try:
            x.resize_(1 << 22).zero_()
        except RuntimeError:
            pass
        with torch.inference_mode():
            y = torch.ones(2)
        y.cache = dlferry.convert(y, "numpy")
        ex.scale_(y.cache, 2)
        y = weakref.ref(y)
        print(alias.min(), y())
    """
    assert programs.run(program).split() == ["1", "1", "2.0", "None"]
