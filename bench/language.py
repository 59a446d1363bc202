"""Times the example operators and their gradients beside PyTorch, JAX and Numba, as Markdown.

Ours are called through PyTorch. Numba has no bfloat16, so it always gets float32. After the table
for two threads the process is confined to one core: XLA has no other switch for its threads.
"""

import argparse
import itertools
import multiprocessing
import os
import re
import statistics
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import dlferry_operators as ops
import jax
import jax.numpy as jnp
import numpy as np
import torch
from passes import jax_training, torch_training, waiting
from timing import (
    Target,
    argument_parser,
    best_times,
    describe_machine,
    print_markdown,
    print_missed,
    write_json,
)

ELEMENTS = 1 << 21
LENGTHS = (8, 33, 200, 768, 4096, 50_000)
DTYPES = ("float32", "bfloat16")
ELEMENTWISE = ("gelu", "swiglu", "kepler")
ROWS = ("softmax", "rms_norm", "layer_norm", "cross_entropy")
LAYERS = ("gelu", "swiglu", *ROWS)
LOOPS = ("returns", "kepler", "soft_dtw")
# These need the extension of bench/kernels, so `--ours` runs them only if they are named.
EXTRAS = ("tape", "memory")
NAMES = (*LAYERS, *LOOPS, "lookup", "threads", *EXTRAS)

Calls = dict[str, Callable[[], Any]]


@dataclass
class Race:
    """Calls to time in turns. The first is ours, and is compared with the best of the others."""

    name: str
    elements: int
    calls: Calls


@dataclass
class Report:
    options: argparse.Namespace
    targets: list[Target] = field(default_factory=list)
    nanoseconds: dict[str, dict[str, dict[str, float]]] = field(default_factory=dict)

    def chosen(self, *names: str) -> list[str]:
        usual = [name for name in NAMES if not (self.options.ours and name in EXTRAS)]
        return [name for name in names if name in (self.options.only or usual)]

    def cases(self, *names: str) -> Iterator[tuple[str, str, int]]:
        """Each chosen operator, dtype and row length. An elementwise operator sees no rows."""
        for name, dtype in itertools.product(self.chosen(*names), DTYPES):
            for length in (768,) if name in ELEMENTWISE else LENGTHS:
                yield name, dtype, length

    def table(
        self, title: str, races: Iterable[Race], limit: float, mean_limit: float | None = None
    ) -> None:
        rows, targets = {}, []
        for race in races:
            times = best_times(race.calls, self.options.rounds)
            rows[race.name] = {key: time / race.elements for key, time in times.items()}
            ours, *others = rows[race.name].values()
            if others:
                targets.append(Target(f"{title}: {race.name}", ours, min(others), limit))
        if not rows:
            return
        header = ["ns for each element", *next(iter(rows.values()))]
        lines = [[name, *(f"{it:.3f}" for it in times.values())] for name, times in rows.items()]
        if targets:
            mean = statistics.geometric_mean(target.ratio for target in targets)
            header.append("ratio")
            lines = [[*line, f"{it.ratio:.2f}"] for line, it in zip(lines, targets, strict=True)]
            lines.append(["geometric mean", *[""] * (len(header) - 2), f"{mean:.2f}"])
            if mean_limit:
                targets.append(Target(f"{title}: the geometric mean", mean, 1, mean_limit))
        print(f"\n### {title}")
        print_markdown(header, lines)
        self.targets += targets
        self.nanoseconds[title] = rows


def normal(dtype: str, *shape: int) -> torch.Tensor:
    return torch.randn(shape).to(getattr(torch, dtype))


