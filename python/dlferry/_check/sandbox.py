"""Runs jobs in a worker process, so that a crash or a hang is a result."""

import json
import os
import queue
import subprocess
import sys
import tempfile
import threading
import time
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any, Literal, Self

from . import system
from .verdict import Json, UsageError, shorten

_IMPORT_SECONDS = 300
_EXIT_SECONDS = 10
_POLL_SECONDS = 0.05
# Cases use a few megabytes. A library that believes a rank of two billion asks for 16 GiB.
_MEMORY_GROWTH_LIMIT = 2**30
# A thread pool started on import would rule out forking.
_ONE_THREAD = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "JE_ARROW_MALLOC_CONF": "background_thread:false",
}


@dataclass
class Failure(Exception):
    """How a job failed to give a result."""

    kind: Literal["crash", "hang"]
    detail: str

    def adding(self, words: str) -> "Failure":
        return Failure(self.kind, self.detail + words)


Outcome = Json | Failure


class _Worker:
    """A worker process and its present runner; `worker` has the protocol."""

    def __init__(self, arguments: Sequence[str]) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `close`)
        self._process = subprocess.Popen(
            [sys.executable, "-m", f"{__package__}.worker", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | _ONE_THREAD,
        )
        self._messages: queue.SimpleQueue[Json] = queue.SimpleQueue()
        self._input: Any = self._process.stdin
        self._runner: int | None = None
        self.is_gone = False
        threading.Thread(target=self._read, args=(self._process.stdout,), daemon=True).start()

    def _read(self, output: IO[bytes]) -> None:
        with output:
            for line in output:
                with suppress(ValueError):  # cut short by a crash
                    self._messages.put(json.loads(line))
        self._messages.put({"exit": self._process.wait(), "gone": True})

    def _send(self, message: object) -> None:
        with suppress(OSError):  # The worker has died, which the reader reports.
            os.write(self._input.fileno(), json.dumps(message).encode() + b"\n")

    def _receive(self, key: str, seconds: float) -> Any:
        """The value of the next message, which must be about `key`.

        Raises a Failure if the runner ends first, or takes too much time or memory.
        """
        deadline = time.monotonic() + seconds
        least = sys.maxsize
        while True:
            with suppress(queue.Empty):
                message = self._messages.get(timeout=_POLL_SECONDS)
                break
            size = system.resident_bytes(self._runner) if self._runner else 0
            least = min(least, size)
            if size - least > _MEMORY_GROWTH_LIMIT:
                self.stop_runner()
                raise Failure("crash", "stopped after taking more than 1 GiB of memory")
            if time.monotonic() > deadline:
                self.stop_runner()
                raise Failure("hang", f"no answer in {seconds:g} s")
        if "error" in message:
            raise UsageError(message["error"])
        if "exit" in message:
            self._ended(message)
        if key not in message:
            raise Failure("crash", system.describe_exit(message["exit"]))
        return message[key]

    def _ended(self, message: Json) -> None:
        self._runner = None
        self.is_gone = "gone" in message

    def expect(self, key: str, problem: str) -> Any:
        """Receives a message of the worker's start, where a failure is the fault of no job."""
        try:
            return self._receive(key, _IMPORT_SECONDS)
        except Failure as failure:
            raise UsageError(f"{problem}: {failure.detail}{self._last_words()}") from None

    def run(self, job: str, exits: bool, seconds: float) -> Outcome:
        if self._runner is None:
            self._send("start")
            self._runner = self.expect("pid", "the library does not survive its import")
        self._log.seek(0)
        self._log.truncate()
        self._send({"job": job, "exits": exits, "seconds": seconds})
        when = ""
        try:
            result: Json = self._receive("result", seconds)
            when = " at shutdown"
            if exits and (status := self._receive("exit", seconds)):
                raise Failure("crash", system.describe_exit(status))
        except Failure as failure:
            return failure.adding(when + self._last_words() if failure.kind == "crash" else when)
        return result

    def _last_words(self) -> str:
        """The line of the runner's output that is likeliest to say why it died."""
        self._log.seek(0)
        for line in self._log.read().decode(errors="replace").splitlines():
            if "fail" in line.lower() or "error" in line.lower():
                # C++ loggers put the time and the place first, up to a bracket.
                return f" ({shorten(line.split('] ', 1)[-1])})"
        return ""

    def stop_runner(self) -> None:
        if self._runner is None:
            return
        system.kill(self._runner)
        try:
            while "exit" not in (message := self._messages.get(timeout=_EXIT_SECONDS)):
                pass
        except queue.Empty:  # A process that the library forked holds the pipe open.
            message = {"gone": True}
        self._ended(message)

    def close(self) -> None:
        if self._runner is not None:
            system.kill(self._runner)
        self._process.kill()
        self._process.wait()
        self._input.close()
        self._log.close()


class Sandbox:
    """Runs jobs one after another in one process, and in a new one after a failure."""

    def __init__(self, arguments: Sequence[str], timeout: float) -> None:
        self._arguments = arguments
        self._timeout = timeout
        self._history: list[str] = []  # the jobs that the present runner has survived
        self.outcomes: dict[str, Outcome] = {}

    def __enter__(self) -> Self:
        self._start_worker()
        return self

    def __exit__(self, *error: object) -> None:
        self._worker.close()

    def _start_worker(self) -> None:
        self._worker = _Worker(self._arguments)
        try:
            self.ready = self._worker.expect("ready", "the import did not finish")
        except BaseException:
            self._worker.close()
            raise

    def attempt(self, job: str, exits: bool = False) -> Outcome:
        """Runs the job once. A failure may be the doing of an earlier job."""
        if self._worker.is_gone:
            self._worker.close()
            self._start_worker()
        outcome = self._worker.run(job, exits, self._timeout)
        self._history = [] if exits or isinstance(outcome, Failure) else [*self._history, job]
        return outcome

    def _restart(self) -> None:
        self._worker.stop_runner()
        self._history = []

    def _fails_after(self, earlier: Sequence[str], job: str, exits: bool) -> bool:
        self._restart()
        return any(
            isinstance(self.attempt(name, exits and name == job), Failure)
            for name in (*earlier, job)
        )

    def run(self, job: str, *, exits: bool = False) -> None:
        """Records the job's outcome, and corrects that of an earlier job found to have harmed it.

        With `exits`, the interpreter then has to shut down cleanly.
        """
        earlier = self._history
        failure = self.outcomes[job] = self.attempt(job, exits)
        if not isinstance(failure, Failure) or not earlier:
            return
        alone = self.outcomes[job] = self.attempt(job, exits)
        if isinstance(alone, Failure):
            return
        if self._fails_after(earlier, job, exits):
            # The culprit ends the shortest run of earlier jobs after which this job fails.
            def is_harmful(count: int) -> bool:
                return self._fails_after(earlier[:count], job, exits)

            count = bisect_left(range(len(earlier)), True, lo=1, key=is_harmful)
            self.outcomes[earlier[count - 1]] = failure.adding(f" later, in {job}")
        else:
            self.outcomes[job] = failure.adding(", in one run of three")
        self._restart()
