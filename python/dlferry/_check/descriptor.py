"""Reads and validates what a producer exports."""

import ctypes as C
import itertools
import math
from dataclasses import dataclass
from functools import partial
from typing import Any

from . import abi, dtypes
from .dtypes import Shape
from .verdict import require


def row_major(shape: Shape) -> Shape:
    return tuple(math.prod(max(n, 1) for n in shape[i + 1 :]) for i in range(len(shape)))


@dataclass
class Descriptor:
    """A DLTensor's fields at one moment."""

    address: int  # of the first element
    device: tuple[int, int]
    dtype: dtypes.DType
    shape: Shape
    strides: Shape
    version: tuple[int, int] | None = None  # None for a legacy tensor
    flags: int = 0

    @property
    def on_host(self) -> bool:
        return self.device[0] in abi.HOST_DEVICE_TYPES

    def tobytes(self) -> bytes:
        """The elements, row-major and packed."""
        if not self.on_host:
            raise BufferError(f"memory on device {self.device} cannot be read from the host")
        bits = dtypes.width(self.dtype)
        step = -(-bits // 8) * 8 if self.flags & abi.PADDED else bits
        if bits % 8 == 0 and self.strides == row_major(self.shape):
            return C.string_at(self.address, math.prod(self.shape) * bits // 8)
        elements = []
        for index in itertools.product(*map(range, self.shape)):
            position = sum(i * stride for i, stride in zip(index, self.strides, strict=True))
            byte, bit = divmod(position * step, 8)
            stored = C.string_at(self.address + byte, (bit + bits + 7) // 8)
            elements.append(int.from_bytes(stored, "little") >> bit)
        return dtypes.pack(elements, bits)


def read_tensor(
    tensor: abi.DLTensor, version: tuple[int, int] | None = None, flags: int = 0
) -> Descriptor:
    """Copies the fields, and raises a violation if they are not well formed."""
    check = partial(require, rule="descriptor")
    ndim = tensor.ndim
    check(ndim >= 0, f"ndim is {ndim}")
    check(tensor.shape or ndim == 0, f"shape is null at rank {ndim}")
    shape = tuple(tensor.shape[:ndim])
    check(min(shape, default=0) >= 0, f"shape is {shape}")
    may_omit_strides = ndim == 0 or version is None or version < (1, 2)
    check(tensor.strides or may_omit_strides, "strides are null, which 1.2 forbids")
    check(tensor.data or 0 in shape, "data is null, but the tensor is not empty")
    device = (tensor.device_type, tensor.device_id)
    check(device[0] != abi.CPU[0] or device == abi.CPU, f"the CPU has id {device[1]}")
    address = (tensor.data or 0) + tensor.byte_offset
    dtype = (tensor.code, tensor.bits, tensor.lanes)
    strides = tuple(tensor.strides[:ndim]) if tensor.strides else row_major(shape)
    return Descriptor(address, device, dtype, shape, strides, version, flags)


def read_managed(managed: abi.Managed) -> Descriptor:
    if isinstance(managed, abi.DLManagedTensor):
        return read_tensor(managed.tensor)
    version = (managed.major, managed.minor)
    require(version[0] == abi.VERSION[0], f"the version is {version}", "major-version")
    return read_tensor(managed.tensor, version, managed.flags)


def call_deleter(managed: abi.Managed) -> None:
    """Calls the deleter, if there is one, without the GIL."""
    if managed.deleter:
        C.CFUNCTYPE(None, C.c_void_p)(managed.deleter)(C.addressof(managed))


class Export(Descriptor):
    """A producer's capsule. Its memory lives as long as this object, unless it is consumed."""

    def __init__(self, capsule: Any) -> None:
        kind = type(capsule).__name__
        require(abi.is_capsule(capsule), f"__dlpack__ returned {kind}, not a capsule", "capsule")
        name = abi.capsule_name(capsule)
        require(name in abi.USED_NAMES, f"the capsule is named {name!r}", "capsule")
        struct = abi.DLManagedTensor if name == abi.LEGACY else abi.DLManagedTensorVersioned
        self._capsule = capsule
        self.managed = struct.from_address(abi.capsule_pointer(capsule, name))
        super().__init__(**vars(read_managed(self.managed)))

    def consume(self) -> abi.Managed:
        """Takes the tensor as a consumer does. The caller then owes a call of the deleter."""
        abi.capsule_rename(self._capsule, abi.USED_NAMES[abi.capsule_name(self._capsule)])
        return self.managed


def newest_capsule(array: Any, **keywords: Any) -> Any:
    """Asks for a versioned capsule, and for any capsule if `max_version` is not understood."""
    try:
        return array.__dlpack__(max_version=abi.VERSION, **keywords)
    except TypeError:
        return array.__dlpack__(**keywords)


def try_export(array: Any) -> Export | None:
    """The export of an array, for a case that can do without."""
    try:
        return Export(newest_capsule(array))
    except Exception:
        return None
