"""Tensors on the wire of rlmesh 0.1.0, whose protobuf package is `rlmesh.spaces.v1`.

A leaf is a tensor's elements, row-major and little-endian. Nothing on this wire describes
itself, so decoding takes the `Spec` that the handshake sent.

Encoding takes arrays of any framework and layout. Decoding takes any contiguous buffer and gives
read-only tensors, which share it if it is aligned for their dtype. Bad bytes raise ValueError.

rlmesh has numbered its dtypes in two ways, and a message cannot tell which. So `numbering` names
a release: "0.1.0" (also for rc.2 and later), or "0.1.0-beta.3" (also for rc.1).

>>> import numpy as np
>>> from dlferry import rlmesh
>>> handshake = rlmesh.Spec((2,), "uint8", low=0, high=255).encode("0.1.0")
>>> message = rlmesh.encode_value([np.uint8([3, 4])])
>>> [leaf] = rlmesh.decode_value(message, [rlmesh.Spec.decode(handshake, "0.1.0")])
>>> leaf.tolist()
[3, 4]
"""

import operator
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Literal, Self

from dlferry import Tensor, _wire_native, from_dlpack
from dlferry._wire_native import decode_batch, decode_leaf, dtype_to_number

__all__ = [
    "Numbering",
    "Spec",
    "decode_batch",
    "decode_leaf",
    "decode_value",
    "dtype_from_number",
    "dtype_to_number",
    "encode_batch",
    "encode_leaf",
    "encode_value",
]

Numbering = Literal["0.1.0", "0.1.0-beta.3"]


def dtype_from_number(number: int, numbering: Numbering) -> str:
    """Returns the name of the dtype: "unspecified" for 0, and ValueError for an unknown number."""
    return _wire_native.dtype_from_number(operator.index(number), numbering)


class Spec(_wire_native.Spec):
    """The `SpaceSpec` of a box: a tensor's shape and dtype, and optionally bounds on its values.

    `low` and `high` are both numbers, or both arrays of the box's dtype and of its shape or rank
    0. They are carried, and no leaf is checked against them.
    """

    __slots__ = ()

    def __new__(
        cls, shape: Sequence[int], dtype: object, low: object = None, high: object = None
    ) -> Self:
        if (low is None) != (high is None):
            raise ValueError("expected both low and high, or neither")
        bounds = [
            _wire_native.scalar(bound, dtype) if isinstance(bound, Real) else from_dlpack(bound)
            for bound in (low, high)
            if bound is not None
        ]
        return super().__new__(cls, shape, dtype, bounds)

    @classmethod
    def of(cls, tensor: object) -> Self:
        """Returns the unbounded box of an array's shape and dtype."""
        own = from_dlpack(tensor)
        return cls(own.shape, own.dtype)

    @classmethod
    def decode(cls, message: object, numbering: Numbering) -> Self:
        """Decodes a `SpaceSpec` message. Any other kind of space than a box raises ValueError."""
        spec = _wire_native.decode_spec(message, numbering)
        return cls(spec.shape, spec.dtype, spec.low, spec.high)

    def __hash__(self) -> int:
        return hash((self.shape, self.dtype))

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        return type(self), (self.shape, self.dtype, self.low, self.high)

    def __repr__(self) -> str:
        bounds = "" if self.low is None else f", low={self.low!r}, high={self.high!r}"
        return f"Spec({self.shape}, {self.dtype!r}{bounds})"


def encode_leaf(tensor: object) -> bytes:
    """Encodes one array."""
    return encode_batch([tensor])


def encode_batch(members: Iterable[object]) -> bytes:
    """Encodes arrays of one dtype and shape one after another, which is the leaf of their stack."""
    return _wire_native.encode_batch([from_dlpack(member) for member in members])


def encode_value(leaves: Iterable[object]) -> bytes:
    """Encodes a `SpaceValue` message with a leaf for each array."""
    if hasattr(leaves, "__dlpack__"):
        raise TypeError("expected a list of arrays, one for each leaf, got an array")
    return _wire_native.encode_value([from_dlpack(leaf) for leaf in leaves])


def decode_value(message: object, specs: Iterable[Spec]) -> list[Tensor]:
    """Decodes a `SpaceValue` message that has a leaf for each spec.

    The spec of a batched leaf has the number of members as its first axis.
    """
    return _wire_native.decode_value(message, list(specs))
