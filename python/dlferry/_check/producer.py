"""Cases for `__dlpack__` and `__dlpack_device__`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from . import abi, dtypes
from .descriptor import Descriptor, Export, newest_capsule, read_managed
from .forge import Forged, Spec
from .layouts import LAYOUTS
from .library import SHAPE, Library, Unavailable, bind
from .verdict import Case, Status, UsageError, Verdict, advise, describe, require

BASIC = "producer/basic/export"
# A Verilog simulator's buffer: a valid device that no array library drives.
_EXOTIC_DEVICE = (9, 0)


def refusal(error: Exception, otherwise: Status = "warning") -> Verdict:
    """The verdict on a failed export: BufferError is the way to decline."""
    if isinstance(error, BufferError):
        return Verdict("unsupported", describe(error))
    if otherwise == "violation":
        return Verdict(otherwise, describe(error))
    return Verdict(otherwise, f"not a BufferError: {describe(error)}", "buffer-error")


def export(array: Any, otherwise: Status = "warning", **keywords: Any) -> Export:
    """Exports the newest kind of capsule that the library has, or the kind that is asked for."""
    try:
        if "max_version" in keywords:
            capsule = array.__dlpack__(**keywords)
        else:
            capsule = newest_capsule(array, **keywords)
    except Exception as error:
        # The standard tells consumers to expect this of a producer from before these keywords.
        if isinstance(error, TypeError) and keywords.keys() - {"stream"}:
            raise Verdict("unsupported", describe(error)) from None
        raise refusal(error, otherwise) from None
    return Export(capsule)


def require_contents(
    fields: Descriptor, data: bytes, shape: tuple[int, ...] | None = SHAPE
) -> None:
    require(shape in (None, fields.shape), f"shape {shape} became {fields.shape}", "descriptor")
    require(not fields.on_host or fields.tobytes() == data, "the values are wrong", "descriptor")


def require_sample(lib: Library, name: str, array: Any, fields: Descriptor) -> None:
    advise(
        name not in lib.inexpressible,
        "exported, although DLPack cannot describe it",
        "buffer-error",
    )
    shape = getattr(array, "shape", None)
    require_contents(fields, lib.tobytes(array), tuple(shape) if isinstance(shape, tuple) else None)


def sample_names(lib: Library) -> list[str]:
    return [name for name in (*lib.adapter.samples, *lib.inexpressible) if name != "readonly"]


def _basic(lib: Library) -> None:
    try:
        array, data = lib.make()
    except Unavailable as error:
        if lib.adapter.make is None:
            raise
        raise UsageError(f"the adapter's make fails for float32: {error}") from None
    if not hasattr(array, "__dlpack__"):
        raise Verdict("unsupported", f"{type(array).__name__} has no __dlpack__")
    exported = export(array, "violation")
    require_contents(exported.fields, data)


def _device(lib: Library) -> None:
    array, _ = lib.make()
    claimed, actual = array.__dlpack_device__(), export(array).fields.device
    require(isinstance(claimed, tuple), f"__dlpack_device__ returned {claimed!r}, not a tuple")
    numbers = tuple(getattr(part, "value", part) for part in claimed)
    require(numbers == actual, f"__dlpack_device__ says {claimed}, the capsule {actual}")


def _version(lib: Library, asked: tuple[int, int] | None) -> str:
    array, data = lib.make()
    exported = export(array, max_version=asked) if asked else export_legacy(array)
    require_contents(exported.fields, data)
    version = exported.fields.version
    if asked is None or asked[0] == 0:
        advise(version is None, f"a consumer of legacy capsules got version {version}")
    elif version is None:
        raise Verdict("unsupported", "gives only legacy capsules")
    return f"version {version[0]}.{version[1]}" if version else "legacy"


def export_legacy(array: Any) -> Export:
    try:
        capsule = array.__dlpack__()
    except Exception as error:
        raise refusal(error) from None
    return Export(capsule)


def _keywords(lib: Library, keywords: dict[str, Any]) -> None:
    array, data = lib.make()
    exported = export(array, "violation", **keywords)
    require_contents(exported.fields, data)
    asked = keywords.get("dl_device")
    require(asked in (None, exported.fields.device), f"got device {exported.fields.device}")


def _stream_on_cpu(lib: Library) -> None:
    array, _ = lib.make()
    if export(array).fields.device != abi.CPU:
        raise Verdict("skipped", "the array is not on the CPU")
    try:
        array.__dlpack__(stream=1)
    except Exception:
        return
    raise Verdict("warning", "accepted stream=1 for an array on the CPU")


def _other_device(lib: Library) -> None:
    array, _ = lib.make()
    export(array, dl_device=None)
    try:
        exported = Export(newest_capsule(array, dl_device=_EXOTIC_DEVICE))
    except BufferError:
        return
    except Exception as error:
        raise Verdict("violation", f"not a BufferError: {describe(error)}") from None
    device = exported.fields.device
    require(device == _EXOTIC_DEVICE, f"asked for device {_EXOTIC_DEVICE}, got {device}")


def _copy(lib: Library, copy: bool | None) -> None:
    array, data = lib.make()
    first, second = (export(array, "violation", copy=copy) for _ in range(2))
    require_contents(first.fields, data)
    shared = first.fields.address == second.fields.address
    flagged = first.fields.flags & abi.IS_COPIED
    require(not (copy and shared), "copy=True shared the array's memory")
    require(shared or copy is not False, "copy=False copied")
    require(not (shared and flagged), "shared memory carries IS_COPIED", "is-copied")
    can_flag = first.fields.version is not None
    require(shared or flagged or not can_flag, "the copy lacks IS_COPIED", "is-copied")


def _read_only(lib: Library) -> None:
    array = lib.sample("readonly")
    exported = export(array)
    if exported.fields.version is None:
        raise Verdict("unsupported", "gives only legacy capsules, which have no flags")
    protected = exported.fields.flags & (abi.READ_ONLY | abi.IS_COPIED)
    require(protected, "a read-only array lacks READ_ONLY")


def _read_only_legacy(lib: Library) -> str:
    array = lib.sample("readonly")
    try:
        first, second = export_legacy(array), export_legacy(array)
    except Verdict as verdict:
        if verdict.status == "unsupported":
            return f"refused: {verdict}"
        raise
    if first.fields.version is not None:
        raise Verdict("unsupported", "gives no legacy capsules")
    copied = first.fields.address != second.fields.address
    advise(copied, "read-only memory goes unmarked into a legacy capsule")
    return "copied"


def _dtype(lib: Library, name: str, shape: tuple[int, ...] = SHAPE) -> None:
    array, data = lib.make(name, shape)
    exported = export(array)
    dtype = exported.fields.dtype
    require(dtype == dtypes.DTYPES[name], f"{name} was exported as {dtypes.name_of(dtype)}")
    require_contents(exported.fields, data, shape)


def _empty_is_null(lib: Library) -> None:
    exported = export(lib.make(shape=(2, 0, 3))[0])
    advise(not exported.managed.tensor.data, "an empty tensor has a data pointer")


def _layout(lib: Library, spec: Spec) -> None:
    source = Forged(spec)
    exported = export(lib.from_dlpack(source))
    require_contents(exported.fields, source.tobytes(), spec.shape)


def _sample(lib: Library, name: str) -> None:
    array = lib.sample(name)
    exported = export(array)
    require_sample(lib, name, array, exported.fields)


def _mutation(lib: Library, name: str) -> str | None:
    array, _ = lib.make()
    exported = export(array)
    try:
        lib.mutations[name](array)
    except Exception as error:
        return f"refused: {describe(error)}"
    before, after = exported.fields, read_managed(exported.managed)
    advise(export(array).fields.address == before.address, "exported memory was replaced")
    advise(after == before, f"an exported shape changed from {before.shape} to {after.shape}")
    return None


def cases(lib: Library) -> Iterator[Case]:
    case = partial(bind, lib, "producer", needs=(BASIC,))
    yield Case(BASIC, "descriptor", partial(_basic, lib))
    yield case("basic/device", "descriptor", _device)
    yield case("version/none", "max-version", _version, None)
    for asked in ((0, 8), (1, 0), abi.VERSION, (2, 0)):
        yield case(f"version/{asked[0]}.{asked[1]}", "max-version", _version, asked)
    defaults = dict.fromkeys(("stream", "max_version", "dl_device", "copy"))
    yield case("keyword/all-none", "max-version", _keywords, defaults)
    yield case("keyword/stream-none", "stream", _keywords, {"stream": None})
    yield case("keyword/stream-on-cpu", "stream", _stream_on_cpu)
    yield case("keyword/device-cpu", "dl-device", _keywords, {"dl_device": abi.CPU})
    yield case("keyword/device-other", "dl-device", _other_device)
    for copy in (None, False, True):
        yield case(f"keyword/copy-{str(copy).lower()}", "copy", _copy, copy)
    yield case("readonly/flag", "read-only", _read_only)
    yield case("readonly/legacy", "read-only", _read_only_legacy)
    for name in dtypes.DTYPES:
        yield case(f"dtype/{name}", "descriptor", _dtype, name)
    yield case("shape/scalar", "descriptor", _dtype, "float32", ())
    yield case("shape/empty", "descriptor", _dtype, "float32", (2, 0, 3))
    yield case("shape/empty-null-data", "empty", _empty_is_null)
    for name, spec in LAYOUTS.items():
        needs = (BASIC, f"consumer/layout/{name}")
        yield case(f"layout/{name}", "descriptor", _layout, spec, needs=needs)
    for name in sample_names(lib):
        yield case(f"sample/{name}", "descriptor", _sample, name)
    for name in lib.mutations:
        yield case(f"in-place/{name}", "in-place", _mutation, name)
