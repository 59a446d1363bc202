"""The switch that turns off every use of PyTorch's and JAX's private names."""

import os

USES_PRIVATE_APIS = os.environ.get("DLFERRY_PRIVATE_APIS") != "0"
