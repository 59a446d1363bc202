"""Operators under JAX's transforms, and on several devices."""

import re
import subprocess
import textwrap
from pathlib import Path

import dlferry_example
import dlferry_operators as ops
import dlferry_probe_operators as probe
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from support import programs

RANDOM = np.random.default_rng(0)


def normal(*shape, dtype=jnp.float32):
    return jnp.asarray(RANDOM.standard_normal(shape), dtype)


def rms_norm(x, w, eps=1e-6):
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + eps) * w


def assert_close(got, expected, tolerance=2e-5):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert isinstance(a, jax.Array)
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(np.float64(a), np.float64(b), tolerance, tolerance)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize("rows", [0, 3, 2000])
def test_eager_and_jitted_calls_agree(dtype, rows):
    x, w = normal(rows, 40, dtype=dtype), normal(40, dtype=dtype)
    expected = rms_norm(x.astype("f4"), w.astype("f4")).astype(dtype)
    assert_close(ops.rms_norm(x, w), expected, 4 * float(jnp.finfo(dtype).eps))
    assert_close(jax.jit(ops.rms_norm)(x, w), ops.rms_norm(x, w), 0)


def test_the_compiled_call_is_native():
    x = normal(3)
    text = jax.jit(jax.grad(lambda x: ops.rms_norm(x, x).sum())).lower(x).as_text()
    assert "dlferry_operators.rms_norm.backward" in text
    assert "callback" not in text


@pytest.mark.parametrize("x64", [False, True])
def test_indices_are_as_wide_as_jax_allows(x64):
    x = normal(3, 7)
    with jax.enable_x64(x64):
        values, indices = jax.lax.top_k(x, 2)
        expected = values, indices.astype(int)
        assert_close(ops.top_k(x, 2), expected)
        assert_close(jax.jit(ops.top_k, static_argnums=1)(x, 2), expected)
        assert_close(jax.jit(probe.pick)(x, expected[1][:, 0]), values[:, 0])


def test_indices_that_int32_cannot_hold_are_refused():
    row = jnp.ones(2, jnp.uint8)
    for call in (probe.last_index, jax.jit(probe.last_index, static_argnums=1)):
        assert call(row, 2**31 - 2) == 2**31 - 1
        with pytest.raises((IndexError, ValueError, jax.errors.JaxRuntimeError), match="not fit"):
            call(row, 2**31 - 1).block_until_ready()
        with jax.enable_x64():
            assert call(row, 2**31 - 1) == 2**31


@pytest.mark.parametrize("wrap", [lambda f: f, jax.vmap], ids=["plain", "vmap"])
def test_a_row_that_is_too_long_for_int32_is_refused_while_tracing(wrap):
    def index_dtype(*shape):
        outline = jax.ShapeDtypeStruct(shape, jnp.float32)
        return jax.eval_shape(wrap(lambda x: ops.top_k(x, 1)), outline)[1].dtype

    assert index_dtype(2**32, 2**31 - 1) == index_dtype(1, 2**31) == jnp.int32
    assert index_dtype(*jax.export.symbolic_shape("rows, n")) == jnp.int32
    with pytest.raises(ValueError, match="result 'indices': int32 cannot hold .*jax_enable_x64"):
        index_dtype(1, 2**31 + 1)
    with jax.enable_x64():
        assert index_dtype(1, 2**31 + 1) == jnp.int64


CASES = {
    "axpy": (lambda x, y: ops.axpy(1.5, x, y), [(2, 1, 3), (4, 1)]),
    "rms_norm": (lambda x, w: ops.rms_norm(x, w, 0.1), [(2, 3, 5), (5,)]),
    "top_k": (lambda x: ops.top_k(x, 2)[0], [(3, 6)]),
    "linear": (lambda *args: probe.linear(*args, 2, True), [(2, 3), (4, 3), (4,)]),
    "linear, no bias": (lambda x: probe.linear(x, jnp.ones((4, 3), x.dtype)), [(2, 3)]),
    "correlate": (lambda x: probe.correlate(x, jnp.arange(3.0)), [(2, 7)]),
    "sin_cos": (probe.sin_cos, [(3,)]),
    "one of two results": (lambda x: probe.sin_cos(x)[1], [(3,)]),
    "normalize": (lambda x: probe.normalize(jnp.exp(x))[0], [(2, 3)]),
}


