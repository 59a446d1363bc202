"""The process that imports libraries and runs jobs: `python -m dlferry._check.worker MODE NAME...`.

It takes and gives one JSON value a line. After the imports it sends `ready`, then answers `start`
with the `pid` of a runner. The runner answers each job with a `result`, until it dies. Where that
is safe the runner is a fork, so that the next one needs no imports; then this process reports its
`exit` and waits for another `start`. Elsewhere this process is the runner.
"""

import faulthandler
import gc
import json
import os
import sys
from functools import partial
from typing import Any

from . import consumer, deleters, exchange, frameworks, malformed, pairs, producer, system
from .library import Library
from .verdict import Case, Job, Json, UsageError, Verdict, describe


class _Channel:
    """The standard input and output, moved out of the way of libraries that use them."""

    def __init__(self) -> None:
        # Unbuffered, since runners share them with this process.
        self._input = os.fdopen(os.dup(0), "rb", buffering=0)
        self._output = os.fdopen(os.dup(1), "wb")
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)

    def send(self, **message: Any) -> None:
        self._output.write(json.dumps(message).encode() + b"\n")
        self._output.flush()

    def receive(self) -> Any:
        line = self._input.readline()
        if not line:
            os._exit(0)
        return json.loads(line)


def _judge(case: Case, lib: Library) -> Json:
    try:
        verdict = Verdict("pass", case.run(lib, *case.arguments) or "")
    except Verdict as raised:
        verdict = raised
    except UsageError:
        raise
    except BaseException as error:
        verdict = Verdict(case.on_failure, describe(error))
    return {"status": verdict.status, "rule": verdict.rule or case.rule, "detail": str(verdict)}


def _prepare_check(name: str) -> tuple[Json, dict[str, Job]]:
    lib = frameworks.load(name)
    cases: list[Case] = []
    # Some of the producer's cases build on the consumer's. Malformed input, which is the likeliest
    # to damage the process, comes last.
    consumer.add_cases(cases)
    producer.add_cases(cases, lib)
    deleters.add_cases(cases)
    exchange.add_cases(cases, lib)
    malformed.add_cases(cases)
    # The sandbox gets each case without its code, which JSON cannot hold.
    listed = [vars(case) | {"run": None, "arguments": None} for case in cases]
    jobs: dict[str, Job] = {case.name: partial(_judge, case, lib) for case in cases}
    return {"version": lib.version, "cases": listed}, jobs


def _run_jobs(channel: _Channel, jobs: dict[str, Job]) -> None:
    channel.send(pid=os.getpid())
    while True:
        faulthandler.cancel_dump_traceback_later()
        request = channel.receive()
        # Ends a hung runner whose sandbox was killed before it could.
        faulthandler.dump_traceback_later(min(request["seconds"] * 2 + 10, 10**6), exit=True)
        try:
            result = jobs[request["job"]]()
        except UsageError as error:
            channel.send(error=str(error))
            continue
        # Whatever the job dropped is released now, so that a crash in doing so is its own.
        gc.collect()
        channel.send(result=result)
        if request["exits"]:
            return


def _main(mode: str, names: list[str]) -> None:
    channel = _Channel()
    system.crash_quietly()
    try:
        ready, jobs = _prepare_check(*names) if mode == "check" else pairs.prepare(names)
    except UsageError as error:
        channel.send(error=str(error))
        return
    # Cases collect garbage often, and need not walk a framework's modules each time.
    gc.freeze()
    channel.send(ready=ready)
    while True:
        if channel.receive() != "start":
            continue  # a job that the last runner did not live to read
        if sys.platform == "linux" and system.can_fork() and (runner := os.fork()):
            channel.send(exit=os.waitstatus_to_exitcode(os.waitpid(runner, 0)[1]))
        else:
            return _run_jobs(channel, jobs)


if __name__ == "__main__":
    _main(sys.argv[1], sys.argv[2:])
