"""Makes a folder into a sysroot that has Rust's GPU target: gpu_target.py FOLDER.

It is the compiler's own sysroot if that has the target, or if rustup can add it. Otherwise the
target's two libraries are built from conda-forge's copy of Rust's source.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

TARGET = "nvptx64-nvidia-cuda"
BUILTINS_FEATURES = ["compiler-builtins", "mem", "unmangled-names"]


def rustc(*arguments: str) -> str:
    return subprocess.check_output(["rustc", *arguments], text=True).strip()


def is_installed() -> bool:
    return any(Path(rustc("--print=target-libdir", f"--target={TARGET}")).glob("libcore-*"))


def add_with_rustup() -> None:
    if shutil.which("rustup"):
        subprocess.run(["rustup", "-q", "target", "add", TARGET], capture_output=True, check=False)


def build(sysroot: Path) -> None:
    if not shutil.which("micromamba"):
        sys.exit(f"cannot get Rust's GPU target; run `rustup target add {TARGET}`")
    release = rustc("--version").split()[1]
    with tempfile.TemporaryDirectory() as folder:
        prefix = Path(folder, "source")
        fetch = ["micromamba", "create", "-q", "-y", "--no-deps", "-c", "conda-forge"]
        subprocess.run([*fetch, "-p", str(prefix), f"rust-src={release}"], check=True)
        library = prefix / "lib/rustlib/src/rust/library"
        command = ["rustc", "--edition=2024", "--crate-type=rlib", f"--target={TARGET}", "-O"]
        command += ["-Zforce-unstable-if-unmarked", "--cap-lints=allow", f"--sysroot={sysroot}"]
        command += [f"--out-dir={sysroot}/lib/rustlib/{TARGET}/lib"]
        command += [f"--remap-path-prefix={library}=library"]
        features = [f'--cfg=feature="{name}"' for name in BUILTINS_FEATURES]
        for name, source, flags in [
            ("core", "core", []),
            ("compiler_builtins", "compiler-builtins/compiler-builtins", features),
        ]:
            # Only Rust's own libraries need this. The kernels are built by the stable compiler.
            subprocess.run(
                [*command, f"--crate-name={name}", f"{library}/{source}/src/lib.rs", *flags],
                env=os.environ | {"RUSTC_BOOTSTRAP": "1"},
                check=True,
            )


def main() -> None:
    sysroot = Path(sys.argv[1]).absolute()
    sysroot.parent.mkdir(parents=True, exist_ok=True)
    if not is_installed():
        add_with_rustup()
    if is_installed():
        sysroot.symlink_to(rustc("--print=sysroot"))
        return
    # A build that is interrupted must not leave a folder that make takes for finished.
    unfinished = sysroot.with_name(f"{sysroot.name}.unfinished")
    build(unfinished)
    unfinished.rename(sysroot)


if __name__ == "__main__":
    main()
