"""NumPy 1.26 predates versioned capsules, which is not a violation."""

import numpy
import pytest
from support.checker import check, having, under

pytestmark = pytest.mark.slow


def test_numpy_1_26():
    assert numpy.__version__.startswith("1.26.")
    results = check("numpy")
    assert not having(results, "violation")
    assert having(results, "unsupported") >= {
        *under("consumer/version", "asks 1.0"),
        *under("producer", "version/1.0 keyword/copy-true keyword/device-cpu readonly/flag"),
    }
    assert results["consumer/malformed/null-shape"]["failure"] == "crash"
