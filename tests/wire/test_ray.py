"""Tensors through a real, local Ray cluster. `make test-ray` runs this."""

import subprocess
import sys
from pathlib import Path

import dlferry
import dlferry_example
import numpy as np
import pytest
from skimage import data

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples" / "ray"
sys.path.insert(0, str(EXAMPLE))

from local_cluster import local_cluster, ray  # noqa: E402


@pytest.fixture(scope="class")
def cluster():
    with local_cluster():
        assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
        yield


def mapped_file(x):
    """Names what Linux maps at the tensor's address."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(address, 16) for address in line.split()[0].split("-"))
        if start <= x.data_ptr < end:
            return line
    raise AssertionError("the tensor's address is not mapped")


@pytest.mark.usefixtures("cluster")
class TestCluster:
    def test_the_object_store_is_read_without_a_copy(self):
        array = np.arange(1 << 20, dtype=np.float32).reshape(1024, 1024)
        stored = ray.put(dlferry.from_dlpack(array))
        first, second = ray.get(stored), ray.get(stored)
        assert first.data_ptr == second.data_ptr and first.readonly
        assert sys.platform != "linux" or "plasma" in mapped_file(first)

        # The tensor alone keeps the object from being evicted.
        del stored, second
        for _ in range(80):
            ray.put(np.zeros(1 << 19))
        np.testing.assert_array_equal(np.from_dlpack(first), array)

    def test_a_worker_reads_its_argument_in_place(self):
        @ray.remote
        def inspect(x, references):
            return dlferry_example.total(x), x.data_ptr == ray.get(references[0]).data_ptr

        stored = ray.put(dlferry_example.ones(1 << 20))
        assert ray.get(inspect.remote(stored, [stored])) == (1 << 20, True)

    @pytest.mark.parametrize("dtype", ["bool", "bfloat16", "float8_e4m3fn", "float4_e2m1fn"])
    def test_dtypes_and_layouts_make_the_round_trip(self, dtype):
        x = dlferry.from_dlpack(np.arange(15.0).reshape(3, 5)).astype(dtype)
        transpose = ray.remote(lambda x: x.permute((1, 0)))
        for sent in (x, x.share()):
            back = ray.get(transpose.remote(transpose.remote(sent)))
            assert (str(back.dtype), back.tolist()) == (dtype, x.tolist())


def test_the_example():
    command = [sys.executable, EXAMPLE / "preprocess.py"]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=300)
    local = np.from_dlpack(dlferry_example.preprocess(data.chelsea()))
    means = local.mean(axis=(1, 2), dtype=float).round(3).tolist()
    assert f"cat: float32[3, 300, 451], channel means {means}" in output.stdout
