"""Operators on DTensors, in two processes. `sharded_worker.py` has the checks."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
CHECKS = ["placements", "missing_gradient", "plain_functions", "training"]


def run(folder, checks):
    worker = Path(__file__).with_name("sharded_worker.py")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1"}
    logs = [folder / f"{rank}.log" for rank in range(2)]
    workers = []
    try:
        for rank, log in enumerate(logs):
            with log.open("w") as output:
                command = [sys.executable, worker, str(rank), folder, *checks]
                workers.append(
                    subprocess.Popen(command, env=environment, stdout=output, stderr=output)
                )
        codes = [it.wait(timeout=600) for it in workers]
    finally:
        for it in workers:
            it.kill()
    return codes, [log.read_text() for log in logs]


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    """Starting the processes is most of the time, so one pair of them runs every check."""
    return run(tmp_path_factory.mktemp("sharded"), CHECKS)[1]


@pytest.mark.parametrize("check", CHECKS)
def test_on_two_processes(logs, check):
    for log in logs:
        assert f"{check} passed" in log.splitlines(), log


@pytest.mark.slow
@pytest.mark.parametrize("check", ["first_in_inference_mode", "graphs"])
def test_the_first_dtensor_may_come_by_any_way(tmp_path, check):
    codes, logs = run(tmp_path, [check])
    assert codes == [0, 0], logs
