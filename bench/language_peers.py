"""The example operators as users of PyTorch, JAX and Numba would write them."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numba
import numpy as np
import torch
from torch.nn import functional

TORCH: dict[str, Callable[..., torch.Tensor]] = {
    "gelu": lambda x: functional.gelu(x),
    "swiglu": lambda a, b: functional.silu(a) * b,
    "softmax": lambda x: x.softmax(-1),
    "rms_norm": lambda x, w: functional.rms_norm(x, w.shape, w, 1e-6),
    "layer_norm": lambda x, w, b: functional.layer_norm(x, w.shape, w, b),
    "cross_entropy": lambda x, labels: functional.cross_entropy(x, labels, reduction="none"),
}


def in_float32(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Rounds only the result, as PyTorch and dlferry do."""
    return lambda *arrays: function(*(it.astype("float32") for it in arrays)).astype(
        arrays[0].dtype
    )


def jax_rms_norm(x: jax.Array, w: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * w


def jax_layer_norm(x: jax.Array, w: jax.Array, b: jax.Array) -> jax.Array:
    centred = x - jnp.mean(x, -1, keepdims=True)
    return centred * jax.lax.rsqrt(jnp.mean(centred * centred, -1, keepdims=True) + 1e-5) * w + b


def jax_cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    logits = logits.astype("float32")
    return jax.nn.logsumexp(logits, -1) - jnp.take_along_axis(logits, labels[:, None], -1)[:, 0]


JAX: dict[str, Callable[..., jax.Array]] = {
    "gelu": in_float32(lambda x: jax.nn.gelu(x, approximate=False)),
    "swiglu": in_float32(lambda a, b: jax.nn.silu(a) * b),
    "softmax": in_float32(jax.nn.softmax),
    "rms_norm": in_float32(jax_rms_norm),
    "layer_norm": in_float32(jax_layer_norm),
    "cross_entropy": jax_cross_entropy,
}


@numba.njit
def returns(rewards: Any, dones: Any, gamma: np.float32) -> Any:
    totals = np.empty_like(rewards)
    for row in range(rewards.shape[0]):
        later = np.float32(0)
        for step in range(rewards.shape[1] - 1, -1, -1):
            later = rewards[row, step] if dones[row, step] else rewards[row, step] + gamma * later
            totals[row, step] = later
    return totals


@numba.vectorize
def kepler(m: np.float32, e: np.float32) -> np.float32:
    """Newton's method from Danby's guess, until a step is too small to leave an error."""
    anomaly = m + math.copysign(np.float32(0.85) * e, math.sin(m))
    for _ in range(50):
        step = (anomaly - e * math.sin(anomaly) - m) / (np.float32(1) - e * math.cos(anomaly))
        anomaly -= step
        if abs(step) < 1e-4:
            break
    return anomaly


@numba.njit
def soft_dtw(a: Any, b: Any, gamma: np.float32) -> Any:
    costs = np.empty(a.shape[0], a.dtype)
    row = np.empty(b.shape[1], a.dtype)
    for pair in range(a.shape[0]):
        row[:] = np.inf
        for i in range(a.shape[1]):
            corner = np.float32(0 if i == 0 else np.inf)
            left = np.float32(np.inf)
            for j in range(b.shape[1]):
                above = row[j]
                least = min(corner, above, left)
                total = math.exp((least - corner) / gamma) + math.exp((least - above) / gamma)
                total += math.exp((least - left) / gamma)
                difference = a[pair, i] - b[pair, j]
                left = difference * difference + least - gamma * math.log(total)
                row[j] = left
                corner = above
        costs[pair] = row[-1]
    return costs


NUMBA: dict[str, Callable[..., Any]] = {"returns": returns, "kepler": kepler, "soft_dtw": soft_dtw}
