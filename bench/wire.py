"""What encoding, decoding, saving and sending a tensor cost, beside the peers.

`make bench-wire` runs this.
"""

import multiprocessing
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import dlferry
import numpy as np
import safetensors.numpy
import torch
import torch.multiprocessing
from dlferry import rlmesh
from timing import Target, argument_parser, best_times, describe_machine, print_targets, write_json

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

# Two timings of the same work differ by up to this on a busy machine.
SAME = 1.2

SAVE_SCRIPT = """
import resource, sys, dlferry, numpy as np
save, x = dlferry.save, np.full((8192, 8192), 1, np.float32).T
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
save(sys.argv[1], {"x": x})
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""


def matrix(nbytes: int) -> Any:
    return np.random.default_rng(0).random((nbytes // 1024, 256), np.float32)


def check(name: str, result: Any, expected: Any) -> None:
    if not np.array_equal(np.from_dlpack(result), expected):
        sys.exit(f"{name} gave other values")


def encoding(rounds: int) -> list[Target]:
    x = matrix(64 * MIB)
    spec = rlmesh.Spec.of(x)
    check("dumps", safetensors.numpy.load(dlferry.dumps({"x": x}))["x"], x)
    check("encode_value", rlmesh.decode_value(rlmesh.encode_value([x]), [spec])[0], x)
    ours: dict[str, Callable[[], object]] = {
        "dumps": partial(dlferry.dumps, {"x": x}),
        "rlmesh.encode_leaf": partial(rlmesh.encode_leaf, x),
        "rlmesh.encode_value": partial(rlmesh.encode_value, [x]),
    }
    peers = {"copy": partial(x.copy), "safetensors": partial(safetensors.numpy.save, {"x": x})}
    ms = {name: ns / 1e6 for name, ns in best_times(ours | peers, rounds).items()}
    return [
        *(Target(f"{name} of 64 MiB / ndarray.copy", ms[name], ms["copy"], 1.2) for name in ours),
        Target("dumps of 64 MiB / safetensors", ms["dumps"], ms["safetensors"], 1.0),
    ]


def decoders(nbytes: int, folder: Path) -> dict[str, Callable[[], Any]]:
    x, path = matrix(nbytes), folder / str(nbytes)
    dlferry.save(path, {"x": x})
    buffers: list[pickle.PickleBuffer] = []
    pickled = pickle.dumps(dlferry.from_dlpack(x), 5, buffer_callback=buffers.append)
    calls: dict[str, Callable[[], Any]] = {
        "loads": partial(dlferry.loads, path.read_bytes()),
        "load": partial(dlferry.load, path),
        "rlmesh.decode_leaf": partial(rlmesh.decode_leaf, x.tobytes(), rlmesh.Spec.of(x)),
        "pickle.loads, out of band": partial(pickle.loads, pickled, buffers=buffers),
    }
    for name, call in calls.items():
        check(name, result["x"] if isinstance(result := call(), dict) else result, x)
    return calls


def decoding(rounds: int, folder: Path) -> list[Target]:
    small, large = decoders(KIB, folder), decoders(64 * MIB, folder)
    calls = {(name, "small"): small[name] for name in small}
    ns = best_times(calls | {(name, "large"): large[name] for name in large}, 10 * rounds)
    return [
        Target(f"{name}: 64 MiB / 1 KiB", ns[name, "large"] / 1e3, ns[name, "small"] / 1e3, SAME)
        for name in small
    ]


def worker(connection: Connection) -> None:
    """Answers each tensor with its last element, once it has let go of the memory."""
    while (x := connection.recv()) is not None:
        last = x[-1].tolist()
        del x
        connection.send(last)


def sending(rounds: int) -> list[Target]:
    here, there = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=worker, args=(there,))
    process.start()
    there.close()

    def send(x: Any) -> None:
        here.send(x)
        if here.recv() != 7:
            sys.exit("the worker saw other values")

    calls = {}
    for size in (KIB, GIB):
        source = torch.full((size,), 7, dtype=torch.uint8)
        calls["ours", size] = partial(send, dlferry.from_dlpack(source).share())
        calls["torch", size] = partial(send, source.share_memory_())
    us = {key: ns / 1e3 for key, ns in best_times(calls, 10 * rounds).items()}
    here.send(None)
    process.join()
    return [
        Target("send shared: 1 GiB / 1 KiB", us["ours", GIB], us["ours", KIB], SAME),
        Target("send shared 1 GiB / torch.multiprocessing", us["ours", GIB], us["torch", GIB], 1.0),
    ]


def saving(folder: Path) -> list[Target]:
    """Measures the growth of a new process's peak memory."""
    # A process starts with its parent's peak, so a small one goes in between.
    command = ["sh", "-c", '"$@"; exit', "sh", sys.executable, "-c", SAVE_SCRIPT, str(folder / "x")]
    unit = 1 if sys.platform == "darwin" else KIB
    growth = int(subprocess.check_output(command)) * unit / MIB
    return [Target("extra memory to save 256 MiB, transposed", growth, 16, 1.0)]


def main() -> None:
    arguments = argument_parser(__doc__, rounds=30).parse_args()
    machine = describe_machine("numpy", "safetensors", "torch")
    print(machine)
    with tempfile.TemporaryDirectory() as folder:
        targets = {
            "ms": encoding(arguments.rounds),
            "µs": decoding(arguments.rounds, Path(folder)) + sending(arguments.rounds),
            "MiB": saving(Path(folder)),
        }
    for unit, group in targets.items():
        print_targets(group, unit, decimals=1)
    write_json(arguments.json, {"machine": machine, "targets": targets})


if __name__ == "__main__":
    main()
