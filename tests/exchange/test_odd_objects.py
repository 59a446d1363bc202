"""Plain Python objects that misdescribe themselves get an error, never a crash or a hang."""

import itertools

import dlferry
import dlferry_example as ex
import dlferry_probe as probe
import numpy as np
import pytest
import torch
from dlferry import rlmesh
from PIL import Image

# An `abi3` build and an ordinary one, which ask different questions of a type.
every_build = pytest.mark.parametrize("take", [probe.borrowed, dlferry.from_dlpack, ex.total])


@every_build
@pytest.mark.parametrize("bases", [(np.ndarray,), (torch.Tensor,), None])
def test_a_class_that_lies_about_its_bases(take, bases):
    class Liar(type):
        __mro__ = property(lambda cls: bases)

    class Impostor(metaclass=Liar):
        __dlpack__ = np.ndarray.__dlpack__

    with pytest.raises(TypeError):
        take(Impostor())


@every_build
@pytest.mark.parametrize("lender", [torch.Tensor, dlferry.Tensor])
def test_a_wrapper_that_copies_an_exchange_table(take, lender):
    class Wrapper:
        __dlpack_c_exchange_api__ = lender.__dlpack_c_exchange_api__

    with pytest.raises((TypeError, RuntimeError)):
        take(Wrapper())


@pytest.mark.parametrize("axes", [itertools.repeat(1), range(1 << 62)])
@pytest.mark.parametrize(
    "use",
    [
        lambda axes: dlferry.zeros(axes, "uint8"),
        lambda axes: dlferry.zeros(1, "uint8").reshape(axes),
        lambda axes: dlferry.zeros(1, "uint8").permute(axes),
        lambda axes: rlmesh.Spec(axes, "uint8"),
    ],
)
def test_endless_axes(use, axes):
    with pytest.raises(ValueError):
        use(axes)


def test_an_image_with_endless_axes():
    class Endless(Image.Image):
        __array_interface__ = {"shape": range(1, 1 << 62), "typestr": "|u1", "data": b"a"}

    with pytest.raises(BufferError, match="gave 1 bytes"):
        dlferry.from_dlpack(Endless())


@pytest.mark.parametrize(
    "use",
    [
        lambda name: dlferry.zeros(1, type(name, (), {})),
        lambda name: dlferry.convert({name: object()}, "numpy"),
        lambda name: dlferry.convert(np.ones(1), name),
        lambda name: dlferry.zeros(10**4000, "int8"),
        lambda name: rlmesh.dtype_to_number("int8", numbering=name),
    ],
)
def test_a_message_does_not_quote_long_input_whole(use):
    with pytest.raises((TypeError, ValueError)) as error:
        use("x" * 1_000_000)
    assert len(str(error.value) + "".join(getattr(error.value, "__notes__", []))) < 2000
