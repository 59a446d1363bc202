"""Describes a library to the DLPack conformance checker, `python -m dlferry check module:name`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

__all__ = ["Adapter"]


@dataclass(frozen=True, kw_only=True)
class Adapter:
    """How the checker makes, imports and reads one library's arrays.

    Give `from_dlpack`, `make` or both. Cases that need a missing part are skipped.

    >>> import numpy
    >>> from dlferry.conformance import Adapter
    >>> adapter = Adapter(
    ...     from_dlpack=numpy.from_dlpack,
    ...     make=lambda data, dtype, shape: numpy.frombuffer(data, dtype).reshape(shape).copy(),
    ...     tobytes=lambda array: array.tobytes(),
    ...     samples={"reversed": lambda: numpy.arange(4)[::-1]},
    ... )
    """

    from_dlpack: Callable[..., Any] | None = None
    """The library's consumer. It gets a producer, and in a few cases the keyword `copy`."""

    make: Callable[[bytes, str, tuple[int, ...]], Any] | None = None
    """`make(data, dtype, shape)` returns a new array, and raises if the library has no such array.

    `data` is row-major, with sub-byte types packed. `dtype` is a name such as `"bfloat16"`.
    By default, arrays come from `from_dlpack`.
    """

    tobytes: Callable[[Any], bytes] | None = None
    """Returns an array's values in the form that `make` takes, without using DLPack.

    By default, values are read through the array's `__dlpack__`.
    """

    samples: Mapping[str, Callable[[], Any]] = field(default_factory=dict)
    """Functions that return further arrays to export, such as views and lazy arrays, by name.

    The one named `"readonly"` returns an array that must not be written to.
    """

    def __post_init__(self) -> None:
        if self.from_dlpack is None and self.make is None:
            raise TypeError("an Adapter needs from_dlpack, make or both")
        functions = {name: getattr(self, name) for name in ("from_dlpack", "make", "tobytes")}
        functions |= {f"samples[{name!r}]": sample for name, sample in self.samples.items()}
        for name, function in functions.items():
            if function is not None and not callable(function):
                raise TypeError(f"{name} must be a function, got {type(function).__name__}")
