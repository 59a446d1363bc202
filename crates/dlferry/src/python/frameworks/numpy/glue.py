"""Operators in NumPy, and in CuPy, which follows NumPy's rules for numbers and mixed dtypes."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from definition import Definition

# The loader ends this module's name with that of the framework.
xp: Any = sys.modules[__name__.rpartition("_")[2]]


class Rules:
    """NumPy's way with arguments, for `Definition.promoted`."""

    index_dtype = "int64"

    @staticmethod
    def dtype_of(value: Any) -> str | None:
        return value.dtype.name if isinstance(value, (xp.ndarray, xp.generic)) else None

    @staticmethod
    def sample_of_list(widest: complex) -> Any:
        return sys.modules["numpy"].dtype(type(widest)).name

    @staticmethod
    def result_type(*operands: Any) -> str:
        return str(xp.result_type(*operands).name)

    @staticmethod
    def convert(value: Any, dtype: str | None, like: Any) -> Any:
        return xp.asanyarray(value, dtype)


class Adapter:
    def __init__(self, definition: Definition) -> None:
        self.definition = definition

    def prepare(self, arguments: tuple[Any, ...], out: Any) -> Any:
        """A call whose inputs are not all arrays of dtypes that the function takes."""
        return self.definition.native.call_prepared(self.definition.promoted(arguments, Rules), out)
