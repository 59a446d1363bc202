"""A producer of any descriptor, valid or not, that counts how often it is released."""

import ctypes as C
import gc
import math
import mmap
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from . import abi, dtypes, system
from .descriptor import Descriptor, row_major
from .dtypes import SHAPE, Shape

# The deleter has to work on any thread, with an exception pending and after shutdown, which a
# ctypes callback does not. So it is the C library's random number generator, which takes the
# struct's first four bytes for its seed: replaying the generator tells how often it was called.
_DELETER = C.cast(system.advance_seed, C.c_void_p).value
_MOST_CALLS_COUNTED = 16

# Nothing that a consumer has seen is ever freed, so that a faulty consumer is judged, not crashed.
_kept: list["Forged"] = []


@dataclass(frozen=True)
class Spec:
    """What to forge. The default is a plain tensor that every consumer should take."""

    shape: Shape = SHAPE
    strides: Shape | None = None  # row-major by default
    dtype: dtypes.DType = dtypes.DTYPES["float32"]
    ndim: int | None = None
    payload: bytes | None = None  # by default, enough values for any small layout
    start: int = 0  # bytes from the page-aligned payload to the data pointer
    byte_offset: int = 0
    null: tuple[str, ...] = ()  # which of data, shape, strides and deleter are null
    device: tuple[int, int] = abi.CPU
    claimed_device: tuple[int, int] | None = None  # what __dlpack_device__ says instead
    version: tuple[int, int] | None = abi.VERSION  # None for legacy capsules only
    negotiates: bool = True  # a consumer that sends no max_version gets a legacy capsule
    is_bare: bool = False  # a consumer is given a capsule, and not the producer
    flags: int = 0
    name: bytes | None = None


PLAIN = Spec()


class Forged:
    """Exports `spec`, and copies when it is asked to."""

    def __init__(self, spec: Spec = PLAIN) -> None:
        self.spec = spec
        self.requests: list[dict[str, Any]] = []
        # Each managed tensor, and the seed that its first four bytes held.
        self.exports: list[tuple[abi.Managed, int]] = []
        self.capsules: list[Any] = []
        self._pages: list[mmap.mmap] = []
        self._payload = dtypes.values(spec.dtype, 64) if spec.payload is None else spec.payload
        self._base = self._place(self._payload)
        self.address = self._base + spec.start + spec.byte_offset  # of the first element
        self._strides = row_major(spec.shape) if spec.strides is None else spec.strides
        _kept.append(self)

    @classmethod
    def holding(cls, data: bytes, dtype: str, shape: Shape) -> "Forged":
        return cls(Spec(shape=shape, dtype=dtypes.DTYPES[dtype], payload=data))

    def _place(self, data: bytes, *, at_end: bool = False) -> int:
        """Copies `data` to pages of its own. Access beside them crashes, and never gets lucky."""
        size = math.ceil(max(len(data), 1) / mmap.PAGESIZE) * mmap.PAGESIZE
        self._pages.append(mmap.mmap(-1, size + 2 * mmap.PAGESIZE))
        base = C.addressof(C.c_char.from_buffer(self._pages[-1])) + mmap.PAGESIZE
        system.forbid_page(base - mmap.PAGESIZE)
        system.forbid_page(base + size)
        address = base + size - len(data) if at_end else base
        C.memmove(address, data, len(data))
        return address

    def _int64s(self, numbers: Sequence[int]) -> Any:
        data = bytes((C.c_int64 * len(numbers))(*numbers))
        return C.cast(self._place(data, at_end=True), C.POINTER(C.c_int64))

    def tensor(self, base: int | None = None) -> abi.DLTensor:
        spec = self.spec
        return abi.DLTensor(
            None if "data" in spec.null else (base or self._base) + spec.start,
            *spec.device,
            len(spec.shape) if spec.ndim is None else spec.ndim,
            *spec.dtype,
            None if "shape" in spec.null else self._int64s(spec.shape),
            None if "strides" in spec.null else self._int64s(self._strides),
            spec.byte_offset,
        )

    def managed(self, *, versioned: bool, copy: bool = False) -> abi.Managed:
        spec = self.spec
        tensor = self.tensor(self._place(self._payload) if copy else None)
        deleter = None if "deleter" in spec.null else _DELETER
        managed: abi.Managed
        if versioned and spec.version:
            flags = spec.flags | (abi.IS_COPIED if copy else 0)
            managed = abi.DLManagedTensorVersioned(*spec.version, None, deleter, flags, tensor)
        else:
            managed = abi.DLManagedTensor(tensor, None, deleter)
        self.exports.append((managed, C.c_uint32.from_buffer(managed).value))
        return managed

    def __dlpack__(self, **keywords: Any) -> Any:
        self.requests.append(keywords)
        versioned = not self.spec.negotiates or (keywords.get("max_version") or (0, 0))[0] >= 1
        managed = self.managed(versioned=versioned, copy=bool(keywords.get("copy")))
        usual = abi.LEGACY if isinstance(managed, abi.DLManagedTensor) else abi.VERSIONED
        capsule = abi.capsule_new(
            C.addressof(managed), self.spec.name or usual, abi.IDLE_DESTRUCTOR
        )
        self.capsules.append(capsule)
        return capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.spec.claimed_device or self.spec.device

    def offered(self) -> Any:
        """What to pass to a consumer."""
        return self.__dlpack__(max_version=abi.VERSION) if self.spec.is_bare else self

    def tobytes(self) -> bytes:
        """The present values of a valid spec, whatever device it claims."""
        spec = self.spec
        return Descriptor(
            self.address, abi.CPU, spec.dtype, spec.shape, self._strides, flags=spec.flags
        ).tobytes()

    def overwrite(self) -> None:
        """Changes every value, which shows who shares the memory."""
        self._payload = bytes(byte ^ 1 for byte in self._payload)
        C.memmove(self._base, self._payload, len(self._payload))

    def free(self) -> None:
        """Gives up the memory, if every export has been released."""
        if self.released() >= len(self.exports):
            _kept.remove(self)

    def released(self) -> int:
        """Counts the calls of the deleter, and the calls that a capsule's destructor would make."""
        # Our capsules never die. A capsule would have died if only our list and getrefcount hold
        # it. Some consumers clear the destructor rather than change the name.
        abandoned = sum(
            not (abi.capsule_name(self.capsules[i]) or b"").startswith(b"used_")
            and abi.capsule_destructor(self.capsules[i]) is not None
            and sys.getrefcount(self.capsules[i]) == 2
            for i in range(len(self.capsules))
        )
        return abandoned + sum(_deleter_calls(*export) for export in self.exports)

    def settle(self) -> int:
        """Counts the releases, after time for a library that releases later or on a thread."""
        deadline = time.monotonic() + 0.25
        gc.collect()
        while self.released() < len(self.exports) and time.monotonic() < deadline:
            time.sleep(0.005)
            gc.collect()
        return self.released()


def _deleter_calls(managed: abi.Managed, first_seed: int) -> int:
    seed = C.c_uint32(first_seed)
    present = C.c_uint32.from_buffer(managed).value
    for calls in range(_MOST_CALLS_COUNTED):
        if seed.value == present:
            return calls
        system.advance_seed(C.byref(seed))
    return _MOST_CALLS_COUNTED
