"""These tests need an NVIDIA GPU. With one, a missing framework fails them.

With `--double`, every one of them runs on the test double instead, with stand-ins for CuPy and
TensorFlow. That checks the tests, and dlferry against PyTorch's and XLA's host code. It shows
nothing of a GPU. `support/gpu.py` has the few ways in which a test can allow for the double.
"""

import os
import sys

import pytest
from support import double_run

# JAX would take most of the memory, and streams that share a hardware queue hide races.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")


def pytest_addoption(parser):
    parser.addoption("--double", action="store_true", help="use the test double, and no GPU")


def pytest_configure(config):
    if config.getoption("--double"):
        double_run.start()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call):
    """A test that skips hides its mistakes, so on the double only `the_rest_needs_a_gpu` may."""
    report = yield
    if double_run.double and report.skipped and call.excinfo.typename != "NeedsGpu":
        report.outcome, report.longrepr = "failed", f"skipped on the double: {call.excinfo.value}"
    return report


def pytest_terminal_summary(terminalreporter):
    if double_run.double:
        terminalreporter.write_line("This ran on the test double, and not on a GPU.")


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.gpu)


def pytest_runtest_setup(item):
    import torch

    if not torch.cuda.is_available():
        assert not double_run.double, "PyTorch does not see the double; it must be one for CUDA 13"
        pytest.skip("no CUDA device")


@pytest.fixture(autouse=True)
def _on_the_first_device_without_faults():
    import jax
    import torch

    # Starting XLA leaves the last device current. It cannot start under AddressSanitizer, where the
    # only tests that run are those that need none of the helpers for all three frameworks.
    if "support.gpu" in sys.modules:
        jax.devices("cuda")
    torch.cuda.set_device(0)
    yield
    torch.cuda.synchronize()
    if double_run.double:
        assert double_run.double.take_faults() == ""
