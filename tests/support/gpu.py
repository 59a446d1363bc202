"""The three frameworks' GPU arrays behind one set of functions."""

import contextlib
import functools
import gc
import time

import jax
import numpy as np
import torch

if torch.cuda.is_available():
    import cupy
else:
    cupy = None

FRAMEWORKS = ["torch", "cupy", "jax"]
WITH_STREAMS = ["torch", "cupy"]
SLOW_CYCLES = 400_000_000  # a fifth of a second or more


def array(framework, values):
    values = np.asarray(values, "float32")
    if framework == "jax":
        return jax.device_put(values, jax.devices("cuda")[0]).block_until_ready()
    made = torch.tensor(values, device="cuda") if framework == "torch" else cupy.array(values)
    torch.cuda.synchronize()
    return made


def address(x):
    if isinstance(x, jax.Array):
        return x.unsafe_buffer_pointer()
    return x.data_ptr() if isinstance(x, torch.Tensor) else x.data.ptr


def values(x):
    """Reads on the framework's current stream, and waits for no other."""
    if isinstance(x, jax.Array):
        return np.asarray(x + 0).tolist()
    return x.tolist()


@functools.cache
def _stream(framework, role):
    """Streams are reused, so that their memory pools are warm: allocating can hide a race."""
    return torch.cuda.Stream() if framework == "torch" else cupy.cuda.Stream(non_blocking=True)


@contextlib.contextmanager
def side_stream(framework, role="writer"):
    """Makes a stream current that does not wait for the default one, and gives its handle."""
    if framework == "torch":
        with torch.cuda.stream(stream := _stream(framework, role)):
            yield stream.cuda_stream
    elif framework == "cupy":
        with _stream(framework, role) as stream:
            yield stream.ptr
    else:
        yield None


def stall(stream):
    """Keeps a stream busy for a while."""
    with torch.cuda.stream(torch.cuda.ExternalStream(stream)):
        torch.cuda._sleep(SLOW_CYCLES)


def is_busy(stream):
    return not torch.cuda.ExternalStream(stream).query()


def fill_slowly(x, value, stream):
    """`stream` must be the current one of the array's framework."""
    stall(stream)
    x[...] = value


def warmed(scenario):
    """The second result. Loading a kernel on its first use synchronises, which hides races."""
    scenario()
    torch.cuda.synchronize()
    return scenario()


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        torch.cuda.synchronize()
        gc.collect()
        time.sleep(0.01)
