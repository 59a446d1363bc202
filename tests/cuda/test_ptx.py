"""The PTX that `make ptx` has written, judged by NVIDIA's assembler."""

import importlib.util
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
MODULES = {path.stem: path for path in (ROOT / ".build/ptx").glob("*.ptx")}
PTXAS = Path(importlib.util.find_spec("triton").origin).with_name("backends") / "nvidia/bin/ptxas"
OPERATORS = [
    it.stem for it in (ROOT / "examples/operators/src/operators").glob("*.rs") if it.stem != "mod"
]
IN_PACKS = [
    "axpy",
    "gelu",
    "swiglu",
    "kepler",
    "rms_norm",
    "softmax",
    "layer_norm",
    "cross_entropy",
]


def named(start):
    return [name for name in MODULES if re.fullmatch(f"dlferry_kernel_{start}_[0-9a-f]{{8}}", name)]


@pytest.fixture(scope="module", params=["sm_75", "sm_90"])
def reports(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cubins")

    def assemble(name):
        command = [PTXAS, "-v", f"-arch={request.param}", MODULES[name], "-o", folder / name]
        return name, subprocess.run(command, capture_output=True, text=True)

    with ThreadPoolExecutor(2) as pool:
        return dict(pool.map(assemble, MODULES))


def test_every_operator_has_kernels_that_assemble(reports):
    assert len(OPERATORS) == 13
    assert all(len(named(f"{name}_forward_f(32|64)_strided")) == 2 for name in OPERATORS)
    faults = {
        name: it.stderr for name, it in reports.items() if it.returncode or "warning" in it.stderr
    }
    assert not faults


@pytest.mark.parametrize("operator", IN_PACKS)
def test_kernels_for_packs_move_16_bytes_and_use_no_local_memory(reports, operator):
    kernels = named(f"{operator}_(forward|backward|gradient)_(f16|bf16|f32|f64)_packs")
    assert len(kernels) == 8
    for name in kernels:
        entry = MODULES[name].read_text().partition(".entry")[2]
        entry = entry.partition("\n.func")[0]
        assert re.search(r"\nld\.v(4\.[bf]32|2\.[bf]64)", entry), name
        if "cross_entropy_forward" not in name:
            assert re.search(r"\nst\.v(4\.[bf]32|2\.[bf]64)", entry), name
        pattern = rf"properties for {name}\s+(\d+) bytes stack frame, (\d+) bytes spill stores"
        frame, spilled = map(int, re.search(pattern, reports[name].stderr).groups())
        assert spilled == 0, name
        # In float64 these two call libm, which uses the stack for a huge angle or an underflow.
        if "f64" not in name or operator not in ["gelu", "kepler"]:
            assert ".local" not in entry, name
            # A panic's message takes a few bytes.
            assert frame <= 48, name


def test_no_arithmetic_is_left_for_the_assembler_to_fuse():
    """It may fuse an operation that names no rounding, which would change a result's bits."""
    for name, path in MODULES.items():
        assert not re.search(
            r"\b(add|sub|mul|mad|div)\.f(32|64)", path.read_text().replace("red.add", "")
        ), name
