"""Sends a photograph through one Rust function as a NumPy, a PyTorch and a JAX array."""

import timeit
from collections.abc import Callable
from typing import Any

import dlferry_example as example
import jax.numpy as jnp
import numpy as np
import torch
from skimage import data

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])

# How each framework makes an array, and reports its address.
FRAMEWORKS: dict[str, tuple[Callable[[Any], Any], Callable[[Any], int]]] = {
    "NumPy": (np.array, lambda x: x.ctypes.data),
    "PyTorch": (torch.tensor, lambda x: x.data_ptr()),
    "JAX": (jnp.array, lambda x: x.unsafe_buffer_pointer()),
}


def seconds(function: Callable[[Any], object], x: object, number: int) -> float:
    timer = timeit.Timer("function(x)", globals={"function": function, "x": x})
    return min(timer.repeat(10, number)) / number


def compare(what: str, in_python: int, in_rust: int) -> None:
    if in_python != in_rust:
        raise SystemExit(f"the {what} was copied: {in_python:#x} in Python, {in_rust:#x} in Rust")
    print(f"  {what:6}  {in_python:#x} in Python, {in_rust:#x} in Rust: no copy")


def main() -> None:
    photograph = data.astronaut()
    wanted = ((photograph.astype(np.float32) / 255 - MEAN) / STD).transpose(2, 0, 1)
    print(f"NASA's photograph of Eileen Collins, from scikit-image: uint8 {photograph.shape}")
    for name, (make, address) in FRAMEWORKS.items():
        image = make(photograph)
        planes, read_from, written_to = example.preprocess_traced(image)
        for result in (planes, example.preprocess(image)):
            if type(result) is not type(image):
                raise SystemExit(f"{name} got a {type(result).__name__} back")
            np.testing.assert_allclose(np.asarray(result), wanted, atol=1e-6)
        print(f"\n{name}: {planes.dtype} {tuple(planes.shape)}, equal to NumPy's own arithmetic")
        compare("input", address(image), read_from)
        compare("output", address(planes), written_to)
        whole = seconds(example.preprocess, image, 2)
        call = seconds(example.first, make(wanted[0]), 2000)
        print(f"  preprocess takes {whole * 1e3:.2f} ms; reading one pixel, {call * 1e9:.0f} ns")


if __name__ == "__main__":
    main()
