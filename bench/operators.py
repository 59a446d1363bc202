"""Times operators beside the frameworks' own kernels, and other ways to add one, as Markdown.

After the first row the process is confined to one core: XLA has no other switch for its threads.
"""

import itertools
import os
import resource
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import dlferry_example as example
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

SHAPE = (1024, 2048)
STEPS = 1000
CHAIN = 20


def small_calls(rounds: int) -> Iterator[Target]:
    for name, add, ones, dtypes, limit in [
        ("np.add", np.add, np.ones, jnp, 1.25),
        ("torch.add", torch.add, torch.ones, torch, 1.05),
        ("jnp.add", jnp.add, jnp.ones, jnp, 1.4),
    ]:
        for dtype in ("float16", "bfloat16", "float32", "float64"):
            with jax.enable_x64(dtype == "float64"):
                a, b = (ones((4, 4), dtype=getattr(dtypes, dtype)) for _ in range(2))
                calls = {0: partial(ops.axpy, 2.0, a, b), 1: partial(add, a, b)}
                times = best_times(calls, 20 * rounds)
            yield Target(f"`axpy`, 4 x 4 {dtype}, beside `{name}`", times[0], times[1], limit)


def between_torch_operations(rounds: int) -> Target:
    """PyTorch's threads still spin when the operator starts, and are needed again after it."""
    x, y = torch.randn(2, 256, 2048)

    def step(axpy: Callable[..., torch.Tensor]) -> torch.Tensor:
        return axpy(2.0, x * y, y) * y

    steps = {
        0: partial(step, ops.axpy),
        1: partial(step, lambda a, x, y: torch.add(y, x, alpha=a)),
    }
    times = best_times(steps, 5 * rounds)
    name = f"`axpy` between two PyTorch operations, on {torch.get_num_threads()} threads"
    return Target(f"{name}, beside `torch.add`", times[0], times[1], 1.1)


