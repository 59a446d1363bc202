"""Casts agree bit for bit with NumPy, ml_dtypes and PyTorch, and round only once."""

import os
import subprocess
import sys

import dlferry
import ml_dtypes
import numpy as np
import pytest
import torch
from support.casts import NARROW_FLOATS, SUB_BYTE_BITS, assert_same_bits, cast, reference

SMALL_INTEGERS = ["int4", "uint4", "int8", "uint8", "int16", "uint16"]
INTEGERS = [*SMALL_INTEGERS, "int32", "uint32", "int64", "uint64"]
FLOATS = [*NARROW_FLOATS, "float32", "float64"]


def every_value(dtype):
    size = np.dtype(dtype).itemsize
    return np.arange(1 << SUB_BYTE_BITS.get(dtype, 8 * size)).astype(f"u{size}").view(dtype)


def finite_values(dtype):
    """The values from 0 up, as float64, in the order of their codes."""
    values = reference(every_value(dtype), "float64")
    return values[np.isfinite(values) & ~np.signbit(values)]


def float32_samples():
    """Every exponent and every tie of every narrower float, with both neighbours."""
    high = np.arange(1 << 20, dtype=np.uint32) << 12
    return np.concatenate([high - 1, high, high + 1]).view(np.float32)


@pytest.mark.parametrize("source", [*NARROW_FLOATS, *SMALL_INTEGERS])
def test_every_small_value_to_every_float(source):
    values = every_value(source)
    # ml_dtypes lacks some direct casts, and float32 holds each of these values exactly.
    exact = reference(values, "float32")
    for target in [*FLOATS, "bool", "complex64"]:
        assert_same_bits(cast(values, target), reference(exact, target), values)


@pytest.mark.parametrize("source", FLOATS)
def test_floats_truncate_and_clamp_to_integers(source):
    wide = source in ("float32", "float64")
    values = reference(every_value("bfloat16"), source) if wide else every_value(source)
    exact = np.trunc(np.nan_to_num(reference(values, "float64")))
    for target in INTEGERS:
        limits = ml_dtypes.iinfo(target)
        wanted = reference(np.clip(exact, limits.min, limits.max), target)
        wanted[exact >= limits.max] = limits.max
        assert_same_bits(cast(values, target), wanted, values)


@pytest.mark.parametrize("source", INTEGERS)
def test_integers_wrap_or_saturate(source):
    edges = [sign * (1 << n) + d for n in range(64) for d in (-1, 0) for sign in (-1, 1)]
    small = source in SMALL_INTEGERS
    values = every_value(source) if small else np.array([e % 2**64 for e in edges], "u8")
    values = values.astype(source)
    exact = values.astype("uint64" if source == "uint64" else "int64")
    for target in INTEGERS:
        assert_same_bits(cast(values, target), exact.astype(target), values)
        limits, own = ml_dtypes.iinfo(target), np.iinfo(exact.dtype)
        clamped = np.clip(exact, max(limits.min, own.min), min(limits.max, own.max))
        assert_same_bits(cast(values, target, saturate=True), clamped.astype(target), values)


@pytest.mark.parametrize("target", NARROW_FLOATS)
def test_float32_agrees_with_ml_dtypes(target):
    values = float32_samples()
    assert_same_bits(cast(values, target), reference(values, target), values)


def test_saturation_agrees_with_pytorch():
    values = float32_samples()
    got = cast(values, "float8_e4m3fn", saturate=True)
    wanted = torch.from_numpy(values).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
    assert_same_bits(got, wanted.view(got.dtype), values)


@pytest.mark.parametrize("target", NARROW_FLOATS)
def test_saturation_stops_at_the_largest_value(target):
    values = np.array([np.inf, 1e300, np.finfo("f4").max] * 40)
    got = cast(values, target, saturate=True).astype("float64")
    assert (got == float(ml_dtypes.finfo(target).max)).all()


def ties(target):
    """The values on either side of each tie, and the one that the tie itself goes to."""
    values = finite_values(target)
    low, high = values[:-1], values[1:]
    # A scale's only significand is 1, which is odd.
    up = np.arange(low.size) % 2 == 1 if target != "float8_e8m0fnu" else True
    return low, high, np.where(up, high, low)


@pytest.mark.parametrize("target", NARROW_FLOATS)
def test_float64_rounds_once(target):
    low, high, even = ties(target)
    tie = (low + high) / 2
    values = np.concatenate([np.nextafter(tie, 0), tie, np.nextafter(tie, np.inf)])
    wanted = np.concatenate([low, even, high])
    for sign in [1] if target == "float8_e8m0fnu" else [1, -1]:
        assert_same_bits(cast(sign * values, target), reference(sign * wanted, target), values)


