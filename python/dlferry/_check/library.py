"""The library under test, as the cases see it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ..conformance import Adapter
from . import dtypes
from .descriptor import Export, newest_capsule
from .forge import Forged
from .verdict import Case, Verdict, describe

SHAPE = (2, 4)


class Unavailable(Verdict):
    """The adapter could not make or read an array."""


@dataclass(frozen=True)
class Library:
    """An adapter with its defaults filled in, and what we know beyond it of a known framework."""

    version: str | None
    adapter: Adapter
    # Arrays that mean more than a descriptor can say.
    inexpressible: Mapping[str, Callable[[], Any]] = field(default_factory=dict)
    # Operations that change an array's shape or storage in place.
    mutations: Mapping[str, Callable[[Any], object]] = field(default_factory=dict)
    takes_host_memory: bool = True

    def from_dlpack(self, source: object, **keywords: Any) -> Any:
        if self.adapter.from_dlpack is None:
            raise Verdict("skipped", "the adapter has no from_dlpack")
        return self.adapter.from_dlpack(source, **keywords)

    def make(
        self, dtype: str = "float32", shape: tuple[int, ...] = SHAPE, seed: int = 0
    ) -> tuple[Any, bytes]:
        """A new array, and the values in it."""
        data = dtypes.values(dtypes.DTYPES[dtype], math.prod(shape), seed)
        try:
            if self.adapter.make is None:
                return self.from_dlpack(Forged.holding(data, dtype, shape)), data
            return self.adapter.make(data, dtype, shape), data
        except Exception as error:
            raise Unavailable("skipped", f"cannot make the array: {describe(error)}") from None

    def sample(self, name: str) -> Any:
        make = self.adapter.samples.get(name) or self.inexpressible.get(name)
        if make is None:
            raise Verdict("skipped", f"the adapter has no sample named {name!r}")
        try:
            return make()
        except Exception as error:
            raise Unavailable("skipped", f"cannot make the sample: {describe(error)}") from None

    def tobytes(self, array: Any) -> bytes:
        try:
            if self.adapter.tobytes is not None:
                return bytes(self.adapter.tobytes(array))
            export = Export(newest_capsule(array))
            return export.fields.tobytes()
        except Verdict:
            raise
        except Exception as error:
            raise Unavailable("unsupported", f"cannot read the array: {describe(error)}") from None


def bind(
    lib: Library,
    prefix: str,
    name: str,
    rule: str,
    run: Callable[..., str | None],
    *arguments: object,
    **options: Any,
) -> Case:
    """The case `prefix/name`, which calls `run(lib, *arguments)`."""
    return Case(f"{prefix}/{name}", rule, partial(run, lib, *arguments), **options)
