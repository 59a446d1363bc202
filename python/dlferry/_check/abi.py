"""The structs of dlpack.h and the capsule functions of CPython, in ctypes."""

import ctypes as C
from typing import Any

VERSION = (1, 4)
LEGACY = b"dltensor"
VERSIONED = b"dltensor_versioned"
# What a consumer renames a capsule to. A capsule does not copy its name, so these must outlive it.
USED_NAMES = {name: b"used_" + name for name in (LEGACY, VERSIONED)}
READ_ONLY = 1
IS_COPIED = 2
PADDED = 4
CPU = (1, 0)
CUDA = (2, 0)
# The CPU, and the pinned memory of CUDA, ROCm and TPUs.
HOST_DEVICE_TYPES = (1, 3, 11, 20)


class DLTensor(C.Structure):
    """The struct has DLDevice and DLDataType flattened into it."""

    _fields_ = [
        ("data", C.c_void_p),
        ("device_type", C.c_int32),
        ("device_id", C.c_int32),
        ("ndim", C.c_int32),
        ("code", C.c_uint8),
        ("bits", C.c_uint8),
        ("lanes", C.c_uint16),
        ("shape", C.POINTER(C.c_int64)),
        ("strides", C.POINTER(C.c_int64)),
        ("byte_offset", C.c_uint64),
    ]


class DLManagedTensor(C.Structure):
    _fields_ = [("tensor", DLTensor), ("manager_ctx", C.c_void_p), ("deleter", C.c_void_p)]


class DLManagedTensorVersioned(C.Structure):
    _fields_ = [
        ("major", C.c_uint32),
        ("minor", C.c_uint32),
        ("manager_ctx", C.c_void_p),
        ("deleter", C.c_void_p),
        ("flags", C.c_uint64),
        ("tensor", DLTensor),
    ]


class DLPackExchangeAPI(C.Structure):
    _fields_ = [
        ("major", C.c_uint32),
        ("minor", C.c_uint32),
        ("prev_api", C.c_void_p),
        ("managed_tensor_allocator", C.c_void_p),
        ("managed_tensor_from_py_object_no_sync", C.c_void_p),
        ("managed_tensor_to_py_object_no_sync", C.c_void_p),
        ("dltensor_from_py_object_no_sync", C.c_void_p),
        ("current_work_stream", C.c_void_p),
    ]


Managed = DLManagedTensor | DLManagedTensorVersioned


def _python_api(name: str, result: Any, *arguments: Any) -> Any:
    # A prototype of our own: argtypes set on ctypes.pythonapi would reach the library under test.
    return C.PYFUNCTYPE(result, *arguments)((name, C.pythonapi))


capsule_new = _python_api("PyCapsule_New", C.py_object, C.c_void_p, C.c_char_p, C.c_void_p)
capsule_name = _python_api("PyCapsule_GetName", C.c_char_p, C.py_object)
capsule_pointer = _python_api("PyCapsule_GetPointer", C.c_void_p, C.py_object, C.c_char_p)
capsule_rename = _python_api("PyCapsule_SetName", C.c_int, C.py_object, C.c_char_p)
capsule_destructor = _python_api("PyCapsule_GetDestructor", C.c_void_p, C.py_object)
# Takes a capsule and changes nothing, so it can stand in for a destructor.
IDLE_DESTRUCTOR = C.cast(C.pythonapi.PyCapsule_GetContext, C.c_void_p).value
decref = _python_api("Py_DecRef", None, C.py_object)


def is_capsule(value: object) -> bool:
    return type(value).__name__ == "PyCapsule"
