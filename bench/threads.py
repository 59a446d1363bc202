"""How many more calls two threads make than one, on separate arrays and without a GIL.

One thread and two take turns for many short rounds, and the median of each counts. The best would
mislead: on a shared machine, one core is often briefly faster, and two at once seldom are. A loop
of plain Python shows what the machine allows.
"""

import sys
import threading
import time
from collections.abc import Callable
from itertools import repeat
from statistics import median
from typing import Any

import dlferry_example as ex
import numpy as np
import timing
import torch

AIM = 1.6
ROUND_SECONDS = 2e-3

Call = tuple[Callable[..., object], tuple[Any, ...]]


def array() -> Any:
    return np.ones((4, 4), "f4")


REFERENCE = "plain Python"
# Each thread makes its own arguments.
CASES: dict[str, Callable[[], Call]] = {
    REFERENCE: lambda: (len, ([],)),
    "read NumPy": lambda: (ex.first, (array(),)),
    "write NumPy": lambda: (ex.scale_, (array(), 1.0)),
    "keep NumPy": lambda: (ex.total, (array(),)),
    "add NumPy, return NumPy": lambda: (ex.add, (array(), array())),
    "read PyTorch": lambda: (ex.first, (torch.ones(4, 4),)),
    "return Tensor": lambda: (ex.ones, (16,)),
}


def calls_per_second(make: Callable[[], Call], count: int, threads: int) -> float:
    """From the first thread's start to the last one's end, so taking turns gains nothing."""
    ready: list[None] = []
    moments: list[float] = []

    def work() -> None:
        function, arguments = make()
        function(*arguments)
        ready.append(None)
        while len(ready) < threads:  # Waking from a barrier would take a good part of a round.
            pass
        start = time.perf_counter()
        for _ in repeat(None, count):
            function(*arguments)
        moments.extend([start, time.perf_counter()])

    workers = [threading.Thread(target=work) for _ in range(threads)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    return threads * count / (max(moments) - min(moments))


def measure(make: Callable[[], Call], rounds: int) -> tuple[float, float]:
    function, arguments = make()
    function(*arguments)  # An error shows here, rather than on a thread.
    count = int(max(calls_per_second(make, 1000, 1) for _ in range(5)) * ROUND_SECONDS)
    rates = [[calls_per_second(make, count, threads) for threads in (1, 2)] for _ in range(rounds)]
    one, two = map(median, zip(*rates, strict=True))
    return one, two


def main() -> None:
    options = timing.argument_parser(__doc__, rounds=300).parse_args()
    if getattr(sys, "_is_gil_enabled", lambda: True)():
        sys.exit("expected a free-threaded Python with the GIL off; run `make bench-threads`")
    print(timing.describe_machine("numpy", "torch"))
    rates = {name: measure(make, options.rounds) for name, make in CASES.items()}
    rows = []
    for name, (one, two) in rates.items():
        result = "" if name == REFERENCE else "met" if two / one >= AIM else "MISSED"
        rows.append([name, f"{one / 1e6:.2f}", f"{two / 1e6:.2f}", f"{two / one:.2f}", result])
    timing.print_table(["Million calls a second", "1 thread", "2", "ratio", f"{AIM} x"], rows)
    timing.write_json(options.json, rates)


if __name__ == "__main__":
    main()
