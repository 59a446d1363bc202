"""Cases for `__dlpack__` and `__dlpack_device__`."""

from collections.abc import Callable
from typing import Any

from . import abi
from .descriptor import Descriptor, Export, newest_capsule, read_managed
from .dtypes import DTYPES, SHAPE, Shape, contents, name_of
from .forge import Forged, Spec
from .layouts import LAYOUTS
from .library import Library, Unavailable
from .verdict import Case, Status, UsageError, Verdict, adder, advise, describe, require

BASIC = "producer/basic/export"
# A Verilog simulator's buffer: a valid device that no array library drives.
_EXOTIC_DEVICE = (9, 0)
_PLAIN_DATA = contents()


def refusal(error: Exception, otherwise: Status = "warning") -> Verdict:
    """The verdict on a failed export: BufferError is the way to decline."""
    if isinstance(error, BufferError):
        return Verdict("unsupported", describe(error))
    if otherwise == "violation":
        return Verdict(otherwise, describe(error))
    return Verdict(otherwise, f"not a BufferError: {describe(error)}", "buffer-error")


def export(
    array: Any, otherwise: Status = "warning", legacy: bool = False, **keywords: Any
) -> Export:
    """Exports the newest kind of capsule that the library has, or the kind that is asked for."""
    try:
        if legacy or "max_version" in keywords:
            capsule = array.__dlpack__(**keywords)
        else:
            capsule = newest_capsule(array, **keywords)
    except Exception as error:
        # The standard tells consumers to expect this of a producer from before these keywords.
        if isinstance(error, TypeError) and keywords.keys() - {"stream"}:
            raise Verdict("unsupported", describe(error)) from None
        raise refusal(error, otherwise) from None
    return Export(capsule)


def require_contents(fields: Descriptor, data: bytes = _PLAIN_DATA, shape: object = SHAPE) -> None:
    """Compares the values, and the shape if one is given. The default is a plain array's."""
    if isinstance(shape, tuple):
        require(shape == fields.shape, f"shape {tuple(shape)} became {fields.shape}", "descriptor")
    require(not fields.on_host or fields.tobytes() == data, "the values are wrong", "descriptor")


def check_sample(lib: Library, name: str, route: Callable[[Any], Descriptor] = export) -> None:
    """Exports one of the adapter's samples by `route`."""
    array = lib.sample(name)
    fields = route(array)
    detail = "exported, although DLPack cannot describe it"
    advise(name not in lib.inexpressible, detail, "buffer-error")
    require_contents(fields, lib.read(array), getattr(array, "shape", None))


def check_read_only(lib: Library, route: Callable[[Any], Descriptor] = export) -> None:
    """Exports the adapter's read-only sample by `route`."""
    fields = route(lib.sample("readonly"))
    if fields.version is None:
        raise Verdict("unsupported", "gives only legacy capsules, which have no flags")
    require(fields.flags & (abi.READ_ONLY | abi.IS_COPIED), "a read-only array lacks READ_ONLY")


def _basic(lib: Library) -> None:
    try:
        array = lib.array()
    except Unavailable as error:
        if lib.make is None:
            raise
        raise UsageError(f"the adapter's make fails for float32: {error}") from None
    if not hasattr(array, "__dlpack__"):
        raise Verdict("unsupported", f"{type(array).__name__} has no __dlpack__")
    require_contents(export(array, "violation"))


def _device(lib: Library) -> None:
    array = lib.array()
    claimed = array.__dlpack_device__()
    actual = export(array).device
    require(isinstance(claimed, tuple), f"__dlpack_device__ returned {claimed!r}, not a tuple")
    numbers = tuple(getattr(part, "value", part) for part in claimed)
    require(numbers == actual, f"__dlpack_device__ says {claimed}, the capsule {actual}")


def _version(lib: Library, asked: tuple[int, int] | None) -> str:
    array = lib.array()
    exported = export(array, max_version=asked) if asked else export(array, legacy=True)
    require_contents(exported)
    version = exported.version
    if asked is None or asked[0] == 0:
        advise(version is None, f"a consumer of legacy capsules got version {version}")
    elif version is None:
        raise Verdict("unsupported", "gives only legacy capsules")
    return f"version {version[0]}.{version[1]}" if version else "legacy"


def _keywords(lib: Library, keywords: dict[str, Any]) -> None:
    array = lib.array()
    exported = export(array, "violation", **keywords)
    require_contents(exported)
    require(keywords.get("dl_device") in (None, exported.device), f"got device {exported.device}")


