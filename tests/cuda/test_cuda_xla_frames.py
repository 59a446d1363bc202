"""An operator's CUDA handler, called with frames that the real XLA does not make."""

import ctypes as C
import os
import subprocess
import tempfile
from pathlib import Path

import dlferry_cuda_example as ex
import jax
from support.fake_cuda import on_double


class Xla:
    """The handlers that `axpy` registers for each platform, and a caller of the one for CUDA."""

    def __init__(self):
        source = Path(__file__).parents[1] / "support/xla_frame.c"
        with tempfile.TemporaryDirectory() as folder:
            options = ["-shared", "-fPIC", "-I", jax.ffi.include_dir(), "-o", f"{folder}/frame.so"]
            subprocess.run([os.environ.get("CC", "cc"), *options, source], check=True)
            self.c = C.CDLL(f"{folder}/frame.so")
        pointer = C.c_void_p
        self.c.call.argtypes = [pointer, C.c_int, pointer, C.c_double, pointer, C.c_int64]
        self.c.call.restype = C.c_char_p
        unwrap = C.PYFUNCTYPE(pointer, C.py_object, pointer)(("PyCapsule_GetPointer", C.pythonapi))
        self.handlers = {}

        def register(target, capsule, platform):
            if target.endswith(".axpy"):
                self.handlers[platform] = pointer(unwrap(capsule, None))

        jax.ffi.register_ffi_target = register
        jax.jit(lambda x: ex.operators.axpy(1, x, x)).lower(jax.ShapeDtypeStruct((), "float32"))

    def axpy(self, device, stream, a, *addresses):
        """On two values. Returns the error's message, if any."""
        error = self.c.call(
            self.handlers["CUDA"], device, stream, a, (C.c_void_p * 3)(*addresses), 2
        )
        return error and error.decode()


@on_double
def test_no_handler_is_declared_fit_for_command_buffers(gpu):
    """Only its author could know whether a body allocates, or reads the host's memory."""
    xla = Xla()
    assert [xla.c.allows_capture(xla.handlers[it]) for it in ["CUDA", "cpu"]] == [0, 0]


@on_double
def test_it_uses_the_frames_device_and_leaves_the_threads_as_it_was(gpu):
    xla, stream = Xla(), gpu.stream("second", device=1)
    x, z = gpu.array([1, 2]), gpu.array([0, 0])
    gpu.c.fake_set_device(-1)
    assert xla.axpy(1, stream, 2, x.address, x.address, z.address) is None
    assert gpu.c.fake_current_device() == -1
    gpu.c.fake_set_device(1)
    assert gpu.read(z.address, 2, stream) == [3, 6]


@on_double
def test_a_frame_that_cannot_be_served_is_an_error(gpu):
    xla, stream = Xla(), gpu.stream("xla")
    x, z = gpu.array([1, 2, 3]).address, gpu.array([0, 0]).address
    gpu.trace()
    assert "no device cuda:2" in xla.axpy(2, stream, 2, x, x, z)
    assert "'y' is misaligned" in xla.axpy(0, stream, 2, x, x + 1, z)
    C.c_size_t.in_dll(xla.c, "api").value = 96
    assert "did not tell the call's GPU" in xla.axpy(0, stream, 2, x, x, z)
    assert gpu.trace() == []
