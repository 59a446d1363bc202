"""Arguments for each example operator, and a plain reference that runs in NumPy or in PyTorch."""

import hashlib
import math

import dlferry_operators as ops
import ml_dtypes
import numpy as np
import torch

FLOATS = ["float16", "bfloat16", "float32", "float64"]
ROWS = ["rms_norm", "softmax", "layer_norm", "cross_entropy"]


def arguments_of(name, length, dtype, rows=3):
    """NumPy arrays and scalars. The first array has `rows` rows of that length."""
    random = np.random.default_rng(length)

    def floats(*shape, low=-3, high=3):
        return random.uniform(low, high, shape).astype(dtype)

    x = floats(rows, length)
    match name:
        case "axpy":
            return [0.3, x, floats(rows, length)]
        case "gelu" | "softmax":
            return [x]
        case "swiglu":
            return [x, floats(rows, length)]
        case "kepler":
            return [x, floats(rows, length, low=0, high=0.9)]
        case "rms_norm":
            return [x, floats(length)]
        case "layer_norm":
            return [x, floats(length), floats(length)]
        case "cross_entropy":
            return [x, random.integers(length, size=rows) if length else np.full(rows, -100)]
        case "returns":
            return [x, random.random((rows, length)) < 0.1, 0.9]
        case "soft_dtw":
            return [floats(rows, length, low=0, high=1), floats(2, low=0, high=1), 0.5]
        case "lookup":
            return [x, floats(20, 1, low=-0.1 * length, high=1.1 * length)]
        case "top_k":
            return [x, min(length, 5)]


def is_float(argument):
    return isinstance(argument, np.ndarray) and argument.dtype.name in FLOATS


def widened(arguments):
    return [it.astype(np.float64) if is_float(it) else it for it in arguments]


def as_torch(arguments):
    """Each array becomes a tensor, and each tensor of floats needs a gradient."""

    def convert(it):
        if is_float(it):
            tensor = torch.tensor(it.astype(np.float64)).to(getattr(torch, it.dtype.name))
            return tensor.requires_grad_()
        return torch.tensor(it) if isinstance(it, np.ndarray) else it

    return [*map(convert, arguments)]


def ours(name, *arguments):
    result = getattr(ops, name)(*arguments)
    return result[0] if name == "top_k" else result


def gradients_of(result, arguments):
    """The gradient of each float argument, for a result's gradient that no dtype rounds."""
    given = (torch.arange(result.numel()) % 7 - 2.5).reshape(result.shape).to(result.dtype)
    inputs = [it for it in arguments if getattr(it, "requires_grad", False)]
    return torch.autograd.grad((result * given).sum(), inputs, materialize_grads=True)


def digest_of(name, length, dtype, rows):
    """A hash of the bits of an operator's result and gradients."""
    arguments = as_torch(arguments_of(name, length, dtype, rows))
    result = ours(name, *arguments)
    tensors = [result.detach(), *gradients_of(result, arguments)]
    return hashlib.sha256(b"".join(it.double().numpy().tobytes() for it in tensors)).hexdigest()


def rounding_of(dtype):
    """The relative and the absolute error of rounding once."""
    limits = ml_dtypes.finfo(dtype)
    return float(limits.eps) / 2, float(limits.smallest_subnormal)


def total(x):
    return x.sum(axis=-1, keepdims=True)


def mean(x):
    return total(x) / max(x.shape[-1], 1)


def picked(xp, x, indices):
    return (np.take_along_axis if xp is np else torch.take_along_dim)(x, indices, -1)


def gelu(xp, x):
    erf = np.vectorize(math.erf, otypes=[float]) if xp is np else torch.erf
    return x * (1 + erf(x / math.sqrt(2))) / 2


def kepler(xp, m, e):
    anomaly = m + 0.85 * e * xp.sign(xp.sin(m))
    for _ in range(12):
        anomaly = anomaly - (anomaly - e * xp.sin(anomaly) - m) / (1 - e * xp.cos(anomaly))
    return anomaly


def rms_norm(xp, x, w, eps=1e-6):
    return x / xp.sqrt(mean(x * x) + eps) * w


def cross_entropy(xp, logits, labels):
    if logits.shape[-1] == 0:
        return logits.sum(-1)
    return xp.log(xp.exp(logits - picked(xp, logits, labels[..., None])).sum(-1))


def returns(xp, rewards, dones, gamma):
    """Each pass doubles the number of steps that every return has taken in."""
    totals, discounts = rewards, xp.where(dones, 0, xp.full_like(rewards, gamma))
    for reach in (1 << power for power in range(rewards.shape[-1].bit_length())):
        discounts = xp.where(xp.arange(rewards.shape[-1]) + reach < rewards.shape[-1], discounts, 0)
        totals = totals + discounts * xp.roll(totals, -reach, -1)
        discounts = discounts * xp.roll(discounts, -reach, -1)
    return totals


def soft_dtw(xp, a, b, gamma):
    """Sums the probabilities of all alignments, in logarithms, one element of `b` at a time."""
    if a.shape[-1] == 0:
        return a.sum(-1) + math.inf
    scores = [-((a - it) ** 2) / gamma for it in xp.moveaxis(b[..., None], -2, 0)]
    accumulate = np.logaddexp.accumulate if xp is np else torch.logcumsumexp
    row = scores[0].cumsum(-1)
    for score in scores[1:]:
        entering = xp.concatenate([row[..., :1], xp.logaddexp(row[..., 1:], row[..., :-1])], -1)
        along = score.cumsum(-1)
        row = along + accumulate(entering + score - along, -1)
    return -gamma * row[..., -1]


def lookup(xp, table, x):
    last = table.shape[-1] - 1
    inside = x.clip(0, last)
    below = (xp.arange(1, max(last, 1)) <= inside[..., None]).sum(-1)
    rows = xp.arange(len(table))
    low, high = table[rows, below], table[rows, (below + 1).clip(0, last)]
    return low + (inside - below) * (high - low)


def top_k(xp, x, k):
    order = np.argsort(-x, kind="stable") if xp is np else torch.argsort(-x, stable=True)
    return picked(xp, x, order[..., :k])


REFERENCES = {
    "axpy": lambda xp, a, x, y: a * x + y,
    "gelu": gelu,
    "swiglu": lambda xp, a, b: a / (1 + xp.exp(-a)) * b,
    "kepler": kepler,
    "rms_norm": rms_norm,
    "softmax": lambda xp, x: xp.exp(x) / total(xp.exp(x)),
    "layer_norm": lambda xp, x, w, b: rms_norm(xp, x - mean(x), w, 1e-5) + b,
    "cross_entropy": cross_entropy,
    "returns": returns,
    "soft_dtw": soft_dtw,
    "lookup": lookup,
    "top_k": top_k,
}
