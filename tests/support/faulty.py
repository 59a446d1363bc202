"""A small array library on top of NumPy that conforms, but for the fault named in $FAULT."""

import ctypes as C
import os
import sys
import threading

import numpy as np
from dlferry._check import abi
from dlferry._check.descriptor import call_deleter
from dlferry.conformance import Adapter

FAULT = os.environ.get("FAULT", "")
DELETER = C.CFUNCTYPE(None, C.c_void_p)
kept = []

if os.environ.get("THREADED"):  # A process with a second thread cannot be forked.
    threading.Thread(target=threading.Event().wait, daemon=True).start()


def crash():
    os.abort()


def hang():
    # In C and with the GIL held, so that only another process can end it.
    C.PyDLL(None).sleep(3600)


def managed_in(capsule):
    name = abi.capsule_name(capsule)
    struct = {abi.LEGACY: abi.DLManagedTensor, abi.VERSIONED: abi.DLManagedTensorVersioned}[name]
    return struct.from_address(abi.capsule_pointer(capsule, name))


def callback(prototype, function):
    kept.append(prototype(function))
    return C.cast(kept[-1], C.c_void_p).value


def needs_main_thread(_managed):
    if threading.current_thread() is not threading.main_thread():
        crash()


class Array:
    def __init__(self, values):
        self.values = values

    def __setitem__(self, index, value):
        self.values[index] = value

    def __dlpack_device__(self):
        return (2, 0) if FAULT == "lies about device" else (1, 0)

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        values = self.values
        match FAULT:
            case "returns no capsule":
                return 7
            case "always versioned":
                max_version = (1, 0)
            case "ignores keywords":
                stream = dl_device = copy = None
            case "always copies":
                copy = True
            case "rejects keywords" if dl_device or copy:
                raise RuntimeError("not today")
            case "hides read-only" if not values.flags.writeable:
                kept.append(values)
                interface = dict(values.__array_interface__, data=(values.ctypes.data, False))
                values = np.asarray(type("Writable", (), {"__array_interface__": interface})())
            case "leaks exports":
                kept.append(values)
            case "frees early":
                values = np.frombuffer((C.c_char * values.nbytes).from_address(values.ctypes.data))
                values = values.view(self.values.dtype).reshape(self.values.shape)
        capsule = values.__dlpack__(
            stream=stream, max_version=max_version, dl_device=dl_device, copy=copy
        )
        self._falsify(capsule, managed_in(capsule))
        return capsule

    def _falsify(self, capsule, managed):
        tensor, versioned = managed.tensor, isinstance(managed, abi.DLManagedTensorVersioned)
        match FAULT:
            case "misnames capsule":
                abi.capsule_rename(capsule, b"used_dltensor")
            case "no flags" if versioned:
                managed.flags = 0
            case "always flagged" if versioned:
                managed.flags |= abi.IS_COPIED
            case "major version 2" if versioned:
                managed.major = 2
            case "null strides" if versioned:
                managed.minor, tensor.strides = 2, None
            case "drops strides":
                tensor.strides = None
            case "unsigned as signed" if tensor.code == 1:
                tensor.code = 0
            case "scalar as vector" if tensor.ndim == 0:
                kept.append((C.c_int64 * 1)(1))
                tensor.ndim, tensor.shape, tensor.strides = 1, kept[-1], kept[-1]
            case "python deleter":
                managed.deleter = callback(DELETER, needs_main_thread)


class WithTable(Array):
    """Its exchange table's functions do nothing, and claim success."""

    idle = callback(C.CFUNCTYPE(C.c_int), lambda: 0)
    failing = callback(C.CFUNCTYPE(C.c_int), lambda: -1)
    table = abi.DLPackExchangeAPI(
        1, 4, None, idle, idle, idle, idle, None if FAULT == "table lacks function" else failing
    )
    __dlpack_c_exchange_api__ = abi.capsule_new(C.addressof(table), b"dlpack_exchange_api", None)