def recorded_call(rounds: int) -> Target:
    @torch.library.custom_op("bench::add", mutates_args=())
    def custom(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return example.add(x, y)

    custom.register_autograd(lambda _, grad: (grad, grad))
    a, b = (torch.ones(4, 4, requires_grad=True) for _ in range(2))
    times = best_times({0: partial(ops.axpy, 2.0, a, b), 1: partial(custom, a, b)}, 20 * rounds)
    return Target("the same recording grad, beside `custom_op`", times[0], times[1], 0.5)


def training_chain(rounds: int) -> Target:
    class ByHand(torch.autograd.Function):
        """Autograd is off in both methods, so the calls in them are direct."""

        @staticmethod
        def forward(ctx: Any, a: float, x: torch.Tensor, y: torch.Tensor) -> Any:
            ctx.a = a
            return ops.axpy(a, x, y)

        @staticmethod
        def backward(ctx: Any, given: torch.Tensor) -> Any:
            return None, ops.axpy(ctx.a - 1, given, given), ops.axpy(0.0, given, given)

    def chain(axpy: Callable[..., Any], x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        for _ in range(CHAIN):
            x = axpy(0.5, x, y)
        return x

    tensors = [torch.ones(4, 4) for _ in range(3)]
    ways = {"ours": ops.axpy, "by hand": ByHand.apply}
    calls = {name: torch_training(partial(chain, it), *tensors) for name, it in ways.items()}
    times = best_times(calls, 5 * rounds)
    name = f"{CHAIN} small calls with their backward, beside an `autograd.Function`"
    return Target(name, times["ours"], times["by hand"], 1.1)


def changing_scalar(rounds: int) -> Target:
    x = jnp.ones((4, 4))
    counter = itertools.count(1)

    def step(axpy: Callable[..., Any]) -> object:
        a = 1 / next(counter)
        return jax.grad(lambda y: axpy(a, y, x).sum())(x).block_until_ready()

    steps = {0: partial(step, ops.axpy), 1: partial(step, lambda a, x, y: a * x + y)}
    times = best_times(steps, rounds)
    return Target("eager `jax.grad` with a new scalar, beside `jnp`", times[0], times[1], 1.5)


def looping(step: Callable[..., Any]) -> Callable[[], object]:
    return waiting(
        lambda y: jax.lax.fori_loop(0, STEPS, lambda _, z: step(z, y), y), jnp.ones((4, 4))
    )


def loop_steps(rounds: int, peer: Path) -> Iterator[Target]:
    # Only this comparison needs the peers, which have an environment of their own.
    import jax_tvm_ffi
    import tvm_ffi

    result = jax.ShapeDtypeStruct((4, 4), jnp.float32)
    jax_tvm_ffi.register_ffi_target(
        "tvm", tvm_ffi.load_module(peer).axpy, ["attrs.a", "args", "rets"]
    )
    steps = {
        "dlferry": partial(ops.axpy, 0.5),
        "`pure_callback`": partial(jax.pure_callback, example.add, result),
        "jax-tvm-ffi": partial(jax.ffi.ffi_call("tvm", result), a=np.float64(0.5)),
    }

    times = best_times({name: looping(step) for name, step in steps.items()}, rounds)
    for name, limit in [("`pure_callback`", 0.01), ("jax-tvm-ffi", 1.0)]:
        ours, theirs = times["dlferry"] / STEPS, times[name] / STEPS
        yield Target(f"a step of `fori_loop`, beside {name}", ours, theirs, limit)


def torch_norms(rounds: int, dtype: str) -> Iterator[Target]:
    shapes = (SHAPE, SHAPE[1:], SHAPE)
    x, w, given = (torch.randn(shape).to(getattr(torch, dtype)) for shape in shapes)

    def own(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        return torch.rms_norm(x, SHAPE[1:], w, 1e-6)

    torch.compiler.reset()
    compiled = torch.compile(own, dynamic=False)
    calls = {
        "ours": partial(ops.rms_norm, x, w),
        "eager": partial(own, x, w),
        "compiled": partial(compiled, x, w),
        "ours, both": torch_training(ops.rms_norm, x, w, given),
        "compiled, both": torch_training(compiled, x, w, given),
    }
    times, name = best_times(calls, rounds), f"`rms_norm`, {dtype}"
    if dtype == "float16":
        yield Target(f"{name}, beside eager PyTorch", times["ours"], times["eager"], 0.4)
    yield Target(f"{name}, beside compiled PyTorch", times["ours"], times["compiled"], 1.1)
    yield Target("the same with its backward", times["ours, both"], times["compiled, both"], 1.1)


def jax_norms(rounds: int, dtype: str) -> Iterator[Target]:
    x, w, given = (
        jax.random.normal(jax.random.key(0), it, dtype) for it in (SHAPE, SHAPE[1:], SHAPE)
    )

    def own(x: jax.Array, w: jax.Array) -> jax.Array:
        wide = x.astype("float32")
        scale = jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + 1e-6)
        return (wide * scale * w).astype(x.dtype)

    calls = {}
    for name, norm in [("ours", ops.rms_norm), ("theirs", own)]:
        calls[name] = waiting(norm, x, w)
        calls[f"{name}, both"] = waiting(partial(jax_training, norm), x, w, given)
    times = best_times(calls, rounds)
    yield Target(f"`rms_norm`, {dtype}, beside jitted JAX", times["ours"], times["theirs"], 1.1)
    yield Target("the same with its backward", times["ours, both"], times["theirs, both"], 1.1)


def own_rows() -> Iterator[tuple[str, Callable[[], object]]]:
    """The operators alone, for beside.py."""
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    axpy = partial(ops.axpy, 2.0)
    small = np.ones((4, 4), np.float32)
    for name, make in [("NumPy", np.array), ("PyTorch", torch.tensor), ("JAX", jnp.array)]:
        yield f"axpy, 4 x 4, {name}", partial(axpy, make(small), make(small))
        yield f"rms_norm, 4 x 4, {name}", partial(ops.rms_norm, make(small), make(small[0]))
    yield "axpy, 4 x 4, float16", partial(axpy, small.astype("f2"), small.astype("f2"))
    yield "axpy, 4 x 4, broadcast", partial(axpy, small, small[0])
    yield "axpy, 4 x 4, out=", partial(axpy, small, small, out=small.copy())
    yield "top_k, 4 x 4", partial(ops.top_k, small, 2)
    leaves = [torch.ones(4, 4, requires_grad=True) for _ in range(3)]
    yield "axpy, 4 x 4, recording grad", partial(axpy, *leaves[:2])
    yield "axpy, 4 x 4, with its backward", torch_training(axpy, *leaves)
    yield f"{STEPS} steps of fori_loop", looping(partial(ops.axpy, 0.5))
    shapes = (SHAPE, SHAPE[1:], SHAPE)
    for dtype in ("float16", "bfloat16", "float32"):
        tensors = [torch.randn(shape).to(getattr(torch, dtype)) for shape in shapes]
        arrays = [jax.random.normal(jax.random.key(0), shape, dtype) for shape in shapes]
        name = f"rms_norm, {dtype}"
        yield f"{name}, PyTorch", partial(ops.rms_norm, *tensors[:2])
        yield f"{name}, PyTorch, with its backward", torch_training(ops.rms_norm, *tensors)
        yield f"{name}, JAX", waiting(ops.rms_norm, *arrays[:2])
        yield (
            f"{name}, JAX, with its backward",
            waiting(partial(jax_training, ops.rms_norm), *arrays),
        )


def backward_memory() -> None:
    """Prints the KiB by which a backward pass raises the peak, beyond its results."""

    def peak_after(rows: int) -> int:
        x, w = (torch.ones(it, dtype=torch.half, requires_grad=True) for it in [(rows, 2048), 2048])
        y = ops.rms_norm(x, w)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        torch.autograd.grad(y, (x, w), x.detach())
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before - x.nbytes // 1024

    peak_after(64)
    print(max(peak_after(1 << 15), 0))


def main() -> None:
    parser = argument_parser(__doc__, rounds=40)
    parser.add_argument("--peer", type=Path, help="tvm_ffi_axpy.cpp, compiled")
    parser.add_argument("--memory", action="store_true", help="measure only the backward's memory")
    options = parser.parse_args()
    rounds = options.rounds
    targets = [] if options.memory else [between_torch_operations(rounds)]
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    if options.memory:
        return backward_memory()
    print(describe_machine("numpy", "torch", "jax", "jax-tvm-ffi"))
    targets += [*small_calls(rounds), recorded_call(rounds), *loop_steps(rounds, options.peer)]
    targets.append(training_chain(rounds))
    targets.append(changing_scalar(rounds))
    for norms in (torch_norms, jax_norms):
        for dtype in ("float16", "bfloat16", "float32"):
            targets += norms(rounds, dtype)
    rows = [
        [it.name, f"{it.ours / 1e3:,.2f}", f"{it.theirs / 1e3:,.2f}", f"{it.ratio:.3f}"]
        for it in targets
    ]
    print_markdown(["Call", "dlferry, µs", "other, µs", "ratio"], rows)
    extra = int(subprocess.check_output([sys.executable, __file__, "--memory"]))
    print(f"\nThe backward pass of 32,768 x 2,048 float16 takes {extra} KiB beyond its results.")
    targets.append(Target("the backward's memory", extra, 2048, 1.0))
    print_missed(targets)
    write_json(options.json, {"targets": targets})


if __name__ == "__main__":
    main()
