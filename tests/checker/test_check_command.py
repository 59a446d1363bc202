"""The `dlferry` command: arguments, exit statuses and output."""

import json
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy
import pytest
from dlferry.__main__ import main
from dlferry._check import frameworks
from dlferry.conformance import Adapter
from support.checker import TESTS, check, dlferry, having, matrix


def test_the_version():
    done = dlferry("--version")
    assert (done.returncode, done.stdout) == (0, f"dlferry {version('dlferry')}\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "required"),
        (["check"], "NAME"),
        (["check", "numpy", "--timeout=0"], "positive number of seconds"),
        (["check", "numpy", "--timeout=soon"], "positive number of seconds"),
        (["check", "pandas"], "expected numpy, torch, jax"),
        (["check", "no_such_module:adapter"], "No module named 'no_such_module'"),
        (["check", "os:no_such_name"], "no_such_name"),
        (["check", "os:sep"], "Adapter or a from_dlpack function, got str"),
        (["check", "support.faulty:unmakeable"], "make fails for float32"),
        (["check", "support.faulty:unreadable"], "needs a tobytes"),
        (["matrix", "numpy", "NumPy"], "two libraries or more"),
        (["matrix", "numpy", "no_such_module:adapter"], "No module named 'no_such_module'"),
    ],
)
def test_a_wrong_call_exits_with_2(arguments, message):
    done = dlferry(*arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def test_a_missing_framework_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    assert main(["check", "tf"]) == 2
    assert "tensorflow is not installed" in capsys.readouterr().err


def test_a_crash_on_import_is_reported(tmp_path, monkeypatch, capsys):
    (tmp_path / "doomed.py").write_text("import os; os.abort()")
    monkeypatch.chdir(tmp_path)
    assert main(["check", "doomed:adapter"]) == 2
    assert "the import did not finish: SIGABRT" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("spelling", "name"),
    [("PyTorch", "torch"), ("NumPy", "numpy"), ("tvm-ffi", "tvm_ffi"), ("a.b:C", "a.b:C")],
)
def test_common_spellings_are_forgiven(spelling, name):
    assert frameworks.resolve(spelling) == name


def test_an_adapter_is_validated():
    with pytest.raises(TypeError, match="from_dlpack, make or both"):
        Adapter()
    with pytest.raises(TypeError, match=r"samples\['view'\] must be a function, got list"):
        Adapter(make=print, samples={"view": []})


def test_a_producer_alone_can_be_checked():
    results = check("support.faulty:producer_only")
    assert {case for case in results if case.startswith("consumer/")} <= having(results, "skipped")
    assert results["producer/dtype/int8"]["status"] == "pass"


def test_the_json_report_of_a_bare_function():
    done = dlferry("check", "numpy:from_dlpack", "--json")
    report = json.loads(done.stdout)
    assert list(report) == ["library", "version", "counts", "results", "rules"]
    assert report["version"] == numpy.__version__
    assert list(report["counts"]) == ["pass", "violation", "warning", "unsupported", "skipped"]
    for status, count in report["counts"].items():
        assert count == sum(result["status"] == status for result in report["results"])
    assert report["counts"]["pass"] > 0
    for result in report["results"]:
        assert list(result) == ["case", "status", "rule", "detail", "failure"]
        assert list(report["rules"][result["rule"]]) == ["source", "text"]
    assert f"[1/{len(report['results'])}] consumer/basic/import" in done.stderr


def test_the_table_tells_a_violation_from_an_unsupported_feature():
    command = [Path(sys.executable).with_name("dlferry"), "check", "support.faulty:adapter"]
    done = subprocess.run(
        command, cwd=TESTS, env=os.environ | {"FAULT": "narrows"}, capture_output=True, text=True
    )
    rows = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert done.returncode == 1
    assert "VIOLATION consumer/dtype/float64 data float64 became float32" in rows
    assert any(row.startswith("unsupported consumer/dtype/int4 data ") for row in rows)
    assert "data The result holds the data of the input. (array API, from_dlpack)" in rows
    assert "1 violation" in rows[-1]


def test_the_matrix_survives_a_crash_and_sees_wrong_values():
    name = "support.faulty:adapter"
    outcomes = matrix("numpy", name, FAULT="narrows, and crashes on int8")
    to_faulty = {key[2]: outcome for key, outcome in outcomes.items() if key[1] == name}
    assert to_faulty["int8"] == "crash"
    assert to_faulty["int16"] == "shared"
    assert to_faulty["float64"] == "wrong"


def test_the_matrix_with_rlmesh_as_a_table():
    done = dlferry("matrix", "numpy", "rlmesh")
    rows = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert done.returncode == 0
    assert "numpy to rlmesh " + " ".join("c" * 12 + "-" * 13) in rows
    assert rows.count("rlmesh to numpy " + " ".join("s" * 12 + "." * 13)) == 2


def test_the_package_does_not_import_the_checker():
    code = "import sys, dlferry; sys.exit('dlferry._check' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
