"""Cases for `from_dlpack` on valid input."""

import gc
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from . import abi, dtypes
from .descriptor import try_export
from .forge import Forged, Spec
from .layouts import LAYOUTS
from .library import Library, Unavailable, bind
from .verdict import Case, UsageError, Verdict, advise, describe, require

BASIC = "consumer/basic/import"
RELEASE = "consumer/deleter/once"

_alive_at_exit: list[object] = []


class Refused(Verdict):
    """The consumer raised, and released what it was given."""

    def __init__(self, kind: type[BaseException], detail: str) -> None:
        super().__init__("unsupported", detail)
        self.kind = kind


def require_released(source: Forged) -> None:
    released, exported = source.settle(), source.exported
    if "deleter" not in source.spec.null:
        require(released >= exported, "the deleter was never called", "ownership")
        require(released == exported, f"the tensor was released {released} times", "ownership")


def offer(lib: Library, source: Forged, wrap: Any = None, **keywords: Any) -> Any:
    """Imports `source`, or `wrap(source)`. A refusal has to release the tensor too."""
    try:
        return lib.from_dlpack(source if wrap is None else wrap(source), **keywords)
    except (Verdict, KeyboardInterrupt):
        raise
    except BaseException as error:  # A Rust panic is not an Exception.
        refused = Refused(type(error), describe(error))
    require_released(source)
    raise refused


def _bare(source: Forged) -> Any:
    return source.__dlpack__(max_version=abi.VERSION)


def offer_versioned(lib: Library, spec: Spec) -> tuple[Forged, Any]:
    """A source that gives only versioned capsules, and the way in which the library takes one."""
    for wrap in (None, _bare):
        with suppress(Refused):
            offer(lib, Forged(Spec(negotiates=False)), wrap)
            return Forged(replace(spec, negotiates=False)), wrap
    raise Verdict("unsupported", "takes only legacy capsules", "max-version")


def require_same(lib: Library, array: Any, source: Forged) -> None:
    """Compares values, and the dtype and shape too if the array can be exported again."""
    values, sent = lib.tobytes(array), source.fields
    if export := try_export(array):
        got = export.fields
        names = dtypes.name_of(sent.dtype), dtypes.name_of(got.dtype)
        # Lanes may fairly turn into an axis, so for vector types the values decide.
        compared = 3 if sent.dtype[2] == 1 else 2
        require(got.dtype[:compared] == sent.dtype[:compared], "{} became {}".format(*names))
        require(got.shape == sent.shape or compared == 2, f"shape {sent.shape} became {got.shape}")
    require(values == source.tobytes(), "the values are wrong")


def _shares(lib: Library, array: Any, source: Forged) -> bool:
    before = lib.tobytes(array)
    source.overwrite()
    return lib.tobytes(array) != before


def _basic(lib: Library) -> None:
    if not lib.takes_host_memory:
        raise Verdict("skipped", "the library takes no tensors in host memory")
    source = Forged(Spec())
    try:
        array = lib.from_dlpack(source)
    except Verdict:
        raise
    except BufferError as error:
        raise Verdict("unsupported", describe(error)) from None
    try:
        require(lib.tobytes(array) == source.tobytes(), "the values are wrong")
    except Unavailable as error:
        raise UsageError(f"the adapter needs a tobytes that works for float32: {error}") from None


def _imports(lib: Library, spec: Spec, wrap: Any = None) -> None:
    source = Forged(spec)
    require_same(lib, offer(lib, source, wrap), source)
    require_released(source)


def _imports_versioned(lib: Library, spec: Spec) -> None:
    source, wrap = offer_versioned(lib, spec)
    require_same(lib, offer(lib, source, wrap), source)
    require_released(source)


def _zero_copy(lib: Library) -> None:
    source = Forged(Spec())
    if not _shares(lib, offer(lib, source), source):
        raise Verdict("unsupported", "copies a contiguous, aligned tensor")


def _renames(lib: Library) -> None:
    source = Forged(Spec())
    array = offer(lib, source)
    name = source.capsule_names[-1]
    used = (b"used_" + abi.LEGACY, b"used_" + abi.VERSIONED)
    require(name in used, f"the consumed capsule is named {name.decode(errors='replace')!r}")
    del array


def _asks_for_version(lib: Library) -> None:
    source = Forged(Spec())
    offer(lib, source)
    asked = source.requests[0].get("max_version")
    if asked is None:
        raise Verdict("unsupported", "never asks for a versioned capsule")
    require(isinstance(asked, tuple) and len(asked) == 2, f"sent max_version={asked!r}")


def _keywords_sent(lib: Library) -> None:
    source = Forged(Spec())
    offer(lib, source)
    for request in source.requests:
        stream = request.get("stream")
        require(stream is None, f"sent stream={stream!r} for a tensor on the CPU")


class _OldProducer:
    """From before `max_version`, `dl_device` and `copy`."""

    def __init__(self, source: Forged) -> None:
        self._source = source
        self.__dlpack_device__ = source.__dlpack_device__

    def __dlpack__(self, *, stream: object = None) -> Any:
        return self._source.__dlpack__(stream=stream)


