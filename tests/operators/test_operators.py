"""Operators on NumPy and other plain arrays, and as Python functions."""

import array
import inspect
import pickle
import threading
import time

import dlferry_operators as ops
import dlferry_probe_operators as probe
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes
from support import programs

FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]
RANDOM = np.random.default_rng(0)


def normal(*shape, dtype=np.float32):
    return np.asarray(RANDOM.standard_normal(shape)).astype(dtype)


def rms_norm(x, w, eps=1e-6):
    x, w = x.astype(np.float64), w.astype(np.float64)
    return x / np.sqrt((x * x).sum(-1, keepdims=True) / max(x.shape[-1], 1) + eps) * w


def assert_close(got, expected, dtype):
    assert (got.dtype, got.shape) == (dtype, expected.shape)
    step = float(ml_dtypes.finfo(dtype).eps)
    steps = 0.6 if got.itemsize == 2 else 8
    np.testing.assert_allclose(got.astype(np.float64), expected, steps * step, 1e-6)


def rearranged(values, draw):
    """The same values with axes in any order, reversed, with gaps, misaligned or byte-swapped."""
    order = draw(st.permutations(range(values.ndim)))
    steps = [draw(st.sampled_from([1, 1, -1, 2])) for _ in order]
    shape = [values.shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)]
    dtype, skew = values.dtype, draw(st.sampled_from([0, 0, 0, 1]))
    if dtype.kind == "f" and draw(st.integers(0, 9)) == 0:
        dtype = dtype.newbyteorder()
    raw = np.zeros(int(np.prod(shape)) * dtype.itemsize + skew, np.uint8)
    view = raw[skew:].view(dtype).reshape(shape)[(*(slice(None, None, s) for s in steps), ...)]
    view = view.transpose(np.argsort(order).astype(int))
    view[...] = values
    return view


@settings(max_examples=150, deadline=None)
@given(st.data(), st.sampled_from(FLOATS))
def test_any_layouts_broadcast_as_in_numpy(data, dtype):
    shapes = data.draw(mutually_broadcastable_shapes(num_shapes=2, min_side=0, max_side=5))
    core = data.draw(st.integers(0, 70))
    x, y = (rearranged(normal(*it, dtype=dtype), data.draw) for it in shapes.input_shapes)
    assert_close(ops.axpy(0.5, x, y), 0.5 * x.astype(np.float64) + y.astype(np.float64), dtype)
    x, w = (rearranged(normal(*it, core, dtype=dtype), data.draw) for it in shapes.input_shapes)
    assert_close(ops.rms_norm(x, w), rms_norm(x, w), dtype)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("order", ["CC", "CF", "FF"])
def test_large_tensors(dtype, order):
    x, y = (np.asarray(normal(301, 517, dtype=dtype), order=it) for it in order)
    assert_close(ops.axpy(2, x, y), 2 * x.astype(np.float64) + y.astype(np.float64), dtype)
    assert_close(ops.rms_norm(x, y[0], eps=0.5), rms_norm(x, y[0], 0.5), dtype)


@pytest.mark.parametrize("step", [1, 2])
def test_a_long_row_is_summed_accurately(step):
    x = np.full(2**20 * step, 1.1, np.float32)[::step]
    assert abs(ops.rms_norm(x, np.ones_like(x)) - 1).max() < 1e-6


def test_an_elementwise_result_is_laid_out_as_its_input():
    x = normal(2, 4, 5, 3).transpose(0, 3, 1, 2)
    assert ops.axpy(1, normal(3, 1, 1), x).strides == x.strides
    assert ops.rms_norm(x, normal(5)).flags.c_contiguous


@pytest.mark.parametrize("k", [0, 1, 4, 9])
def test_top_k(k):
    x = RANDOM.integers(0, 4, (2, 3, 9)).astype(np.float16)
    values, indices = ops.top_k(x, k=k)
    assert (values.dtype, indices.dtype) == (np.float16, np.int64)
    assert indices.tolist() == np.argsort(-x, kind="stable")[..., :k].tolist()
    assert values.tolist() == np.take_along_axis(x, indices, -1).tolist()
    assert ops.top_k(np.float32([1, np.nan, np.inf]), 3)[1].tolist() == [1, 2, 0]


def test_box_iou():
    a = np.float32([[0, 0, 2, 2], [1, 1, 3, 3], [5, 5, 6, 6]])
    np.testing.assert_allclose(ops.box_iou(a, a[:2]), [[1, 1 / 7], [1 / 7, 1], [0, 0]], 1e-6)
    assert ops.box_iou(np.stack([a, a]), a[:0]).shape == (2, 3, 0)


