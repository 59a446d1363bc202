"""TensorFlow, MLX and ONNX Runtime, beside the usual frameworks."""

import itertools

import dlferry
import dlferry_example as ex
import dlferry_operators as ops
import dlferry_probe_operators as probe
import mlx.core as mx
import numpy as np
import onnxruntime as ort
import pytest
import tensorflow as tf
from support import programs
from support.frameworks import BASIC, MORE, USUAL, aligned, sample
from support.pairs import check_pair, jax_x64
from tensorflow.python.ops import gradients_util

pytestmark = pytest.mark.slow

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
            can_share = target.keeps_read_only and bool(target.shares)
            shares = can_share and not target.needs_private_memory
            assert (target.address(result) == value.data_ptr()) == shares


def refused(name):
    return pytest.raises(BufferError, match=f"argument '{name}': .* cannot take an oper")


@pytest.mark.parametrize("framework", MORE, ids=str)
def test_an_operator_works_where_no_gradient_is_taken(framework):
    x = framework.make(sample("float32"), "contiguous")
    assert framework.read(ops.axpy(2, x, x)).tolist() == (3 * sample("float32")).tolist()


@pytest.mark.parametrize("is_variable", [False, True])
@pytest.mark.parametrize("mode", ["reverse", "forward"])
def test_an_operator_refuses_what_tensorflow_watches(mode, is_variable):
    constant = tf.ones(4)
    x = tf.Variable(constant) if is_variable else tf.fill([4], 1.0)
    recorder = tf.autodiff.ForwardAccumulator(x, constant)
    with tf.GradientTape() if mode == "reverse" else recorder as recorder:
        if mode == "reverse" and not is_variable:
            recorder.watch(x)
        with refused("y"):
            ops.axpy(2, constant, x)
        with refused("x"):
            probe.lazy(x * 2)
        for array in (constant, np.ones(4)):
            with refused("a"):
                ops.axpy(x[0], array, array)
        assert ops.axpy(2, constant, tf.stop_gradient(x)).numpy().tolist() == [3] * 4
        assert ops.box_iou(x[None], x[None]).shape == (1, 1)
    assert ops.axpy(2, constant, x).numpy().tolist() == [3] * 4


def test_an_operator_is_refused_in_a_tensorflow_function():
    x, variable = tf.ones(2), tf.Variable([1.0, 1.0])
    for choose in [lambda given: given, lambda _: x, lambda _: variable]:
        with refused("x"):
            tf.function(lambda x, f=choose: ops.axpy(2, f(x), f(x)), autograph=False)(x)

    def through(bridge):
        call = tf.function(lambda x: bridge(lambda x: ops.axpy(2, x, x), [x], tf.float32))
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = call(x)
        return y, tape

    assert through(tf.numpy_function)[0].numpy().tolist() == [3, 3]
    with pytest.raises(tf.errors.OpError, match="cannot take an operator's gradient"):
        through(tf.py_function)


@pytest.mark.parametrize(
    "transform",
    [
        mx.grad,
        mx.vmap,
        mx.compile,
        lambda f: lambda x: mx.jvp(f, [x], [x]),
        lambda f: mx.grad(mx.checkpoint(f)),
        lambda f: mx.grad(mx.compile(f)),
    ],
)
def test_an_operator_refuses_what_mlx_traces(transform):
    constant = mx.ones(2)
    for name, call in [
        ("y", lambda x: ops.axpy(2, constant, x)),
        ("x", lambda x: probe.lazy(x * 2)),
        ("a", lambda x: ops.axpy(x.sum(), constant, constant)),
    ]:
        with refused(name):
            transform(lambda x, call=call: call(x).sum())(mx.ones((2, 2)))


def test_constants_work_under_mlx_grad():
    def loss(x):
        frozen = mx.array(np.array(x))
        return (x * ops.axpy(2, frozen, frozen)).sum() + 0 * ops.box_iou(x[None], x[None]).size

    assert mx.grad(loss)(mx.ones(4)).tolist() == [3] * 4


def test_a_release_that_does_not_tell_is_always_refused(monkeypatch):
    monkeypatch.delattr(gradients_util, "PossibleTapeGradientTypes")
    with pytest.raises(BufferError, match="does not tell"):
        ops.axpy(2, tf.ones(1), tf.ones(1))
    program = """
        import dlferry_operators as ops, mlx.core as mx
        mx.async_eval = mx.eval
        try:
            ops.axpy(2, mx.ones(1), mx.ones(1))
        except BufferError as error:
            print(error)
    """
    assert "does not tell" in programs.run(program)