@pytest.mark.parametrize("case", CASES)
def test_gradients(case):
    function, shapes = CASES[case]
    with jax.enable_x64():
        arguments = [normal(*shape, dtype=jnp.float64) for shape in shapes]
        check_grads(jax.jit(function), arguments, 1, ["rev"], eps=1e-6)


@pytest.mark.parametrize("axes", [(0, None), (None, 0), (2, 1)])
def test_vmap_scan_and_checkpoint(axes):
    x, w = normal(3, 3, 3), normal(3, 3)
    x, w = (it if axis is not None else it[0] for it, axis in zip((x, w), axes, strict=True))

    def transformed(f):
        def scanned(x, w):
            step = jax.checkpoint(lambda carry, _: (jnp.sin(f(carry, w)), None))
            return jax.lax.scan(step, x, length=2)[0].sum()

        mapped = jax.vmap(f, axes)
        per_example = jax.vmap(jax.grad(scanned, (0, 1)), axes)
        return mapped(x, w), per_example(x, w), jax.jacrev(mapped, 1)(x, w)

    assert_close(
        jax.jit(lambda: transformed(ops.rms_norm))(), jax.jit(lambda: transformed(rms_norm))()
    )


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
def test_one_trace_serves_each_set_of_wanted_gradients(wrap):
    x, w = normal(2, 4), normal(4)
    losses = [wrap(lambda x, w, f=f: jnp.sin(f(x, w)).sum()) for f in (ops.rms_norm, rms_norm)]
    for wanted in [0, 1, (0, 1), 0, 1]:
        assert_close(*(jax.vmap(jax.grad(it, wanted), (0, None))(x, w) for it in losses))


GRADIENTS = {
    "grad": lambda f: jax.grad(total(f)),
    "jit of grad": lambda f: jax.jit(jax.grad(total(f))),
    "grad of jit": lambda f: jax.grad(total(jax.jit(f))),
    "checkpoint": lambda f: jax.grad(total(jax.checkpoint(f))),
    "scan": lambda f: jax.grad(total(lambda x: jax.lax.map(f, x))),
    "vmap of grad": lambda f: jax.vmap(jax.grad(f)),
    "grad of vmap": lambda f: jax.grad(total(jax.vmap(f))),
    "grad of a value": lambda f: jax.grad(lambda x: jax.vjp(total(f), x)[0]),
}


@pytest.mark.parametrize("way", GRADIENTS)
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_a_backward_function_sees_a_result_before_it_is_rounded(dtype, way):
    x = jnp.array([[290, 290, 288], [600, 600, 600]], dtype)
    expected = jax.nn.softmax(x.astype("f4")).astype(dtype)
    assert_close(GRADIENTS[way](probe.log_sum_exp)(x), expected, 0)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_keeping_results_unrounded_changes_no_value_and_no_dtype(dtype):
    x = jnp.asarray(np.array([[0.3, 1.7, 1e-39], [2.5, 1e-7, 4]]).astype(dtype))
    for op in (probe.sin_cos, probe.normalize):
        assert_close(jax.vjp(op, x)[0], op(x), 0)
    assert "f32" not in jax.jit(probe.sin_cos).lower(x).as_text()