def test_optional_tensors_keywords_and_defaults():
    x, w, bias = normal(5, 3), normal(4, 3), normal(4)
    close = np.testing.assert_allclose
    close(probe.linear(x, w), x @ w.T, atol=1e-5)
    close(probe.linear(x, w, bias, 2), 2 * x @ w.T + bias, atol=1e-5)
    close(probe.linear(negate=True, w=w, x=x, bias=None, times=np.int8(3)), -3 * x @ w.T, atol=1e-5)
    close(ops.axpy(np.float32(2), x, x), 3 * x, 1e-6)


def test_computed_lengths():
    x = np.arange(6.0)
    assert probe.correlate(x, x[:2]).tolist() == np.correlate(x, x[:2]).tolist()
    assert probe.correlate(x[:1], x[:2]).shape == (0,)
    pixels = np.arange(21, dtype=np.uint8).reshape(7, 3)
    reds, is_long = probe.sample(pixels, 3)
    assert (reds.dtype, reds.tolist(), is_long.tolist()) == (np.float32, [0, 9, 18, 0], True)
    assert [len(probe.sample(pixels, step)[0]) for step in (1, 100)] == [8, 2]


@pytest.mark.parametrize("index", [np.int32, np.int64])
@pytest.mark.parametrize("dtype", [np.float32, np.uint8, np.int32])
def test_indices_as_an_input(dtype, index):
    got = probe.pick(np.array([5, 6, 7], dtype), np.array([[2], [0]], index))
    assert (got.dtype, got.tolist()) == (dtype, [[7], [5]])


def test_a_wide_result_is_not_rounded():
    y, total = probe.normalize(np.float16([2048, 1]))
    assert (y.dtype, total.dtype, total.item()) == (np.float16, np.float32, 2049)


def test_any_other_array_gives_a_tensor_that_all_can_import():
    x = array.array("d", [1, 2])
    assert np.from_dlpack(ops.axpy(2, x, memoryview(x))).tolist() == [3, 6]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("size", [5, 200_000])
def test_out_may_overlap_an_input(dtype, size):
    views = [lambda it: it[:-1], lambda it: it[1:], lambda it: it[-2::-1]]
    for view in views:
        memory = normal(size + 1, dtype=dtype)
        x, out = memory[:-1], view(memory)
        expected = [ops.axpy(3, x, x), ops.rms_norm(x, x)]
        before = memory.copy()
        assert ops.axpy(3, x, x, out=out) is out
        np.testing.assert_array_equal(out, expected[0])
        memory[...] = before
        np.testing.assert_array_equal(ops.rms_norm(x, x, out=out), expected[1])


def test_out_may_hold_an_input_that_is_broadcast():
    x = normal(300, 600)
    expected = ops.rms_norm(x, x[0])
    np.testing.assert_array_equal(ops.rms_norm(x, x[0], out=x), expected)


def test_several_outs():
    out = np.zeros((2, 2), np.float32).T, np.zeros((2, 2), np.int32)
    got = ops.top_k(np.float32([[1, 3, 2], [6, 5, 4]]), 2, out=out)
    assert got[0] is out[0] and got[1] is out[1]
    assert [it.tolist() for it in out] == [[[3, 2], [6, 5]], [[1, 2], [0, 1]]]


def test_indices_that_int32_cannot_hold_are_refused():
    out, row = np.zeros((), np.int32), np.ones(2, np.uint8)
    assert probe.last_index(row, 2**31 - 2, out=out) == 2**31 - 1
    assert probe.last_index(row, 2**31 - 1) == 2**31
    with pytest.raises(IndexError, match="the index 2147483648 does not fit in int32"):
        probe.last_index(row, 2**31 - 1, out=out)
    with pytest.raises(ValueError, match="int32 cannot hold the indices of the 2147483649 "):
        probe.last_index(np.broadcast_to(row[0], 2**31 + 1), out=out)


def test_what_the_body_leaves_unwritten_is_zero():
    for dtype in FLOATS:
        x = np.full((3, 100), 7, dtype)
        for out in [None, np.ones_like(x), np.ones_like(x, order="F"), x]:
            np.full_like(x, 9)  # Leaves other values in the memory that is reused.
            assert probe.lazy(x, out=out).tolist() == [[7] + [0] * 99] * 3


