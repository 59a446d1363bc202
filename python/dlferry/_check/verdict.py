"""Cases, their verdicts, and the rules of the standard on which the verdicts rest."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, get_args

# A message between processes, or a report.
Json = dict[str, Any]
# Something that a worker runs, and that gives a result.
Job = Callable[[], Json]
Status = Literal["pass", "violation", "warning", "unsupported", "skipped"]
STATUSES = get_args(Status)

_HEADER = "dlpack.h"
_SPEC = "DLPack Python specification"
_EXPORT = "array API, __dlpack__"
_IMPORT = "array API, from_dlpack"

# Each rule's source, and what it says there in our words.
RULES: dict[str, tuple[str, str]] = {
    "data": (_IMPORT, "The result holds the data of the input."),
    "descriptor": (_HEADER, "A DLTensor states its data's address, type, shape and strides."),
    "empty": (_HEADER, "The data pointer of an empty tensor should be null."),
    "capsule": (_SPEC, "The capsule is named dltensor[_versioned]; its consumer renames it."),
    "ownership": (_SPEC, "Memory lives until the deleter runs, which it does exactly once."),
    "in-place": (_SPEC, "Both arrays stay usable; changing one in place is at the user's risk."),
    "null-deleter": (_HEADER, "The deleter can be null."),
    "deleter": (_SPEC, "The deleter must be callable from outside Python."),
    "pending-error": (_SPEC, "A capsule may be destroyed while an exception is in flight."),
    "max-version": (_EXPORT, "Both sides are advised to agree on a version by max_version."),
    "major-version": (_HEADER, "On another major version, a consumer must only call the deleter."),
    "minor-version": (_HEADER, "Minor versions keep the ABI, and only add enumeration values."),
    "stream": (_EXPORT, "stream=None is valid everywhere, and on the CPU it alone is."),
    "dl-device": (_EXPORT, "dl_device must allow the CPU; one not handled must be a BufferError."),
    "device": (_IMPORT, "The result must be on the input's device; else BufferError is advised."),
    "copy": (_EXPORT, "copy=True must copy, and copy=False must not."),
    "import-copy": (_IMPORT, "copy=True must copy, and copy=False must share or raise."),
    "zero-copy": (_SPEC, "Memory must be shared if that is possible."),
    "is-copied": (_EXPORT, "A copy must carry IS_COPIED, which makes the consumer its sole owner."),
    "read-only": (_HEADER, "READ_ONLY marks a tensor that is read-only."),
    "ignore-read-only": (_EXPORT, "A consumer without read-only arrays should ignore READ_ONLY."),
    "buffer-error": (_EXPORT, "Data that cannot be exported should raise BufferError."),
    "propagate": (_IMPORT, "An exception from the producer must reach the caller."),
    "sub-byte": (_HEADER, "Sub-byte types are packed, low bits first, unless flagged as padded."),
    "float-bits": (_HEADER, "A consumer must refuse fp4 and fp6 with another number of bits."),
    "exchange-api": (_HEADER, "The C exchange table exports, imports and allocates tensors."),
    "robustness": ("not in the standard", "A malformed tensor is best refused with an error."),
}


class UsageError(Exception):
    """The command cannot run as it was called."""


class Verdict(Exception):
    """Ends a case with a status. `rule` is given where it is not the case's own."""

    def __init__(self, status: Status, detail: str, rule: str | None = None) -> None:
        super().__init__(detail)
        self.status = status
        self.rule = rule


@dataclass
class Case:
    """One test, which calls `run(library, *arguments)`.

    That function passes by returning, perhaps with a remark, or it raises a Verdict.
    """

    name: str
    rule: str
    run: Callable[..., str | None]
    arguments: tuple[object, ...]
    needs: tuple[str, ...]  # the cases that have to pass for this case to mean anything
    on_failure: Status = "violation"  # what a crash or a hang amounts to
    exits: bool = False  # whether the case goes on until the interpreter has shut down


def adder(cases: list[Case], prefix: str, need: str) -> Callable[..., None]:
    """Returns a function that appends the case `prefix/name`, which by default needs `need`."""

    def add(name: str, rule: str, run: Any, *arguments: object, **options: Any) -> None:
        options.setdefault("needs", (need,))
        cases.append(Case(f"{prefix}/{name}", rule, run, arguments, **options))

    return add


def require(condition: object, detail: str, rule: str | None = None) -> None:
    """Checks something that the standard demands."""
    if not condition:
        raise Verdict("violation", detail, rule)


def advise(condition: object, detail: str, rule: str | None = None) -> None:
    """Checks something that the standard recommends, or leaves open at the user's cost."""
    if not condition:
        raise Verdict("warning", detail, rule)


def shorten(text: str) -> str:
    line = text.strip().partition("\n")[0]
    return line if len(line) <= 200 else line[:197] + "..."


def describe(error: BaseException) -> str:
    return shorten(f"{type(error).__name__}: {error}")
