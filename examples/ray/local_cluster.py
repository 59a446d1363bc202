"""A Ray cluster of one machine that talks to no other. Import `ray` from here."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

# Ray reads these when it is imported. Despite its name, the first keeps Linux on loopback too.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"

import ray

__all__ = ["local_cluster", "ray"]


@contextmanager
def local_cluster() -> Iterator[None]:
    """Runs two workers, with no dashboard and no usage reports."""
    with TemporaryDirectory() as home:
        # Without this file Ray asks cloud metadata servers where it is, even with reports off.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        with patch.dict(os.environ, HOME=home):
            ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=256 << 20)
        try:
            yield
        finally:
            ray.shutdown()
