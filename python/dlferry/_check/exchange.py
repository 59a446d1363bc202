"""Cases for the C exchange table, `__dlpack_c_exchange_api__`."""

import ctypes as C
from typing import Any

from . import abi, consumer
from .descriptor import Descriptor, call_deleter, read_managed, read_tensor
from .forge import PLAIN, Forged, Spec
from .library import Library
from .producer import BASIC, check_read_only, check_sample, refusal, require_contents
from .verdict import Case, Verdict, adder, describe, require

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
    """Exports through the table. The deleter is never called, so the result stays readable."""
    out = C.pointer(C.POINTER(abi.DLManagedTensorVersioned)())
    _call(array, _EXPORT, C.py_object(array), out)
    require(out[0], f"{_EXPORT} succeeded without a tensor")
    return read_managed(out[0][0])


def _table(lib: Library) -> str:
    table = _table_of(lib.array())
    for function in (_ALLOCATE, _EXPORT, _IMPORT, _STREAM):
        require(getattr(table, function), f"{function} is null")
    return f"version {table.major}.{table.minor}"


def _managed(lib: Library) -> None:
    array = lib.array()
    require_contents(_export(array))


def _view(lib: Library) -> None:
    array = lib.array()
    table = _table_of(array)
    tensor = abi.DLTensor()
    if not getattr(table, _VIEW):
        raise Verdict("unsupported", f"{_VIEW} is null")
    _call(array, _VIEW, C.py_object(array), C.pointer(tensor))
    require_contents(read_tensor(tensor, (table.major, table.minor)))


def _import(lib: Library) -> None:
    source = Forged()
    out = C.c_void_p()
    _call(lib.array(), _IMPORT, C.pointer(source.managed(versioned=True)), C.pointer(out))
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
        _call(lib.array(), _ALLOCATE, C.pointer(prototype), out, C.c_void_p(), set_error)
    except Verdict:
        if errors and not out[0]:
            raise Verdict("unsupported", describe(RuntimeError(errors[0]))) from None
        raise
    require(out[0] and not errors, f"{_ALLOCATE} succeeded with an error or without a tensor")
    fields = read_managed(out[0][0])
    asked = (PLAIN.shape, PLAIN.dtype, PLAIN.device)
    got = (fields.shape, fields.dtype, fields.device)
    require(got == asked, f"asked for shape, dtype and device {asked}, got {got}")
    call_deleter(out[0][0])


def _stream(lib: Library) -> None:
    _call(lib.array(), _STREAM, *map(C.c_int32, abi.CPU), C.pointer(C.c_void_p()))


def add_cases(cases: list[Case], lib: Library) -> None:
    case = adder(cases, "producer/exchange", "producer/exchange/table")
    case("table", "exchange-api", _table, needs=(BASIC,))
    case("export", "exchange-api", _managed)
    case("view", "exchange-api", _view)
    case("import", "exchange-api", _import)
    case("allocate", "exchange-api", _allocate)
    case("stream", "exchange-api", _stream)
    case("readonly", "read-only", check_read_only, _export)
    for name in lib.sample_names():
        case(f"sample-{name}", "descriptor", check_sample, name, _export)
