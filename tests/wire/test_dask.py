"""Tensors through a real, local Dask cluster. `make test-dask` runs this."""

import dlferry
import dlferry_example
import numpy as np
import pytest
from distributed import Client, LocalCluster
from distributed.protocol import deserialize, serialize

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def client():
    with (
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


def test_a_tensor_moves_from_one_worker_to_another(client):
    first, second = client.nthreads()
    made = client.submit(dlferry_example.ones, 1 << 20, workers=[first])
    assert client.submit(dlferry_example.total, made, workers=[second]).result() == 1 << 20
    assert set(client.who_has([made])[made.key]) == {first, second}


@pytest.mark.parametrize("dtype", ["bool", "bfloat16", "float8_e4m3fn", "float4_e2m1fn"])
def test_dtypes_and_layouts_make_the_round_trip(client, dtype):
    x = dlferry.from_dlpack(np.arange(15.0).reshape(3, 5)).astype(dtype)
    for sent in (x, x.share()):
        scattered = client.scatter(sent.permute((1, 0)), hash=False)
        back = client.submit(lambda x: x.permute((1, 0)), scattered).result()
        assert (str(back.dtype), back.tolist()) == (dtype, x.tolist())


def test_a_worker_can_write_to_what_it_receives(client):
    def doubled(x):
        dlferry_example.scale_(x, 2)
        return x

    x = dlferry_example.ones(1 << 18)
    back = client.submit(doubled, client.scatter(x, hash=False)).result()
    assert (dlferry_example.total(x), dlferry_example.total(back)) == (1 << 18, 1 << 19)


def test_dask_frames_share_the_tensors_memory():
    x = dlferry.zeros((1 << 20,), "float32")
    assert deserialize(*serialize(x)).data_ptr == x.data_ptr
