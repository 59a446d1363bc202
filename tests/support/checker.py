"""Runs the `dlferry` command as a user does."""

import json
import os
import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).parents[1]


def dlferry(*arguments, **environment):
    command = [sys.executable, "-m", "dlferry", *arguments]
    env = os.environ | environment
    return subprocess.run(command, cwd=TESTS, env=env, capture_output=True, text=True)


def check(name, *arguments, **environment):
    """The results by case, after checking that the exit status agrees with them."""
    done = dlferry("check", name, "--json", *arguments, **environment)
    assert done.returncode in (0, 1), done.stderr
    results = {result["case"]: result for result in json.loads(done.stdout)["results"]}
    assert done.returncode == bool(having(results, "violation"))
    return results


def having(results, value, field="status"):
    return {case for case, result in results.items() if result[field] == value}


def under(prefix, names):
    return {f"{prefix}/{name}" for name in names.split()}


def matrix(*names, **environment):
    """The outcomes by source, target, dtype and route."""
    done = dlferry("matrix", *names, "--json", **environment)
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)["results"]
    return {(r["source"], r["target"], r["dtype"], r["route"]): r["outcome"] for r in results}