class Tampered:
    """Changes what NumPy sees of a producer, which is how the consumer's faults come about."""

    def __init__(self, source):
        self.source, self.__dlpack_device__ = source, source.__dlpack_device__

    def __dlpack__(self, **keywords):
        if FAULT == "sends stream":
            keywords["stream"] = 1
        if FAULT == "sends bad version":
            keywords["max_version"] = [1]
        capsule = self.source.__dlpack__(**keywords)
        if not abi.is_capsule(capsule):
            raise TypeError("not a capsule")
        if FAULT == "takes any name" and abi.capsule_name(capsule).startswith(b"used_"):
            abi.capsule_rename(capsule, abi.VERSIONED)
        managed = managed_in(capsule)
        tensor, versioned = managed.tensor, isinstance(managed, abi.DLManagedTensorVersioned)
        self.capsule = capsule
        match FAULT:
            case "ignores version" if versioned:
                managed.major, managed.deleter = 1, None
                call_deleter(self.source.managed(versioned=False))
            case "ignores strides":
                tensor.strides = None
            case "ignores offset":
                tensor.byte_offset = 0
            case "ignores lanes":
                tensor.lanes = 1
            case "ignores flags" if versioned:
                managed.flags = 0
            case "rejects read-only" if versioned and managed.flags:
                raise BufferError("read-only")
            case "ignores device":
                tensor.device_type = 1
            case "unknown as unsigned" if tensor.code > 6:
                tensor.code, tensor.bits = 1, max(tensor.bits, 8)
            case "never releases":
                managed.deleter = None
            case "releases twice":
                call_deleter(managed)
                managed.major = 1
            case "releases early":
                stand_in = abi.DLManagedTensorVersioned.from_buffer_copy(managed)
                stand_in.deleter = None
                kept.append(stand_in)
                abi.capsule_rename(capsule, b"used_dltensor_versioned")
                call_deleter(managed)
                return abi.capsule_new(C.addressof(stand_in), abi.VERSIONED, None)
            case "calls null deleter" if not managed.deleter:
                DELETER(0)(None)
            case "believes rank" if tensor.ndim > 64:
                kept.extend(b"\1" * 2**26 for _ in range(48))
                hang()
            case "trusts rank":
                tensor.shape[tensor.ndim - 1]
        validate(managed)
        return capsule


def validate(managed):
    """What NumPy does not check."""
    tensor = managed.tensor
    if getattr(managed, "major", 1) != 1:
        raise BufferError("another major version")
    if tensor.ndim and not tensor.shape:
        raise BufferError("null shape")
    if tensor.device_type not in (1, 3):
        raise BufferError("not on the host")


def from_dlpack(source, *, copy=None):
    if not hasattr(source, "__dlpack__"):
        raise TypeError("not a producer")
    tampered = Tampered(source)
    try:
        values = np.from_dlpack(tampered, copy=None if FAULT == "ignores copy" else copy)
    except BufferError as error:
        raise (RuntimeError(error) if FAULT == "wraps errors" else error) from None
    match FAULT:
        case "imports a copy":
            values = values.copy()
        case "imports zeros":
            values = np.zeros_like(values)
        case "narrows, and crashes on int8" if values.dtype == "int8":
            crash()
        case "narrows" | "narrows, and crashes on int8" if values.dtype == "float64":
            values = values.astype("float32")
        case "leaves the name":
            abi.capsule_rename(tampered.capsule, b"mine")
    return Array(values)


KIND = WithTable if "table" in FAULT else Array


def make(data, dtype, shape):
    return KIND(np.frombuffer(data, dtype).reshape(shape).copy())


def tobytes(array):
    return array.values.tobytes()


samples = {
    "readonly": lambda: KIND(np.frombuffer(bytes(8))),
    "reversed": lambda: KIND(np.arange(8.0)[4:0:-1]),
}
adapter = Adapter(from_dlpack=from_dlpack, make=make, tobytes=tobytes, samples=samples)


# The rest goes wrong at chosen moments rather than on chosen input. $SABOTAGE lists the cases.


def running_case():
    frame = sys._getframe()
    while "case" not in frame.f_locals:
        frame = frame.f_back
    return frame.f_locals["case"].name


def sabotage():
    chosen = running_case() in os.environ["SABOTAGE"].split()
    if chosen and FAULT in ("crash", "hang"):
        globals()[FAULT]()
    if chosen and FAULT == "exit":
        os._exit(0)
    if chosen and FAULT == "poison":
        kept.append("poison")
    if running_case() == "consumer/layout/scalar" and any(item == "poison" for item in kept):
        crash()


def sabotaged(function):
    def wrapper(*arguments, **keywords):
        print("a library's own output must not disturb the checker")
        sabotage()
        return function(*arguments, **keywords)

    return wrapper


saboteur = Adapter(
    from_dlpack=sabotaged(from_dlpack),
    make=sabotaged(make),
    tobytes=tobytes,
    samples={name: sabotaged(sample) for name, sample in samples.items()},
)
producer_only = Adapter(make=make)
unmakeable = Adapter(make=lambda data, dtype, shape: 1 / 0)
unreadable = Adapter(from_dlpack=lambda source: object())
