"""The checker finds the known faults of TensorFlow, MLX and ONNX Runtime."""

import pytest
from support.checker import check, having, matrix, under

pytestmark = pytest.mark.slow


def test_tensorflow():
    results = check("tensorflow")
    aborts = under("consumer/layout", "aligned-to-16 misaligned")
    assert having(results, "violation") >= {
        "consumer/dtype/float32_x4",
        *under("producer/keyword", "device-cpu copy-true"),
        *aborts,
    }
    assert having(results, "crash", "failure") >= aborts
    assert having(results, "unsupported") >= {
        "producer/version/1.0",
        *under("consumer/layout", "transposed stepped byte-offset"),
    }


def test_mlx():
    results = check("mlx")
    assert having(results, "violation") >= under("consumer/dtype", "float64 complex128")
    assert having(results, "unsupported") >= {
        "consumer/basic/zero-copy",
        "consumer/layout/unit-axis-negative-stride",
        "producer/version/1.0",
    }
    # MLX clears the capsule's destructor instead of renaming it, which is no double release.
    assert results["consumer/basic/renames-capsule"]["status"] == "violation"
    assert results["consumer/deleter/once"]["status"] == "pass"


def test_onnxruntime():
    results = check("onnxruntime")
    assert not having(results, "violation")
    assert having(results, "unsupported") >= {
        "consumer/layout/transposed",
        "consumer/version/1.0",
        *under("producer/keyword", "copy-true device-cpu"),
    }
    assert having(results, "pass") >= under("consumer/dtype", "int4 float4_e2m1fn bfloat16")


def test_dlferry_avoids_the_abort_of_tensorflow_and_the_narrowing_of_mlx():
    outcomes = matrix("numpy", "tensorflow", "mlx")
    assert outcomes["numpy", "tensorflow", "float32", "direct"] == "crash"
    assert outcomes["numpy", "tensorflow", "float32", "dlferry"] == "copied"
    assert outcomes["numpy", "mlx", "float64", "direct"] == "wrong"
    through_dlferry = {outcome for key, outcome in outcomes.items() if key[3] == "dlferry"}
    assert through_dlferry <= {"shared", "copied", "refused"}
