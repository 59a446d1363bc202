"""Preprocesses photographs in Rust on Ray workers, and reads the results without a copy.

`make example-ray` runs this on one machine. For a real cluster, install `dlferry` and
`dlferry_example` on every node, and replace `local_cluster()` with `ray.init(address)`.
"""

import dlferry
import dlferry_example
import numpy as np
from local_cluster import local_cluster, ray
from skimage import data


@ray.remote
def preprocess(image: dlferry.Tensor) -> dlferry.Tensor:
    """Rust reads `image` where it lies in the object store."""
    return dlferry.from_dlpack(dlferry_example.preprocess(image))


def main() -> None:
    photographs = {"astronaut": data.astronaut(), "cat": data.chelsea(), "coffee": data.coffee()}
    with local_cluster():
        pending = [preprocess.remote(dlferry.from_dlpack(x)) for x in photographs.values()]
        for name, result in zip(photographs, ray.get(pending), strict=True):
            means = np.from_dlpack(result).mean(axis=(1, 2), dtype=float).round(3).tolist()
            print(f"{name}: {result.dtype}{list(result.shape)}, channel means {means}")


if __name__ == "__main__":
    main()
