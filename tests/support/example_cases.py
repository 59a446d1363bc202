"""Inputs for each operator of examples/operators."""

import dlferry_operators as ops
import torch
from support.twins import randoms

ELEMENTWISE = ["axpy", "gelu", "swiglu", "kepler"]
ROWS = ["rms_norm", "softmax", "layer_norm", "cross_entropy"]
SEQUENTIAL = ["returns", "soft_dtw", "lookup", "top_k", "box_iou"]
ALL = ELEMENTWISE + ROWS + SEQUENTIAL
WITHOUT_A_GRADIENT = ["returns", "box_iou"]


def dense(dtype):
    return lambda *shape, seed=0: randoms(*shape, dtype=dtype, seed=seed)


def case(name, rows, n, make):
    """An example as a function of its tensors alone, and some for it. `make` gives floats."""
    x, other = make(*rows, n), make(*rows, n, seed=1)
    steps = torch.arange(x.numel()).reshape(x.shape)
    labels = steps[..., 0] * 7 % (n + 1) if n else torch.full(rows, 0)
    return {
        "axpy": (lambda x, y: ops.axpy(1.5, x, y), x, other),
        "gelu": (ops.gelu, x),
        "swiglu": (ops.swiglu, x, other),
        "kepler": (ops.kepler, x, other.abs().clamp_(max=0.9)),
        "rms_norm": (ops.rms_norm, x, make(n)),
        "softmax": (ops.softmax, x),
        "layer_norm": (ops.layer_norm, x, make(n), make(n, seed=1)),
        "cross_entropy": (ops.cross_entropy, x, labels.masked_fill(labels == n, -100)),
        "returns": (lambda x, dones: ops.returns(x, dones, 0.9), x, steps % 7 == 0),
        "soft_dtw": (ops.soft_dtw, x, make(5)),
        "lookup": (ops.lookup, make(n), other),
        "top_k": (lambda x: ops.top_k(x, min(n, 3)), x),
        "box_iou": (ops.box_iou, make(*rows, n, 4), make(5, 4)),
    }[name]
