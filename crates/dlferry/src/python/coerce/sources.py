"""Arrays out of objects that speak no DLPack: `__array__`, `__array_interface__` and Arrow.

`__array__` has no notion of a null, and most libraries answer with NaN for one. So each is asked
about its nulls first.

Each extension that needs this file runs its own copy, and so does the Python package.
"""

import sys
from collections.abc import Callable
from datetime import date, time, timedelta
from enum import Enum
from importlib import import_module
from os import PathLike
from typing import Any

# `sources.rs` puts this in first. It gives the extension's own `Tensor`.
from_dlpack: Callable[[object], Any] = globals()["from_dlpack"]

# NumPy's kinds for objects, text, dates and durations.
_LABEL_KINDS = ("O", "S", "U", "T", "M", "m")
_ARROW = ("__arrow_c_array__", "__arrow_c_stream__")


class NotNumbersError(TypeError):
    """The source holds labels, which no tensor can."""

    def __init__(self, dtype: object) -> None:
        super().__init__(f"expected an array of numbers, got one of {dtype}")

    def __reduce__(self) -> tuple[Any, ...]:
        # Another process could not import this class.
        return TypeError, self.args, vars(self)


def is_label(x: Any, error: BaseException | None) -> bool:
    """Whether `x` passes through a container. `error` is what converting it raised, if tried."""
    if _is(x, "numpy", "ndarray", "generic"):
        return x.dtype.kind in _LABEL_KINDS
    if _is(x, "jax", "Array"):
        dtypes = sys.modules["jax"].dtypes
        return bool(dtypes.issubdtype(x.dtype, dtypes.prng_key))
    return isinstance(error, NotNumbersError) or isinstance(
        x, (Enum, PathLike, date, time, timedelta)
    )


def offers_array(x: object) -> bool:
    # The interface is often a property, which does all the work of a conversion.
    own = () if isinstance(x, type) else getattr(x, "__dict__", ())
    names = ("__array__", "__array_interface__", *_ARROW)
    return any(hasattr(type(x), name) or name in own for name in names)


def array_of(x: Any, speaks_dlpack: bool) -> object | None:
    """Returns something that speaks DLPack, or None if `x` has nothing more to offer."""
    if _is(x, "pyarrow", "Array"):
        types = sys.modules["pyarrow"].types
        is_exported = types.is_integer(x.type) or types.is_floating(x.type)
        return None if is_exported else _of_arrow(x)
    # A reader's stream can be read only once.
    if speaks_dlpack or not offers_array(x) or _is(x, "pyarrow", "RecordBatchReader"):
        return None
    # Its `__array__` would drop the units with only a warning.
    if _is(x, "pint", "Quantity"):
        raise BufferError("a quantity's units cannot be exchanged; pass x.m_as(unit)")
    if _is(x, "xarray", "DataArray", "Variable"):
        return _own_or_adapted(x.data)
    if _is(x, "pandas", "DataFrame"):
        return _of_pandas_frame(x)
    if _is(x, "pandas", "Series", "Index") or _is(x, "pandas.api.extensions", "ExtensionArray"):
        return _of_pandas_column(x)
    if _is(x, "polars", "DataFrame"):
        return _of_polars_frame(x)
    if _is(x, "polars", "Series"):
        return _of_polars_column(x)
    if any(hasattr(x, name) for name in _ARROW):
        arrow = _needed("pyarrow", x)
        return _of_arrow(arrow.array(x) if hasattr(x, _ARROW[0]) else arrow.chunked_array(x))
    return _by_numpy(x)


def _is(x: object, module: str, *names: str) -> bool:
    """`isinstance`, without importing a library that cannot have made `x`."""
    return isinstance(x, tuple(getattr(sys.modules.get(module), name, ()) for name in names))


def _needed(package: str, x: object) -> Any:
    try:
        return import_module(package)
    except ImportError as cause:
        message = f"reading a {type(x).__name__} needs the package {package}; install it"
        raise ModuleNotFoundError(message) from cause


def _null() -> ValueError:
    return ValueError("a null has no value to convert; drop the nulls or fill them first")


def _own_or_adapted(x: Any) -> object:
    if _is(x, "numpy", "ndarray"):
        return _by_numpy(x)
    adapted = array_of(x, hasattr(x, "__dlpack__"))
    return x if adapted is None else adapted


def _by_numpy(x: Any) -> object:
    numpy = _needed("numpy", x)
    # NumPy itself ignores this mask, in which true stands for a valid element.
    mask = getattr(x, "__array_interface__", {}).get("mask")
    if mask is not None and not numpy.all(mask):
        raise ValueError("a masked element has no value to convert; fill the masked ones first")
    # A masked array stays one, and is refused later if anything in it is masked.
    array = numpy.asanyarray(x)
    if array.dtype.kind in _LABEL_KINDS:
        raise NotNumbersError(array.dtype)
    return array


