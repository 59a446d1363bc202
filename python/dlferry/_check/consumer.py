"""Cases for `from_dlpack` on valid input."""

import gc
import threading
from contextlib import suppress
from dataclasses import replace
from typing import Any

from . import abi
from .descriptor import try_export
from .dtypes import DTYPES, name_of
from .forge import PLAIN, Forged, Spec
from .layouts import LAYOUTS
from .library import Library, Unavailable
from .verdict import Case, UsageError, Verdict, adder, advise, describe, require

BASIC = "consumer/basic/import"
RELEASE = "consumer/deleter/once"

_alive_at_exit: list[object] = []


class Refused(Verdict):
    """The consumer raised, and released what it was given."""

    def __init__(self, error: BaseException) -> None:
        super().__init__("unsupported", describe(error))
        # The error itself is not kept, since its traceback may hold the capsule.
        self.kind = type(error)


def require_released(source: Forged) -> None:
    released = source.settle()
    exported = len(source.exports)
    if "deleter" not in source.spec.null:
        require(released >= exported, "the deleter was never called", "ownership")
        require(released == exported, f"the tensor was released {released} times", "ownership")


def offer(lib: Library, source: Forged, **keywords: Any) -> Any:
    """Imports `source`. A refusal has to release the tensor too."""
    try:
        return lib.consume(source.offered(), **keywords)
    except (Verdict, KeyboardInterrupt):
        raise
    except BaseException as error:  # A Rust panic is not an Exception.
        refused = Refused(error)
    require_released(source)
    raise refused


def versioned(lib: Library, spec: Spec) -> Spec:
    """`spec` with only versioned capsules, offered in a way in which the library takes them."""
    for is_bare in (False, True):
        with suppress(Refused):
            offer(lib, Forged(Spec(negotiates=False, is_bare=is_bare)))
            return replace(spec, negotiates=False, is_bare=is_bare)
    raise Verdict("unsupported", "takes only legacy capsules", "max-version")


def _require_values(lib: Library, array: Any, source: Forged) -> None:
    require(lib.read(array) == source.tobytes(), "the values are wrong")


def require_same(lib: Library, array: Any, source: Forged) -> None:
    """Compares values, and the dtype and shape too if the array can be exported again."""
    values = lib.read(array)
    sent = source.spec
    if got := try_export(array):
        change = f"{name_of(sent.dtype)} became {name_of(got.dtype)}"
        # Lanes may fairly turn into an axis, so for vector types the values decide.
        compared = 3 if sent.dtype[2] == 1 else 2
        require(got.dtype[:compared] == sent.dtype[:compared], change)
        require(got.shape == sent.shape or compared == 2, f"shape {sent.shape} became {got.shape}")
    require(values == source.tobytes(), "the values are wrong")


def _shares(lib: Library, array: Any, source: Forged) -> bool:
    before = lib.read(array)
    source.overwrite()
    return lib.read(array) != before


def _basic(lib: Library) -> None:
    if not lib.takes_host_memory:
        raise Verdict("skipped", "the library takes no tensors in host memory")
    source = Forged()
    try:
        _require_values(lib, lib.consume(source), source)
    except BufferError as error:
        raise Verdict("unsupported", describe(error)) from None
    except Unavailable as error:
        raise UsageError(f"the adapter needs a tobytes that works for float32: {error}") from None


def _imports(lib: Library, spec: Spec, producer: type[Forged] = Forged) -> None:
    source = producer(spec)
    require_same(lib, offer(lib, source), source)
    require_released(source)


def _imports_versioned(lib: Library, spec: Spec) -> None:
    _imports(lib, versioned(lib, spec))


def _imported(lib: Library, spec: Spec = PLAIN) -> Forged:
    """A source that the library has imported. The array has been dropped."""
    source = Forged(spec)
    offer(lib, source)
    return source


def _zero_copy(lib: Library) -> None:
    source = Forged()
    if not _shares(lib, offer(lib, source), source):
        raise Verdict("unsupported", "copies a contiguous, aligned tensor")


def _renames(lib: Library) -> None:
    source = Forged()
    array = offer(lib, source)
    name = abi.capsule_name(source.capsules[-1]) or b""
    detail = f"the consumed capsule is named {name.decode(errors='replace')!r}"
    require(name in abi.USED_NAMES.values(), detail)
    del array


def _asks_for_version(lib: Library) -> None:
    asked = _imported(lib).requests[0].get("max_version")
    if asked is None:
        raise Verdict("unsupported", "never asks for a versioned capsule")
    require(isinstance(asked, tuple) and len(asked) == 2, f"sent max_version={asked!r}")


def _keywords_sent(lib: Library) -> None:
    for request in _imported(lib).requests:
        stream = request.get("stream")
        require(stream is None, f"sent stream={stream!r} for a tensor on the CPU")


