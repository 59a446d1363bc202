"""Rebuilds what one test needs, unoptimised, and runs it. `make test-one T=...` calls this.

T is a test file, and optionally `::` and a name in it:

    tests/exchange/test_borrows.py::test_readers_share   a Python test
    crates/dlferry/tests/core/views.rs::rank             Rust tests with that in their names
    crates/dlferry/src/borrow/overlap.rs                 the unit tests of that module
"""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

# The make target that installs each native module.
BUILDS = {
    "dlferry": "package",
    "dlferry_example": "example",
    "dlferry_probe": "probe",
    "dlferry_operators": "operators",
    "dlferry_probe_operators": "probe-operators",
    "dlferry_cuda_example": "cuda-example",
}
SUPPORT = Path("tests/support")
CRATE = Path("crates/dlferry")


def modules_used(test: Path) -> set[str]:
    """The native modules that a test names, itself or through the helpers in tests/support."""
    helpers = {file.stem: file for file in SUPPORT.glob("*.py")}
    found, waiting = set(), [test]
    while waiting:
        text = waiting.pop().read_text()
        found |= BUILDS.keys() & re.findall(r"\w+", text)
        for imported in re.findall(r"\bsupport(?:\.| import )(\([^)]*|.*)", text):
            waiting += [helpers.pop(n) for n in re.findall(r"\w+", imported) if n in helpers]
    return found


def run_python(file: Path, test: str, make: str, extra: list[str]) -> int:
    if targets := sorted(BUILDS[module] for module in modules_used(file)):
        unoptimised = os.environ | {"MATURIN_PEP517_ARGS": "--profile dev"}
        if failure := subprocess.call([make, "-s", *targets], env=unoptimised):
            return failure
    return subprocess.call([sys.executable, "-m", "pytest", "-q", test, *extra])


def run_rust(file: Path, name: str, features: str, extra: list[str]) -> int:
    if not file.is_relative_to(CRATE):
        sys.exit(f"expected a Rust file in {CRATE}, got {file}")
    folder, *parts = file.relative_to(CRATE).with_suffix("").parts
    target = ["--lib"] if folder == "src" else ["--test", parts.pop(0)]
    module = "".join(f"{part}::" for part in parts if part not in ("lib", "main", "mod"))
    command = ["cargo", "test", "-q", "-p", "dlferry", "--features", features, *target, *extra]
    listing = subprocess.run([*command, "--", "--list"], stdout=subprocess.PIPE, text=True)
    if listing.returncode:
        return listing.returncode
    tests = re.findall(r"^(\S+): test$", listing.stdout, re.M)
    # Cargo's own filter would pass if it matched nothing.
    chosen = [test for test in tests if test.startswith(module) and name in test[len(module) :]]
    if not chosen:
        sys.exit(f"{file} has no test with {name!r} in its name")
    return subprocess.call([*command, "--", "--exact", *chosen])


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--features", required=True)
    parser.add_argument("--make", required=True)
    parser.add_argument("test")
    parser.add_argument("extra", nargs=argparse.REMAINDER, help="for pytest or cargo test")
    arguments = parser.parse_args()
    path, _, name = arguments.test.partition("::")
    file = Path(os.path.relpath(path or "."))
    if not file.is_file():
        sys.exit(f"no file {path!r}\n\n{__doc__}")
    if file.suffix == ".rs":
        sys.exit(run_rust(file, name, arguments.features, arguments.extra))
    sys.exit(run_python(file, arguments.test, arguments.make, arguments.extra))


if __name__ == "__main__":
    main()