X, READ_ONLY = np.ones((2, 3), np.float32), np.broadcast_to(np.float32(1), (2, 3))
BAD_CALLS = [
    (
        ops.rms_norm,
        (X, X[0, :2]),
        ValueError,
        r"argument 'w': expected shape \[\.\.\., d\], where d is 3 in 'x', got \[2\]",
    ),
    (
        ops.rms_norm,
        (X[0, 0], X[0]),
        ValueError,
        r"argument 'x': expected shape \[\.\.\., d\], got \[\]",
    ),
    (
        ops.box_iou,
        (X, X),
        ValueError,
        r"argument 'a': expected shape \[\.\.\., n, 4\], got \[2, 3\]",
    ),
    (
        ops.axpy,
        (1, X, X.T),
        ValueError,
        r"argument 'y': its leading axes \[3, 2\] do not broadcast with \[2, 3\] of 'x'",
    ),
    (
        ops.axpy,
        (1, X.astype("i4"), X.astype("i4")),
        TypeError,
        "argument 'x': expected one of float32, .*got int32",
    ),
    (
        ops.axpy,
        (1, [X[0]], X),
        TypeError,
        "argument 'x': expected a tensor or numbers, got ndarray",
    ),
    (ops.axpy, (1, X, 1j), TypeError, "argument 'y': expected float32, as 'x' is, got complex128"),
    (ops.axpy, (1, X, None), TypeError, "argument 'y': expected a tensor .* got NoneType"),
    (ops.axpy, (1, None, None), TypeError, "argument 'x': expected a tensor"),
    (
        ops.axpy,
        (1, X, memoryview(X)),
        TypeError,
        "argument 'y': expected the same kind of array as 'x'",
    ),
    (ops.axpy, ("1", X, X), TypeError, "argument 'a': "),
    (ops.top_k, (X, 4), ValueError, "expected k <= n, but k is 4 and n is 3 in 'x'"),
    (ops.top_k, (X, -1), ValueError, r"argument 'k': expected 0 to \d+, got -1"),
    (ops.top_k, (X, 1.0), TypeError, "argument 'k': "),
    (ops.top_k, (X, 2**70), OverflowError, "argument 'k': "),
    (probe.linear, (X, X, None, 2**31), ValueError, "argument 'times': expected -2147483648 to"),
    (probe.linear, (X, X, X[0]), ValueError, r"argument 'bias': .* m is 2 in 'w', got \[3\]"),
    (
        probe.correlate,
        (X[0, :1], X[0]),
        ValueError,
        r"result 'y': the length n - k \+ 1 is negative, since n is 1 in 'x' and k is 3",
    ),
    (probe.sample, (X.astype("u1"), 0), ValueError, "expected step > 0, but step is 0"),
    (probe.sample, (X, 1), TypeError, "argument 'pixels': expected uint8, got float32"),
    (
        probe.pick,
        (X, np.int64([-1])),
        IndexError,
        "argument 'index': expected indices from 0 up, got -1",
    ),
    (
        probe.pick,
        (X, np.int8([1])),
        TypeError,
        "argument 'index': expected indices of int64 or int32",
    ),
    (probe.pick, (X, np.int64([3])), IndexError, "there is no element 3"),
    (probe.touchy, (-X,), RuntimeError, "the Rust function panicked: -1 is negative"),
    (ops.axpy, (1, *np.ix_(*[np.broadcast_to(X[0, 0], 2**40)] * 2)), ValueError, "overflows"),
    (ops.box_iou, [np.broadcast_to(X[0, 0], (2**29, 4))] * 2, MemoryError, "cannot allocate"),
]


@pytest.mark.parametrize(("op", "arguments", "error", "message"), BAD_CALLS)
def test_a_bad_call_says_what_is_wrong(op, arguments, error, message):
    with pytest.raises(error, match=rf"^{op.__name__}\(\): .*{message}"):
        op(*arguments)


@pytest.mark.parametrize(
    ("out", "error", "message"),
    [
        (X.T.copy(), ValueError, r"expected shape \[2, 3\] for 'z', got \[3, 2\]"),
        (X.astype("f8"), TypeError, "expected float32 for 'z', got float64"),
        (READ_ONLY, BufferError, "expected a writable tensor"),
        ((X, X), ValueError, "expected a tuple of 1"),
        (bytearray(24), TypeError, "expected the same kind of array"),
    ],
)
def test_a_bad_out(out, error, message):
    with pytest.raises(error, match=f"argument 'out': {message}"):
        ops.axpy(1, X, X, out=out)


def test_two_outs_must_not_overlap():
    x = np.ones(3, np.float32)
    for out in (x, x.copy()):
        with pytest.raises(BufferError, match="argument 'out'"):
            probe.sin_cos(x, out=(out, out))
        assert out.tolist() == [1, 1, 1]