@pytest.mark.parametrize("platform", ["default", "cuda"])
def test_a_cuda_body_gets_the_dtype_of_the_call(platform, monkeypatch):
    """The CPU's handler takes dense tensors too, so it can stand in for a CUDA body."""
    x = jnp.array([[290, 290, 288]], jnp.bfloat16)
    jax.eval_shape(probe.log_sum_exp, x)
    [definition] = [it for it in probe.lazy.__globals__["DEFINITIONS"] if it.name == "log_sum_exp"]
    monkeypatch.setattr(definition, "has_cuda_body", True)
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *it, **ways: ways[platform](*it))
    jax.clear_caches()
    got = jax.grad(total(probe.log_sum_exp))(x)
    jax.clear_caches()
    wide = x.astype("f4")
    seen = jax.nn.logsumexp(wide).astype(x.dtype if platform == "cuda" else "f4")
    assert_close(got, jnp.exp(wide - seen).astype(x.dtype), 0)


SCALARS = [
    (1e-40, 1, True),
    (np.float32(-1e-45), np.int8(-7), np.False_),
    (np.array(1e-40).astype(jnp.bfloat16), np.uint32(2**32 - 1), True),
    (np.float16(6e-8), np.array(-3).astype(jnp.int4), True),
    (np.array(2.0**-127).astype(jnp.float8_e8m0fnu), True, True),
    (np.array(1.5).astype(jnp.float4_e2m1fn), np.uint16(65535), True),
    (-0.0, 0, True),
    (-np.inf, 0, True),
    (2**24 + 1, 0, True),
    (True, 0, True),
    (5e-324, -(2**31), True),
]


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("scalars", SCALARS, ids=str)
def test_a_traced_scalar_is_the_eager_one(scalars, x64):
    x = jnp.ones(1)
    with jax.enable_x64(x64):
        arrays = [jnp.asarray(it) for it in scalars]
        expected = probe.scalar_bits(x, *[np.asarray(it).item() for it in arrays])
        assert_close(probe.scalar_bits(x, *arrays), expected, 0)
        assert_close(jax.jit(probe.scalar_bits)(x, *arrays), expected, 0)
        mapped = jax.vmap(probe.scalar_bits)(x, *[it[None] for it in arrays])
        assert_close(mapped, expected, 0)


def test_a_traced_scalar_makes_numpy_arrays_constants():
    def f(a):
        return ops.axpy(a, np.ones(2), [1, 2])

    assert_close(jax.jit(f)(2.0), jnp.float32([3, 4]))
    assert_close(jax.vmap(f)(jnp.float32([1, 2])), jnp.float32([[2, 3], [3, 4]]))
    with pytest.raises(NotImplementedError, match="no gradient for the scalar 'a'"):
        jax.grad(total(f))(2.0)


