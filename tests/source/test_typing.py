"""The stubs match the module, and tell a type checker what `convert` returns."""

import subprocess
import sys

PROGRAM = """
from collections import UserDict, deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, assert_type
import jax, numpy as np, torch
import dlferry

x = np.ones(3)
assert_type(dlferry.convert(x, "torch"), torch.Tensor)
assert_type(dlferry.convert(x, "jax", dtype="bf16"), jax.Array)
assert_type(dlferry.convert(torch.ones(3), "numpy"), np.ndarray[Any, Any])
assert_type(dlferry.convert(x, torch.ones(1)), torch.Tensor)
assert_type(dlferry.explain(x, "torch").copies, bool)
assert_type(dlferry.loads(b"", nested=False)["x"][0, ::2].shape, tuple[int, ...])
assert_type(dlferry.convert(x, torch, narrow=True), Any)
assert_type(dlferry.load("x", dtype="f16", nested=False)["x"].T.reshape(2, 3).size, int)
assert_type(dlferry.load("x", to="torch"), Any)
assert_type(dlferry.load("x", like=[1]), list[int])
np.from_dlpack(dlferry.zeros(3, "int8"))
dlferry.convert(x, "torch", copy="no")  # type: ignore[call-overload]
dlferry.no_such_thing  # type: ignore[attr-defined]

Tensors = dict[str, dlferry.Tensor]

def read(flag: bool) -> None:
    flat = dlferry.load("x", with_metadata=True, nested=False)
    assert_type(flat, tuple[Tensors, dict[str, str]])
    assert_type(dlferry.loads(b"", with_metadata=flag), Any)
    assert_type(dlferry.load("x", with_metadata=flag, nested=flag), Any)

@dataclass
class Step:
    reward: torch.Tensor

class Pair(NamedTuple):
    first: torch.Tensor

class Encoding(UserDict[str, Any]): ...

def containers(t: torch.Tensor, view: Mapping[int, torch.Tensor]) -> None:
    assert_type(dlferry.convert({"x": x}, "torch"), dict[str, torch.Tensor])
    assert_type(dlferry.convert([t, t], "jax", narrow=True), list[jax.Array])
    assert_type(dlferry.convert({"t": t}, "numpy"), dict[str, np.ndarray[Any, Any]])
    assert_type(dlferry.convert({"t": t, "more": [t]}, "jax"), dict[str, Any])
    assert_type(dlferry.convert([t], torch), list[Any])
    assert_type(dlferry.convert((t, 1), "jax"), tuple[Any, ...])
    assert_type(dlferry.convert(deque([t]), "jax"), deque[Any])
    assert_type(dlferry.convert(view, "jax"), Mapping[int, Any])
    assert_type(dlferry.convert(Step(t), "jax"), Step)
    assert_type(dlferry.convert(Pair(t), "jax"), Pair)
    assert_type(dlferry.convert(Encoding(), "jax"), Encoding)
    dlferry.convert([t], "jax", narow=True)  # type: ignore[call-overload]
"""


def passes(*command, cwd):
    done = subprocess.run([sys.executable, "-m", *command], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_users_program_type_checks(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    passes("mypy", "--strict", "program.py", cwd=tmp_path)


def test_the_stubs_match_the_module(tmp_path):
    # Reading the frameworks' own types is slow, and tells nothing about the module.
    skipped = ",".join(f"{name}.*" for name in ["jax", "mlx", "tensorflow", "torch"])
    (tmp_path / "mypy.ini").write_text(f"[mypy]\n[mypy-{skipped}]\nfollow_imports = skip\n")
    # Before Python 3.12 the buffer protocol has no methods to find.
    (tmp_path / "allowed.txt").write_text(r".*\._wire_native\.__all__|.*\.Tensor\.__\w*buffer__")
    modules = ["dlferry._native", "dlferry._wire_native"]
    passes(
        "mypy.stubtest",
        "--mypy-config-file=mypy.ini",
        "--allowlist=allowed.txt",
        *modules,
        cwd=tmp_path,
    )
