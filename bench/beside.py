"""Times a benchmark's dlferry rows with the installed build and another, in alternating turns.

`make bench-calls BESIDE=COMMIT` builds the other and runs this. Each build has a process of its
own, since in one process both would use the borrow registry of whichever came first.
"""

import multiprocessing
import random
import statistics
import sys
from collections.abc import Iterator
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path

from timing import argument_parser, describe_machine, positive, print_table, stopwatch, write_json

# Each benchmark has `own_rows()`. These are the modules that they time.
BENCHMARKS = {
    "calls": "dlferry_example",
    "conversions": "dlferry",
    "copies": "dlferry",
    "loops": "dlferry_example",
    "operators": "dlferry_operators",
}
# A row this quick gets many times the rounds, which cost little.
QUICK_NS = 500_000
QUICK_FACTOR = 30

Times = tuple[float, float]  # nanoseconds with the installed build, and with the other


def serve(connection: Connection, benchmark: str, folder: Path | None) -> None:
    """Sends the module's path, then each row's name, and a time for each True that it receives."""
    if folder:
        sys.path.insert(0, str(folder))
    connection.send(import_module(BENCHMARKS[benchmark]).__file__)
    for name, call in import_module(benchmark).own_rows():
        time = stopwatch(call)
        connection.send(name)
        while connection.recv():
            connection.send(time())
    connection.send(None)


def compare(benchmark: str, folder: Path, rounds: int) -> Iterator[tuple[str, Times]]:
    """Starts two fresh processes, and yields the fastest turn of each for every row."""
    context = multiprocessing.get_context("spawn")
    workers = []
    for build in (None, folder):
        here, there = context.Pipe()
        context.Process(target=serve, args=(there, benchmark, build), daemon=True).start()
        there.close()
        workers.append(here)
    installed, other = (Path(worker.recv()) for worker in workers)
    if installed.is_relative_to(folder) or not other.is_relative_to(folder):
        sys.exit(f"expected just the second of {installed} and {other} to be in {folder}")

    def take_turns(count: int, best: list[float]) -> None:
        for _ in range(count):
            for side in random.sample([0, 1], 2):
                workers[side].send(True)
                best[side] = min(best[side], workers[side].recv())

    while (names := {worker.recv() for worker in workers}) != {None}:
        [name] = names
        best = [float("inf")] * 2
        take_turns(rounds, best)
        if max(best) < QUICK_NS:
            take_turns(rounds * (QUICK_FACTOR - 1), best)
        yield name, (best[0], best[1])
        for worker in workers:
            worker.send(False)


def main() -> None:
    parser = argument_parser(__doc__, rounds=5)
    parser.add_argument("benchmark", choices=BENCHMARKS)
    parser.add_argument("folder", type=Path, help="where the other build is installed")
    parser.add_argument(
        "--runs", type=positive, default=3, metavar="N", help="pairs of processes (default: 3)"
    )
    args = parser.parse_args()
    rounds = args.rounds
    machine = describe_machine("numpy", "torch", "jax")
    print(machine)
    print(f"Medians of {args.runs} runs, each the fastest of {rounds} rounds", end=" ")
    print(f"({rounds * QUICK_FACTOR} for quick rows).", flush=True)

    # Where a process's memory happens to lie shifts its times, so one pair is not enough.
    runs = [dict(compare(args.benchmark, args.folder.resolve(), rounds)) for _ in range(args.runs)]
    rows = {}
    for name in runs[0]:
        times = [run[name] for run in runs]
        ratios = [installed / other for installed, other in times]
        rows[name] = {
            "ns": statistics.median(installed for installed, _ in times),
            "other_ns": statistics.median(other for _, other in times),
            "ratio": statistics.median(ratios),
            "lowest": min(ratios),
            "highest": max(ratios),
        }
    print_table(
        ["", "this tree, ns", f"{args.folder.name}, ns", "ratio", "lowest", "highest"],
        (
            [name, *(f"{v:,.0f}" if key.endswith("ns") else f"{v:.2f}" for key, v in row.items())]
            for name, row in rows.items()
        ),
    )
    mean = statistics.geometric_mean(row["ratio"] for row in rows.values())
    print(f"\nGeometric mean of the ratios: {mean:.3f}. Above 1, this tree is slower.")
    write_json(args.json, {"machine": machine, "rounds": rounds, "runs": args.runs, "rows": rows})


if __name__ == "__main__":
    main()
