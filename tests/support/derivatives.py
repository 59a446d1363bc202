"""Every kind of first and second derivative that PyTorch can take of a function."""

import torch
from torch.func import jvp, vjp


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def directions(tensors, seed):
    """Irregular tensors like these. They are the same in every dtype, and under any transform."""

    def scattered(like, offset):
        counts = torch.arange(like.numel(), dtype=torch.float64).reshape(like.shape)
        return (counts * 2.4 + offset).sin().bfloat16().to(like.dtype)

    return tuple(scattered(it, 0.5 + seed + 0.7 * at) for at, it in enumerate(tensors))


def floats_of(function):
    return lambda *inputs: tuple(it for it in as_tuple(function(*inputs)) if it.is_floating_point())


def two_orders(function, inputs):
    """The results, and their derivatives along fixed directions in each mode and pair of modes.
    The second derivative is taken for the first one's direction too."""
    function = floats_of(function)
    inputs = tuple(it.detach().contiguous() for it in inputs)
    count = len(inputs)
    results = function(*inputs)

    def tangents(*both):
        return jvp(function, both[:count], both[count:])[1]

    def gradients(*both):
        return vjp(function, *both[:count])[1](both[count:])

    found = {"results": results}
    for name, first, given in [("forward", tangents, inputs), ("reverse", gradients, results)]:
        both = inputs + directions(given, 1)
        found[name], found[f"forward over {name}"] = jvp(first, both, directions(both, 2))
        found[f"reverse over {name}"] = vjp(first, *both)[1](directions(found[name], 3))
    return found
