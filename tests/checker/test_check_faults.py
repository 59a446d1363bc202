"""Each kind of case finds a library's fault, and a crash or hang is pinned on the right case."""

import pytest
from dlferry._check.sandbox import Failure, Sandbox
from support.checker import TESTS, check, having

# For each fault of support/faulty.py, the cases that have to notice it, and how.
FAULTS = {
    "returns no capsule": {"producer/basic/export": "violation"},
    "misnames capsule": {"producer/basic/export": "violation"},
    "null strides": {"producer/basic/export": "violation"},
    "lies about device": {"producer/basic/device": "violation"},
    "major version 2": {"producer/version/1.0": "violation"},
    "always versioned": {"producer/version/none": "warning", "producer/version/0.8": "warning"},
    "ignores keywords": {
        "producer/keyword/copy-true": "violation",
        "producer/keyword/device-other": "violation",
        "producer/keyword/stream-on-cpu": "warning",
    },
    "rejects keywords": {
        "producer/keyword/copy-true": "violation",
        "producer/keyword/device-cpu": "violation",
        "producer/keyword/device-other": "violation",
    },
    "always copies": {"producer/keyword/copy-false": "violation"},
    "always flagged": {"producer/keyword/copy-none": "violation"},
    "no flags": {"producer/keyword/copy-true": "violation", "producer/readonly/flag": "violation"},
    "hides read-only": {"producer/readonly/legacy": "warning"},
    "unsigned as signed": {"producer/dtype/uint16": "violation"},
    "scalar as vector": {"producer/shape/scalar": "violation"},
    "drops strides": {
        "producer/layout/transposed": "violation",
        "producer/sample/reversed": "violation",
    },
    "leaks exports": {
        "producer/deleter/frees-consumed": "violation",
        "producer/deleter/frees-unconsumed": "violation",
        "producer/deleter/releases-unconsumed-import": "violation",
    },
    "frees early": {
        "producer/deleter/outlives-array": "violation or crash",
        "producer/deleter/releases-consumed-import": "violation",
    },
    "python deleter": {
        "producer/deleter/foreign-thread": "crash",
        "producer/deleter/pending-exception": "violation or crash",
        "producer/deleter/after-shutdown": "crash",
    },
    "table lacks function": {"producer/exchange/table": "violation"},
    "idle table": {
        f"producer/exchange/{name}": "violation"
        for name in ("export", "view", "import", "allocate", "stream", "readonly")
    },
    "imports zeros": {"consumer/basic/import": "violation", "consumer/device/pinned": "violation"},
    "imports a copy": {
        "consumer/basic/zero-copy": "unsupported",
        "consumer/keyword/copy-false": "violation",
    },
    "leaves the name": {"consumer/basic/renames-capsule": "violation"},
    "wraps errors": {"consumer/basic/producer-error": "violation"},
    "never releases": {
        "consumer/deleter/once": "violation",
        "consumer/deleter/other-thread": "violation",
    },
    "releases twice": {"consumer/deleter/once-legacy": "violation"},
    "releases early": {"consumer/deleter/not-early": "violation"},
    "calls null deleter": {"consumer/deleter/null": "crash"},
    "sends bad version": {"consumer/version/asks": "violation"},
    "ignores version": {"consumer/version/2.0": "violation"},
    "sends stream": {"consumer/keyword/stream": "violation"},
    "ignores copy": {"consumer/keyword/copy-true": "violation"},
    "ignores flags": {"consumer/flag/readonly": "warning"},
    "rejects read-only": {"consumer/flag/readonly": "warning"},
    "ignores device": {
        "consumer/device/unknown": "violation",
        "consumer/malformed/claims-cpu": "warning",
    },
    "narrows": {"consumer/dtype/float64": "violation"},
    "ignores lanes": {"consumer/dtype/float32_x4": "violation"},
    "unknown as unsigned": {
        "consumer/dtype/unknown": "violation",
        "consumer/flag/padded": "violation",
        "consumer/malformed/fp4-with-8-bits": "violation",
    },
    "ignores strides": {"consumer/layout/transposed": "violation"},
    "ignores offset": {"consumer/layout/byte-offset": "violation"},
    "takes any name": {"consumer/malformed/consumed-capsule": "violation"},
    "trusts rank": {"consumer/malformed/huge-ndim": "crash"},
}


@pytest.fixture(scope="module")
def faultless():
    return check("support.faulty:adapter")