def _side_by_side(columns: list[object]) -> object:
    numpy = import_module("numpy")
    arrays = [numpy.asarray(from_dlpack(column)) for column in columns]
    matrix = numpy.stack(arrays, axis=1)
    for index, array in enumerate(arrays):
        if array.dtype.kind in "iu" and array.itemsize == 8 and matrix.dtype.kind in "fc":
            # Only these can lose digits, and Python compares an integer with a float exactly.
            is_large = abs(matrix[:, index]) >= 2.0**53
            if matrix[:, index][is_large].tolist() != array[is_large].tolist():
                raise ValueError(
                    f"column {index} has integers that {matrix.dtype} would round; pass a dict of "
                    "the columns, or cast them to one dtype"
                )
    return matrix


def _of_pandas_column(x: Any) -> object:
    dtype = x.dtype
    if _is(dtype, "pandas", "ArrowDtype"):
        return _of_arrow(import_module("pyarrow").array(getattr(x, "array", x)))
    stored = dtype.categories.dtype if _is(dtype, "pandas", "CategoricalDtype") else dtype
    if stored.kind in _LABEL_KINDS:
        raise NotNumbersError(dtype)
    # In a column of NumPy's own floats, NaN is a value.
    may_have_nulls = not _is(getattr(x, "array", x), "pandas.arrays", "NumpyExtensionArray")
    if may_have_nulls and x.isna().any():
        raise _null()
    return _by_numpy(x)


def _of_pandas_frame(x: Any) -> object:
    if all(_is(dtype, "numpy", "dtype") and dtype == x.dtypes.iloc[0] for dtype in x.dtypes):
        return _by_numpy(x)
    return _side_by_side([_of_pandas_column(column) for _, column in x.items()])


def _of_polars_frame(x: Any) -> object:
    return (
        _side_by_side([_of_polars_column(it) for it in x.get_columns()])
        if x.width
        else _by_numpy(x)
    )


def _of_polars_column(x: Any) -> object:
    _check_polars_column(x)
    polars = sys.modules["polars"]
    if x.dtype == polars.Struct:
        return _of_polars_frame(x.struct.unnest())
    inner = x.dtype
    lengths = [len(x)]
    while inner == polars.Array:
        lengths.append(inner.size)
        inner = inner.inner
    if inner == polars.Struct and all(lengths):
        # Polars would round the fields to one dtype, and make NaN of their nulls.
        for _ in lengths[1:]:
            x = x.arr.explode()
        rows = from_dlpack(_of_polars_column(x))
        return rows.reshape((*lengths, *rows.shape[1:]))
    return _by_numpy(x)


def _check_polars_column(column: Any) -> None:
    polars = sys.modules["polars"]
    dtype = column.dtype
    if dtype == polars.List:
        raise TypeError(f"the rows of {dtype} can differ in length; pass x.list.to_array(width)")
    # Polars 1 would round these to float64.
    if str(dtype) in ("Int128", "UInt128"):
        raise TypeError(f"no tensor holds {dtype}; cast it to a narrower type, such as Int64")
    if not (dtype.is_numeric() or dtype.is_nested() or dtype in (polars.Boolean, polars.Null)):
        raise NotNumbersError(dtype)
    if column.null_count():
        raise _null()
    if dtype == polars.Array and len(column) and dtype.size:
        _check_polars_column(column.arr.explode())


def _of_arrow(x: Any) -> object:
    arrow = sys.modules["pyarrow"]
    types = arrow.types
    kind = x.type
    if isinstance(x, arrow.ChunkedArray):
        return _of_arrow(x.chunk(0) if x.num_chunks == 1 else x.combine_chunks())
    if types.is_dictionary(kind):
        return _of_arrow(x.dictionary_decode())
    if isinstance(x, arrow.FixedShapeTensorArray):
        return x
    name = str(kind).partition("<")[0]  # without the names of its children
    if types.is_temporal(kind) or "string" in name or "binary" in name:
        raise NotNumbersError(kind)
    if x.null_count:
        raise _null()
    if types.is_integer(kind) or types.is_floating(kind):
        return from_dlpack(x)
    if types.is_boolean(kind):
        # Arrow packs these into bits.
        return x.to_numpy(zero_copy_only=False)
    if types.is_fixed_size_list(kind):
        values = from_dlpack(_of_arrow(x.flatten()))
        return values.reshape((len(x), kind.list_size, *values.shape[1:]))
    if types.is_struct(kind) and kind.num_fields:
        return _side_by_side([_of_arrow(column) for column in x.flatten()])
    raise TypeError(
        f"an Arrow array of {kind} is no tensor; cast it to numbers or to fixed-size lists of them"
    )