def arguments_of(name: str, dtype: str, length: int, elements: int = ELEMENTS) -> list[Any]:
    """Arguments for about `elements` values, or for that many cells of `soft_dtw`'s tables."""
    rows = elements // length
    x = normal(dtype, rows, length)
    match name:
        case "swiglu":
            return [x, torch.randn_like(x)]
        case "rms_norm":
            return [x, normal(dtype, length)]
        case "layer_norm":
            return [x, normal(dtype, length), normal(dtype, length)]
        case "cross_entropy":
            return [x, torch.randint(length, (rows,))]
        case "returns":
            return [x, torch.rand(x.shape) < 0.01, 0.99]
        case "kepler":
            return [(torch.rand(x.shape) * most).to(x.dtype) for most in (2 * torch.pi, 0.95)]
        case "soft_dtw":
            other = min(length, rows)
            return [normal(dtype, rows // other, other), normal(dtype, rows // other, length), 1.0]
    return [x]


def label(name: str, dtype: str, length: int) -> str:
    return f"`{name}`, {dtype}" + ("" if name in ELEMENTWISE else f", rows of {length:,}")


def as_numpy(array: Any) -> Any:
    return np.asarray(array.double() if isinstance(array, torch.Tensor) else array, np.float64)


def agreeing(name: str, dtype: str, calls: Calls) -> Calls:
    """Returns the calls, after checking that each gives what ours does."""
    # Eager PyTorch sums a weight's gradient in bfloat16, and can be wrong by more than half. So in
    # bfloat16 only the first gradient is compared.
    tolerance, count = (1e-4, None) if dtype == "float32" else (2e-2, 1)
    ours, *others = ([*map(as_numpy, jax.tree.leaves(call()))] for call in calls.values())
    for peer, theirs in zip(list(calls)[1:], others, strict=True):
        # JAX returns the result in front of the gradients, or it would not compute it.
        for our, their in zip(ours[:count], theirs[-len(ours) :][:count], strict=True):
            error = np.linalg.norm(our - their) / np.linalg.norm(their)
            if not error <= tolerance:
                raise SystemExit(f"{name} differs from {peer} by {error:.1e}")
    return calls


def as_jax(tensor: torch.Tensor) -> jax.Array:
    return jnp.asarray(
        as_numpy(tensor), str(tensor.dtype).removeprefix("torch.").replace("64", "32")
    )


def framework_calls(name: str, tensors: list[torch.Tensor], given: torch.Tensor | None) -> Calls:
    """The forward pass, and the backward pass too if the result's gradient is `given`."""
    peers = import_module("language_peers")
    torch.compiler.reset()
    ways = {"eager": peers.TORCH[name], "compiled": torch.compile(peers.TORCH[name], dynamic=False)}
    arrays = [as_jax(it) for it in tensors]
    if given is None:
        calls: Calls = {way: partial(function, *tensors) for way, function in ways.items()}
        return calls | {"JAX": waiting(peers.JAX[name], *arrays)}
    # PyTorch's loss has the dtype of its logits.
    calls = {way: torch_training(it, *tensors, given.to(tensors[0])) for way, it in ways.items()}
    return calls | {"JAX": waiting(partial(jax_training, peers.JAX[name]), *arrays, as_jax(given))}


def beside_frameworks(report: Report, with_backward: bool) -> Iterator[Race]:
    for name, dtype, length in report.cases(*LAYERS):
        operator, tensors = getattr(ops, name), arguments_of(name, dtype, length)
        given = torch.randn_like(operator(*tensors)) if with_backward else None
        ours = (
            partial(operator, *tensors)
            if given is None
            else torch_training(operator, *tensors, given)
        )
        calls = {"dlferry": ours}
        if not report.options.ours:
            calls |= framework_calls(name, tensors, given)
        title = label(name, dtype, length)
        yield Race(title, tensors[0].numel(), agreeing(title, dtype, calls))


def as_numba(argument: torch.Tensor | float) -> Any:
    if isinstance(argument, float):
        return np.float32(argument)
    return (argument.float() if argument.is_floating_point() else argument).numpy()


def beside_numba(report: Report) -> Iterator[Race]:
    for name, dtype, length in report.cases(*LOOPS):
        arguments = arguments_of(name, dtype, length)
        calls: Calls = {"dlferry": partial(getattr(ops, name), *arguments)}
        if not report.options.ours:
            peer = import_module("language_peers").NUMBA[name]
            calls["Numba"] = partial(peer, *map(as_numba, arguments))
        elements = arguments[0].numel() * (length if name == "soft_dtw" else 1)
        title = label(name, dtype, length)
        yield Race(title, elements, agreeing(title, dtype, calls))


def beside_by_hand(report: Report) -> Iterator[Race]:
    for name, dtype, length in [] if report.options.ours else report.cases("rms_norm"):
        x, w = arguments_of(name, dtype, length)
        ways = {
            "derived": ops.rms_norm,
            "by hand": import_module("dlferry_kernels").rms_norm_by_hand,
        }
        given = torch.randn_like(x)
        calls = {way: torch_training(operator, x, w, given) for way, operator in ways.items()}
        title = label(name, dtype, length)
        yield Race(title, x.numel(), agreeing(title, dtype, calls))


def large_and_small_tables(report: Report) -> Iterator[Race]:
    for _, dtype, points in itertools.product(report.chosen("lookup"), DTYPES, (1 << 16, 1 << 20)):
        calls = {}
        for size in (65_536, 256):
            table = normal(dtype, size)
            x = (torch.rand(points) * size).to(table.dtype)
            calls[f"table of {size:,}"] = torch_training(
                ops.lookup, table, x, normal(dtype, points)
            )
        yield Race(f"`lookup`, {dtype}, {points:,} points", points, calls)


def on_threads(count: int, call: Callable[[], Any]) -> Any:
    torch.set_num_threads(count)
    return call()


def two_threads_and_one(report: Report) -> Iterator[Race]:
    length = 1 << 24
    for _, name, dtype in itertools.product(report.chosen("threads"), ROWS, DTYPES):
        call = partial(getattr(ops, name), *arguments_of(name, dtype, length, length))
        calls: Calls = {"two": partial(on_threads, 2, call), "one": partial(on_threads, 1, call)}
        yield Race(f"`{name}`, {dtype}", length, calls)


def tape_and_forward(report: Report) -> Iterator[Race]:
    for _, dtype in itertools.product(report.chosen("tape"), DTYPES):
        taped = import_module("dlferry_kernels").soft_dtw
        a, b, given = normal(dtype, 16, 128), normal(dtype, 16, 128), normal(dtype, 16)
        both = torch_training(taped, a, b, given)
        by_hand = torch_training(ops.soft_dtw, a, b, given)
        agreeing("the tape", dtype, {"tape": both, "the hand-written gradient": by_hand})
        calls: Calls = {"with the backward": both, "forward": partial(taped, a, b)}
        yield Race(f"`soft_dtw`, {dtype}, 128 x 128", a.numel() * 128, calls)


def extra_kibibytes(module: str, name: str, dtype: str, *shapes: tuple[int, ...]) -> int:
    """How far a forward and a backward pass raise a new process's peak, beyond their results."""

    def status(line: str) -> int:
        return int(re.findall(rf"{line}:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    torch.set_num_threads(1)
    operator = getattr(import_module(module), name)
    *inputs, given = (torch.ones(shape, dtype=getattr(torch, dtype)) for shape in shapes)
    # A small pass loads the code, which would otherwise be counted.
    torch_training(operator, *(it[(slice(2),) * it.ndim] for it in (*inputs, given)))()
    before = status("VmRSS")
    gradients = torch_training(operator, *inputs, given)()
    results = sum(it.nbytes for it in (given, *gradients)) // 1024
    return max(status("VmHWM") - before - results, 0)


def memory(report: Report) -> None:
    def measured(*arguments: Any) -> int:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            return pool.apply(extra_kibibytes, arguments)

    targets = []
    for dtype, shape in itertools.product(DTYPES, [(32_768, 2048), (1024, 50_000)]):
        extra = measured("dlferry_operators", "rms_norm", dtype, shape, shape[1:], shape)
        name = f"`rms_norm`, {dtype}, {shape[0]:,} x {shape[1]:,}, beside 2 MiB"
        targets.append(Target(name, extra, 2048, 1.0))
    many, one = (
        measured("dlferry_kernels", "soft_dtw", "float32", (pairs, 128), (pairs, 128), (pairs,))
        for pairs in (256, 1)
    )
    targets.append(Target("the tape of 256 warps of 128 x 128, beside that of one", many, one, 2.0))
    print("\n### Peak memory of the forward and backward passes, beyond their results")
    print_markdown(
        ["KiB", "dlferry", "other"], [[t.name, f"{t.ours:,}", f"{t.theirs:,}"] for t in targets]
    )
    report.targets += targets


def main() -> None:
    parser = argument_parser(__doc__, rounds=10)
    parser.add_argument("--only", action="append", choices=NAMES, help="can be repeated")
    parser.add_argument("--ours", action="store_true", help="time no peers, which is quick")
    report = Report(parser.parse_args())
    torch.manual_seed(0)
    print(describe_machine("torch", *([] if report.options.ours else ["jax", "numba"])))

    report.table("One row of 2^24 values on two threads", two_threads_and_one(report), 0.6)
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    report.table("Forward", beside_frameworks(report, with_backward=False), 1.1, 1.0)
    report.table("Forward and backward", beside_frameworks(report, with_backward=True), 1.5, 1.1)
    report.table("Loops", beside_numba(report), 1.0)
    report.table("A derived gradient beside a hand-written one", beside_by_hand(report), 1.25)
    report.table("A gradient that accumulates", large_and_small_tables(report), 3.0)
    report.table("The tape", tape_and_forward(report), 4.0)
    if report.chosen("memory"):
        memory(report)
    print_missed(report.targets)
    write_json(report.options.json, {"targets": report.targets, "nanoseconds": report.nanoseconds})


if __name__ == "__main__":
    main()
