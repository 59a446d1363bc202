"""The values and first gradients of the example operators, and that their bits never vary."""

import math
import re
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from functools import partial

import dlferry_operators as ops
import numpy as np
import pytest
import torch
from support import programs
from support.examples import (
    FLOATS,
    REFERENCES,
    ROWS,
    arguments_of,
    as_torch,
    digest_of,
    gradients_of,
    ours,
    rounding_of,
    widened,
)

LENGTHS = [0, 1, 7, 8, 17, 1000, 40_000]
CASES = [(name, n) for name in REFERENCES for n in LENGTHS if (name, n) != ("lookup", 0)]
INF, NAN = math.inf, math.nan


def assert_close(got, expected, dtype, steps=8, scale=0.0):
    """Allows for rounding once to `dtype`, after errors of a few steps at the largest value."""
    relative, absolute = rounding_of(dtype)
    step = np.finfo(np.float64 if dtype == "float64" else np.float32).eps
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=scale)
    assert got.shape == expected.shape
    np.testing.assert_allclose(
        got.astype(np.float64), expected, relative, absolute + steps * step * scale
    )


def steps_of(name, length):
    """The cost of an alignment is a running sum, whose errors add up."""
    return 8 + length if name == "soft_dtw" else 8


def rows_of(length):
    return 1 if length >= 1000 else 3


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("name", "length"), CASES)
def test_values(name, length, dtype):
    arguments = arguments_of(name, length, dtype, rows_of(length))
    got = ours(name, *arguments)
    result_dtype = "float32" if name == "cross_entropy" and dtype != "float64" else dtype
    assert got.dtype == result_dtype
    expected = REFERENCES[name](np, *widened(arguments))
    assert_close(got, expected, result_dtype, steps_of(name, length))


@pytest.mark.parametrize(
    ("name", "length", "dtype"),
    [(name, length, dtype) for name, length in CASES if length <= 1000 for dtype in FLOATS]
    + [(name, 40_000, "float32") for name in (*ROWS, "returns", "lookup")],
)
def test_gradients(name, length, dtype):
    arguments = arguments_of(name, length, dtype, rows_of(length))
    tensors, exact = as_torch(arguments), as_torch(widened(arguments))
    gradients = gradients_of(ours(name, *tensors), tensors)
    expected = gradients_of(REFERENCES[name](torch, *exact), exact)
    for got, wanted in zip(gradients, expected, strict=True):
        assert got.dtype == getattr(torch, dtype)
        # A gradient can be a small difference of terms that are as large as a product of inputs.
        steps = 4 * steps_of(name, length)
        assert_close(got.double().numpy(), wanted.numpy(), dtype, steps, scale=10.0)


LAYOUTS = {
    "reversed": lambda x: np.flip(np.flip(x).copy()),
    "gaps": lambda x: np.repeat(x, 2, -1)[..., ::2],
    "column-major": np.asfortranarray,
    "broadcast rows": lambda x: np.broadcast_to(x[:1], x.shape),
    "broadcast elements": lambda x: np.broadcast_to(x[..., :1], x.shape),
}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", REFERENCES)
def test_a_layout_changes_no_value(name, layout, dtype):
    def each_array(change, arguments):
        return [change(it) if isinstance(it, np.ndarray) else it for it in arguments]

    arguments = each_array(LAYOUTS[layout], arguments_of(name, 37, dtype))
    dense = each_array(np.ascontiguousarray, arguments)
    assert ours(name, *arguments).tobytes() == ours(name, *dense).tobytes()


