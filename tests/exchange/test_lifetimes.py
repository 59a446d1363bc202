"""Memory lives as long as anything uses it, and is released once, wherever that happens."""

import gc
import sys
import threading
import time
import weakref

import dlferry
import dlferry_example as ex
import dlferry_probe as probe
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pytest
import torch
from support import programs
from support.forge import Forged

SOURCES = {
    "numpy": lambda: np.ones(4, "f4"),
    "torch": lambda: torch.ones(4),
    "jax": lambda: jnp.ones(4),
    "buffer": lambda: memoryview(bytearray(16)).cast("f"),
    "pyarrow": lambda: pa.Tensor.from_numpy(np.ones(4, "f4")),
}
every_source = pytest.mark.parametrize("make", SOURCES.values(), ids=SOURCES)


class Token:
    pass


def watched():
    """A Rust tensor, and a function that says whether its memory has been released."""
    token = Token()
    reference = weakref.ref(token)
    return probe.holding(token), lambda: probe.kept(b"") is not None and reference() is None


@pytest.mark.parametrize("max_version", [None, (1, 4)])
def test_capsules_that_nobody_consumes_are_released(max_version):
    token = Token()
    before = sys.getrefcount(token)
    for _ in range(10_000):
        probe.holding(token).__dlpack__(max_version=max_version)
    probe.kept(b"")  # PyO3 drops an owner's references at its next call.
    assert sys.getrefcount(token) == before


@pytest.mark.parametrize(
    "consume",
    [
        np.from_dlpack,
        np.asarray,
        memoryview,
        torch.from_dlpack,
        dlferry.from_dlpack,
        lambda x: x[::-1],
        lambda x: dlferry.convert(x, "numpy"),
        lambda x: dlferry.convert(x, "torch"),
        lambda x: dlferry.convert(x, "pyarrow"),
    ],
)
def test_a_consumer_keeps_the_memory_and_then_lets_go(consume):
    tensor, is_released = watched()
    consumer = consume(tensor)
    del tensor
    gc.collect()
    assert not is_released()
    assert ex.total(consumer) == 6
    del consumer
    assert is_released()


@pytest.mark.parametrize(
    "export",
    [
        "torch.from_dlpack(x)",
        "torch.from_dlpack(x.__dlpack__())",
        "probe.like(x, torch.ones(1))",
    ],
)
def test_an_owner_is_dropped_attached_when_pytorch_lets_go_within_a_call(export):
    program = f"""
        import dlferry_probe as probe, torch
        class Token:
            def __del__(self):
                print("released")
        x = probe.holding(Token())
        held = [{export}]
        del x
        probe.while_reading(torch.ones(1), held.clear)
        probe.kept(b"")
        print("end")
    """
    assert programs.run(program).split() == ["released", "end"]


@every_source
def test_calls_leave_the_reference_count_as_it_was(make):
    x = make()
    before = sys.getrefcount(x)
    for _ in range(100):
        ex.total(x)
        ex.add(x, x)
        with pytest.raises(TypeError):
            ex.first(x)
    assert sys.getrefcount(x) == before


def test_an_import_outlives_its_torch_tensor_being_given_other_memory():
    x = torch.full((1 << 20,), 7.0)
    tensor = dlferry.from_dlpack(x)
    x.data = torch.zeros(1)
    assert tensor[-1].tolist() == 7


def test_an_import_stops_a_buffer_from_being_resized():
    x = bytearray(8)
    tensor = dlferry.from_dlpack(x)
    with pytest.raises(BufferError):
        x.clear()
    del tensor
    x.clear()


def test_a_good_argument_is_released_when_the_next_is_wrong():
    good, wrong = Forged(bytes(12), (3,)), Forged(bytes(12), (3,), dtype=(0, 32, 1))
    with pytest.raises(TypeError, match="got int32"):
        ex.add_into(good, wrong)
    assert good.deleter_calls == wrong.deleter_calls == 1
    ex.scale_(good, 2)


def test_arguments_are_released_when_the_function_panics():
    a, b = Forged(bytes(12), (3,)), Forged(bytes(12), (3,))
    with pytest.raises(BaseException, match="the function's own panic"):
        probe.panic_with(a, b)
    assert a.deleter_calls == b.deleter_calls == 1
    ex.scale_(a, 2)


def test_a_release_keeps_the_exception_that_is_being_raised():
    x = Forged(bytes(12), (3,))
    with pytest.raises(ZeroDivisionError):
        [dlferry.convert(x, "numpy"), dlferry.convert(x, "torch"), 1 / 0]
    assert x.deleter_calls == 2


@every_source
@pytest.mark.parametrize("through", [lambda x: x, lambda x: dlferry.from_dlpack(x).__dlpack__()])
def test_a_drop_on_a_thread_that_the_caller_joins(make, through):
    x = make()
    before = sys.getrefcount(x)
    ex.drop_on_thread(through(x))
    assert sys.getrefcount(x) == before


def test_a_drop_on_a_thread_is_followed_by_the_release_unprompted():
    x = Forged(bytes(12), (3,))
    probe.drop_on_thread(x)
    deadline = time.monotonic() + 30
    while not x.deleter_calls and time.monotonic() < deadline:
        time.sleep(0.001)
    assert x.threads == [threading.get_ident()]


def test_memory_outlives_a_jax_computation_in_flight():
    for _ in range(5):
        result = dlferry.convert(ex.ones(1 << 18), "jax", copy=False).reshape(512, 512)
        result = result @ result
        assert result[-1, -1] == 512


@pytest.mark.parametrize(
    "ending",
    [
        "probe.keep_in_static(x)",
        "probe.drop_later(x, 1000)",
        "[probe.drop_later(x, n / 1000) for n in range(200)]",
        "kept = [np.from_dlpack(probe.kept(x)), probe.kept(x).__dlpack__(), probe.kept(x)]",
        "import torch; kept = torch.from_dlpack(probe.kept(x)); probe.keep_in_static(kept)",
        "import jax.numpy as jnp; kept = jnp.from_dlpack(probe.from_vec(16, 0)) + 1",
    ],
)
def test_exit_with_tensors_alive(ending):
    program = f"import dlferry_probe as probe, numpy as np; x = np.ones(4); {ending}; print('end')"
    assert programs.run(program) == "end"
