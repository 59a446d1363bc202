"""Runs jobs in a worker process, so that a crash or a hang is a result."""

import json
import os
import queue
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import IO, Any, Literal, Self

from . import system
from .verdict import UsageError, shorten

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


@dataclass(frozen=True)
class Failure:
    """How a job failed to give a result."""

    kind: Literal["crash", "hang"]
    detail: str


Outcome = dict[str, Any] | Failure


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
        self._messages: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self._runner: int | None = None
        threading.Thread(target=self._read, args=(self._process.stdout,), daemon=True).start()

    def _read(self, output: IO[bytes]) -> None:
        with output:
            for line in output:
                with suppress(ValueError):  # cut short by a crash
                    self._messages.put(json.loads(line))
        self._messages.put({"exit": self._process.wait(), "gone": True})

    def _send(self, message: object) -> None:
        assert self._process.stdin
        with suppress(OSError):  # The worker has died, which the reader reports.
            os.write(self._process.stdin.fileno(), json.dumps(message).encode() + b"\n")

    def _receive(self, seconds: float) -> dict[str, Any] | Failure:
        """The next message. The runner is killed if it takes too much time or memory first."""
        deadline, least = time.monotonic() + seconds, sys.maxsize
        while True:
            with suppress(queue.Empty):
                message = self._messages.get(timeout=_POLL_SECONDS)
                break
            size = system.resident_bytes(self._runner) if self._runner else 0
            least = min(least, size)
            if size - least > _MEMORY_GROWTH_LIMIT:
                self.stop_runner()
                return Failure("crash", "stopped after taking more than 1 GiB of memory")
            if time.monotonic() > deadline:
                self.stop_runner()
                return Failure("hang", f"no answer in {seconds:g} s")
        if "error" in message:
            raise UsageError(message["error"])
        if "exit" in message:
            self._ended(message)
        return message

    def _ended(self, message: dict[str, Any]) -> None:
        self._runner = None
        if "gone" in message:
            self.close()

    @property
    def closed(self) -> bool:
        return self._process.stdin is None or self._process.stdin.closed

    def _expect(self, key: str, seconds: float) -> Any:
        """The value of the next message, or a Failure if the process ends instead."""
        message = self._receive(seconds)
        if isinstance(message, Failure):
            return message
        if key in message:
            return message[key]
        return Failure("crash", system.describe_exit(message["exit"]))

    def wait_until_ready(self) -> dict[str, Any]:
        ready: Outcome = self._expect("ready", _IMPORT_SECONDS)
        if isinstance(ready, Failure):
            raise UsageError(f"the import did not finish: {ready.detail}{self.last_words()}")
        return ready

    def run(self, job: str, exits: bool, seconds: float) -> Outcome:
        if self._runner is None:
            self._send("start")
            runner = self._expect("pid", _IMPORT_SECONDS)
            if isinstance(runner, Failure):
                raise UsageError(f"the library does not survive its import: {runner.detail}")
            self._runner = runner
        self._log.seek(0)
        self._log.truncate()
        self._send({"job": job, "exits": exits, "seconds": seconds})
        outcome: Outcome = self._expect("result", seconds)
        if exits and not isinstance(outcome, Failure) and (end := self._expect("exit", seconds)):
            crash = Failure("crash", system.describe_exit(end)) if isinstance(end, int) else end
            outcome = replace(crash, detail=f"{crash.detail} at shutdown")
        if isinstance(outcome, Failure) and outcome.kind == "crash":
            return replace(outcome, detail=outcome.detail + self.last_words())
        return outcome

    def last_words(self) -> str:
        """The line of the runner's output that is likeliest to say why it died."""
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").splitlines()
        telling = [line for line in lines if any(w in line.lower() for w in ("fail", "error"))]
        # C++ loggers put the time and the place first, up to a bracket.
        return f" ({shorten(telling[0].split('] ', 1)[-1])})" if telling else ""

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
            self._runner = None
        self._process.kill()
        self._process.wait()
        if self._process.stdin:
            self._process.stdin.close()

    def discard(self) -> None:
        self.close()
        self._log.close()


class Sandbox:
    """Runs jobs one after another in one process, and in a new one after a failure."""

    def __init__(self, arguments: Sequence[str], timeout: float) -> None:
        self._arguments, self._timeout = arguments, timeout
        self._history: list[str] = []  # the jobs that the present runner has survived
        self.outcomes: dict[str, Outcome] = {}

    def __enter__(self) -> Self:
        self._start_worker()
        return self

    def __exit__(self, *error: object) -> None:
        self._worker.discard()

    def _start_worker(self) -> None:
        self._worker = _Worker(self._arguments)
        try:
            self.ready = self._worker.wait_until_ready()
        except BaseException:
            self._worker.discard()
            raise

    def attempt(self, job: str, exits: bool = False) -> Outcome:
        """Runs the job once. A failure may be the doing of an earlier job."""
        if self._worker.closed:
            self._worker.discard()
            self._start_worker()
        outcome = self._worker.run(job, exits, self._timeout)
        self._history = [] if exits or isinstance(outcome, Failure) else [*self._history, job]
        return outcome

    def _restart(self) -> None:
        self._worker.stop_runner()
        self._history = []

    def _fails_after(self, earlier: Sequence[str], job: str, exits: bool) -> bool:
        self._restart()
        steps = [*((name, False) for name in earlier), (job, exits)]
        return any(isinstance(self.attempt(*step), Failure) for step in steps)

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
            # The culprit ends the shortest run of earlier jobs after which this one fails.
            harmless, harmful = 0, len(earlier)
            while harmful - harmless > 1:
                middle = (harmless + harmful) // 2
                if self._fails_after(earlier[:middle], job, exits):
                    harmful = middle
                else:
                    harmless = middle
            detail = f"{failure.detail} later, in {job}"
            self.outcomes[earlier[harmful - 1]] = replace(failure, detail=detail)
        else:
            self.outcomes[job] = replace(failure, detail=f"{failure.detail}, in one run of three")
        self._restart()
