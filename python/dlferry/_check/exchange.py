"""Cases for the C exchange table, `__dlpack_c_exchange_api__`."""

import ctypes as C
from collections.abc import Iterator
from functools import partial
from typing import Any

from . import abi, consumer, producer
from .descriptor import Descriptor, call_deleter, read_managed, read_tensor
from .forge import Forged, Spec
from .library import SHAPE, Library, bind
from .producer import refusal, require_contents
from .verdict import Case, Verdict, describe, require

_TABLE = "producer/exchange/table"
_CAPSULE_NAME = b"dlpack_exchange_api"
_ALLOCATE = "managed_tensor_allocator"
_EXPORT = "managed_tensor_from_py_object_no_sync"
_IMPORT = "managed_tensor_to_py_object_no_sync"
_VIEW = "dltensor_from_py_object_no_sync"
_STREAM = "current_work_stream"


def _table_of(array: object) -> abi.DLPackExchangeAPI:
    capsule = getattr(type(array), "__dlpack_c_exchange_api__", None)
    if capsule is None:
        raise Verdict("unsupported", "the array's type has no __dlpack_c_exchange_api__")
    named = abi.is_capsule(capsule) and abi.capsule_name(capsule) == _CAPSULE_NAME
    require(named, f"expected a capsule named {_CAPSULE_NAME.decode()}, got {capsule!r}")
    table = abi.DLPackExchangeAPI.from_address(abi.capsule_pointer(capsule, _CAPSULE_NAME))
    require(table.major == abi.VERSION[0], f"the table has major version {table.major}")
    return table


def _call(array: object, function: str, *arguments: Any) -> None:
    """Calls a function of the array's table, with the GIL."""
    prototype = C.PYFUNCTYPE(C.c_int, *map(type, arguments))
    try:
        status = prototype(getattr(_table_of(array), function))(*arguments)
    except Verdict:
        raise
    except Exception as error:
        raise refusal(error) from None
    require(status == 0, f"{function} returned {status} and set no exception")


def _export(array: object) -> Descriptor:
    """Never calls the deleter, so the result stays readable."""
    out = C.pointer(C.POINTER(abi.DLManagedTensorVersioned)())
    _call(array, _EXPORT, C.py_object(array), out)
    require(out[0], f"{_EXPORT} succeeded without a tensor")
    return read_managed(out[0][0])


def _table(lib: Library) -> str:
    table = _table_of(lib.make()[0])
    for function in (_ALLOCATE, _EXPORT, _IMPORT, _STREAM):
        require(getattr(table, function), f"{function} is null")
    return f"version {table.major}.{table.minor}"


def _managed(lib: Library) -> None:
    array, data = lib.make()
    require_contents(_export(array), data)


def _view(lib: Library) -> None:
    array, data = lib.make()
    table, tensor = _table_of(array), abi.DLTensor()
    if not getattr(table, _VIEW):
        raise Verdict("unsupported", f"{_VIEW} is null")
    _call(array, _VIEW, C.py_object(array), C.pointer(tensor))
    require_contents(read_tensor(tensor, (table.major, table.minor)), data)


def _import(lib: Library) -> None:
    source, out = Forged(Spec()), C.c_void_p()
    _call(lib.make()[0], _IMPORT, C.pointer(source.managed(versioned=True)), C.pointer(out))
    require(out, f"{_IMPORT} succeeded without an object")
    array = C.cast(out, C.py_object).value
    abi.decref(array)
    consumer.require_same(lib, array, source)
    del array
    consumer.require_released(source)


def _allocate(lib: Library) -> None:
    errors: list[bytes] = []
    text = C.c_char_p
    set_error = C.CFUNCTYPE(None, C.c_void_p, text, text)(lambda _, __, why: errors.append(why))
    prototype = Forged(Spec(null=("data",))).tensor()
    out = C.pointer(C.POINTER(abi.DLManagedTensorVersioned)())
    try:
        _call(lib.make()[0], _ALLOCATE, C.pointer(prototype), out, C.c_void_p(), set_error)
    except Verdict:
        if errors and not out[0]:
            raise Verdict("unsupported", describe(RuntimeError(errors[0]))) from None
        raise
    require(out[0] and not errors, f"{_ALLOCATE} succeeded with an error or without a tensor")
    fields = read_managed(out[0][0])
    asked = (SHAPE, Spec().dtype, abi.CPU)
    got = (fields.shape, fields.dtype, fields.device)
    require(got == asked, f"asked for shape, dtype and device {asked}, got {got}")
    call_deleter(out[0][0])


def _stream(lib: Library) -> None:
    _call(lib.make()[0], _STREAM, *map(C.c_int32, abi.CPU), C.pointer(C.c_void_p()))


def _read_only(lib: Library) -> None:
    flags = _export(lib.sample("readonly")).flags
    require(flags & (abi.READ_ONLY | abi.IS_COPIED), "a read-only array lacks READ_ONLY")


def _sample(lib: Library, name: str) -> None:
    array = lib.sample(name)
    producer.require_sample(lib, name, array, _export(array))


def cases(lib: Library) -> Iterator[Case]:
    case = partial(bind, lib, "producer/exchange", needs=(_TABLE,))
    yield case("table", "exchange-api", _table, needs=(producer.BASIC,))
    yield case("export", "exchange-api", _managed)
    yield case("view", "exchange-api", _view)
    yield case("import", "exchange-api", _import)
    yield case("allocate", "exchange-api", _allocate)
    yield case("stream", "exchange-api", _stream)
    yield case("readonly", "read-only", _read_only)
    for name in producer.sample_names(lib):
        yield case(f"sample-{name}", "descriptor", _sample, name)