def _old_producer(lib: Library) -> None:
    try:
        _imports(lib, Spec(version=None), _OldProducer)
    except Refused as refused:
        raise Verdict("warning", f"does not retry without keywords: {refused}") from None


class _FailingProducer(_OldProducer):
    def __dlpack__(self, **keywords: object) -> Any:
        raise BufferError("this tensor cannot be exported")


def _propagates(lib: Library) -> None:
    try:
        offer(lib, Forged(Spec()), _FailingProducer)
    except Refused as refused:
        require(issubclass(refused.kind, BufferError), f"a BufferError became {refused}")
    else:
        raise Verdict("violation", "returned although the producer raised BufferError")


def _copy(lib: Library, copy: bool, spec: Spec) -> str | None:
    source = Forged(spec)
    try:
        array = offer(lib, source, copy=copy)
    except Refused as refused:
        if not copy and issubclass(refused.kind, BufferError | ValueError):
            return f"refused: {refused}"
        raise
    if copy:
        require_same(lib, array, source)
    require(_shares(lib, array, source) != copy, f"copy={copy} {'shared' if copy else 'copied'}")
    del array
    require_released(source)
    return None


def _read_only(lib: Library) -> str | None:
    source, wrap = offer_versioned(lib, Spec(flags=abi.READ_ONLY))
    try:
        array = offer(lib, source, wrap)
    except Refused as refused:
        raise Verdict("warning", f"refused: {refused}") from None
    require_same(lib, array, source)
    before = source.tobytes()
    with suppress(Exception):
        array[0, 0] = 1
    advise(source.tobytes() == before, "assignment wrote to read-only memory")
    export = try_export(array)
    if export and export.fields.address == source.fields.address:
        advise(export.fields.flags & abi.READ_ONLY, "passes the memory on without READ_ONLY")
    return None


def _pinned(lib: Library) -> None:
    source = Forged(Spec(device=(3, 0)))
    require(lib.tobytes(offer(lib, source)) == source.tobytes(), "the values are wrong")
    require_released(source)


def _holds(lib: Library) -> str | None:
    source = Forged(Spec())
    array = offer(lib, source)
    gc.collect()
    if not source.released:
        return None
    require(not _shares(lib, array, source), "released the tensor, but still reads its memory")
    return "the import is a copy"


def _releases(lib: Library, spec: Spec) -> None:
    source = Forged(spec)
    offer(lib, source)
    require_released(source)


def _releases_on_thread(lib: Library) -> None:
    source = Forged(Spec())
    holder = [offer(lib, source)]
    thread = threading.Thread(target=holder.clear)
    thread.start()
    thread.join()
    require_released(source)


def _outlives_interpreter(lib: Library) -> None:
    _alive_at_exit.append(offer(lib, Forged(Spec())))


def cases(lib: Library) -> Iterator[Case]:
    case = partial(bind, lib, "consumer", needs=(BASIC,))
    plain, legacy = Spec(), Spec(version=None)
    yield Case(BASIC, "data", partial(_basic, lib))
    yield case("basic/zero-copy", "zero-copy", _zero_copy)
    yield case("basic/renames-capsule", "capsule", _renames)
    yield case("basic/producer-error", "propagate", _propagates)
    yield case("deleter/once", "ownership", _releases, plain)
    yield case("deleter/once-legacy", "ownership", _releases, legacy)
    yield case("deleter/not-early", "ownership", _holds)
    yield case("deleter/other-thread", "ownership", _releases_on_thread)
    yield case("deleter/null", "null-deleter", _imports, Spec(null=("deleter",)))
    yield case("deleter/alive-at-exit", "ownership", _outlives_interpreter, exits=True)
    yield case("version/asks", "max-version", _asks_for_version)
    yield case("version/legacy", "data", _imports, legacy)
    yield case("version/no-keywords", "max-version", _old_producer)
    for minor in (0, 99):
        spec = Spec(version=(1, minor))
        yield case(f"version/1.{minor}", "minor-version", _imports_versioned, spec)
    yield case("keyword/stream", "stream", _keywords_sent)
    yield case("keyword/copy-true", "import-copy", _copy, True, plain)
    yield case("keyword/copy-false", "import-copy", _copy, False, plain)
    for name, spec in {
        "reversed": LAYOUTS["reversed"],
        "aligned-to-16": LAYOUTS["aligned-to-16"],
        "int64": Spec(dtype=dtypes.DTYPES["int64"]),
    }.items():
        yield case(f"keyword/copy-false-{name}", "import-copy", _copy, False, spec)
    yield case("flag/readonly", "ignore-read-only", _read_only)
    yield case("flag/is-copied", "data", _imports_versioned, Spec(flags=abi.IS_COPIED))
    padded = Spec(dtype=dtypes.DTYPES["float4_e2m1fn"], flags=abi.PADDED, payload=bytes(range(8)))
    yield case("flag/padded", "sub-byte", _imports_versioned, padded)
    yield case("device/pinned", "data", _pinned)
    for name, dtype in dtypes.DTYPES.items():
        yield case(f"dtype/{name}", "data", _imports, Spec(dtype=dtype))
    for name, spec in LAYOUTS.items():
        yield case(f"layout/{name}", "data", _imports, spec)
