"""The tests of values again, under NVIDIA's memory checker."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.gpu import the_rest_needs_a_gpu


def test_compute_sanitizer_is_clean():
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "bin"
    sanitizer = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    # The frameworks probe the driver with calls that fail, and a pool would hide an overrun.
    options = ["--tool", "memcheck", "--error-exitcode", "1", "--report-api-errors", "no"]
    tests = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("test_values.py")]
    command = [sanitizer, *options, *tests, "-k", "not callers_allocator and not full_device"]
    env = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    the_rest_needs_a_gpu("the sanitizer watches the real driver")
    if not sanitizer:
        pytest.skip("compute-sanitizer, from the CUDA toolkit, is not on PATH")
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "ERROR SUMMARY: 0 errors" in done.stdout