class _OldProducer(Forged):
    """A producer from before `max_version`, `dl_device` and `copy`."""

    def __dlpack__(self, *, stream: object = None) -> Any:  # type: ignore[override]
        return super().__dlpack__(stream=stream)


def _old_producer(lib: Library) -> None:
    try:
        _imports(lib, Spec(version=None), _OldProducer)
    except Refused as refused:
        raise Verdict("warning", f"does not retry without keywords: {refused}") from None


class _FailingProducer(Forged):
    def __dlpack__(self, **keywords: object) -> Any:
        raise BufferError("this tensor cannot be exported")


def _propagates(lib: Library) -> None:
    try:
        offer(lib, _FailingProducer())
    except Refused as refused:
        require(issubclass(refused.kind, BufferError), f"a BufferError became {refused}")
    else:
        raise Verdict("violation", "returned although the producer raised BufferError")


def _copy(lib: Library, copy: bool, spec: Spec = PLAIN) -> None:
    source = Forged(spec)
    try:
        array = offer(lib, source, copy=copy)
    except Refused as refused:
        if not copy and issubclass(refused.kind, BufferError | ValueError):
            raise Verdict("pass", f"refused: {refused}") from None
        raise
    if copy:
        require_same(lib, array, source)
    require(_shares(lib, array, source) != copy, f"copy={copy} {'shared' if copy else 'copied'}")
    del array
    require_released(source)


def _read_only(lib: Library) -> None:
    source = Forged(versioned(lib, Spec(flags=abi.READ_ONLY)))
    try:
        array = offer(lib, source)
    except Refused as refused:
        raise Verdict("warning", f"refused: {refused}") from None
    require_same(lib, array, source)
    before = source.tobytes()
    with suppress(Exception):
        array[0, 0] = 1
    advise(source.tobytes() == before, "assignment wrote to read-only memory")
    export = try_export(array)
    if export and export.address == source.address:
        advise(export.flags & abi.READ_ONLY, "passes the memory on without READ_ONLY")


def _pinned(lib: Library) -> None:
    source = Forged(Spec(device=(3, 0)))
    _require_values(lib, offer(lib, source), source)
    require_released(source)


def _holds(lib: Library) -> None:
    source = Forged()
    array = offer(lib, source)
    gc.collect()
    if source.released():
        require(not _shares(lib, array, source), "released the tensor, but still reads its memory")
        raise Verdict("pass", "the import is a copy")


def _releases(lib: Library, spec: Spec = PLAIN) -> None:
    require_released(_imported(lib, spec))


def _releases_on_thread(lib: Library) -> None:
    source = Forged()
    holder = [offer(lib, source)]
    thread = threading.Thread(target=holder.clear)
    thread.start()
    thread.join()
    require_released(source)


def _outlives_interpreter(lib: Library) -> None:
    _alive_at_exit.append(offer(lib, Forged()))


def add_cases(cases: list[Case]) -> None:
    case = adder(cases, "consumer", BASIC)
    legacy = Spec(version=None)
    case("basic/import", "data", _basic, needs=())
    case("basic/zero-copy", "zero-copy", _zero_copy)
    case("basic/renames-capsule", "capsule", _renames)
    case("basic/producer-error", "propagate", _propagates)
    case("deleter/once", "ownership", _releases)
    case("deleter/once-legacy", "ownership", _releases, legacy)
    case("deleter/not-early", "ownership", _holds)
    case("deleter/other-thread", "ownership", _releases_on_thread)
    case("deleter/null", "null-deleter", _imports, Spec(null=("deleter",)))
    case("deleter/alive-at-exit", "ownership", _outlives_interpreter, exits=True)
    case("version/asks", "max-version", _asks_for_version)
    case("version/legacy", "data", _imports, legacy)
    case("version/no-keywords", "max-version", _old_producer)
    for minor in (0, 99):
        case(f"version/1.{minor}", "minor-version", _imports_versioned, Spec(version=(1, minor)))
    case("keyword/stream", "stream", _keywords_sent)
    case("keyword/copy-true", "import-copy", _copy, True)
    case("keyword/copy-false", "import-copy", _copy, False)
    for name in ("reversed", "aligned-to-16"):
        case(f"keyword/copy-false-{name}", "import-copy", _copy, False, LAYOUTS[name])
    case("keyword/copy-false-int64", "import-copy", _copy, False, Spec(dtype=DTYPES["int64"]))
    case("flag/readonly", "ignore-read-only", _read_only)
    case("flag/is-copied", "data", _imports_versioned, Spec(flags=abi.IS_COPIED))
    padded = Spec(dtype=DTYPES["float4_e2m1fn"], flags=abi.PADDED, payload=bytes(range(8)))
    case("flag/padded", "sub-byte", _imports_versioned, padded)
    case("device/pinned", "data", _pinned)
    for name, dtype in DTYPES.items():
        case(f"dtype/{name}", "data", _imports, Spec(dtype=dtype))
    for name, spec in LAYOUTS.items():
        case(f"layout/{name}", "data", _imports, spec)
