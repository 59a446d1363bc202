"""Drives the test double of the CUDA driver in fake_cuda.c, with producers that live on it.

The driver is loaded once for a process, so `on_double` runs each test in one of its own. The double
is loaded first under the name that cudarc asks for, and so wins over a real driver.
"""

import ctypes as C
import functools
import json
import math
import os
import runpy
import subprocess
import sys
import tempfile
import time
import traceback
import types
import warnings
from pathlib import Path

from support import forge, forged_table, programs

CUDA, MANAGED = 2, 13
DEFAULT = 1
_folder = tempfile.TemporaryDirectory()


@functools.cache
def build(*flags):
    library = Path(_folder.name) / f"libcuda{''.join(flags)}.so"
    source = Path(__file__).with_suffix(".c")
    options = ["-shared", "-fPIC", "-pthread", "-Wall", "-Werror", "-Wl,-soname,libcuda.so"]
    subprocess.run(
        [os.environ.get("CC", "cc"), *options, *flags, source, "-o", library], check=True
    )
    return str(library)


def on_double(test):
    """Runs `test(gpu)` in a process of its own, and then checks that the double saw no fault."""

    def run():
        complaints = _complaints(test.__code__.co_filename)[test.__name__]
        assert not complaints, complaints

    run.test, run.__doc__ = test, test.__doc__
    return run


@functools.cache
def _complaints(file):
    program = f"from support import fake_cuda; fake_cuda.run_file({file!r}, {build()!r})"
    return json.loads(programs.run(program, timeout=600))


def run_file(file, library):
    """Prints what each test of a file complained of. Forking spares each of them the imports."""
    warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
    module = runpy.run_path(file)
    tests = {n: f.test for n, f in module.items() if n.startswith("test_") and hasattr(f, "test")}
    print(json.dumps({name: _run_forked(test, library) for name, test in tests.items()}))


def _run_forked(test, library):
    with tempfile.TemporaryFile("w+") as errors:
        if os.fork() == 0:
            os.dup2(errors.fileno(), 2)
            try:
                test(gpu := Double(library))
                gpu.finish()
                sys.stderr.write(gpu.faults)
            except BaseException:
                traceback.print_exc()
            sys.stderr.flush()
            os._exit(0)  # Forged deleters must not run during shutdown.
        _, status = os.wait()
        errors.seek(0)
        return errors.read() + (f"ended with status {status}" if status else "")


