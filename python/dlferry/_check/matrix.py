"""`dlferry matrix`: which libraries exchange which dtypes, by themselves and through dlferry."""

from collections.abc import Sequence
from itertools import groupby

from . import frameworks
from .display import note, progress, table
from .pairs import DTYPES, ROUTES
from .sandbox import Failure, Outcome, Sandbox
from .verdict import Json, UsageError

_SYMBOLS = {"shared": "s", "copied": "c", "refused": "-", "wrong": "W", "crash": "X", "hang": "H"}
_LEGEND = (
    "s shared, c copied, - refused, W silently wrong, X crash, H hang, "
    ". the source has no such dtype"
)
_TITLES = {"direct": "By the target's from_dlpack", "dlferry": "Through dlferry"}


def run(names: Sequence[str], timeout: float) -> Json:
    """The report, as `--json` prints it."""
    chosen = list(dict.fromkeys(map(frameworks.resolve, names))) or frameworks.installed()
    if len(chosen) < 2:
        raise UsageError(f"a matrix needs two libraries or more, got only {chosen[0]}")
    note(f"Importing {', '.join(chosen)}")
    outcomes: dict[str, Outcome] = {}
    fragile: set[str] = set()  # targets at which something crashed or hung
    with Sandbox(["matrix", *chosen], timeout) as sandbox:
        for reason in sandbox.ready["broken"].values():
            if names:
                raise UsageError(reason)
            note(f"Left out: {reason}")
        jobs = sandbox.ready["jobs"]
        for job in progress(jobs):
            if jobs[job]["target"] not in fragile:
                outcomes[job] = sandbox.attempt(job)
                if isinstance(outcomes[job], Failure):
                    fragile.add(jobs[job]["target"])
    outcomes |= _run_in_pairs({k: v for k, v in jobs.items() if v["target"] in fragile}, timeout)

    results = []
    for job, fields in jobs.items():
        outcome = outcomes[job]
        if isinstance(outcome, Failure):
            results.append(fields | {"outcome": outcome.kind, "detail": outcome.detail})
        elif outcome["outcome"]:
            results.append(fields | outcome)
    return {"versions": sandbox.ready["versions"], "results": results}


def _run_in_pairs(jobs: Json, timeout: float) -> dict[str, Outcome]:
    """Runs each pair in a worker that imports only those two, and so is quick to restart."""
    outcomes: dict[str, Outcome] = {}
    by_pair = groupby(progress(jobs), lambda job: (jobs[job]["source"], jobs[job]["target"]))
    for pair, group in by_pair:
        with Sandbox(["matrix", *pair], timeout) as sandbox:
            for job in group:
                sandbox.run(job)
        outcomes |= sandbox.outcomes
    return outcomes


def _abbreviate(dtype: str) -> str:
    """`float8_e4m3fn` as `e4m3fn`, `uint16` as `u16`, `bfloat16` as `bf16`."""
    short = dtype.removeprefix("float8_").replace("uint", "u")
    return short.replace("int", "i").replace("float", "f").replace("complex", "c")


def render(report: Json) -> str:
    """For each route, a row for each pair and a column for each dtype that some source has."""
    results = report["results"]
    present = {result["dtype"] for result in results}
    columns = [dtype for dtype in DTYPES if dtype in present]
    headings = [_abbreviate(dtype) for dtype in columns]
    height = max(map(len, headings), default=0)
    # Headings run downwards, so that 25 columns fit a terminal.
    header = [["", "", " ".join(name.rjust(height)[i] for name in headings)] for i in range(height)]
    parts = []
    for route in ROUTES:
        pairs: dict[tuple[str, str], dict[str, str]] = {}
        for result in results:
            if result["route"] == route:
                cells = pairs.setdefault((result["source"], result["target"]), {})
                cells[result["dtype"]] = _SYMBOLS[result["outcome"]]
        rows = [
            [source, f"to {target}", " ".join(cells.get(dtype, ".") for dtype in columns)]
            for (source, target), cells in pairs.items()
        ]
        if rows:
            parts.append(f"{_TITLES[route]}\n{table(header + rows)}")
    versions = (" ".join(filter(None, library)) for library in report["versions"].items())
    return "\n\n".join([*parts, f"{_LEGEND}\n{', '.join(versions)}"])
