"""Casts between NumPy arrays by dlferry, and bit-for-bit comparison of the results."""

import dlferry
import ml_dtypes  # noqa: F401  (gives NumPy the dtype names)
import numpy as np

FLOAT8 = [
    f"float8_{name}"
    for name in ["e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"]
]
SUB_BYTE_FLOATS = ["float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn"]
NARROW_FLOATS = ["float16", "bfloat16", *FLOAT8, *SUB_BYTE_FLOATS]
SUB_BYTE_BITS = {"float6_e2m3fn": 6, "float6_e3m2fn": 6, "float4_e2m1fn": 4, "int4": 4, "uint4": 4}


def cast(array, dtype, saturate=False):
    result = np.empty(array.shape, dtype)
    dlferry.copyto(result, array, saturate=saturate)
    return result


def reference(array, dtype):
    """What NumPy and ml_dtypes make of it, without their warnings."""
    with np.errstate(all="ignore"):
        return array.astype(dtype)


def assert_same_bits(got, wanted, source):
    """Any NaN equals any NaN."""
    assert got.dtype == wanted.dtype
    unsigned = f"u{got.itemsize}"
    (differ,) = np.nonzero(got.view(unsigned) != wanted.view(unsigned))
    if got.dtype.name not in ("int4", "uint4"):
        with np.errstate(all="ignore"):
            differ = differ[~(np.isnan(got[differ]) & np.isnan(wanted[differ]))]
    at = differ[:5]
    assert not at.size, f"{source[at]!r} gave {got[at]!r}, not {wanted[at]!r}"
