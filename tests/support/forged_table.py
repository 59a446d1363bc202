"""A forged producer that publishes an exchange table, and has a current stream."""

import ctypes as C

from support import forge

_Out = C.POINTER(C.c_void_p)
_SetError = C.CFUNCTYPE(None, C.c_void_p, C.c_char_p, C.c_char_p)
_Allocate = C.PYFUNCTYPE(C.c_int, C.POINTER(forge.DLTensor), _Out, C.c_void_p, _SetError)
_Export = C.PYFUNCTYPE(C.c_int, C.py_object, _Out)
_Wrap = C.PYFUNCTYPE(C.c_int, C.c_void_p, _Out)
_Lend = C.PYFUNCTYPE(C.c_int, C.py_object, C.POINTER(forge.DLTensor))
_Stream = C.PYFUNCTYPE(C.c_int, C.c_int32, C.c_int32, _Out)
_NAME = b"dlpack_exchange_api"


class _Table(C.Structure):
    _fields_ = [
        ("major", C.c_uint32),
        ("minor", C.c_uint32),
        ("previous", C.c_void_p),
        ("allocate", _Allocate),
        ("export", _Export),
        ("wrap", _Wrap),
        ("lend", _Lend),
        ("stream", _Stream),
    ]


def _managed(forged):
    return forge._pointer(forged.capsule((1, 4)), forge.VERSIONED)


def library(allocate=None, *, tells_stream=True):
    """Returns a new array type, whose instances wrap a `Forged`.

    `current_stream` is what its table reports, and `queries` the devices that it was asked about.
    `allocate(shape, device)` gives a `Forged`, or raises MemoryError.
    """

    class Array:
        current_stream = 0
        queries = []

        def __init__(self, forged):
            self.forged = forged

        def __dlpack__(self, **keywords):
            return self.forged.__dlpack__(**keywords)

        def __dlpack_device__(self):
            return self.forged.__dlpack_device__()

    def allocator(prototype, out, context, set_error):
        wanted = prototype.contents
        try:
            shape, device = wanted.shape[: wanted.ndim], (wanted.device_type, wanted.device_id)
            out[0] = _managed(allocate(tuple(shape), device))
        except MemoryError as error:
            set_error(context, b"MemoryError", f"{error}\na long trace".encode())
            return -1
        return 0

    def export(array, out):
        out[0] = _managed(array.forged)
        return 0

    def wrap(managed, out):
        forged = forge.Forged()
        forged.tensor = forge.DLManagedTensorVersioned.from_address(managed).tensor
        forged.claims = (forged.tensor.device_type, forged.tensor.device_id)
        array = Array(forged)
        C.pythonapi.Py_IncRef(C.py_object(array))
        out[0] = id(array)
        return 0

    def stream(device_type, device_id, out):
        Array.queries.append((device_type, device_id))
        out[0] = Array.current_stream
        return 0

    functions = _Allocate(allocator), _Export(export), _Wrap(wrap), _Lend()
    table = _Table(1, 4, None, *functions, _Stream(stream) if tells_stream else _Stream())
    forge._immortal.append((table, Array))
    Array.__dlpack_c_exchange_api__ = forge._new(C.addressof(table), _NAME, None)
    return Array
