"""All 2^32 float32 values, against ml_dtypes and PyTorch."""

import numpy as np
import pytest
import torch
from support.casts import NARROW_FLOATS, assert_same_bits, cast, reference

pytestmark = pytest.mark.slow

CHUNK = 1 << 20


def every_float32():
    low = np.arange(CHUNK, dtype=np.uint32)
    for start in range(0, 1 << 32, CHUNK):
        yield (low + np.uint32(start)).view(np.float32)


@pytest.mark.parametrize("dtype", NARROW_FLOATS)
def test_agrees_with_ml_dtypes(dtype):
    for values in every_float32():
        if dtype == "float16":
            # NumPy takes minutes over the values that underflow.
            wanted = torch.from_numpy(values).half().numpy()
        else:
            wanted = reference(values, dtype)
        assert_same_bits(cast(values, dtype), wanted, values)


def test_saturation_agrees_with_pytorch():
    for values in every_float32():
        got = cast(values, "float8_e4m3fn", saturate=True)
        wanted = torch.from_numpy(values).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
        assert_same_bits(got, wanted.view(got.dtype), values)
