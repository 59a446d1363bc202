"""The script of the GPU bundle, with stages that stand in for the tests."""

import os
import runpy
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
script = runpy.run_path(ROOT / "scripts/gpu_bundle/stages.py")
Stage, run_stages = script["Stage"], script["run_stages"]

HANG = """
import signal, subprocess, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
print("child", subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid)
time.sleep(600)
"""


def is_running(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().split()[2] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_a_stage_that_hangs_or_fails_is_reported_and_the_rest_run(tmp_path):
    stages = [
        Stage("hangs", 2, ["-u", "-X", "faulthandler", "-c", HANG]),
        Stage("fails", 60, ["-c", "raise SystemExit('the reason')"]),
        Stage("skips", 60, ["-c", "print('=== 1 skipped in 0.1s ===')"]),
        Stage("looks", 60, ["-c", f"print(open(r'{tmp_path}/report.md').read().count('DID NOT'))"]),
    ]
    assert not run_stages(stages, "title", tmp_path, os.environ)
    report = (tmp_path / "report.md").read_text()
    rows = [
        "hangs | TIMED OUT",
        "fails | FAILED with status 1",
        "skips | skipped",
        "looks | passed",
    ]
    assert all(text in report for text in [*rows, "the reason", "line 5 in <module>"]), report
    assert (tmp_path / "looks.log").read_text() == "1\n"
    child, deadline = (tmp_path / "hangs.log").read_text().split()[1], time.monotonic() + 60
    while is_running(child):
        assert time.monotonic() < deadline
    assert run_stages(stages[2:], "title", tmp_path, os.environ)


def test_the_stages_run_every_gpu_test_within_ten_minutes():
    stages = script["STAGES"]
    assert sum(stage.seconds + 2 * script["SECONDS_TO_DIE"] for stage in stages) < 585
    named = {argument for stage in stages for argument in stage.arguments if "test_" in argument}
    assert named == {str(path.relative_to(ROOT)) for path in ROOT.glob("tests/cuda/gpu/test_*.py")}
