"""The dtypes that are tried, and values to fill them with."""

import math
from collections.abc import Sequence

DType = tuple[int, int, int]  # code, bits, lanes
Shape = tuple[int, ...]

# The shape of most tensors that are tried.
SHAPE = (2, 4)

_FLOAT8 = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")

DTYPES: dict[str, DType] = {
    "bool": (6, 8, 1),
    **{f"int{bits}": (0, bits, 1) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (1, bits, 1) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (2, bits, 1) for bits in (16, 32, 64)},
    "bfloat16": (4, 16, 1),
    **{f"complex{bits}": (5, bits, 1) for bits in (32, 64, 128)},
    "bcomplex32": (18, 32, 1),
    **{f"float8_{name}": (code, 8, 1) for code, name in enumerate(_FLOAT8, start=7)},
    "float6_e2m3fn": (15, 6, 1),
    "float6_e3m2fn": (16, 6, 1),
    "float4_e2m1fn": (17, 4, 1),
    "float4_e2m1fn_x2": (17, 4, 2),
    "int4": (0, 4, 1),
    "uint4": (1, 4, 1),
    "float32_x4": (2, 32, 4),
}


def name_of(dtype: DType) -> str:
    return next((name for name, known in DTYPES.items() if known == dtype), str(dtype))


def width(dtype: DType) -> int:
    """The bits in one element."""
    return dtype[1] * dtype[2]


def values(dtype: DType, count: int, seed: int = 0) -> bytes:
    """`count` packed elements that are finite in every float format and need all their bits."""
    size = (count * width(dtype) + 7) // 8
    if dtype == DTYPES["bool"]:
        cycle = bytes([1, 0, 0, 1, 1])
    else:
        cycle = bytes(0x11 + (seed + 7 * i) % 47 for i in range(47))
    return (cycle * (size // len(cycle) + 1))[:size]


def contents(dtype: str = "float32", shape: Shape = SHAPE, seed: int = 0) -> bytes:
    """The values of an array that the checker makes."""
    return values(DTYPES[dtype], math.prod(shape), seed)


def pack(elements: Sequence[int], bits: int) -> bytes:
    """Joins the low `bits` bits of each element, the first element lowest."""
    joined = sum((element % 2**bits) << (i * bits) for i, element in enumerate(elements))
    return joined.to_bytes((len(elements) * bits + 7) // 8, "little")


def unpack(data: bytes, bits: int, count: int) -> bytes:
    """Spreads packed sub-byte elements to one a byte."""
    joined = int.from_bytes(data, "little")
    return bytes((joined >> (i * bits)) % 2**bits for i in range(count))
