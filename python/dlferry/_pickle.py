"""Tensors in pickles.

Stored pickles name `dlferry._pickle.unpickle`, and extensions built on any release of the crate
call `reduce` and `share` here. None of the three may move or change its arguments.
"""

import os
from collections.abc import Callable
from pickle import PickleBuffer
from typing import Any

from dlferry import Tensor, _wire_native, from_dlpack

VERSION = 1


def reduce(tensor: object, protocol: int) -> tuple[Callable[[Any], Tensor], tuple[object]]:
    """`Tensor.__reduce_ex__`."""
    own = from_dlpack(tensor)
    if os.name != "posix" or not _wire_native.is_shared(own):
        return unpickle, (state_of(own, protocol),)
    from dlferry._shared import SharedState

    return unpickle, (SharedState(own, protocol),)


def share(tensor: object) -> Tensor:
    """`Tensor.share`."""
    if os.name != "posix":
        raise NotImplementedError("shared memory needs Linux or macOS; pickle carries the values")
    # A pickler sees only the reducers that were registered before it was made.
    import dlferry._shared  # noqa: F401

    return _wire_native.share(from_dlpack(tensor))


def state_of(tensor: Tensor, protocol: int) -> tuple[object, ...]:
    """Returns (version, DLPack's dtype triple, shape, padded, data, whether to copy the data)."""
    dtype, padded, elements = _wire_native.flatten(tensor)
    if protocol >= 5:
        # Pickle itself records whether the buffer is read-only.
        return VERSION, dtype, tensor.shape, padded, PickleBuffer(elements), False
    return VERSION, dtype, tensor.shape, padded, elements.tobytes(), not tensor.readonly


def unpickle(state: tuple[Any, ...] | Tensor) -> Tensor:
    """Takes the result of `state_of`, or a shared tensor that travelled as a handle."""
    match state:
        case Tensor():
            return state
        case (1, dtype, shape, padded, data, copy):
            return _wire_native.unflatten(data, dtype, shape, padded, copy)
        case (int(version), *_) if version > VERSION:
            raise ValueError(
                f"this Tensor was pickled in format {version}, and this release of dlferry reads "
                f"up to {VERSION}; upgrade dlferry"
            )
    raise ValueError("the pickled state of a Tensor is corrupt")
