"""What differs between Linux, macOS and Windows."""

import ctypes as C
import mmap
import os
import signal
import subprocess
import sys
from contextlib import suppress

if sys.platform == "win32":
    _kernel = C.WinDLL("kernel32")
    _kernel.CreateThread.restype = _kernel.OpenProcess.restype = C.c_void_p
    advance_seed = C.WinDLL("ntdll").RtlUniform
else:
    import resource

    _libc = C.CDLL(None)
    advance_seed = _libc.rand_r


def can_fork() -> bool:
    """Whether a forked copy of this process works: it would lack any other thread."""
    with suppress(OSError):
        return sys.platform == "linux" and len(os.listdir("/proc/self/task")) == 1
    return False


def crash_quietly() -> None:
    """Turns off core files and crash dialogs."""
    if sys.platform == "win32":
        _kernel.SetErrorMode(0x0003)  # SEM_FAILCRITICALERRORS | SEM_NOGPFAULTERRORBOX
    else:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def kill(pid: int) -> None:
    with suppress(OSError):
        os.kill(pid, getattr(signal, "SIGKILL", signal.SIGTERM))  # Windows has no SIGKILL.


def describe_exit(status: int) -> str:
    with suppress(ValueError):
        return signal.Signals(-status).name
    return f"exit status {status:#x}" if status > 255 else f"exit status {status}"


def resident_bytes(pid: int) -> int:
    """The memory that a process holds, or 0 if it is gone."""
    with suppress(OSError, ValueError):
        if sys.platform == "win32":
            process = C.c_void_p(_kernel.OpenProcess(0x1000, False, pid))  # to query only
            counters = (C.c_size_t * 9)()  # PROCESS_MEMORY_COUNTERS
            _kernel.K32GetProcessMemoryInfo(process, counters, C.sizeof(counters))
            _kernel.CloseHandle(process)
            return int(counters[2])
        elif sys.platform == "linux":
            with open(f"/proc/{pid}/statm") as statm:
                return int(statm.read().split()[1]) * mmap.PAGESIZE
        else:
            ps = subprocess.run(["ps", "-o", "rss=", "-p", str(pid)], capture_output=True)
            return int(ps.stdout) * 1024
    return 0


def forbid_page(address: int) -> None:
    """Makes any access to a page crash."""
    page = C.c_void_p(address)
    size = C.c_size_t(mmap.PAGESIZE)
    if sys.platform == "win32":
        _kernel.VirtualProtect(page, size, 1, C.byref(C.c_uint32()))  # PAGE_NOACCESS
    else:
        _libc.mprotect(page, size, 0)  # PROT_NONE


def call_on_foreign_thread(function: int, argument: int) -> None:
    """Calls a C function on a thread that Python has never seen, and waits without the GIL."""
    start = C.c_void_p(function)
    given = C.c_void_p(argument)
    if sys.platform == "win32":
        thread = C.c_void_p(_kernel.CreateThread(None, C.c_size_t(0), start, given, 0, None))
        _kernel.WaitForSingleObject(thread, -1)
        _kernel.CloseHandle(thread)
    else:
        thread = C.c_void_p()
        if error := _libc.pthread_create(C.byref(thread), None, start, given):
            raise OSError(error, os.strerror(error))
        _libc.pthread_join(thread, None)


def call_after_shutdown(function: int, argument: int) -> bool:
    """Has a C function called once the interpreter is gone, as a C++ static's destructor is.

    Returns False where the C library has no way to do that.
    """
    if sys.platform == "win32":
        return False
    else:
        register = _libc["__cxa_atexit"]
        return not register(C.c_void_p(function), C.c_void_p(argument), None)