WAYS = {"eager": lambda f: f, "jit": jax.jit, "vjp": lambda f: lambda x: jax.vjp(f, x)[0]}
OTHERS = {
    "float": lambda: 0.3,
    "int": lambda: 2,
    "list": lambda: [0.5, 1, 2],
    "NumPy float64": lambda: np.arange(3.0),
    "NumPy scalar": lambda: np.float32(0.5),
    "float16": lambda: jnp.arange(3, dtype="f2"),
    "float32": lambda: jnp.arange(3, dtype="f4"),
    "int32": lambda: jnp.arange(3, dtype="i4"),
    "weak array": lambda: jnp.asarray(0.3),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("other", OTHERS)
def test_inputs_are_promoted_as_in_jnp(other, x64, way):
    with jax.enable_x64(x64):
        x, y = normal(2, 3, dtype=jnp.bfloat16), OTHERS[other]()
        expected = jnp.add(x, jnp.asarray(y) if other == "list" else y)
        assert_close(WAYS[way](lambda x: ops.axpy(1, x, y))(x), expected, 0)
        assert_close(WAYS[way](lambda x: ops.axpy(1, y, x))(x), expected, 0)


def test_a_promoted_input_gets_a_gradient_of_its_own_dtype():
    x, w = normal(2, 4, dtype=jnp.bfloat16), normal(4)
    got = jax.grad(lambda x, w: ops.rms_norm(x, w).sum(), (0, 1))(x, w)
    assert_close(got, jax.grad(lambda x, w: rms_norm(x.astype("f4"), w).sum(), (0, 1))(x, w), 1e-2)
    batch = np.float64(x)
    got = jax.grad(lambda w, batch: ops.rms_norm(batch, w).sum())(w, batch)
    assert_close(got, rms_norm(x.astype("f4"), 1).sum(0))


@pytest.mark.parametrize("way", WAYS)
def test_strict_promotion_is_respected(way):
    x = normal(3, dtype=jnp.bfloat16)
    wide = x.astype("f4")
    with jax.numpy_dtype_promotion("strict"):
        assert_close(WAYS[way](lambda x: ops.axpy(1, x, 0.5))(x), x + 0.5, 0)
        for f in (lambda x: ops.axpy(1, x, wide), probe.touchy):
            with pytest.raises(ValueError, match="jax_numpy_dtype_promotion=strict"):
                WAYS[way](f)(x)


@pytest.mark.parametrize("way", ["eager", "jit"])
def test_a_tensor_of_fixed_type_takes_what_loses_nothing(way):
    x, wrap = jnp.float32([5, 6, 7]), WAYS[way]
    assert_close(wrap(probe.touchy)(x.astype("f2")), x)
    for index in (2, np.int64(2), np.array(2)):
        assert wrap(lambda x, index=index: probe.pick(x, index))(x) == 7
    for index in (2**32 + 1, [2**32 + 1], np.array([2**32 + 1])):
        with pytest.raises(OverflowError):
            wrap(lambda x, index=index: probe.pick(x, index))(x)
    with pytest.raises(TypeError, match="argument 'x': expected float32, got int32"):
        wrap(probe.touchy)(x.astype("i4"))
    with jax.enable_x64(), pytest.raises(TypeError, match="expected float32, got float64"):
        wrap(probe.touchy)(x.astype("f8"))


@pytest.mark.parametrize(
    "transform", [lambda f: f, jax.vmap, jax.checkpoint], ids=["plain", "vmap", "checkpoint"]
)
def test_a_new_scalar_compiles_nothing(transform):
    x, compiled = normal(2, 3), []

    def listen(event, *_, **__):
        compiled.extend([event] * ("backend_compile" in event))

    def gradient(a):
        return jax.grad(total(transform(lambda x: ops.axpy(a, x, x))))(x)

    gradient(0.5)
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        gradients = {a: gradient(a) for a in (1.5, -3, 0.25)}
        assert not compiled
        jax.jit(lambda x: x)(x)
        assert compiled
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    for a, got in gradients.items():
        assert_close(got, jnp.full_like(x, a + 1))


@pytest.mark.parametrize("scalars", [(0.1, -(2**63), True), (5e-324, 2**63 - 1, False)], ids=str)
def test_a_python_scalar_keeps_its_64_bits_without_x64(scalars):
    x = jnp.ones(2)
    mapped = jax.vmap(lambda x: probe.scalar_bits(x, *scalars))
    expected = jnp.asarray(probe.scalar_bits(np.asarray(x), *scalars))
    assert_close(mapped(x), expected, 0)
    assert_close(jax.jit(mapped)(x), expected, 0)
    with jax.disable_jit():
        assert_close(jax.jit(mapped)(x), expected, 0)


def test_a_subnormal_scalar_reaches_both_passes():
    x, zero = jnp.full(1, 1e30), jnp.zeros(1)
    assert_close(jax.jit(ops.axpy)(1e-40, x, zero), ops.axpy(1e-40, x, zero), 0)
    gradient = jax.jit(lambda a: jax.vjp(lambda x: ops.axpy(a, x, zero), x)[1](x)[0])(1e-40)
    assert gradient[0] == pytest.approx(1e-10, rel=1e-4, abs=0)


def test_scalars_can_be_traced_and_mapped():
    a, x = normal(4), normal(4, 3)
    assert_close(jax.jit(ops.axpy)(2, x, x), 3 * x)
    assert_close(ops.axpy(a[0], x, x), a[0] * x + x)
    assert_close(jax.jit(probe.linear)(x, x, None, jnp.int8(2), True), -2 * x @ x.T)
    table = jax.vmap(jax.vmap(ops.axpy, (0, None, None)), (None, 0, None))(a, x, x[0])
    assert_close(table, a[:, None] * x[:, None] + x[0])
    gradient = jax.vmap(jax.grad(lambda x, a: ops.axpy(a, x, x).sum()), (None, 0))(x[0], a)
    assert_close(gradient, jnp.broadcast_to(a[:, None] + 1, (4, 3)))
    shared = jax.grad(total(lambda x: jax.vmap(ops.axpy, (0, None, None))(a, x, x)))(x)
    assert_close(shared, jnp.full_like(x, (a + 1).sum()))


def test_a_complex_scalar_is_refused():
    for call in (ops.axpy, jax.jit(ops.axpy, static_argnums=0)):
        with pytest.raises(TypeError, match="argument 'a': expected a real number"):
            call(np.complex64(2 + 1j), jnp.ones(2), jnp.ones(2))


def test_symbolic_shapes():
    outline = jax.ShapeDtypeStruct(
        jax.export.symbolic_shape("rows, n", constraints=["n >= 3"]), "f4"
    )
    got = jax.eval_shape(lambda x: probe.correlate(ops.rms_norm(x, x[0]), x[0, :2]), outline)
    assert str(got.shape) == "(rows, n - 1)"


def total(f):
    return lambda x: jnp.sum(f(x))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (jax.grad(total(probe.lazy)), r"lazy\(\) has no backward function"),
        (jax.grad(total(lambda x: probe.correlate(x, x))), "has no grad_taps"),
        (jax.grad(lambda x: probe.normalize(x)[1]), "has no grad_total"),
        (jax.grad(total(lambda x: ops.axpy(x[0], x, x))), "no gradient for the scalar 'a'"),
    ],
)
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_derivative_that_nobody_wrote_is_refused(function, message, wrap):
    with pytest.raises(NotImplementedError, match=message):
        wrap(function)(normal(3))