@pytest.mark.parametrize("source", ["int32", "uint32", "int64", "uint64"])
@pytest.mark.parametrize("target", ["float16", "bfloat16", "float8_e5m2", "float8_e8m0fnu"])
def test_integers_round_once(source, target):
    low, high, even = ties(target)
    keep = (high - low >= 2) & (low + high < 2.0 * np.iinfo(source).max)
    tie = ((low + high) / 2)[keep].astype(source)
    values = np.concatenate([tie - 1, tie, tie + 1])
    wanted = np.concatenate([low[keep], even[keep], high[keep]])
    assert values.size
    assert_same_bits(cast(values, target), reference(wanted, target), values)
    if source.startswith("int") and target != "float8_e8m0fnu":
        assert_same_bits(cast(-values, target), reference(-wanted, target), -values)


def test_64_bit_values_round_once_to_float32():
    significands = np.random.default_rng(0).integers(1 << 23, 1 << 24, 1000, np.int64)
    tie = (significands << 39) + (1 << 38)
    wanted = np.concatenate([significands, significands + significands % 2, significands + 1])
    wanted = wanted.astype("float32") * np.float32(2**39)
    as_float = tie.astype("float64")
    for values in [
        np.concatenate([tie - 1, tie, tie + 1]),
        np.concatenate([tie - 1, tie, tie + 1]).astype("uint64"),
        np.concatenate([np.nextafter(as_float, 0), as_float, np.nextafter(as_float, np.inf)]),
    ]:
        assert_same_bits(cast(values, "float32"), wanted, values)


def test_complex_casts_each_part_and_never_becomes_real():
    values = np.array([0.1 + 1e300j, -2.5j])
    assert cast(values, "complex64").tolist() == reference(values, "complex64").tolist()
    halves = torch.empty(2, dtype=torch.complex32)
    dlferry.copyto(halves, values, saturate=True)
    assert torch.view_as_real(halves).tolist() == [[float(np.float16(0.1)), 65504], [0, -2.5]]
    with pytest.raises(TypeError, match="imaginary part"):
        cast(values, "float64")


def test_any_nonzero_byte_is_true():
    assert cast(np.uint8([2, 0, 255]).view(bool), "float32").tolist() == [1, 0, 1]


def test_the_three_forms_of_fp4():
    values = np.float32([[0.5, 1, -6, 3], [0, 1.5, 2, -4]])
    packed = dlferry.from_dlpack(values).astype("float4_e2m1fn")
    padded = cast(values, "float4_e2m1fn")
    pairs = torch.empty(2, 2, dtype=torch.float4_e2m1fn_x2)
    dlferry.copyto(pairs, padded)
    assert pairs.view(torch.uint8).numpy().tobytes() == packed.tobytes() == b"\x21\x5f\x30\xe4"
    assert dlferry.from_dlpack(padded).tobytes() == packed.tobytes()
    assert packed.astype(torch.float4_e2m1fn_x2).shape == (2, 2)
    for form in (packed, padded, pairs):
        assert dlferry.from_dlpack(form).astype("float32").tolist() == values.tolist()


def test_fp6_packs_four_values_into_three_bytes():
    codes = np.random.default_rng(0).integers(0, 64, 1001, np.uint8)
    bits = np.unpackbits(codes[:, None], axis=1, count=6, bitorder="little")
    values = codes.view(ml_dtypes.float6_e3m2fn).astype("float32")
    packed = dlferry.from_dlpack(values).astype("float6_e3m2fn")
    assert packed.tobytes() == np.packbits(bits, bitorder="little").tobytes()
    assert packed.astype("float32").tobytes() == values.tobytes()


def run_with_kernels(setting):
    code = (
        "import array, dlferry; values = array.array('f', [448, 464, 465, 1000] * 64);"
        "print(dlferry.from_dlpack(values).astype('float8_e4m3fn').tolist()[:4])"
    )
    environment = os.environ | {"DLFERRY_SIMD": setting}
    return subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )


def test_the_kernel_setting():
    refusal = run_with_kernels("mmx").stderr
    assert "ValueError: DLFERRY_SIMD must be one of scalar, portable" in refusal
    for setting in refusal.split("one of ")[1].split(" on this")[0].split(", "):
        assert run_with_kernels(setting).stdout == "[448.0, 448.0, nan, nan]\n", setting


FLUSHING = """
import dlferry, numpy as np, torch
dlferry.set_num_threads(4)
tiny = np.full(1 << 22, 1e-40, np.float32)
wanted = tiny.astype(np.float64).tobytes()
for flush in (True, False):  # The first cast starts the pool, whose threads inherit the mode.
    torch.set_flush_denormal(flush)
    assert dlferry.convert(tiny, "numpy", dtype="float64").tobytes() == wanted
    assert dlferry.convert(tiny[:1], "numpy", dtype="float64").tobytes() == wanted[:8]
"""


def test_casts_keep_subnormals_when_pytorch_flushes_them():
    subprocess.run([sys.executable, "-c", FLUSHING], check=True, timeout=120)