@pytest.mark.parametrize("dtype", FLOATS)
def test_box_iou(dtype):
    random = np.random.default_rng(0)
    corners = random.uniform(0, 2, (24, 2))
    boxes = np.hstack([corners, corners + random.uniform(0.5, 2, (24, 2))]).astype(dtype)
    a, b = widened([boxes[:7, None], boxes[7:]])
    sides = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])
    shared = sides.clip(0).prod(-1)
    areas = sum((it[..., 2:] - it[..., :2]).prod(-1) for it in (a, b))
    assert_close(ops.box_iou(boxes[:7], boxes[7:]), shared / (areas - shared), dtype)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("gelu", [[0, 1e4, -1e4, INF, NAN]], [0, 1e4, 0, INF, NAN]),
        ("swiglu", [[0, 1e4, -1e4, INF, NAN], [2]], [0, 2e4, 0, INF, NAN]),
        ("kepler", [[0, 2, INF, NAN], [0]], [0, 2, NAN, NAN]),
        ("kepler", [[1], [-0.5, 1, 2, NAN]], [NAN] * 4),
        ("rms_norm", [[[0, 0], [1, NAN], [6e4, 6e4]], [1, 2]], [[0, 0], [NAN, NAN], [1, 2]]),
        ("layer_norm", [[[5, 5], [1, INF]], [1, 2], [3, 4]], [[3, 4], [NAN, NAN]]),
        ("softmax", [[[1e4, 1e4, -INF], [-1e4, -INF, -2e4]]], [[0.5, 0.5, 0], [1, 0, 0]]),
        ("softmax", [[[-INF, -INF], [0, INF], [0, NAN]]], [[NAN, NAN]] * 3),
        ("cross_entropy", [[4096, -INF, 0], np.array([0, 1, 2, -100])], [0, INF, 4096, 0]),
        ("cross_entropy", [[NAN, 0], np.array([1, -100])], [NAN, 0]),
        ("returns", [[1, 2, NAN, INF], np.array([0, 1, 0, 0], bool), 0.5], [2, 2, NAN, INF]),
        ("soft_dtw", [[[0, 1, 3], [0, NAN, 3]], [0, 3], 1e-3], [1, NAN]),
        ("soft_dtw", [[[]], []], [0]),
        ("lookup", [[1, 2, 4], [-INF, 0, 1.5, 2, INF, NAN]], [1, 1, 3, 4, 4, NAN]),
        ("top_k", [[-INF, NAN, 1, INF], 3], [NAN, INF, 1]),
    ],
)
def test_special_values(name, arguments, expected, dtype):
    arguments = [np.array(it, dtype) if isinstance(it, list) else it for it in arguments]
    np.testing.assert_allclose(
        ours(name, *arguments).astype(np.float64), expected, 2 * rounding_of(dtype)[0]
    )


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", ["softmax", "cross_entropy"])
def test_a_masked_logit_has_no_gradient(name, dtype):
    arguments = arguments_of(name, 37, dtype)
    arguments[0][:, 1::2] = -INF
    arguments[1:] = [labels // 2 * 2 for labels in arguments[1:]]
    tensors, exact = as_torch(arguments), as_torch(widened(arguments))
    [got] = gradients_of(ours(name, *tensors), tensors)
    [expected] = gradients_of(REFERENCES[name](torch, *exact), exact)
    assert got.isfinite().all() and not got[:, 1::2].any()
    assert_close(got.double().numpy(), expected.numpy(), dtype)


def test_an_ignored_label_has_no_gradient():
    logits = torch.tensor([[0, NAN], [0, 0]], requires_grad=True)
    ops.cross_entropy(logits, torch.tensor([1, 0]), ignore_index=1).sum().backward()
    assert logits.grad.tolist() == [[0, 0], [-0.5, 0.5]]


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("cross_entropy", [np.zeros(3), 3], "index 3 is out of bounds for length 3"),
        ("cross_entropy", [np.zeros(3), -1], "a label is negative"),
        ("soft_dtw", [np.zeros(3), np.zeros(3), 0.0], "gamma must be positive"),
        ("lookup", [np.zeros(0), 0.0], "expected n >= 1"),
    ],
)
def test_a_bad_argument_raises(name, arguments, message):
    # A panic is no `Exception`.
    with pytest.raises(BaseException, match=message):
        ours(name, *arguments)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_kepler_is_accurate_where_its_equation_cancels(dtype):
    """Each mean anomaly is worked out from a known root, in exact fractions."""
    step = np.finfo(dtype).eps
    roots = np.geomspace(1e-9, 3, 20)

    def sine(x):
        return sum((-1) ** k * x ** (2 * k + 1) / math.factorial(2 * k + 1) for k in range(16))

    for e in np.array([0.5, 0.99, 1 - 1e-5, 1 - step / 2], dtype):
        m = [float(x - Fraction(float(e)) * sine(x)) for x in map(Fraction, roots)]
        np.testing.assert_allclose(ops.kepler(np.array(m, dtype), np.array(e)), roots, 4 * step)


def test_kepler_takes_any_number_of_turns():
    m = np.float32([*np.geomspace(7, 3e38, 200), *(math.tau * np.arange(-50, 50))])
    e = np.float32([[0.3], [0.999]])
    exact, eccentricity = widened([m, e])
    low, high = exact - eccentricity, exact + eccentricity
    for _ in range(60):
        middle = (low + high) / 2
        is_short = middle - eccentricity * np.sin(middle) < exact
        low, high = np.where(is_short, middle, low), np.where(is_short, high, middle)
    np.testing.assert_allclose(ops.kepler(m, e), low, 4 * np.finfo(np.float32).eps, 1e-12)


@pytest.mark.parametrize(("n", "m"), [(1, 1), (9, 9), (20, 33), (33, 20)])
def test_soft_dtw_of_two_longer_series(n, m):
    random = np.random.default_rng(0)
    tensors = as_torch([random.normal(size=(2, n)), random.normal(size=(2, m)), 0.3])
    costs = [ops.soft_dtw(*tensors), REFERENCES["soft_dtw"](torch, *tensors)]
    got, expected = ([it.detach(), *gradients_of(it, tensors)] for it in costs)
    for our, their in zip(got, expected, strict=True):
        np.testing.assert_allclose(our, their, 1e-10, 1e-10)


def digests_at(level):
    """A line for each case."""
    program = f"""
        import os
        os.environ["DLFERRY_SIMD"] = "{level}"
        from support.examples import FLOATS, REFERENCES, digest_of
        for name in REFERENCES:
            for dtype in FLOATS:
                for length in (7, 70):
                    print(name, dtype, length, digest_of(name, length, dtype, rows=2))
        print(digest_of("softmax", 20_000, "float32", rows=1))
    """
    return programs.run(program).splitlines()


def test_the_bits_are_the_same_at_every_vector_level():
    refusal = programs.run("""
        import os
        os.environ["DLFERRY_SIMD"] = "none"
        import dlferry_operators, numpy
        try:
            dlferry_operators.gelu(numpy.zeros(100))
        except ValueError as refusal:
            print(refusal)
    """)
    levels = re.findall("scalar|portable|neon|avx2|avx512", refusal)
    assert levels[:2] == ["scalar", "portable"]
    with ThreadPoolExecutor() as pool:
        scalar, *others = pool.map(digests_at, levels)
    assert len(scalar) > len(REFERENCES)
    for level, digests in zip(levels[1:], others, strict=True):
        assert digests == scalar, level


@pytest.mark.parametrize(
    ("name", "length", "rows"),
    [
        ("layer_norm", 300, 500),
        ("lookup", 300, 2000),
        ("cross_entropy", 70_000, 1),
        ("rms_norm", 1_000_000, 1),
    ],
)
def test_the_bits_are_the_same_on_one_thread_and_on_two(name, length, rows, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    digests = []
    for count in (1, 2):
        torch.set_num_threads(count)
        digests.append(digest_of(name, length, "float32", rows))
    assert digests[0] == digests[1]
