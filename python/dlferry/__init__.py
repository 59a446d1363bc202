"""Moves tensors between NumPy, PyTorch, JAX, Rust and other DLPack speakers.

>>> import dlferry, numpy as np
>>> x = np.zeros(3, "float32")
>>> dlferry.convert(x, "torch").add_(1)
tensor([1., 1., 1.])
>>> x
array([1., 1., 1.], dtype=float32)
"""

# Whatever the native module registers is the package's interface; `__init__.pyi` lists it.
from dlferry._native import *  # noqa: F403
from dlferry._native import __version__ as __version__

_WIRE = ("dumps", "load", "loads", "save")


def __getattr__(name: str) -> object:
    """Loads the rest on first use, which keeps `import dlferry` quick."""
    from importlib import import_module

    if name in _WIRE:
        return getattr(import_module("dlferry._wire"), name)
    if name == "rlmesh":
        return import_module("dlferry.rlmesh")
    raise AttributeError(f"module 'dlferry' has no attribute {name!r}")