def _stream_on_cpu(lib: Library) -> None:
    array = lib.array()
    if export(array).device != abi.CPU:
        raise Verdict("skipped", "the array is not on the CPU")
    try:
        array.__dlpack__(stream=1)
    except Exception:
        return
    raise Verdict("warning", "accepted stream=1 for an array on the CPU")


def _other_device(lib: Library) -> None:
    array = lib.array()
    export(array, dl_device=None)
    try:
        device = Export(newest_capsule(array, dl_device=_EXOTIC_DEVICE)).device
    except BufferError:
        return
    except Exception as error:
        raise Verdict("violation", f"not a BufferError: {describe(error)}") from None
    require(device == _EXOTIC_DEVICE, f"asked for device {_EXOTIC_DEVICE}, got {device}")


def _copy(lib: Library, copy: bool | None) -> None:
    array = lib.array()
    first = export(array, "violation", copy=copy)
    shared = first.address == export(array, "violation", copy=copy).address
    require_contents(first)
    flagged = first.flags & abi.IS_COPIED
    require(not (copy and shared), "copy=True shared the array's memory")
    require(shared or copy is not False, "copy=False copied")
    require(not (shared and flagged), "shared memory carries IS_COPIED", "is-copied")
    # A legacy capsule has no flags.
    require(shared or flagged or first.version is None, "the copy lacks IS_COPIED", "is-copied")


def _read_only_legacy(lib: Library) -> str:
    array = lib.sample("readonly")
    try:
        first = export(array, legacy=True)
        second = export(array, legacy=True)
    except Verdict as verdict:
        if verdict.status == "unsupported":
            return f"refused: {verdict}"
        raise
    if first.version is not None:
        raise Verdict("unsupported", "gives no legacy capsules")
    advise(first.address != second.address, "read-only memory goes unmarked into a legacy capsule")
    return "copied"


def _dtype(lib: Library, name: str, shape: Shape = SHAPE) -> None:
    array = lib.array(name, shape)
    exported = export(array)
    require(exported.dtype == DTYPES[name], f"{name} was exported as {name_of(exported.dtype)}")
    require_contents(exported, contents(name, shape), shape)


def _empty_is_null(lib: Library) -> None:
    exported = export(lib.array(shape=(2, 0, 3)))
    advise(not exported.managed.tensor.data, "an empty tensor has a data pointer")


def _layout(lib: Library, spec: Spec) -> None:
    source = Forged(spec)
    require_contents(export(lib.consume(source)), source.tobytes(), spec.shape)


def _mutation(lib: Library, mutate: Callable[[Any], object]) -> None:
    array = lib.array()
    exported = export(array)
    before = read_managed(exported.managed)
    try:
        mutate(array)
    except Exception as error:
        raise Verdict("pass", f"refused: {describe(error)}") from None
    after = read_managed(exported.managed)
    advise(export(array).address == before.address, "exported memory was replaced")
    advise(after == before, f"an exported shape changed from {before.shape} to {after.shape}")


def add_cases(cases: list[Case], lib: Library) -> None:
    case = adder(cases, "producer", BASIC)
    case("basic/export", "descriptor", _basic, needs=())
    case("basic/device", "descriptor", _device)
    case("version/none", "max-version", _version, None)
    for asked in ((0, 8), (1, 0), abi.VERSION, (2, 0)):
        case(f"version/{asked[0]}.{asked[1]}", "max-version", _version, asked)
    defaults = dict.fromkeys(("stream", "max_version", "dl_device", "copy"))
    case("keyword/all-none", "max-version", _keywords, defaults)
    case("keyword/stream-none", "stream", _keywords, {"stream": None})
    case("keyword/stream-on-cpu", "stream", _stream_on_cpu)
    case("keyword/device-cpu", "dl-device", _keywords, {"dl_device": abi.CPU})
    case("keyword/device-other", "dl-device", _other_device)
    for copy in (None, False, True):
        case(f"keyword/copy-{str(copy).lower()}", "copy", _copy, copy)
    case("readonly/flag", "read-only", check_read_only)
    case("readonly/legacy", "read-only", _read_only_legacy)
    for name in DTYPES:
        case(f"dtype/{name}", "descriptor", _dtype, name)
    case("shape/scalar", "descriptor", _dtype, "float32", ())
    case("shape/empty", "descriptor", _dtype, "float32", (2, 0, 3))
    case("shape/empty-null-data", "empty", _empty_is_null)
    for name, spec in LAYOUTS.items():
        needs = (BASIC, f"consumer/layout/{name}")
        case(f"layout/{name}", "descriptor", _layout, spec, needs=needs)
    for name in lib.sample_names():
        case(f"sample/{name}", "descriptor", check_sample, name)
    for name, mutate in lib.mutations.items():
        case(f"in-place/{name}", "in-place", _mutation, mutate)