def test_no_gradient_is_needed_where_none_flows():
    x = normal(2, 4)
    assert not jax.grad(total(lambda x: ops.box_iou(x, x)))(x).any()
    assert_close(
        jax.grad(total(lambda x: x + jax.lax.stop_gradient(probe.lazy(x))))(x), jnp.ones_like(x)
    )


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (
            lambda x: ops.rms_norm(x, x[:2]),
            ValueError,
            r"argument 'w': .* d is 3 in 'x', got \[2\]",
        ),
        (lambda x: ops.rms_norm(x, x.astype("c8")), TypeError, "argument 'w': expected float32"),
        (lambda x: ops.rms_norm(x, np.ma.ones(3)), ValueError, "argument 'w': .*masked"),
        (lambda x: ops.rms_norm(x, list(x)), TypeError, "argument 'w': .* make one array"),
        (lambda x: ops.top_k(x, 4), ValueError, "expected k <= n"),
        (lambda x: ops.top_k(x, x.argmax()), TypeError, "argument 'k': .* must be static"),
        (
            lambda x: ops.axpy(x, x, x),
            TypeError,
            r"argument 'a': expected one float, got float32\[3\]",
        ),
        (lambda x: ops.axpy(1, x, x, out=x), TypeError, "argument 'out': JAX arrays are immutable"),
        (lambda x: ops.axpy(1, *[jax.random.key(0)] * 2), TypeError, "argument 'x'"),
        (dlferry_example.total, TypeError, r"#\[dlferry::op\]"),
    ],
)
def test_a_bad_call_fails_while_tracing(function, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(function, normal(3))


@pytest.mark.parametrize("size", [2, 300_000])
def test_a_panic_or_an_error_in_the_body_is_an_exception(size):
    x = jnp.ones(size)
    for function, message in [
        (lambda x: probe.touchy(-x), r"touchy\(\): .* -1 is negative"),
        (jax.grad(total(lambda x: -probe.touchy(x))), r"touchy\(\): .* -1 is negative"),
        (lambda x: probe.pick(x[:2], x.astype(int) + 1), r"pick\(\): there is no element 2"),
    ]:
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
            jax.jit(function)(x).block_until_ready()


def test_a_handler_refuses_a_call_that_is_not_its_own():
    x = normal(4)
    words = np.zeros(3, np.int64)
    for operands, result, attributes in [
        ([x], x, {"words": words}),
        ([x, x], x, {}),
        ([x, x], x[:3], {"words": words}),
        ([x, x], x.astype("f2"), {"words": words}),
    ]:
        outline = jax.ShapeDtypeStruct(result.shape, result.dtype)
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=r"axpy\(\): "):
            jax.ffi.ffi_call("dlferry_operators.axpy", outline)(
                *operands, **attributes
            ).block_until_ready()


