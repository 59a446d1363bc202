"""The jobs of `dlferry matrix`: one array from one library to another, by one route."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

from .. import convert, from_dlpack
from . import dtypes, frameworks
from .descriptor import try_export
from .dtypes import SHAPE
from .library import Library, Unavailable
from .verdict import Job, Json, UsageError, describe

ROUTES = ("direct", "dlferry")
# Sub-byte and vector types have no one spelling to compare a result with.
DTYPES = [name for name, (_, bits, lanes) in dtypes.DTYPES.items() if bits >= 8 and lanes == 1]
_CONVERTERS: dict[str, Callable[[Any], Any]] = {
    name: partial(convert, to=name)
    for name in ("numpy", "torch", "jax", "pyarrow", "tensorflow", "mlx", "cupy")
} | {"dlferry": from_dlpack}


def _address(array: Any) -> int | None:
    # NumPy holds dtypes that it cannot export.
    if interface := getattr(array, "__array_interface__", None):
        return int(interface["data"][0])
    export = try_export(array)
    return export.address if export else None


def _difference(target: Library, result: Any, dtype: str) -> str | None:
    values = target.read(result)
    if export := try_export(result):
        arrived = dtypes.name_of(export.dtype)
    else:
        arrived = getattr(getattr(result, "dtype", None), "name", dtype)
    if arrived != dtype:
        return f"{dtype} became {arrived}"
    if export and export.shape != SHAPE:
        return f"shape {SHAPE} became {export.shape}"
    return None if values == dtypes.contents(dtype) else "the values are wrong"


def _exchange(source: Library, target: Library, dtype: str, carry: Callable[[Any], Any]) -> Json:
    try:
        array = source.array(dtype)
    except Unavailable:
        return {"outcome": None}
    try:
        result = carry(array)
        difference = _difference(target, result, dtype)
    except BaseException as error:  # A Rust panic is not an Exception.
        return {"outcome": "refused", "detail": describe(error)}
    if difference:
        return {"outcome": "wrong", "detail": difference}
    address = _address(result)
    shared = address is not None and address == _address(array)
    return {"outcome": "shared" if shared else "copied", "detail": ""}


def prepare(names: list[str]) -> tuple[Json, dict[str, Job]]:
    """What the worker reports when it is ready, and its jobs by name."""
    libraries = {}
    broken = {}
    for name in names:
        try:
            libraries[name] = frameworks.load(name)
        except UsageError as error:
            broken[name] = str(error)
    listed: dict[str, dict[str, str]] = {}
    jobs: dict[str, Job] = {}
    for source, target in itertools.permutations(libraries, 2):
        carriers = (libraries[target].from_dlpack, _CONVERTERS.get(target))
        # A route at a time: a crash straight after another needs no second run to place it.
        for (route, carry), dtype in itertools.product(zip(ROUTES, carriers, strict=True), DTYPES):
            if carry is not None:
                job = f"{source} to {target}, {dtype}, {route}"
                listed[job] = {"source": source, "target": target, "dtype": dtype, "route": route}
                jobs[job] = partial(_exchange, libraries[source], libraries[target], dtype, carry)
    versions = {name: library.version for name, library in libraries.items()}
    return {"versions": versions, "broken": broken, "jobs": listed}, jobs
