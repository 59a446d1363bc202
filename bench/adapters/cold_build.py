"""Times a build of the crate with no features in an empty folder, and fails above the limit."""

import subprocess
import sys
import tempfile
import time

LIMIT_SECONDS = 15


def build_seconds() -> float:
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        subprocess.run(
            ["cargo", "build", "-q", "-p", "dlferry", "--target-dir", folder], check=True
        )
        return time.perf_counter() - start


def main() -> None:
    subprocess.run(["cargo", "fetch", "-q"], check=True)
    seconds = build_seconds()
    print(f"cold build with no features: {seconds:.1f} s, limit {LIMIT_SECONDS} s")
    sys.exit(seconds >= LIMIT_SECONDS)


if __name__ == "__main__":
    main()
