"""What needs CPython 3.15, an `abi3t` build, or NumPy 2.5."""

import dlferry
import dlferry_example as ex
import dlferry_probe as probe
import pytest
from support import programs

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("module", [dlferry._native, ex, probe])
def test_the_modules_are_built_for_abi3t(module):
    native = getattr(module, module.__name__, module)
    assert ".abi3t" in native.__file__


def test_a_dtype_that_numpy_has_been_taught():
    program = """
        import dlferry, dlferry_probe as probe, numpy as np, pytest
        x = np.frombuffer(bytes(range(6)), "V3").copy()
        with pytest.raises(BufferError, match="no DLPack equivalent"):
            dlferry.from_dlpack(x)
        np.dtypes.register_dlpack_dtype((99, 24), x.dtype)
        for tensor in (dlferry.from_dlpack(x), probe.kept(x[::-1])[::-1]):
            assert (tensor.data_ptr, tensor.tobytes()) == (x.ctypes.data, x.tobytes())
            back = dlferry.convert(tensor, "numpy", copy=False)
            assert (back.dtype, back.ctypes.data) == (x.dtype, x.ctypes.data)
        print(dlferry.convert(x[::-1], "numpy", contiguous=True).tobytes().hex())
    """
    assert programs.run(program) == "030405000102"
