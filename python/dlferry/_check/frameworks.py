"""Finds the library that a name on the command line stands for."""

import importlib
import importlib.util
import pkgutil
import re
import sys
from dataclasses import fields, replace

from ..conformance import Adapter
from . import adapters
from .library import Library
from .verdict import UsageError, describe

# Each is the name of a package.
KNOWN = [name.removeprefix("load_") for name in vars(adapters) if name.startswith("load_")]
_SPELLINGS = {name.replace("_", ""): name for name in KNOWN} | {
    "np": "numpy",
    "pytorch": "torch",
    "jnp": "jax",
    "jaxnumpy": "jax",
    "arrow": "pyarrow",
    "tf": "tensorflow",
    "mlxcore": "mlx",
    "ort": "onnxruntime",
    "tvm": "tvm_ffi",
    "apachetvmffi": "tvm_ffi",
}


def installed() -> list[str]:
    return [name for name in KNOWN if importlib.util.find_spec(name)]


def resolve(name: str) -> str:
    """The usual spelling of `name`. Imports nothing."""
    if ":" in name:
        return name
    known = _SPELLINGS.get(re.sub(r"[-_. ]", "", name.lower()))
    if known is None:
        raise UsageError(
            f"unknown library {name!r}; expected {', '.join(KNOWN)}, or module:adapter for your own"
        )
    if not importlib.util.find_spec(known):
        raise UsageError(f"{known} is not installed for {sys.executable}")
    return known


def load(name: str) -> Library:
    """Imports the library of a resolved name."""
    try:
        if name in KNOWN:
            module = importlib.import_module("mlx.core" if name == "mlx" else name)
            library: Library = getattr(adapters, f"load_{name}")(module)
            return replace(library, version=_version_of(module))
        found = pkgutil.resolve_name(name)
    except Exception as error:
        raise UsageError(f"cannot load {name}: {describe(error)}") from None
    version = _version_of(sys.modules.get(re.split("[.:]", name)[0]))
    if isinstance(found, Adapter):
        return Library(
            **{it.name: getattr(found, it.name) for it in fields(Adapter)}, version=version
        )
    if not callable(found):
        raise UsageError(
            f"expected {name} to be a dlferry.conformance.Adapter or a from_dlpack function, "
            f"got {type(found).__name__}"
        )
    return Library(from_dlpack=found, version=version)


def _version_of(module: object) -> str | None:
    version = getattr(module, "__version__", None)
    return None if version is None else str(version)
