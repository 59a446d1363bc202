"""TensorFlow, MLX and ONNX Runtime, beside the usual frameworks."""

import itertools

import dlferry
import dlferry_example as ex
import mlx.core as mx
import numpy as np
import onnxruntime as ort
import pytest
import tensorflow as tf
from support.frameworks import BASIC, MORE, USUAL, aligned, sample
from support.pairs import check_pair, jax_x64

PAIRS = [pair for pair in itertools.product(USUAL + MORE, repeat=2) if set(pair) & set(MORE)]


@pytest.mark.parametrize(("source", "target"), PAIRS, ids=str)
def test_pair(source, target):
    check_pair(source, target)


@pytest.mark.parametrize("framework", MORE, ids=str)
def test_an_extension_returns_the_same_kind(framework):
    x = framework.make(sample("float32"), "contiguous")
    result = ex.add(x, x)
    assert type(result) is type(x)
    assert framework.read(result).tolist() == (2 * sample("float32")).tolist()
    with pytest.raises(BufferError, match="read-only"):
        ex.scale_(x, 2)


@pytest.mark.parametrize("skew", [1, 4, 16, 32])
def test_tensorflow_never_gets_memory_that_would_abort_it(skew):
    x = aligned(sample("float32"), skew)
    assert tf.reduce_sum(dlferry.convert(x, "tensorflow")) == 300
    assert "aligned to 64" in dlferry.explain(x, "tensorflow").reason


def test_a_tensorflow_variable():
    variable = tf.Variable([1.0, 2.0])
    value = dlferry.convert(variable, "numpy")
    variable.assign_add([1, 1])
    assert (value.tolist(), ex.total(variable)) == ([1, 2], 5)


def test_a_lazy_mlx_array_is_evaluated():
    assert dlferry.convert(mx.arange(3) * 2, "numpy").tolist() == [0, 2, 4]


@pytest.mark.parametrize("dtype", [tf.bfloat16, mx.bfloat16], ids=str)
def test_their_dtype_objects(dtype):
    assert dlferry.zeros(1, dtype).dtype == "bfloat16"


@pytest.mark.parametrize("target", USUAL + MORE, ids=str)
def test_onnx_runtime_values(target):
    with jax_x64():
        for dtype in {*BASIC, "bool"} & set(target.dtypes):
            value = ort.OrtValue.ortvalue_from_numpy(sample(dtype))
            result = dlferry.convert(value, target.name)
            np.testing.assert_array_equal(target.read(result), sample(dtype), strict=True)
            # Its capsules are legacy ones, which count as read-only.
            shares = target.keeps_read_only and bool(target.shares)
            assert (target.address(result) == value.data_ptr()) == shares
