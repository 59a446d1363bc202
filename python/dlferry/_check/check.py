"""`dlferry check`: runs every case on one library, and reports."""

from collections import Counter

from . import frameworks
from .display import note, progress, table
from .sandbox import Failure, Outcome, Sandbox
from .verdict import RULES, STATUSES, Json, UsageError


def _result(case: Json, outcome: Outcome) -> Json:
    if isinstance(outcome, Failure):
        verdict = {"status": case["on_failure"], "rule": case["rule"], "detail": outcome.detail}
        return {"case": case["name"], **verdict, "failure": outcome.kind}
    return {"case": case["name"], **outcome, "failure": None}


def _passed(outcome: Outcome) -> bool:
    return not isinstance(outcome, Failure) and outcome["status"] == "pass"


def run(name: str, timeout: float) -> Json:
    """The report, as `--json` prints it."""
    name = frameworks.resolve(name)
    note(f"Importing {name}")
    with Sandbox(["check", name], timeout) as sandbox:
        cases = {case["name"]: case for case in sandbox.ready["cases"]}
        outcomes = sandbox.outcomes
        for job in progress(cases):
            case = cases[job]
            if unmet := [need for need in case["needs"] if not _passed(outcomes[need])]:
                detail = f"needs {unmet[0]} to pass"
                outcomes[job] = {"status": "skipped", "rule": case["rule"], "detail": detail}
            else:
                sandbox.run(job, exits=case["exits"])
    results = [_result(case, outcomes[job]) for job, case in cases.items()]
    counts = Counter(result["status"] for result in results)
    if not counts["pass"] and not counts["violation"]:
        raise UsageError(f"nothing could be checked: {results[0]['detail']}")
    return {
        "library": name,
        "version": sandbox.ready["version"],
        "counts": {status: counts[status] for status in STATUSES},
        "results": results,
        "rules": {rule: {"source": source, "text": text} for rule, (source, text) in RULES.items()},
    }


def render(report: Json) -> str:
    """Counts for each group of cases, then each finding, the gravest last, and its rule."""
    groups: dict[str, Counter[str]] = {}
    for result in report["results"]:
        groups.setdefault("/".join(result["case"].split("/")[:2]), Counter())[result["status"]] += 1
    summary = [["cases", *STATUSES]] + [
        [group, *(str(counts[status] or ".") for status in STATUSES)]
        for group, counts in sorted(groups.items())
    ]

    findings = [["status", "case", "rule", "detail"]]
    cited = set()
    for status in ("unsupported", "warning", "violation"):
        for result in report["results"]:
            if result["status"] == status:
                detail = ": ".join(filter(None, (result["failure"], result["detail"])))
                label = status.upper() if status == "violation" else status
                findings.append([label, result["case"], result["rule"], detail])
                if status != "unsupported":
                    cited.add(result["rule"])
    rules = [[rule, "{text} ({source})".format(**report["rules"][rule])] for rule in sorted(cited)]

    title = " ".join(filter(None, (report["library"], report["version"])))
    totals = ", ".join(f"{count} {status}" for status, count in report["counts"].items())
    parts = [table(summary), table(findings) if findings[1:] else "", table(rules)]
    return "\n\n".join(filter(None, [*parts, f"{title}: {totals}"]))
