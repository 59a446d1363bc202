# A framework that is not installed counts as `Any`.
# mypy: disable-error-code="import-not-found, import-untyped, overload-overlap"
# pyright: reportMissingImports=false, reportOverlappingOverload=false

from collections.abc import Iterable, Iterator
from types import EllipsisType
from typing import Any, ClassVar, Literal, SupportsIndex, TypeAlias, TypeVar, final, overload

import cupy
import jax
import mlx.core
import numpy
import pyarrow
import tensorflow
import torch
from typing_extensions import CapsuleType

__all__ = [
    "Explanation",
    "Tensor",
    "__version__",
    "convert",
    "copyto",
    "empty",
    "explain",
    "from_dlpack",
    "get_num_threads",
    "set_num_threads",
    "stack",
    "zeros",
]

_Array = TypeVar("_Array")
_Container: TypeAlias = dict[Any, Any] | list[Any] | tuple[Any, ...]
_Integers: TypeAlias = SupportsIndex | Iterable[SupportsIndex]
_Index: TypeAlias = SupportsIndex | slice | EllipsisType | None

__version__: str

@final
class Tensor:
    __dlpack_c_exchange_api__: ClassVar[CapsuleType]
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def strides(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> str: ...
    @property
    def device(self) -> str: ...
    @property
    def readonly(self) -> bool: ...
    @property
    def ndim(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def data_ptr(self) -> int: ...
    @property
    def is_contiguous(self) -> bool: ...
    def contiguous(self) -> Tensor: ...
    def astype(self, dtype: object, *, saturate: bool = False) -> Tensor: ...
    def reshape(self, shape: _Integers) -> Tensor: ...
    def permute(self, axes: _Integers) -> Tensor: ...
    def tolist(self) -> Any: ...
    def tobytes(self) -> bytes: ...
    def share(self) -> Tensor: ...
    def __getitem__(self, index: _Index | tuple[_Index, ...], /) -> Tensor: ...
    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[Tensor]: ...
    def __bool__(self) -> bool: ...
    def __float__(self) -> float: ...
    def __int__(self) -> int: ...
    def __copy__(self) -> Tensor: ...
    def __deepcopy__(self, memo: object, /) -> Tensor: ...
    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> CapsuleType: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> numpy.ndarray[Any, Any]: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...
    def __release_buffer__(self, buffer: memoryview, /) -> None: ...

@final
class Explanation:
    @property
    def copies(self) -> bool: ...
    @property
    def reason(self) -> str | None: ...

def from_dlpack(
    x: object, *, copy: bool | None = None, assume_writable: bool = False
) -> Tensor: ...
@overload
def convert(
    x: _Container,
    to: object,
    *,
    dtype: object = None,
    contiguous: bool = False,
    copy: bool | None = None,
    saturate: bool = False,
) -> Any: ...
@overload
def convert(
    x: object,
    to: Literal["numpy"],
    *,
    dtype: object = None,
    contiguous: bool = False,
    copy: bool | None = None,
    saturate: bool = False,
) -> numpy.ndarray[Any, Any]: ...
@overload
def convert(
    x: object,
    to: Literal["torch"],
    *,
    dtype: object = None,
    contiguous: bool = False,
    copy: bool | None = None,
    saturate: bool = False,
) -> torch.Tensor: ...
@overload
def convert(
    x: object,
    to: Literal["jax"],
    *,
    dtype: object = None,
    contiguous: bool = False,
    copy: bool | None = None,
    saturate: bool = False,
) -> jax.Array: ...
@overload
def convert(
    x: object,
    to: Literal["pyarrow"],
    *,
    dtype: object = None,
    contiguous: bool = False,
    copy: bool | None = None,
    saturate: bool = False,
) -> pyarrow.Tensor: ...
@overload
def convert(
    x: object,
    to: Literal["tensorflow"],
    *,
    dtype: object = None,
    contiguous: bool = False,
    copy: bool | None = None,
    saturate: bool = False,
) -> tensorflow.Tensor: ...
@overload
def convert(
    x: object,
    to: Literal["mlx"],
    *,
    dtype: object = None,
    contiguous: bool = False,
    copy: bool | None = None,
    saturate: bool = False,
) -> mlx.core.array: ...
@overload
def convert(
    x: object,
    to: Literal["cupy"],
    *,
    dtype: object = None,
    contiguous: bool = False,
    copy: bool | None = None,
    saturate: bool = False,
) -> cupy.ndarray: ...
@overload
def convert(
    x: object,
    to: str,
    *,
    dtype: object = None,
    contiguous: bool = False,
    copy: bool | None = None,
    saturate: bool = False,
) -> Any: ...
@overload
def convert(
    x: object,
    to: _Array,
    *,
    dtype: object = None,
    contiguous: bool = False,
    copy: bool | None = None,
    saturate: bool = False,
) -> _Array: ...
@overload
def explain(
    x: _Container, to: object, *, dtype: object = None, contiguous: bool = False
) -> Any: ...
@overload
def explain(
    x: object, to: object, *, dtype: object = None, contiguous: bool = False
) -> Explanation: ...
def copyto(dst: object, src: object, *, saturate: bool = False) -> None: ...
def empty(shape: _Integers, dtype: object) -> Tensor: ...
def zeros(shape: _Integers, dtype: object) -> Tensor: ...
def stack(tensors: Iterable[object]) -> Tensor: ...
def set_num_threads(n: int) -> None: ...
def get_num_threads() -> int: ...
