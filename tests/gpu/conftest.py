"""These tests need an NVIDIA GPU. With one, a missing framework fails them."""

import os

import pytest

# JAX would take most of the memory, and streams that share a hardware queue hide races.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")


@pytest.fixture(scope="session", autouse=True)
def _needs_gpu():
    import torch

    if not torch.cuda.is_available():
        pytest.skip("no CUDA device")