def test_large_work_is_shared_between_threads_and_lets_python_run():
    x = np.full((4, 100_000), 0.1, np.float32)
    worker = threading.Thread(target=lambda: seen.append(probe.witness(x)))
    seen, turns = [], 0
    probe.set_num_threads(2)
    try:
        worker.start()
        while worker.is_alive():
            turns += 1
            time.sleep(0.001)
        assert turns > 10 and seen[0].any()
        assert not probe.witness(0 * x[:, :10]).any()
        x[-1, -1] = -1
        with pytest.raises(RuntimeError, match="-1 is negative"):
            probe.touchy(x)
    finally:
        probe.set_num_threads(0)


def test_it_is_an_ordinary_function():
    assert str(inspect.signature(ops.rms_norm)) == "(x, w, eps=1e-06, *, out=None)"
    assert (
        str(inspect.signature(probe.linear))
        == "(x, w, bias=None, times=1, negate=False, *, out=None)"
    )
    assert (
        ops.rms_norm.__doc__
        == "x / rms(x) * w, along the last axis.\n\nCore shapes: (d), (d) -> (d)"
    )
    assert pickle.loads(pickle.dumps([ops.axpy, probe.axpy])) == [ops.axpy, probe.axpy]
    with pytest.raises(TypeError, match=r"top_k\(\) missing 1 required positional argument: 'k'"):
        ops.top_k(X)
    with pytest.raises(TypeError, match=r"top_k\(\) takes 2 positional arguments but 3 were given"):
        ops.top_k(X, 1, X)


def test_it_imports_no_framework():
    program = """
        import array, sys
        import dlferry_operators as ops
        x = array.array("f", [1])
        ops.axpy(1, x, x)
        print(sorted({"dlferry", "numpy", "torch", "jax"} & set(sys.modules)))
    """
    assert programs.run(program) == "[]"


def test_an_array_with_a_mask_or_units_is_no_tensor_and_no_scalar():
    class Metres(np.ndarray):
        __array_ufunc__ = None

    x = np.ones(2, "f4")
    for a, y in [(2.0, x.view(Metres)), (np.array(2.0).view(Metres), x)]:
        with pytest.raises(BufferError, match=r"np\.asarray"):
            ops.axpy(a, x, y)
    with pytest.raises(BufferError, match="mask"):
        ops.axpy(np.ma.array(2.0, mask=True), x, x)
    assert ops.axpy(np.ma.array(2.0), x, x).tolist() == [3, 3]


@pytest.mark.parametrize("x", ["f2", "f4", "f8", "i2"])
@pytest.mark.parametrize(
    "y",
    [0.3, 2, True, [1.5, 2, 3], range(3), np.float32(0.3), np.float16([1, 2, 3]), np.ones(3)],
    ids=repr,
)
def test_numbers_lists_and_mixed_floats_are_promoted_as_numpy_does(x, y):
    x = np.arange(6, dtype=x).reshape(2, 3)
    expected = np.add(x, y)
    if expected.dtype.kind != "f":
        with pytest.raises(TypeError, match="argument 'x': expected one of float32"):
            ops.axpy(1, x, y)
        return
    for got in (ops.axpy(1, x, y), ops.axpy(1, y, x), ops.axpy(1, x, y, out=expected * 0)):
        np.testing.assert_array_equal(got, expected, strict=True)


def test_numbers_alone_are_numpys():
    np.testing.assert_array_equal(ops.axpy(2, [1, 2], 1), np.float64([3, 5]), strict=True)
    assert ops.top_k([[1, 3, 2]], 1)[1].tolist() == [[1]]


def test_a_fixed_dtype_takes_what_it_can_hold():
    assert probe.pick(np.float32([5, 6, 7]), [2, 0]).tolist() == [7, 5]
    assert probe.touchy([1, 2]).dtype == probe.touchy(np.float16([1])).dtype == np.float32
    assert (
        probe.sample([[1, 2, 3]], 1)[0].tolist()
        == probe.sample(np.uint8([[1, 2, 3]]), 1)[0].tolist()
    )
    for call in [
        lambda: probe.pick(X, 0.5),
        lambda: probe.touchy(np.ones(2)),
        lambda: probe.sample([[0.5] * 3], 1),
    ]:
        with pytest.raises(TypeError, match="got float64"):
            call()
    with pytest.raises(OverflowError):
        probe.sample([[256] * 3], 1)


def test_a_list_that_contains_itself_is_refused():
    endless = []
    endless += [endless, endless]
    with pytest.raises(ValueError):
        ops.axpy(1, X, endless)


def test_a_broadcast_input_does_not_decide_the_layout():
    x = np.broadcast_to(np.ones((3, 1)), (3, 4))
    assert ops.axpy(1, x, np.ones((3, 4))).flags.c_contiguous
    assert ops.axpy(1, x, np.ones((4, 3)).T).flags.f_contiguous
