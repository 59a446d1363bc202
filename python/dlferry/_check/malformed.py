"""Cases for `from_dlpack` on input that it cannot use.

The standard puts the duty to be well formed on the producer, and asks a consumer to check very
little. So only a few of these cases can be violations; the rest are warnings, even for a crash.
"""

from typing import Any

from . import abi
from .consumer import BASIC, Refused, offer, require_released, require_same, versioned
from .descriptor import try_export
from .forge import Forged, Spec
from .library import Library
from .verdict import Case, Status, Verdict, adder, advise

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


def _accepted(lib: Library, source: Forged, advised: type[BaseException] = BaseException) -> Any:
    """Imports `source`. A refusal passes the case, if it is no panic and of the `advised` type."""
    try:
        return offer(lib, source)
    except Refused as refused:
        advise(issubclass(refused.kind, advised), f"not a {advised.__name__}: {refused}")
        advise(issubclass(refused.kind, Exception), f"panicked: {refused}", "robustness")
        raise Verdict("pass", f"refused: {refused}") from None


def _refuses(lib: Library, spec: Spec, status: Status = "warning") -> None:
    """Expects a refusal. An array that is accepted is not read, since that is known to crash."""
    source = Forged(spec)
    _accepted(lib, source)
    require_released(source)
    raise Verdict(status, "accepted")


def _major_version(lib: Library, version: tuple[int, int]) -> None:
    _refuses(lib, versioned(lib, Spec(version=version)), "violation")


class _Returning(Forged):
    """A producer whose `__dlpack__` returns what it was given."""

    def __init__(self, result: object) -> None:
        super().__init__()
        self._result = result

    def __dlpack__(self, **keywords: object) -> object:
        return self._result


def _not_a_capsule(lib: Library) -> None:
    _accepted(lib, _Returning(None))
    raise Verdict("warning", "accepted")


def _consumed(lib: Library) -> None:
    first = Forged()
    array = offer(lib, first)
    _accepted(lib, _Returning(first.capsules[-1]))
    del array
    raise Verdict("violation", "consumed the same capsule twice")


def _unknown(lib: Library, spec: Spec, field: str, status: Status = "violation") -> str:
    """A library may hold a tensor that it cannot read, if it does not take it for another."""
    source = Forged(spec)
    is_about_device = field == "device" and spec.claimed_device is None
    array = _accepted(lib, source, BufferError if is_about_device else BaseException)
    export = try_export(array)
    advise(export, "accepted, and cannot be exported again", "robustness")
    sent = getattr(spec, field)
    got = getattr(export, field)
    if got != sent:
        raise Verdict(status, f"took {field} {sent} for {got}")
    del array, export
    require_released(source)
    return "passed on unchanged"


def _claims_cuda(lib: Library) -> str:
    source = Forged(Spec(claimed_device=abi.CUDA))
    array = _accepted(lib, source)
    try:
        require_same(lib, array, source)
    except Verdict as verdict:
        raise Verdict("warning", str(verdict)) from None
    return "went by the capsule"


def add_cases(cases: list[Case]) -> None:
    case = adder(cases, "consumer", BASIC)
    for major, minor in ((2, 0), (0, 9)):
        case(f"version/{major}.{minor}", "major-version", _major_version, (major, minor))
    case("device/unknown", "device", _unknown, Spec(device=(99, 0)), "device")
    case("dtype/unknown", "minor-version", _unknown, Spec(dtype=(99, 32, 1)), "dtype")
    for name, code in (("fp4", 17), ("fp6", 15)):
        spec = Spec(dtype=(code, 8, 1))
        case(f"malformed/{name}-with-8-bits", "float-bits", _refuses, spec, "violation")
    case("malformed/consumed-capsule", "capsule", _consumed)

    def optional(name: str, *arguments: Any) -> None:
        case(f"malformed/{name}", "robustness", *arguments, on_failure="warning")

    optional("not-a-capsule", _not_a_capsule)
    on_cuda = Spec(device=abi.CUDA, claimed_device=abi.CPU)
    optional("claims-cpu", _unknown, on_cuda, "device", "warning")
    optional("claims-cuda", _claims_cuda)
    for name, spec in _MALFORMED.items():
        optional(name, _refuses, spec)
