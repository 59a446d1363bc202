"""Operators on DTensors, in two processes. `sharded_worker.py` has the checks."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
# The first check needs a process in which DTensor has not yet been told of any operator.
CHECKS = [
    "first_in_inference_mode",
    "placements",
    "missing_gradient",
    "second_derivatives",
    "plain_functions",
    "training",
    "graphs",
]


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    """Starting the processes is most of the time, so one pair of them runs every check."""
    folder = tmp_path_factory.mktemp("sharded")
    worker = Path(__file__).with_name("sharded_worker.py")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1"}
    paths = [folder / f"{rank}.log" for rank in range(2)]
    workers = []
    try:
        for rank, path in enumerate(paths):
            with path.open("w") as log:
                command = [sys.executable, worker, str(rank), folder, *CHECKS]
                workers.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
        for it in workers:
            it.wait(timeout=600)
    finally:
        for it in workers:
            it.kill()
    return [path.read_text() for path in paths]


@pytest.mark.parametrize("check", CHECKS)
def test_on_two_processes(logs, check):
    for log in logs:
        assert f"{check} passed" in log.splitlines(), log
