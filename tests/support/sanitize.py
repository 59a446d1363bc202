"""Runs Python with these arguments under AddressSanitizer, and judges every process's report.

Any memory error fails. A leak fails if one of our modules made the allocation. The sanitizer's own
suppressions cannot say that: they match any frame, and Python is on every stack.

With `--kernels` first, it is the double's twins of the GPU's kernels that are instrumented.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

OPTIONS = {
    # Tests ask for impossible sizes, and the conformance checker expects some crashes.
    "allocator_may_return_null": 1,
    "handle_segv": 0,
    # The frameworks break these two rules of C++.
    "alloc_dealloc_mismatch": 0,
    "new_delete_type_mismatch": 0,
    # GCC 12's leak checker crashes on the thread-local storage of modules that were loaded late.
    "intercept_tls_get_addr": 0,
    # A memory error ends its process, and leaks are only written down.
    "abort_on_error": 1,
    "exitcode": 0,
    "detect_leaks": 1,
    "leak_check_at_exit": 0,
    "malloc_context_size": 20,
    "symbolize": 0,
}
FRAME = re.compile(r"#\d+ 0x\w+ +\((.+?)\+(0x\w+)\)")
OURS = re.compile(r"site-packages/dlferry")
# Once for each class. With `--kernels` the modules have no frame pointers, so the stack of
# one of those tables ends where PyO3 shrinks it.
LEAKED_BY_PYO3 = re.compile(r"pyo3::pyclass::create_type_object|Global::shrink_impl\w* at \S+\s*$")
# Tensors that are still alive later than this are left to the process, by design. A forked child
# cannot be checked: it has lost the threads that held some of its memory.
CHECK_BEFORE_FINALIZING = """
import atexit, ctypes, os
check, parent = getattr(ctypes.CDLL(None), "__lsan_do_leak_check", lambda: None), os.getpid()
atexit.register(lambda: os.getpid() == parent and check())
"""
# A consumer that takes capsules and never calls their deleters.
PLANTED_LEAK = """
import ctypes, dlferry
for _ in range(10):
    capsule = dlferry.zeros(1000, "int8").__dlpack__()
    ctypes.pythonapi.PyCapsule_SetName(ctypes.py_object(capsule), None)
"""
# A tensor that is said to be longer than its memory, which only the kernel itself reads.
PLANTED_OVERRUN = """
import sys
sys.path.insert(0, "tests")
from support import fake_cuda
gpu = fake_cuda.Double(fake_cuda.build())
import dlferry_operators
dlferry_operators.gelu(gpu.array([1.0] * 4, shape=(5,)))
gpu.finish()
"""


def library(name):
    return subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()


def is_our_leak(paragraph):
    callers = (module for module, _ in FRAME.findall(paragraph) if "libasan" not in module)
    return " leak of " in paragraph and OURS.search(next(callers, ""))


def suspects(log):
    if "ERROR: AddressSanitizer" in log or "LeakSanitizer has encountered a fatal error" in log:
        return [log]
    return [paragraph for paragraph in log.split("\n\n") if is_our_leak(paragraph)]


def with_names(reports):
    """Names the frames that are in our modules."""
    frames = {frame for report in reports for frame in FRAME.findall(report)}
    names = {}
    for module in {module for module, _ in frames if OURS.search(module)}:
        own = [frame for frame in frames if frame[0] == module]
        command = ["addr2line", "--functions", "--demangle", "--pretty-print", "-e", module]
        lines = subprocess.check_output([*command, *(offset for _, offset in own)], text=True)
        names.update(zip(own, lines.splitlines(), strict=True))
    return [FRAME.sub(lambda it: names.get(it.groups(), it[0]), report) for report in reports]


def run(arguments):
    """The exit status, and the faults that were reported."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sitecustomize.py").write_text(CHECK_BEFORE_FINALIZING)
        options = {**OPTIONS, "log_path": f"{folder}/report"}
        environment = {
            **os.environ,
            # The sanitizer wraps C++'s `throw`, and looks for it as it starts.
            "LD_PRELOAD": f"{library('libasan.so')} {library('libstdc++.so')}",
            "ASAN_OPTIONS": ":".join(f"{name}={value}" for name, value in options.items()),
            # The leak checker cannot follow pointers through Python's own allocator.
            "PYTHONMALLOC": "malloc",
            "PYTHONPATH": folder,
        }
        status = subprocess.run([sys.executable, *arguments], env=environment).returncode
        logs = [path.read_text(errors="replace") for path in Path(folder).glob("report.*")]
    named = with_names([report for log in logs for report in suspects(log)])
    return status, [it for it in named if "ERROR" in it or not LEAKED_BY_PYO3.search(it)]


def main():
    arguments = sys.argv[1:]
    planted, sign = PLANTED_LEAK, "::allocate"
    if arguments[0] == "--kernels":
        planted, sign, arguments = PLANTED_OVERRUN, "heap-buffer-overflow", arguments[1:]
    if not any(sign in fault for fault in run(["-c", planted])[1]):
        return "sanitizer: a planted fault went unseen"
    status, faults = run(arguments)
    print(*faults[:10], f"sanitizer: {len(faults)} faults", sep="\n\n")
    return 1 if status or faults else 0


if __name__ == "__main__":
    sys.exit(main())
