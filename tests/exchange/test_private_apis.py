"""Without the private names of PyTorch and JAX, every result is still right."""

import textwrap

import pytest
from support import programs

PRELUDE = """
    import os, pytest, jax, numpy as np, torch, dlferry, dlferry_example as ex
"""
WITHOUT = {
    "the switch": 'os.environ["DLFERRY_PRIVATE_APIS"] = "0"',
    "later releases": 'torch.__version__, jax.__version__ = "2.99.0", "0.99.0"',
    "a missing name": "del torch._C._dispatch_keys",
}


def run(*parts):
    return programs.run("\n".join(map(textwrap.dedent, (PRELUDE, *parts))))


@pytest.mark.parametrize("cause", WITHOUT.values(), ids=WITHOUT)
def test_the_fallbacks_are_taken_and_are_right(cause):
    checks = """
        ex.total(torch.ones(1))
        x = torch.ones(4)
        ex.scale_(x, 1)
        assert x.untyped_storage().resizable()
        x = x.clone()
        alias = dlferry.convert(x, "numpy")
        with pytest.raises(RuntimeError, match="not resizable"):
            x.untyped_storage().resize_(0)
        ex.scale_(alias, 2)
        assert x.tolist() == [2] * 4 and x._version > 0
        assert dlferry.convert(torch.tensor([1j]).conj(), "numpy").tolist() == [-1j]
        with pytest.raises(BufferError, match="requires grad"):
            ex.total(torch.ones(1, requires_grad=True))
        result = dlferry.convert(alias, "jax")
        assert result.tolist() == [2] * 4 and not result.committed
    """
    assert run(cause, checks) == ""


def test_memory_that_cannot_be_pinned_is_not_kept():
    checks = """
        def numpy(self):
            raise RuntimeError("Numpy is not available")

        torch.Tensor.numpy = numpy
        with pytest.raises(BufferError, match="install NumPy"):
            dlferry.from_dlpack(torch.ones(4))
    """
    assert run(WITHOUT["the switch"], checks) == ""


@pytest.mark.holds_memory
def test_a_tested_release_holds_memory_and_leaves_it_resizable():
    checks = """
        x = torch.ones(4)
        kept = dlferry.from_dlpack(x)
        print(x.untyped_storage().resizable())
    """
    assert run(checks) == "True"
