"""Forged producers: what is legal works, what is malformed is refused, and all is released once."""

import re
import struct

import dlferry
import dlferry_example as ex
import dlferry_probe as probe
import numpy as np
import pytest
import torch
from support import forge
from support.forge import Forged

SIX = struct.pack("6f", *range(6))
CUDA = (2, 0)

# An owned import, and typed arguments to read and to write.
ways_in = pytest.mark.parametrize(
    "take",
    [dlferry.from_dlpack, probe.borrowed, ex.first, lambda x: ex.scale_(x, 1)],
    ids=["owned", "any rank", "fixed rank", "mutable"],
)

MALFORMED = {
    "ndim -1": (dict(ndim=-1), "ndim -1"),
    "ndim 2^31 - 1": (dict(ndim=2**31 - 1), "ndim 2147483647"),
    "ndim 65": (dict(shape=(1,) * 65), "ndim 65"),
    "null shape": (dict(shape=None, ndim=2), "shape is null"),
    "negative dimension": (dict(shape=(-2, 3)), "negative dimension"),
    "negative dimension beside 0": (dict(shape=(0, -3)), "negative dimension"),
    "element count overflows": (dict(shape=(2**40, 2**40)), "element count .* overflows"),
    "byte size overflows": (dict(shape=(2**31, 2**31)), "size in bytes .* overflows"),
    "stride 2^62": (dict(shape=(1, 5), strides=(1, 2**62)), "strides .* overflow"),
    "stride -2^63": (dict(strides=(-(2**63), 1)), "strides .* overflow"),
    "strides reach below null": (dict(strides=(-(2**58), 1)), "wrap around or reach null"),
    "byte_offset wraps": (dict(byte_offset=2**64 - 8), "byte_offset"),
    "null data": (dict(data=None), "data pointer is null"),
    "null data and an offset": (dict(data=None, byte_offset=1 << 20), "data pointer is null"),
    "bits 0": (dict(dtype=(2, 0, 1)), "0 bits"),
    "lanes 0": (dict(dtype=(2, 32, 0)), "0 lanes"),
    "fp4 with 8 bits": (dict(dtype=(17, 8, 1)), "has 4 bits, got 8"),
    "bool with 32 bits": (dict(dtype=(6, 32, 1)), "has 8 bits, got 32"),
    "version 2.0": (dict(version=(2, 0)), "version 2.0"),
    "version 0.9": (dict(version=(0, 9)), "version 0.9"),
    "wrong capsule name": (dict(name=b"tensor"), 'got the name "tensor"'),
    "claims CPU, is CUDA": (dict(device=CUDA, claims=(1, 0)), "says cpu, .* says cuda:0"),
    "claims CUDA, is CPU": (dict(claims=CUDA), "says cuda:0, .* says cpu"),
}


@ways_in
@pytest.mark.parametrize("case", MALFORMED)
def test_malformed(take, case):
    fields, message = MALFORMED[case]
    for version in [(1, 4), None]:
        x = Forged(SIX, **{"shape": (2, 3), "version": version, **fields})
        with pytest.raises(BufferError, match=message):
            take(x)
        assert x.deleted == x.exported == 1


@ways_in
def test_not_a_capsule(take):
    class Producer:
        def __dlpack__(self, **_):
            return 7

    with pytest.raises(TypeError, match="to return a capsule, got int"):
        take(Producer())


@ways_in
def test_a_producers_own_error_arrives(take):
    class Producer:
        def __dlpack__(self, **_):
            raise KeyError("the producer's")

    with pytest.raises(KeyError, match="the producer's"):
        take(Producer())


@ways_in
def test_a_capsule_is_used_once(take):
    x = Forged(SIX, (2, 3))
    capsule = x.capsule((1, 4))
    take(capsule)
    with pytest.raises(BufferError, match="already been consumed"):
        take(capsule)
    assert x.deleter_calls == 1


@pytest.mark.parametrize(
    ("fields", "values"),
    [
        (dict(shape=(3,)), [0, 1, 2]),
        (dict(shape=(0,)), []),
        (dict(shape=(0, 3), data=None), []),
        (dict(shape=(2, 0), strides=(2**62, -(2**63))), [[], []]),
        (dict(shape=None, ndim=0, strides=None, byte_offset=4), 1),
        (dict(shape=(2, 3), strides=None), [[0, 1, 2], [3, 4, 5]]),
        (dict(shape=(2,), byte_offset=8), [2, 3]),
        (dict(shape=(3,), strides=(-2,), byte_offset=20), [5, 3, 1]),
        (dict(shape=(1, 2), strides=(-(2**63), 1)), [[0, 1]]),
        (dict(shape=(2,), version=(1, 99), flags=1 << 40), [0, 1]),
        (dict(shape=(2,), version=None), [0, 1]),
        (dict(shape=(2,), negotiate=False), [0, 1]),
        (dict(shape=(2,), device=(3, 0)), [0, 1]),
    ],
)
def test_legal(fields, values):
    x = Forged(SIX, **fields)
    tensor = dlferry.from_dlpack(x)
    assert tensor.tolist() == np.asarray(tensor).tolist() == values
    assert x.deleted == 0
    del tensor
    assert x.deleter_calls == 1
    assert probe.borrowed(x)[3] == np.ravel(values).tolist()
    assert x.deleter_calls == x.exported == 2