def test_two_extensions_may_use_one_name_and_leave_nothing_unwritten():
    x = jnp.ones(3)
    got = jax.jit(lambda x: [ops.axpy(3, x, x), probe.axpy(3, x, x), probe.lazy(x + 1)])(x)
    assert [it.tolist() for it in got] == [[4, 4, 4], [2, 2, 2], [2, 0, 0]]


EXPORT = """
    import dlferry_operators as ops, jax, pathlib
    names = ["dlferry_operators.rms_norm", "dlferry_operators.rms_norm.backward"]
    checks = [jax.export.DisabledSafetyCheck.custom_call(it) for it in names]
    shapes = jax.export.symbolic_args_specs([jax.numpy.ones((1, 2))], ["rows, _"])
    f = jax.value_and_grad(lambda x: ops.rms_norm(x, x[0], 3.0).sum())
    exported = jax.export.export(jax.jit(f), disabled_checks=checks)(*shapes)
    pathlib.Path({path!r}).write_bytes(exported.serialize())
"""


def test_an_exported_program_runs_in_a_new_process(tmp_path):
    path = str(tmp_path / "program")
    programs.run(EXPORT.format(path=path))
    for imports in ["dlferry_operators, jax", "jax, dlferry_operators"]:
        program = f"""
            import {imports}, numpy, pathlib
            # Importing must not have started the backend, or this would raise.
            jax.config.update("jax_num_cpu_devices", 2)
            exported = jax.export.deserialize(bytearray(pathlib.Path({path!r}).read_bytes()))
            value, gradient = exported.call(numpy.ones((3, 2), "f4"))
            print(round(float(value), 4), round(float(gradient[2, 0]), 4))
        """
        assert programs.run(program) == "3.0 0.375"


def test_jax_starts_even_if_it_refuses_the_handlers():
    program = """
        import logging, sys
        logging.basicConfig(stream=sys.stdout)
        import dlferry_operators as ops, jax
        register = jax.ffi.register_ffi_target
        # jaxlib refuses anything but a capsule, as it would a handler for another version of XLA.
        jax.ffi.register_ffi_target = lambda name, _, platform: register(name, 0, platform)
        x = jax.numpy.ones(2) + 1
        print("started", ops.axpy(2, x, x))
        try:
            jax.jit(ops.axpy)(2, x, x)
        except Exception:
            print("refused")
    """
    output = programs.run(program)
    assert output.count("cannot register operators with JAX") == 1
    assert output.endswith("started [6. 6.]\nrefused")


