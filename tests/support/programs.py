"""Runs a program in an interpreter of its own, for what could hang, crash or change it."""

import re
import subprocess
import sys
import textwrap
from pathlib import Path

# With no GIL, Triton lists leaks of its own at exit, in any program that has imported it.
TRITON_LEAKS = re.compile(r"nanobind: leaked .*\n.*triton.*\n((nanobind: | - ).*\n)*See .*\n?")


def run(program, timeout=120):
    """Returns what it printed, after checking that it ended well and complained of nothing."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(program)],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert (done.returncode, TRITON_LEAKS.sub("", done.stderr)) == (0, "")
    return done.stdout.strip()
