"""Cases for how long a producer's exports live, and for its deleters."""

import ctypes as C
import gc
import os
from collections.abc import Callable, Iterator
from functools import partial

from . import consumer, producer, system
from .descriptor import call_deleter, newest_capsule
from .forge import Forged, Spec
from .library import Library, bind
from .producer import export
from .verdict import Case, Verdict, require

# 2 MiB: enough for a leak to show in the process's size, and for freed memory to be reused.
_LARGE = (512, 1024)
_LARGE_BYTES = 4 * _LARGE[0] * _LARGE[1]
_ROUNDS = 32


def _outlives_array(lib: Library) -> None:
    array, data = lib.make(shape=_LARGE)
    exported = export(array)
    exported.consume()
    fields, managed = exported.fields, exported.managed
    del array, exported
    gc.collect()
    usurpers = [lib.make(shape=_LARGE, seed=1) for _ in range(4)]
    intact = not fields.on_host or fields.tobytes() == data
    require(intact, "the memory was reused before the deleter ran")
    del usurpers
    call_deleter(managed)


def _no_leak(lib: Library, dispose: Callable[[object], object]) -> None:
    if lib.adapter.make is None:
        raise Verdict("skipped", "the adapter has no make")

    def size_after(rounds: int) -> int:
        for _ in range(rounds):
            dispose(lib.make(shape=_LARGE)[0])
            gc.collect()
        return system.resident_bytes(os.getpid())

    before = size_after(4)
    # An allocator's cache stops growing; a leak does not.
    for _ in range(3):
        after = size_after(_ROUNDS)
        if after - before < _ROUNDS * _LARGE_BYTES // 2:
            return
        before = after
    raise Verdict("violation", "the memory of exported arrays is never freed")


def _consume(array: object) -> None:
    call_deleter(export(array).consume())


def _releases_import(lib: Library, consume: bool) -> str | None:
    source = Forged(Spec())
    exported = export(lib.from_dlpack(source))
    gc.collect()
    shared = exported.fields.address == source.fields.address
    require(not (shared and source.released), "released the source while an export points into it")
    if consume:
        call_deleter(exported.consume())
    del exported
    consumer.require_released(source)
    return None if shared else "the import is a copy"


def _owed_deleter(lib: Library) -> tuple[int, int]:
    """The deleter, and its argument, of a consumed export that alone keeps its array alive."""
    managed = export(lib.make()[0]).consume()
    if not managed.deleter:
        raise Verdict("skipped", "the deleter is null")
    return managed.deleter, C.addressof(managed)


def _foreign_thread(lib: Library) -> None:
    for _ in range(8):
        system.call_on_foreign_thread(*_owed_deleter(lib))


def _after_shutdown(lib: Library) -> None:
    if not system.call_after_shutdown(*_owed_deleter(lib)):
        raise Verdict("skipped", "this platform cannot call a deleter after shutdown")


def _pending_error(lib: Library) -> None:
    def fail() -> None:
        raise LookupError

    try:
        # The capsule is only on the interpreter's stack, which unwinds with the exception set.
        slice(newest_capsule(lib.make()[0]), fail())  # type: ignore[func-returns-value]
    except LookupError:
        return
    except SystemError:
        raise Verdict("violation", "the capsule's destructor lost a pending exception") from None


def cases(lib: Library) -> Iterator[Case]:
    case = partial(bind, lib, "producer/deleter", needs=(producer.BASIC,))
    yield case("outlives-array", "ownership", _outlives_array)
    yield case("frees-consumed", "ownership", _no_leak, _consume)
    yield case("frees-unconsumed", "ownership", _no_leak, export)
    yield case("frees-unconsumed-legacy", "ownership", _no_leak, producer.export_legacy)
    needs = (producer.BASIC, consumer.RELEASE)
    yield case("releases-consumed-import", "ownership", _releases_import, True, needs=needs)
    yield case("releases-unconsumed-import", "ownership", _releases_import, False, needs=needs)
    yield case("foreign-thread", "deleter", _foreign_thread)
    yield case("pending-exception", "pending-error", _pending_error)
    yield case("after-shutdown", "deleter", _after_shutdown, exits=True)