def run_cases(monkeypatch, adapter, cases, timeout=10, **environment):
    """Runs only `cases`, since a whole check for each fault would take minutes."""
    monkeypatch.chdir(TESTS)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with Sandbox(["check", f"support.faulty:{adapter}"], timeout) as sandbox:
        exits = {case["name"]: case["exits"] for case in sandbox.ready["cases"]}
        for case in cases:
            sandbox.run(case, exits=exits[case])
    return sandbox.outcomes


def summary(outcome):
    return outcome.kind if isinstance(outcome, Failure) else outcome["status"]


def group(case):
    return case.rpartition("/")[0]


def one_of_each_kind(results):
    return list({group(case): case for case in results if case != "consumer/basic/import"}.values())


def test_the_library_has_no_violation_of_its_own(faultless):
    assert not having(faultless, "violation")
    assert having(faultless, None, "failure") == set(faultless)


def test_every_kind_of_case_has_a_fault_that_it_finds(faultless):
    assert {group(case) for cases in FAULTS.values() for case in cases} == set(
        map(group, faultless)
    )


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_found(fault, faultless, monkeypatch):
    outcomes = run_cases(monkeypatch, "adapter", FAULTS[fault], FAULT=fault)
    for case, expected in FAULTS[fault].items():
        assert summary(outcomes[case]) in expected.split(" or "), (case, outcomes[case])
        assert faultless[case]["status"] not in expected, "the fault has to be the cause"


@pytest.mark.parametrize("fault", ["crash", "hang"])
def test_every_kind_of_case_can_crash_and_hang(fault, faultless, monkeypatch):
    cases = one_of_each_kind(faultless)
    outcomes = run_cases(
        monkeypatch,
        "saboteur",
        cases,
        timeout=0.1 if fault == "hang" else 10,
        FAULT=fault,
        SABOTAGE=" ".join(cases),
    )
    assert {case: summary(outcomes[case]) for case in cases} == dict.fromkeys(cases, fault)


@pytest.mark.parametrize("forks", [True, False], ids=["forking", "restarting"])
def test_a_crash_changes_no_other_result(forks, faultless):
    cases = {"consumer/dtype/int16": "violation", "consumer/malformed/zero-bits": "warning"}
    name = "support.faulty:saboteur"
    results = check(name, FAULT="crash", SABOTAGE=" ".join(cases), THREADED="" if forks else "1")
    assert having(results, "crash", "failure") == set(cases)
    expected = {case: result["status"] for case, result in faultless.items()} | cases
    assert {case: result["status"] for case, result in results.items()} == expected
    assert results["consumer/dtype/int16"]["detail"] == "SIGABRT"


def test_a_hang_in_the_first_import_skips_the_cases_that_need_one():
    case = "consumer/basic/import"
    results = check("support.faulty:saboteur", "--timeout=3", FAULT="hang", SABOTAGE=case)
    assert having(results, "hang", "failure") == having(results, "violation") == {case}
    assert results["consumer/dtype/int8"]["status"] == "skipped"
    assert results["producer/dtype/int8"]["status"] == "pass"


def test_a_quiet_exit_is_a_crash(monkeypatch):
    case = "consumer/dtype/int8"
    outcomes = run_cases(monkeypatch, "saboteur", [case], FAULT="exit", SABOTAGE=case)
    assert outcomes[case] == Failure("crash", "exit status 0")


@pytest.mark.parametrize("threaded", ["", "1"], ids=["forking", "restarting"])
def test_a_late_crash_is_pinned_on_its_cause(threaded, monkeypatch):
    victim, culprit = "consumer/layout/scalar", "consumer/dtype/int32"
    cases = [f"consumer/dtype/{name}" for name in ("int8", "int16", "int32", "int64", "bool")]
    environment = dict(FAULT="poison", SABOTAGE=culprit, THREADED=threaded)
    outcomes = run_cases(monkeypatch, "saboteur", [*cases, victim], **environment)
    assert outcomes.pop(culprit) == Failure("crash", f"SIGABRT later, in {victim}")
    assert {summary(outcome) for outcome in outcomes.values()} == {"pass"}


def test_a_huge_rank_cannot_use_up_memory(monkeypatch):
    case = "consumer/malformed/huge-ndim"
    outcomes = run_cases(monkeypatch, "adapter", [case], timeout=60, FAULT="believes rank")
    assert outcomes[case] == Failure("crash", "stopped after taking more than 1 GiB of memory")
