"""The stubs that maturin generates for tests/extensions/typed. `make test-stubs` builds it."""

import ast
import inspect
import subprocess
import sys
from pathlib import Path

import dlferry_typed as typed
import numpy as np
import pytest
import torch

pytestmark = pytest.mark.slow

STUB = Path(typed.__file__).with_suffix(".pyi").read_text("utf-8")

# Under --strict, an `ignore` that silences nothing is an error too.
PROGRAM = """
from typing import Any, assert_type
import jax, numpy as np, numpy.typing as npt, torch
import dlferry_typed as ex

flags: npt.NDArray[np.bool_]

def use(a: npt.NDArray[np.float32], t: torch.Tensor, j: jax.Array, own: ex.Tensor) -> None:
    assert_type(ex.total(a) + ex.total(t) + ex.total(j) + ex.total(own) + ex.total(b""), float)
    ex.total([1.0])  # type: ignore[arg-type]
    ex.clear_("text")  # type: ignore[arg-type]
    ex.on_gpu(t, b"")  # type: ignore[arg-type]
    assert_type(ex.copied(j), jax.Array)
    assert_type(ex.cast(t, torch.int8), tuple[ex.Tensor, str, str])
    assert_type(own.T.reshape(2, 3).dtype, str)
    assert_type(ex.lengths([[1, 2], a, t, own]), list[int])
    ex.lengths([None])  # type: ignore[list-item]
    assert_type(ex.count_on("cpu", {"t": t, "a": a}), int)
    ex.count_on("cpu", {"t": 1})  # type: ignore[dict-item]

    assert_type(ex.affine(2, a), npt.NDArray[np.float32])
    assert_type(ex.affine(0.5, t, t, negate=True, out=t), torch.Tensor)
    assert_type(ex.affine(j, j, bias=None), jax.Array)
    assert_type(ex.invert(t), torch.Tensor)
    assert_type(ex.copied(flags), npt.NDArray[np.bool_])
    ex.cast(flags, "int8")
    assert_type(ex.first_kept(a > 0, a, k=1), tuple[npt.NDArray[np.float32], Any])
    ex.affine(2, [1.0])  # type: ignore[type-var]
    ex.affine("2", t)  # type: ignore[arg-type]
    ex.first_kept(t, t, 0.5)  # type: ignore[arg-type]
    ex.no_such_thing  # type: ignore[attr-defined]

def twice(x: ex.ArrayT) -> ex.ArrayT:
    return ex.affine(2, x)
"""


def test_a_users_program_type_checks(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--strict", "program.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_nothing_is_incomplete_and_the_dtype_shows():
    assert "Incomplete" not in STUB
    assert "def total(x: NDArray[float32] | SupportsDLPack | Buffer) -> float" in STUB


def declared(name):
    return next(node for node in ast.parse(STUB).body if getattr(node, "name", "") == name)


@pytest.mark.parametrize("name", ["affine", "first_kept", "invert"])
def test_an_operators_stub_matches_its_function(name):
    stub, function = declared(name), getattr(typed, name)
    real = inspect.getfullargspec(function.__wrapped__)
    assert [argument.arg for argument in stub.args.args] == real.args
    assert [argument.arg for argument in stub.args.kwonlyargs] == real.kwonlyargs
    assert len(stub.args.defaults) == len(real.defaults or ())
    assert ast.get_docstring(stub) == function.__doc__


def test_what_the_stubs_list_exists():
    listed = next(line for line in STUB.splitlines() if line.startswith("__all__"))
    assert sorted(ast.literal_eval(listed.partition("=")[2].strip())) == sorted(typed.__all__)
    assert typed.ArrayT.__bound__ is typed.SupportsDLPack
    assert isinstance(typed.cast(b"a", "int8")[0], typed.Tensor)
    assert typed.invert(np.uint8([1])).tolist() == [254]
    assert typed.affine(2, torch.ones(1), negate=True).tolist() == [-2]