@pytest.mark.parametrize(
    ("setting", "bad", "word"), [(jax.debug_nans, np.nan, "nan"), (jax.debug_infs, np.inf, "inf")]
)
def test_jax_can_look_for_nans_and_infinities(setting, bad, word):
    x = jnp.ones(2)
    with setting(True):
        assert_close(ops.axpy(2, x, x), 3 * x)
        for f in (ops.axpy, jax.jit(ops.axpy, static_argnums=0)):
            with pytest.raises(FloatingPointError, match=rf"\({word}\) encountered in axpy"):
                f(bad, x, x)
        pull_back = jax.vjp(lambda x: ops.axpy(1e30, x, x), x)[1]
        with pytest.raises(FloatingPointError, match="encountered in axpy_backward"):
            pull_back(np.full(2, bad if word == "nan" else 1e30, "f4"))


def test_the_bindings_match_the_header(tmp_path):
    """Compiles the Rust file on its own to print its layout as C, and that against the header."""
    abi = Path(__file__).parents[2] / "crates/dlferry/src/xla_abi.rs"
    text, lines = abi.read_text(), []
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    base = (
        "XLA_FFI_InternalExtension"
        if "XLA_FFI_InternalExtension" in header
        else "XLA_FFI_Extension_Base"
    )
    structs = [(it, it, body) for it, body in re.findall(r"(?s)pub struct (\w+) \{(.*?)\n\}", text)]
    structs += [(it, "XLA_FFI_Rets", body) for it, _, body in structs if it == "XLA_FFI_Args"]
    for own, theirs, body in structs:
        theirs = base if theirs == "Extension" else theirs
        for field in re.findall(r"pub ([\w#]+):", body):
            name = (
                "rets" if (theirs, field) == ("XLA_FFI_Rets", "args") else field.removeprefix("r#")
            )
            lines.append(
                f'same("offsetof({theirs}, {name})", std::mem::offset_of!({own}, {field}));'
            )
            lines.append(f'same("sizeof((({theirs}*)0)->{name})", size(|it: &{own}| &it.{field}));')
    constants = {
        "EXTENSION_METADATA": "Extension_Metadata",
        "STAGE_EXECUTE": "ExecutionStage_EXECUTE",
        "ARG_BUFFER": "ArgType_BUFFER",
        "RET_BUFFER": "RetType_BUFFER",
        "ATTR_ARRAY": "AttrType_ARRAY",
    }
    for name in re.findall(r"pub const (\w+): c_int", text):
        constants.setdefault(name, name.replace("ERROR_", "Error_Code_"))
    lines += [f'same("XLA_FFI_{theirs}", {own} as usize);' for own, theirs in constants.items()]
    dtypes = "".join(f"pub const {it}: Self = Self;" for it in re.findall(r"DType::(\w+)", text))
    (tmp_path / "main.rs").write_text(
        textwrap.dedent(f"""
            #![allow(dead_code)]
            pub struct DType;
            impl DType {{ {dtypes} }}
            #[path = r"{abi}"] mod abi;
            use abi::*;
            fn size<S, F>(_: fn(&S) -> &F) -> usize {{ size_of::<F>() }}
            fn same(c: &str, ours: usize) {{ println!("static_assert({{c}} == {{ours}});"); }}
            fn main() {{
                {"".join(lines)}
                for (name, number, _) in DATA_TYPES {{
                    same(&format!("XLA_FFI_DataType_{{name}}"), *number as usize);
                }}
            }}
        """)
    )
    subprocess.check_call(["rustc", "--edition=2024", "main.rs"], cwd=tmp_path)
    assertions = subprocess.check_output([tmp_path / "main"], text=True)
    assert assertions.count("static_assert") > 100
    (tmp_path / "check.cc").write_text('#include "xla/ffi/api/c_api.h"\n' + assertions)
    compiler = ["cc", "-x", "c++", "-std=c++17", "-fsyntax-only", "-fpermissive", "-w"]
    subprocess.check_call([*compiler, "-I", jax.ffi.include_dir(), "check.cc"], cwd=tmp_path)
