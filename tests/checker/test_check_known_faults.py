"""The checker finds the known faults of real frameworks, and no others.

A framework's next release may fix one. Then update this file and docs/results/conformance.md.
"""

import jax
import pytest
from support.checker import check, having, matrix, under

pytestmark = pytest.mark.slow


def test_numpy():
    results = check("numpy")
    assert having(results, "violation") == {"consumer/version/0.9"}
    assert having(results, "crash", "failure") == {"consumer/malformed/null-shape"}
    accepted = under("consumer/malformed", "huge-stride lowest-stride offset-wraps null-data")
    assert having(results, "warning") >= accepted | {"producer/sample/masked"}
    assert having(results, "unsupported") >= under("producer/sample", "swapped-bytes record-field")
    assert having(results, "pass") >= {"consumer/flag/readonly", "producer/readonly/legacy"}


def test_torch():
    results = check("torch")
    assert having(results, "violation") == {
        "consumer/version/0.9",
        "producer/keyword/copy-true",
        *under("producer/sample", "negated zero-tensor"),
        *under("producer/exchange", "sample-conjugated sample-negated sample-zero-tensor"),
    }
    assert results["producer/keyword/copy-true"]["rule"] == "is-copied"
    crashes = under("consumer/malformed", "negative-ndim huge-ndim null-shape")
    assert having(results, "crash", "failure") == crashes
    assert having(results, "warning") >= {
        "consumer/flag/readonly",
        *under("producer/in-place", "transpose resize"),
        *under("producer/exchange", "sample-requires-grad sample-sparse sample-meta"),
    }
    assert results["consumer/layout/reversed"]["status"] == "unsupported"
    table = under("producer/exchange", "table export view import allocate stream readonly")
    assert having(results, "pass") >= table


def test_jax():
    results = check("jax")
    assert having(results, "violation") >= {
        "consumer/deleter/null",
        "consumer/keyword/copy-false-int64",
        *under("consumer/dtype", "int64 uint64 float64 complex128"),
    }
    assert results["consumer/deleter/null"]["failure"] == "crash"
    assert results["consumer/malformed/null-shape"]["failure"] == "crash"
    assert having(results, "warning") >= {
        "consumer/malformed/claims-cpu",
        "producer/readonly/legacy",
    }
    assert having(results, "unsupported") >= under("consumer/layout", "stepped reversed broadcast")
    # Older releases know only legacy capsules.
    versioned = jax.__version_info__ >= (0, 12)
    assert results["consumer/flag/padded"]["status"] == (
        "violation" if versioned else "unsupported"
    )


def test_pyarrow():
    results = check("pyarrow")
    assert not having(results, "violation")
    assert having(results, "warning") >= {
        "consumer/version/no-keywords",
        "producer/readonly/legacy",
        *under("consumer/malformed", "huge-ndim offset-wraps null-data"),
    }
    assert having(results, "unsupported") >= {
        "consumer/version/legacy",
        "consumer/layout/unit-axis-negative-stride",
    }


def test_tvm_ffi():
    results = check("tvm_ffi")
    assert having(results, "violation") == {
        *under("consumer/version", "2.0 0.9"),
        *under("consumer/malformed", "fp4-with-8-bits fp6-with-8-bits"),
    }
    assert having(results, "warning") >= {
        "consumer/flag/readonly",
        "producer/version/0.8",
        *under("consumer/malformed", "negative-ndim negative-dimension zero-bits zero-lanes"),
    }


def test_rlmesh():
    results = check("rlmesh")
    assert having(results, "violation") == {"consumer/version/0.9", "producer/keyword/copy-true"}
    panics = {case for case, result in results.items() if result["detail"].startswith("panicked")}
    overflows = "count-overflows size-overflows huge-stride lowest-stride"
    assert panics == under("consumer/malformed", overflows)


@pytest.fixture(scope="module")
def outcomes():
    return matrix("numpy", "torch", "jax", "pyarrow")


@pytest.mark.parametrize(
    ("source", "target", "dtype", "direct", "through_dlferry"),
    [
        ("torch", "numpy", "float32", "shared", "shared"),
        ("torch", "jax", "bfloat16", "shared", "copied"),
        ("numpy", "jax", "float32", "copied", "copied"),
        ("torch", "jax", "int64", "wrong", "refused"),
        ("numpy", "pyarrow", "complex64", "refused", "refused"),
    ],
)
def test_the_matrix(outcomes, source, target, dtype, direct, through_dlferry):
    assert outcomes[source, target, dtype, "direct"] == direct
    assert outcomes[source, target, dtype, "dlferry"] == through_dlferry