class Double:
    def __init__(self, path):
        self.c = c = C.CDLL(path)
        pointer, size = C.c_void_p, C.c_size_t
        for name, result, *arguments in [
            ("fake_stream", pointer, C.c_char_p, C.c_int),
            ("fake_faults", C.c_char_p),
            ("fake_set_capturing", None, pointer, C.c_int),
            ("fake_allocate", pointer, size),
            ("fake_free", None, pointer),
            ("fake_is_freed", C.c_int, pointer),
            ("fake_fill", C.c_int, pointer, pointer, size, C.c_float),
            ("cuStreamDestroy_v2", C.c_int, pointer),
            ("cuStreamSynchronize", C.c_int, pointer),
            ("cuEventRecord", C.c_int, pointer, pointer),
            ("cuStreamWaitEvent", C.c_int, pointer, pointer, C.c_uint),
        ]:
            function = getattr(c, name)
            function.restype, function.argtypes = result, arguments
        self.live_bytes = size.in_dll(c, "fake_live_bytes")
        self.memory_limit = size.in_dll(c, "fake_memory_limit")
        self.live_events = C.c_int.in_dll(c, "fake_live_events")
        self.init_status = C.c_int.in_dll(c, "fake_init_status")
        self.launch_status = C.c_int.in_dll(c, "fake_launch_status")
        self.finish = c.fake_finish
        c.fake_set_device(0)
        self.trace()

    @property
    def faults(self):
        return self.c.fake_faults().decode()

    def trace(self):
        """The work that this thread has queued or waited for since the last call, in order."""
        text = C.create_string_buffer(1 << 16)
        self.c.fake_take_trace(text)
        return text.value.decode().splitlines()

    def stream(self, name, device=0):
        return self.c.fake_stream(name.encode(), device)

    def order(self, ready, waiter):
        if waiter not in (-1, ready):
            event = C.c_void_p()
            self.c.cuEventCreate(C.byref(event), 0)
            self.c.cuEventRecord(event, ready)
            self.c.cuStreamWaitEvent(waiter, event, 0)
            self.c.cuEventDestroy_v2(event)

    def read(self, address, count, stream):
        """The floats that work on `stream` would see."""
        self.c.cuStreamSynchronize(stream)
        return (C.c_float * count).from_address(address)[:]

    def consume(self, tensor, stream):
        """The floats that a consumer on `stream` sees in a contiguous tensor."""
        capsule = tensor.__dlpack__(stream=stream, max_version=(1, 4))
        fields = forge.read(capsule)
        return self.read(fields["data"], math.prod(fields["shape"]), stream)

    def eventually(self, condition):
        """Lets the device finish, until the thread that releases memory has caught up."""
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            self.finish()
            time.sleep(0.001)

    def array(self, values, stream=DEFAULT, **fields):
        return DeviceArray(self, values, stream, **fields)

    def table_library(self, stream):
        """An array type like PyTorch's: an exchange table, an allocator and a current stream."""

        def allocate(shape, device):
            if 4 * math.prod(shape) > self.memory_limit.value - self.live_bytes.value:
                raise MemoryError("the pool is full")
            return self.array([math.nan] * math.prod(shape), stream, shape=shape, device=device)

        library = forged_table.library(allocate)
        library.current_stream = stream
        return library

    def install_cupy(self):
        """Puts a stand-in for CuPy in `sys.modules`. `use(name)` gives it a new current stream."""
        gpu, cupy = self, types.ModuleType("cupy")

        class Stream:
            def __init__(self, name):
                self.ptr = gpu.stream(name)

            def __del__(self):
                gpu.c.cuStreamDestroy_v2(self.ptr)

        def array(values, **fields):
            return cupy.ndarray(gpu, values, cupy.stream.ptr, **fields)

        def empty(shape, dtype):
            assert dtype == "float32"
            return array([math.nan] * math.prod(shape), shape=tuple(shape))

        def from_dlpack(producer):
            capsule = producer.__dlpack__(stream=cupy.stream.ptr, max_version=(1, 0), copy=None)
            return types.SimpleNamespace(capsule=capsule, data=forge.read(capsule)["data"])

        cupy.ndarray = type("ndarray", (DeviceArray,), {"__module__": "cupy"})
        cupy.array, cupy.empty, cupy.from_dlpack = array, empty, from_dlpack
        cupy.use = lambda name: setattr(cupy, "stream", Stream(name))
        cupy.cuda = types.SimpleNamespace(get_current_stream=lambda device_id: cupy.stream)
        sys.modules["cupy"] = cupy
        return cupy


class DeviceArray(forge.Forged):
    """float32 values on the double, from a producer that follows the stream protocol."""

    def __init__(self, gpu, values, stream, *, shape=None, device=(CUDA, 0), first=0, **fields):
        super().__init__(b"", (len(values),) if shape is None else shape, device=device, **fields)
        self.gpu, self.stream, self.count = gpu, stream, len(values)
        self.address = gpu.c.fake_allocate(4 * self.count)
        (C.c_float * self.count).from_address(self.address)[:] = values
        self.tensor.data = self.address + 4 * first
        self.frees_when_released = False

    def fill(self, value):
        """Queues a write, which stays undone until something waits for it."""
        self.gpu.c.fake_fill(self.stream, self.address, self.count, value)
        return self

    def values(self):
        return self.gpu.read(self.address, self.count, self.stream)

    def __dlpack__(self, **keywords):
        self.gpu.order(self.stream, keywords.get("stream") or DEFAULT)
        return super().__dlpack__(**keywords)

    def _release(self, managed):
        super()._release(managed)
        if self.frees_when_released and self.deleter_calls == self.exported:
            self.gpu.c.fake_free(self.address)
