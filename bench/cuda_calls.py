"""What it costs to take three CUDA tensors and their stream: dlferry beside tvm-ffi.

`make bench-cuda` builds the peer and runs this. It needs an NVIDIA GPU.
"""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import dlferry_cuda_example
import torch
import tvm_ffi
from timing import Target, argument_parser, best_times, describe_machine, print_targets, write_json

BUSY_CYCLES = 1_000_000_000


def check(name: str, function: Callable[..., int], tensors: Sequence[torch.Tensor]) -> None:
    """Exits unless `function` finds the current stream, and returns while that is still busy."""
    stream = torch.cuda.current_stream()
    function(*tensors)
    torch.cuda._sleep(BUSY_CYCLES)
    if function(*tensors) != stream.cuda_stream:
        sys.exit(f"{name} did not find the current stream")
    if stream.query():
        sys.exit(f"{name} synchronised")
    stream.synchronize()


def main() -> None:
    parser = argument_parser(__doc__, rounds=500)
    parser.add_argument("--peer", type=Path, required=True, help="the library built with tvm-ffi")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a CUDA device")
    peer = tvm_ffi.load_module(str(options.peer)).stream_for
    peer.release_gil = False  # dlferry does not release it either.
    functions = {"dlferry": dlferry_cuda_example.stream_for, "tvm-ffi": peer}
    with torch.cuda.stream(torch.cuda.Stream()):
        tensors = [torch.empty(4, 4, device="cuda") for _ in range(3)]
        for name, function in functions.items():
            check(name, function, tensors)
        calls = {name: partial(function, *tensors) for name, function in functions.items()}
        costs = best_times(calls, options.rounds)
    machine = f"{torch.cuda.get_device_name()}, {describe_machine('torch', 'apache-tvm-ffi')}"
    target = Target("three PyTorch tensors and their stream", costs["dlferry"], costs["tvm-ffi"], 1)
    print(machine)
    print_targets([target])
    write_json(options.json, {"machine": machine, "targets": [target]})


if __name__ == "__main__":
    main()
