"""Installs dlferry in each way that a user can, outside the checkout, and runs the README with it.

Each way gets a new virtual environment, and an empty folder in which the README's extension is
built from the README's own blocks. The git ways install the last commit. Run `make test-install`.
"""

import argparse
import os
import re
import runpy
import shutil
import subprocess
import sys
import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
code_blocks = runpy.run_path(str(ROOT / "tests/support/manual.py"))["code_blocks"]
README = ROOT / "README.md"
# One path for every run, since Cargo rebuilds whatever has moved.
WORK = Path(tempfile.gettempdir()) / f"dlferry-install-{os.getuid()}"
VENV = WORK / "venv"
LOCK = WORK / "constraints.txt"

USE_THE_EXTENSION = """
import sys, sysconfig, doubler
if sysconfig.get_config_var("Py_GIL_DISABLED"):
    import dlferry
    assert not sys._is_gil_enabled()
import numpy, torch
for x in numpy.eye(2, dtype="float32"), torch.eye(2):
    y = doubler.double(x)
    assert type(y) is type(x) and y.tolist() == [[2, 0], [0, 2]], y
    assert doubler.softsign(x).tolist() == [[0.5, 0], [0, 0.5]]
assert torch.func.grad(doubler.softsign)(torch.tensor(1.0)) == 0.25
"""


@dataclass(frozen=True)
class Way:
    package: str
    """What pip is given."""
    crate: str | None = None
    """What replaces the README's `path = ...`."""
    python: str = sys.executable


def only(folder: Path, pattern: str) -> Path:
    found = list(folder.glob(pattern))
    if len(found) != 1:
        sys.exit(f"expected one {pattern} in {folder}, got {len(found)}; run `make dist`")
    return found[0]


def run(*command: str | Path, cwd: Path = WORK) -> None:
    # The build folders of `make dist`, so that dependencies are built once.
    target = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"))
    is_free_threaded = any(VENV.glob("lib/python*t"))
    settings = {
        "PATH": f"{VENV / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "VIRTUAL_ENV": str(VENV),
        "CARGO_TARGET_DIR": str(target / "free" if is_free_threaded else target),
        "CARGO_PROFILE_DEV_DEBUG": "line-tables-only",
        "PIP_CONSTRAINT": str(LOCK),
        "UV_CONSTRAINT": str(LOCK),
    }
    inherited = {k: v for k, v in os.environ.items() if k not in ("PYO3_PYTHON", "PYTHONPATH")}
    subprocess.run(command, cwd=cwd, env=inherited | settings, check=True)


def unpack_crates(dist: Path) -> str:
    """Unpacks the crates, with Cargo told to find each from the others, as a registry would."""
    folders = {}
    for name in ("dlferry", "dlferry-build", "dlferry-kernel", "dlferry-macros", "dlferry-sys"):
        archive = only(dist, f"{name}-[0-9]*.crate")
        with tarfile.open(archive) as files:
            files.extractall(WORK, filter="data")
        folders[name] = WORK / archive.stem
        for wanted in ("README.md", "LICENSE-APACHE", "LICENSE-MIT"):
            assert len((folders[name] / wanted).read_text()) > 100, f"{archive} lacks {wanted}"
    (WORK / ".cargo").mkdir()
    main = folders.pop("dlferry")
    patches = [f'{name} = {{ path = "{folder}" }}\n' for name, folder in folders.items()]
    (WORK / ".cargo/config.toml").write_text("".join(["[patch.crates-io]\n", *patches]))
    return f'path = "{main}"'


def follow_the_readme(crate: str | None) -> None:
    """Builds and runs the extension by the README's own files and commands."""
    manifest, project = code_blocks(README, "toml")
    if crate:
        manifest, count = re.subn(r'path = "[^"]*"', lambda _: crate, manifest)
        assert count == 1
    folder = WORK / "doubler"
    (folder / "src").mkdir(parents=True)
    (folder / "src/lib.rs").write_text(code_blocks(README, "rust")[0])
    (folder / "Cargo.toml").write_text(manifest)
    (folder / "pyproject.toml").write_text(project)
    [commands] = [block for block in code_blocks(README, "sh") if "import doubler" in block]
    run("sh", "-e", "-c", commands, cwd=folder)


def check(way: Way, dist: Path) -> None:
    shutil.rmtree(WORK, ignore_errors=True)
    WORK.mkdir(mode=0o700)
    run("git", "clone", "-q", ROOT, "dlferry")
    uv = Path(sys.executable).with_name("uv")
    export = [uv, "export", "-q", "--frozen", "--only-group", "dev", "--no-hashes", "-o", LOCK]
    subprocess.run(export, cwd=ROOT, check=True)
    run(uv, "venv", "-q", "--seed", "--python", way.python, VENV)
    run("pip", "install", "-q", way.package)
    # It needs no framework.
    run("python", "-c", "import dlferry; assert dlferry.zeros(2, 'int8').tolist() == [0, 0]")
    run("sh", "-c", "dlferry --help > /dev/null")
    run(uv, "pip", "install", "-q", "numpy", "torch")
    follow_the_readme(unpack_crates(dist) if way.crate == "packaged" else way.crate)
    run("python", "-c", USE_THE_EXTENSION)
    (WORK / "readme.txt").write_text("\n".join(code_blocks(README, "pycon")))
    run("python", "-m", "doctest", "readme.txt")
    shutil.rmtree(WORK)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dist", type=Path, required=True, help="what `make dist` made")
    parser.add_argument("--free-python", required=True, help="a free-threaded Python")
    parser.add_argument("ways", nargs="*", help="default: all")
    options = parser.parse_args()
    dist, url = options.dist.resolve(), (WORK / "dlferry").as_uri()
    ways = {
        "wheel": lambda: Way(str(only(dist, "*-cp311-abi3-*.whl"))),
        "sdist": lambda: Way(str(only(dist, "*.tar.gz")), "packaged"),
        "git": lambda: Way(f"git+{url}", f'git = "{url}"'),
        "free-threaded": lambda: Way(str(only(dist, "*t-*.whl")), python=options.free_python),
    }
    if unknown := set(options.ways) - set(ways):
        parser.error(f"expected any of {', '.join(ways)}, got {', '.join(unknown)}")
    for name in options.ways or ways:
        check(ways[name](), dist)
        print(f"{name}: ok", flush=True)


if __name__ == "__main__":
    main()