@pytest.mark.parametrize("version", [(1, 4), None])
def test_no_deleter(version):
    assert ex.total(Forged(SIX, (6,), deleter=False, version=version)) == 15


def test_a_producer_that_rejects_max_version():
    x = Forged(SIX, (6,))

    class Old:
        def __dlpack__(self, stream=None):
            return x.capsule(None)

    assert ex.total(Old()) == 15
    assert x.deleted == 1


def test_a_producers_own_kind_of_type_error_is_not_taken_for_that():
    calls = []

    class Refusal(TypeError):
        pass

    class Producer:
        def __dlpack__(self, **options):
            calls.append(options)
            raise Refusal

    with pytest.raises(Refusal):
        ex.total(Producer())
    assert len(calls) == 1


def test_only_max_version_is_passed():
    x = Forged(SIX, (6,))
    ex.total(x)
    assert x.calls == [{"max_version": (1, 4)}]


def test_a_legacy_capsule_is_read_only_unless_the_caller_opts_in():
    x = Forged(SIX, (6,), version=None)
    with pytest.raises(BufferError, match="legacy .* assume_writable"):
        ex.scale_(x, 2)
    ex.scale_(dlferry.from_dlpack(x, assume_writable=True), 2)
    assert ex.total(x) == 30


def test_the_read_only_flag_is_honoured():
    x = Forged(SIX, (6,), flags=forge.READ_ONLY)
    with pytest.raises(BufferError, match="read-only"):
        ex.scale_(x, 2)
    assert (ex.total(x), x.deleted) == (15, 2)


@pytest.mark.parametrize("device", [2, 4, 8, 10, 99, 999])
def test_a_device_tensor_passes_through_with_no_host_view(device):
    x = Forged(SIX, (2, 3), device=(device, 1))
    tensor = dlferry.from_dlpack(x)
    passed = forge.read(tensor.__dlpack__(max_version=(1, 4), stream=-1))
    assert (passed["device"], passed["data"], passed["shape"]) == ((device, 1), x.address, (2, 3))
    assert repr(tensor).startswith("Tensor(..., dtype=float32")
    with pytest.raises(TypeError, match=f"on cpu, got .* on {re.escape(tensor.device)}"):
        ex.first(x)
    with pytest.raises(BufferError):
        memoryview(tensor)


def test_managed_memory_is_not_read_without_synchronising():
    with pytest.raises(TypeError, match="synchronis"):
        ex.first(Forged(SIX, (2, 3), device=(13, 0)))


def test_pinned_memory_goes_to_frameworks_that_refuse_its_device():
    x = Forged(SIX, (6,), device=(3, 0))
    assert dlferry.convert(x, "torch", copy=False).data_ptr() == x.address


def test_an_unknown_dtype_passes_through_and_cannot_be_read():
    x = Forged(SIX, (6,), dtype=(99, 32, 1))
    tensor = dlferry.from_dlpack(x)
    assert forge.read(tensor.__dlpack__())["dtype"] == (99, 32, 1)
    for read in (ex.total, probe.borrowed, dlferry.Tensor.tolist):
        with pytest.raises(TypeError, match="code=99"):
            read(tensor)


@pytest.mark.parametrize(
    ("lanes", "flags", "nbytes", "values"),
    [
        (2, 0, 4, [[0.5, 0], [1, 0], [1.5, 0], [2, 0]]),
        (1, 0, 2, [0.5, 0, 1, 0]),
        (1, forge.SUBBYTE_PADDED, 4, [0.5, 1, 1.5, 2]),
    ],
)
def test_the_three_forms_of_fp4(lanes, flags, nbytes, values):
    tensor = dlferry.from_dlpack(
        Forged(bytes([1, 2, 3, 4]), (4,), dtype=(17, 4, lanes), flags=flags)
    )
    assert (tensor.nbytes, tensor.tolist()) == (nbytes, values)
    assert forge.read(tensor.__dlpack__(max_version=(1, 4)))["flags"] == flags


def test_shape_and_strides_are_copied_at_once():
    x = torch.arange(6.0).reshape(2, 3)
    tensors = [dlferry.from_dlpack(x), dlferry.from_dlpack(x.__dlpack__(max_version=(1, 0)))]
    x.t_()
    assert [tensor.tolist() for tensor in tensors] == [[[0, 1, 2], [3, 4, 5]]] * 2
