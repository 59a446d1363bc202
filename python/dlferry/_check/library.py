"""The library under test, as the cases see it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..conformance import Adapter
from .descriptor import Export, newest_capsule
from .dtypes import SHAPE, Shape, contents
from .forge import Forged
from .verdict import Verdict, describe


class Unavailable(Verdict):
    """The adapter could not make or read an array."""


@dataclass(frozen=True, kw_only=True)
class Library(Adapter):
    """An adapter with defaults for its missing parts, and what else is known of a framework."""

    version: str | None = None
    # Arrays that mean more than a descriptor can say.
    inexpressible: Mapping[str, Callable[[], Any]] = field(default_factory=dict)
    # Operations that change an array's shape or storage in place.
    mutations: Mapping[str, Callable[[Any], object]] = field(default_factory=dict)
    takes_host_memory: bool = True

    def consume(self, source: object, **keywords: Any) -> Any:
        """Calls the library's `from_dlpack`."""
        if self.from_dlpack is None:
            raise Verdict("skipped", "the adapter has no from_dlpack")
        return self.from_dlpack(source, **keywords)

    def array(self, dtype: str = "float32", shape: Shape = SHAPE, seed: int = 0) -> Any:
        """A new array that holds `contents(dtype, shape, seed)`."""
        data = contents(dtype, shape, seed)
        try:
            if self.make is None:
                return self.consume(Forged.holding(data, dtype, shape))
            return self.make(data, dtype, shape)
        except Exception as error:
            raise Unavailable("skipped", f"cannot make the array: {describe(error)}") from None

    def sample(self, name: str) -> Any:
        make = self.samples.get(name) or self.inexpressible.get(name)
        if make is None:
            raise Verdict("skipped", f"the adapter has no sample named {name!r}")
        try:
            return make()
        except Exception as error:
            raise Unavailable("skipped", f"cannot make the sample: {describe(error)}") from None

    def sample_names(self) -> list[str]:
        """The names of the samples, apart from the read-only one, which has cases of its own."""
        return [name for name in (*self.samples, *self.inexpressible) if name != "readonly"]

    def read(self, array: Any) -> bytes:
        """An array's values, row-major and packed."""
        try:
            if self.tobytes is None:
                return Export(newest_capsule(array)).tobytes()
            return bytes(self.tobytes(array))
        except Verdict:
            raise
        except Exception as error:
            raise Unavailable("unsupported", f"cannot read the array: {describe(error)}") from None
