"""Cases for how long a producer's exports live, and for its deleters."""

import ctypes as C
import gc
import os
from collections.abc import Callable
from functools import partial

from . import consumer, system
from .descriptor import call_deleter, newest_capsule, read_managed
from .dtypes import contents
from .forge import Forged
from .library import Library
from .producer import BASIC, export
from .verdict import Case, Verdict, adder, require

# 2 MiB: enough for a leak to show in the process's size, and for freed memory to be reused.
_LARGE = (512, 1024)
_LARGE_BYTES = 4 * _LARGE[0] * _LARGE[1]
_ROUNDS = 32


def _outlives_array(lib: Library) -> None:
    managed = export(lib.array(shape=_LARGE)).consume()
    fields = read_managed(managed)
    gc.collect()
    others = [lib.array(shape=_LARGE, seed=1) for _ in range(4)]
    intact = not fields.on_host or fields.tobytes() == contents(shape=_LARGE)
    require(intact, "the memory was reused before the deleter ran")
    del others
    call_deleter(managed)


def _no_leak(lib: Library, dispose: Callable[[object], object]) -> None:
    if lib.make is None:
        raise Verdict("skipped", "the adapter has no make")

    def size_after(rounds: int) -> int:
        for _ in range(rounds):
            dispose(lib.array(shape=_LARGE))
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
    source = Forged()
    exported = export(lib.consume(source))
    gc.collect()
    shared = exported.address == source.address
    require(
        not (shared and source.released()), "released the source while an export points into it"
    )
    if consume:
        call_deleter(exported.consume())
    del exported
    consumer.require_released(source)
    return None if shared else "the import is a copy"


def _owed_deleter(lib: Library) -> tuple[int, int]:
    """The deleter, and its argument, of a consumed export that alone keeps its array alive."""
    managed = export(lib.array()).consume()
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
        slice(newest_capsule(lib.array()), fail())  # type: ignore[func-returns-value]
    except LookupError:
        return
    except SystemError:
        raise Verdict("violation", "the capsule's destructor lost a pending exception") from None


def add_cases(cases: list[Case]) -> None:
    case = adder(cases, "producer/deleter", BASIC)
    case("outlives-array", "ownership", _outlives_array)
    case("frees-consumed", "ownership", _no_leak, _consume)
    case("frees-unconsumed", "ownership", _no_leak, export)
    case("frees-unconsumed-legacy", "ownership", _no_leak, partial(export, legacy=True))
    needs = (BASIC, consumer.RELEASE)
    case("releases-consumed-import", "ownership", _releases_import, True, needs=needs)
    case("releases-unconsumed-import", "ownership", _releases_import, False, needs=needs)
    case("foreign-thread", "deleter", _foreign_thread)
    case("pending-exception", "pending-error", _pending_error)
    case("after-shutdown", "deleter", _after_shutdown, exits=True)
