"""Trains a small network of Rust operators, under `torch.compile` and `jax.jit`.

Its `rms_norm`, `gelu` and `cross_entropy` have no backward function: dlferry derives the gradients.
It is trained again from the same start with the framework's own operations, for comparison.
Each framework uses a GPU if it has one.
"""

import os
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import dlferry_operators as ops
import jax
import jax.numpy as jnp
import numpy as np
import torch
from sklearn.datasets import load_digits

STEPS, WIDTH, RATE = 100, 256, 0.1
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# On a GPU, JAX would round the factors of each product, and take most of the memory.
jax.config.update("jax_default_matmul_precision", "highest")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

# Takes one step of gradient descent, and returns the loss before it.
Step = Callable[[], float]

DIGITS = load_digits()
IMAGES, LABELS = (DIGITS.data / 16).astype(np.float32), DIGITS.target


class Layers(NamedTuple):
    rms_norm: Callable[[Any, Any], Any]
    gelu: Callable[[Any], Any]
    cross_entropy: Callable[[Any, Any], Any]

    def loss(self, weights: list[Any], images: Any, labels: Any) -> Any:
        first, gain, last = weights
        logits = self.gelu(self.rms_norm(images @ first, gain)) @ last
        return self.cross_entropy(logits, labels).mean()


RUST = Layers(ops.rms_norm, ops.gelu, ops.cross_entropy)
TORCH = Layers(
    lambda x, w: torch.rms_norm(x, w.shape, w, 1e-6),
    torch.nn.functional.gelu,
    lambda logits, labels: torch.nn.functional.cross_entropy(logits, labels, reduction="none"),
)
JAX = Layers(
    lambda x, w: x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * w,
    lambda x: jax.nn.gelu(x, approximate=False),
    lambda logits, labels: -(jax.nn.one_hot(labels, 10) * jax.nn.log_softmax(logits)).sum(-1),
)


def initial_weights() -> list[Any]:
    random = np.random.default_rng(0)
    first = random.standard_normal((64, WIDTH), np.float32) / 8
    last = random.standard_normal((WIDTH, 10), np.float32) / 64
    return [first, np.ones(WIDTH, np.float32), last]


def torch_step(layers: Layers) -> Step:
    images, labels = torch.tensor(IMAGES, device=DEVICE), torch.tensor(LABELS, device=DEVICE)
    weights = [
        torch.tensor(values, device=DEVICE, requires_grad=True) for values in initial_weights()
    ]
    optimizer = torch.optim.SGD(weights, RATE)
    loss_of = torch.compile(layers.loss, fullgraph=True)

    def step() -> float:
        optimizer.zero_grad()
        loss = loss_of(weights, images, labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def jax_step(layers: Layers) -> Step:
    images, labels = jnp.asarray(IMAGES), jnp.asarray(LABELS)
    weights = [jnp.asarray(values) for values in initial_weights()]

    @jax.jit
    def update(weights: list[jax.Array]) -> tuple[jax.Array, list[jax.Array]]:
        loss, gradients = jax.value_and_grad(layers.loss)(weights, images, labels)
        return loss, jax.tree.map(lambda it, gradient: it - RATE * gradient, weights, gradients)

    def step() -> float:
        loss, weights[:] = jax.block_until_ready(update(weights))
        return float(loss)

    return step


def train(name: str, step: Step) -> list[float]:
    losses, seconds = [], []
    for _ in range(STEPS):
        start = time.perf_counter()
        losses.append(step())
        seconds.append(time.perf_counter() - start)
    curve = " ".join(f"{loss:.4f}" for loss in [*losses[:: STEPS // 4], losses[-1]])
    print(f"  {name:8}  loss {curve};  {statistics.median(seconds) * 1e3:.2f} ms a step")
    return losses


def main() -> None:
    print(f"{len(IMAGES):,} handwritten digits from the UCI repository, by way of scikit-learn")
    for title, make_step, own in [
        (f"torch.compile on {DEVICE}", torch_step, TORCH),
        (f"jax.jit on {jax.default_backend()}", jax_step, JAX),
    ]:
        print(f"\nUnder {title}, {STEPS} steps")
        ours = train("Rust", make_step(RUST))
        theirs = train("its own", make_step(own))
        if not ours[-1] < ours[0] / 4:
            raise SystemExit("the loss did not fall")
        np.testing.assert_allclose(ours, theirs, rtol=1e-3)
        print(f"  the two losses differ by {np.abs(np.subtract(ours, theirs)).max():.0e} at most")


if __name__ == "__main__":
    main()
