"""Moves tensors between NumPy, PyTorch, JAX, Rust and other DLPack speakers.

>>> import dlferry, numpy as np
>>> x = np.zeros(3, "float32")
>>> dlferry.convert(x, "torch").add_(1)
tensor([1., 1., 1.])
>>> x
array([1., 1., 1.], dtype=float32)
"""

from dlferry._native import (
    Explanation,
    Tensor,
    __version__,
    convert,
    copyto,
    empty,
    explain,
    from_dlpack,
    get_num_threads,
    set_num_threads,
    stack,
    zeros,
)

__all__ = [
    "Explanation",
    "Tensor",
    "__version__",
    "convert",
    "copyto",
    "dumps",
    "empty",
    "explain",
    "from_dlpack",
    "get_num_threads",
    "load",
    "loads",
    "save",
    "set_num_threads",
    "stack",
    "zeros",
]

# Type checkers know the name; importing it from `typing` would double the time of the import.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from dlferry import rlmesh as rlmesh
    from dlferry._wire import dumps, load, loads, save
else:

    def __getattr__(name: str) -> object:
        """Loads the rest on first use, which keeps `import dlferry` quick."""
        from importlib import import_module

        if name in __all__:
            globals()[name] = getattr(import_module("dlferry._wire"), name)
            return globals()[name]
        if name == "rlmesh":
            return import_module("dlferry.rlmesh")
        raise AttributeError(f"module 'dlferry' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "rlmesh"]
