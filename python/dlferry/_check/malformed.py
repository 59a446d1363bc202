"""Cases for `from_dlpack` on input that it cannot use.

The standard puts the duty to be well formed on the producer, and asks a consumer to check very
little. So only a few of these cases can be violations; the rest are warnings, even for a crash.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

from . import abi
from .consumer import BASIC, Refused, offer, offer_versioned, require_released, require_same
from .descriptor import try_export
from .forge import Forged, Spec
from .library import Library, bind
from .verdict import Case, Status, Verdict, advise

# No size here is both huge and small enough to be allocated, apart from the rank, for which the
# sandbox limits memory.
_MALFORMED = {
    "negative-ndim": Spec(ndim=-1),
    "huge-ndim": Spec(ndim=2**31 - 1),
    "null-shape": Spec(null=("shape",)),
    "negative-dimension": Spec(shape=(2, -4)),
    "count-overflows": Spec(shape=(2**62, 2**62), strides=(2**62, 1)),
    "size-overflows": Spec(shape=(2**62,)),
    "huge-stride": Spec(shape=(5,), strides=(2**62,)),
    "lowest-stride": Spec(shape=(5,), strides=(-(2**63),)),
    "offset-wraps": Spec(start=64, byte_offset=2**64 - 64),
    "null-data": Spec(null=("data",)),
    "zero-bits": Spec(dtype=(2, 0, 1)),
    "zero-lanes": Spec(dtype=(2, 32, 0)),
    "wide-bool": Spec(dtype=(6, 32, 1)),
    "capsule-name": Spec(name=b"something_else"),
}


def _refusal(refused: Refused) -> str:
    advise(issubclass(refused.kind, Exception), f"panicked: {refused}", "robustness")
    return f"refused: {refused}"


def _refuses(lib: Library, source: Forged, status: Status = "warning", wrap: Any = None) -> str:
    """What is accepted is not read: that it would crash is known."""
    try:
        offer(lib, source, wrap)
    except Refused as refused:
        return _refusal(refused)
    require_released(source)
    raise Verdict(status, "accepted")


def _malformed(lib: Library, spec: Spec, status: Status = "warning") -> str:
    return _refuses(lib, Forged(spec), status)


def _major_version(lib: Library, version: tuple[int, int]) -> str:
    source, wrap = offer_versioned(lib, Spec(version=version))
    return _refuses(lib, source, "violation", wrap)


class _Returning:
    """A producer whose `__dlpack__` returns what it was given."""

    def __init__(self, result: object) -> None:
        self._result = result

    def __dlpack__(self, **keywords: object) -> object:
        return self._result

    def __dlpack_device__(self) -> tuple[int, int]:
        return abi.CPU


def _not_a_capsule(lib: Library) -> str:
    return _refuses(lib, Forged(Spec()), wrap=lambda _: _Returning(None))


def _consumed(lib: Library) -> str:
    first = Forged(Spec())
    array = offer(lib, first)
    try:
        offer(lib, Forged(Spec()), lambda _: _Returning(first.last_capsule))
    except Refused as refused:
        return _refusal(refused)
    del array
    raise Verdict("violation", "consumed the same capsule twice")


def _unknown(lib: Library, spec: Spec, field: str, status: Status) -> str:
    """A library may hold a tensor that it cannot read, if it does not take it for another."""
    source = Forged(spec)
    try:
        array = offer(lib, source)
    except Refused as refused:
        if field == "device" and spec.claimed_device is None:
            advise(issubclass(refused.kind, BufferError), f"not a BufferError: {refused}")
        return _refusal(refused)
    export = try_export(array)
    if export is None:
        raise Verdict("warning", "accepted, and cannot be exported again", "robustness")
    sent, got = getattr(spec, field), getattr(export.fields, field)
    if got != sent:
        raise Verdict(status, f"took {field} {sent} for {got}")
    del array, export
    require_released(source)
    return "passed on unchanged"


def _claims_cuda(lib: Library) -> str:
    source = Forged(Spec(claimed_device=abi.CUDA))
    try:
        array = offer(lib, source)
    except Refused as refused:
        return _refusal(refused)
    try:
        require_same(lib, array, source)
    except Verdict as verdict:
        raise Verdict("warning", verdict.detail) from None
    return "went by the capsule"


def cases(lib: Library) -> Iterator[Case]:
    case = partial(bind, lib, "consumer", needs=(BASIC,))
    for version in ((2, 0), (0, 9)):
        yield case(f"version/{version[0]}.{version[1]}", "major-version", _major_version, version)
    yield case("device/unknown", "device", _unknown, Spec(device=(99, 0)), "device", "violation")
    unknown = Spec(dtype=(99, 32, 1))
    yield case("dtype/unknown", "minor-version", _unknown, unknown, "dtype", "violation")
    for name, code in (("fp4", 17), ("fp6", 15)):
        spec = Spec(dtype=(code, 8, 1))
        yield case(f"malformed/{name}-with-8-bits", "float-bits", _malformed, spec, "violation")
    yield case("malformed/consumed-capsule", "capsule", _consumed)

    def optional(name: str, *arguments: Any) -> Case:
        return case(f"malformed/{name}", "robustness", *arguments, on_failure="warning")

    yield optional("not-a-capsule", _not_a_capsule)
    on_cuda = Spec(device=abi.CUDA, claimed_device=abi.CPU)
    yield optional("claims-cpu", _unknown, on_cuda, "device", "warning")
    yield optional("claims-cuda", _claims_cuda)
    for name, spec in _MALFORMED.items():
        yield optional(name, _malformed, spec)
