"""The switch that turns off every use of PyTorch's and JAX's private names."""

import os

import pytest

USES_PRIVATE_APIS = os.environ.get("DLFERRY_PRIVATE_APIS") != "0"

holds_memory = pytest.mark.skipif(
    not USES_PRIVATE_APIS, reason="without private APIs, PyTorch's storages are pinned instead"
)
