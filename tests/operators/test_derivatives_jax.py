"""Forward mode and second derivatives in JAX, each beside the same formula in `jnp`.

`test_operators_jax_meshes.py` has them on several devices.
"""

import functools
import re

import dlferry_operators as ops
import dlferry_probe_operators as probe
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

stop = jax.lax.stop_gradient
eager_and_jitted = pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64():
        yield


@pytest.fixture(autouse=True, scope="module")
def unoptimised():
    """Compiling takes most of these tests' time."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


def normals(*shapes, dtype="f8"):
    random = np.random.default_rng(0)
    return [jnp.asarray(random.standard_normal(shape).astype(dtype)) for shape in shapes]


def like(tree, phase):
    """Directions that depend on nothing, and that every dtype holds exactly."""

    def direction(array):
        waves = np.sin(np.arange(array.size) + phase + array.ndim)
        return jnp.asarray(np.round(8 * waves).reshape(array.shape) / 8, array.dtype)

    return jax.tree.map(direction, tree)


def assert_close(got, expected, tolerance=1e-9):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for (path, a), b in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(expected), strict=True):
        assert a.shape == b.shape, path
        np.testing.assert_allclose(np.float64(a), np.float64(b), tolerance, tolerance, False, path)


def total(f):
    return lambda *arguments: jnp.sin(f(*arguments)).sum()


def forward(f, phase=1):
    return lambda *arguments: jax.jvp(f, arguments, like(arguments, phase))[1]


def reverse(f, phase=2):
    def pulled_back(*arguments):
        results, pull_back = jax.vjp(f, *arguments)
        return pull_back(like(results, phase))

    return pulled_back


def both_orders(f):
    """Each way to a first or a second derivative, along fixed directions."""
    ways = {"forward": forward(f), "reverse": reverse(f)}
    for name, first in list(ways.items()):
        ways |= {f"forward of {name}": forward(first, 3), f"reverse of {name}": reverse(first, 4)}
    return jax.jit(lambda *arguments: {name: way(*arguments) for name, way in ways.items()})


def curved(f):
    """With this around it, an operator's tangents and cotangents depend on its inputs too."""
    return lambda *arguments: jax.tree.map(jnp.sin, f(*map(jnp.sin, arguments)))


def assert_same_derivatives(ours, theirs, *arguments):
    assert_close(*[both_orders(curved(f))(*arguments) for f in (ours, theirs)])


def custom_calls(f, *arguments):
    """The target and the function's number, for each call of an operator in a program."""
    text = jax.jit(f).lower(*arguments).as_text()
    # A list of equal words is printed as one word.
    calls = re.findall(
        r"custom_call @dlferry\w*\.([\w.]+)\(.*words = dense<(?:\[\d+, )?(\d+)", text
    )
    return [(target, int(word) >> 32) for target, word in calls]


def rms_norm(x, w, eps=1e-6):
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + eps) * w


def layer_norm(x, w, b):
    return rms_norm(x - x.mean(-1, keepdims=True), w, 1e-5) + b


def cross_entropy(logits, labels):
    chosen = (jax.nn.log_softmax(logits) * jax.nn.one_hot(labels, logits.shape[-1])).sum(-1)
    return jnp.where(labels == -100, 0, -chosen)


def returns(rewards, dones, gamma):
    totals = [0]
    for at in reversed(range(rewards.shape[-1])):
        totals.insert(0, rewards[..., at] + jnp.where(dones[..., at], 0, gamma * totals[0]))
    return jnp.stack(totals[:-1], -1)


def lookup(table, x):
    return jnp.interp(x, jnp.arange(len(table), dtype=x.dtype), table)


def kepler(m, e):
    return jax.lax.fori_loop(0, 60, lambda _, anomaly: m + e * jnp.sin(anomaly), m + 0 * e)


def gated(x, scale, w=None, keep=None):
    energy = (x * x * (1 if keep is None else keep)).sum(-1)
    y = jnp.tanh(x * scale[..., None]) * (1 if w is None else w) / (1 + energy[..., None])
    return y, jnp.broadcast_to(energy, y.shape[:-1])


def direction(x):
    scale = jax.lax.rsqrt((x * x).sum(-1))
    return x * scale[..., None], scale


def polar(x, y):
    return jnp.hypot(x, y), jnp.arctan2(y, x)


def swirled(matrix, v):
    return jnp.sin((matrix * v[..., None, :]).sum(-1, keepdims=True)) * matrix


LABELS = np.array([[2, -100, 0], [4, 4, 1]])
AT = np.array([4, 0, 4])
DONES = np.array([[0, 0, 1, 0], [0, 1, 0, 0]], bool)

# Each has our function, JAX's, the shapes of the inputs, and how to call a function on those.
CASES = {
    "axpy": (ops.axpy, lambda a, x, y: a * x + y, [(2, 1, 3), (4, 1)], lambda f, *it: f(1.5, *it)),
    "gelu": (ops.gelu, functools.partial(jax.nn.gelu, approximate=False), [(2, 5)]),
    "swiglu": (ops.swiglu, lambda a, b: jax.nn.silu(a) * b, [(3, 1), (2, 1, 4)]),
    "kepler": (ops.kepler, kepler, [(2, 3), (3,)], lambda f, m, e: f(m, 0.3 + e / 4)),
    "rms_norm": (ops.rms_norm, rms_norm, [(2, 3, 5), (3, 5)], lambda f, *it: f(*it, 0.1)),
    "softmax": (ops.softmax, jax.nn.softmax, [(3, 5)]),
    "layer_norm": (ops.layer_norm, layer_norm, [(3, 5), (5,), (2, 1, 5)]),
    "cross_entropy": (ops.cross_entropy, cross_entropy, [(3, 5)], lambda f, x: f(x, LABELS)),
    "returns": (ops.returns, returns, [(3, 1, 4)], lambda f, x: f(x, DONES, 0.9)),
    "lookup": (ops.lookup, lookup, [(4,), (2, 5)], lambda f, table, x: f(table, 1.5 + 2 * x)),
    "top_k": (ops.top_k, jax.lax.top_k, [(3, 6)], lambda f, x: f(x, 2)[0]),
    "two results": (probe.polar, polar, [(3, 1), (2,)]),
    "one of two results": (probe.polar, polar, [(3,), ()], lambda f, *it: f(*it)[1]),
    "arrays": (lambda a, b: probe.cross(a, b)[0], jnp.cross, [(2, 3), (3,)]),
    "optional inputs": (probe.gated, gated, [(4,), (2,), (3, 1, 4)], lambda f, *it: f(*it, DONES)),
    "absent inputs": (probe.gated, gated, [(2, 4), ()]),
    "views": (probe.swirled, swirled, [(2, 3), (4, 1, 3)]),
    "a saved result": (probe.bisected, jnp.cbrt, [(4,)], lambda f, x: f(2 + x)),
    "two families": (probe.direction, direction, [(2, 4)]),
    "the first family": (probe.direction, direction, [(2, 4)], lambda f, x: f(x)[0]),
    "the second family": (probe.direction, direction, [(2, 4)], lambda f, x: f(x)[1]),
    "an accumulator": (
        probe.squared_entry,
        lambda x, at: x[at] ** 2,
        [(5,)],
        lambda f, x: f(x, AT),
    ),
}


def case_of(name):
    ours, theirs, shapes, *call = CASES[name]
    return *[functools.partial(*call, f) if call else f for f in (ours, theirs)], shapes


@pytest.mark.parametrize("name", CASES)
def test_both_orders_in_both_modes(name):
    ours, theirs, shapes = case_of(name)
    assert_same_derivatives(ours, theirs, *normals(*shapes))


def test_both_orders_agree_with_finite_differences():
    check_grads(lambda a, b: ops.soft_dtw(a, b, 0.5), normals((2, 4), (3,)), 2, eps=1e-6)


@pytest.mark.parametrize(
    ("name", "dtype", "tolerance"),
    [
        ("layer_norm", "f4", 1e-4),
        ("swiglu", "f2", 4e-3),
        ("cross_entropy", jnp.bfloat16, 2e-2),
        ("the first family", jnp.bfloat16, 2e-2),
    ],
)
def test_narrower_floats(name, dtype, tolerance):
    ours, theirs, shapes = case_of(name)
    arguments = normals(*shapes, dtype=dtype)
    with jax.enable_x64(False):
        got = both_orders(ours)(*arguments)
        result = ours(*arguments)
    assert_close(got, both_orders(theirs)(*[it.astype("f8") for it in arguments]), tolerance)
    for way, derivative in got.items():
        wanted = dtype if "reverse" in way else result.dtype
        assert {it.dtype for it in jax.tree.leaves(derivative)} == {jnp.dtype(wanted)}


def test_each_derivative_sees_a_result_before_it_is_rounded():
    """In bfloat16 these anomalies would be off by most of a radian."""
    m, e = jnp.array([200, 301, 404], jnp.bfloat16), jnp.full(3, 0.25, jnp.bfloat16)
    expected = both_orders(ops.kepler)(m.astype("f8"), e.astype("f8"))
    assert_close(both_orders(ops.kepler)(m, e), expected, 2e-2)


@pytest.mark.parametrize(("inner", "outer"), [(0, 1), (1, 0), (1, 1), (2, 0), (0, 2)])
def test_only_some_inputs_move(inner, outer):
    def block(f):
        first = jax.jacfwd(total(f), inner), jax.grad(total(f), inner)
        return jax.jit(
            lambda *it: [jax.jacrev(first[0], outer)(*it), jax.jacfwd(first[1], outer)(*it)]
        )

    arguments = normals((2, 3), (3,), (3,))
    assert_close(block(ops.layer_norm)(*arguments), block(layer_norm)(*arguments))


def test_the_transforms_outside_jit():
    x, w = normals((2, 3), (3,))

    def transformed(f):
        linear = jax.linearize(f, x, w)[1]
        transposed = jax.linear_transpose(linear, x, w)
        pull_back = jax.vjp(f, x, w)[1]
        return [
            linear(*like((x, w), 1)),
            transposed(like(x, 2)),
            jax.linear_transpose(pull_back, x)(like((x, w), 3)),
            jax.jacfwd(f, 1)(x, w),
            jax.hessian(total(f), 1)(x, w),
            jax.grad(total(jax.grad(total(f))), 1)(x, w),
        ]

    assert_close(transformed(ops.rms_norm), jax.jit(lambda: transformed(rms_norm))())


def scanned(f):
    return lambda x, w: jax.lax.scan(lambda x, _: (jnp.sin(f(x, w)), None), x, length=2)[0]


TRANSFORMS = {
    "vmap": lambda f: jax.vmap(jax.vmap(f, (None, 1)), (1, None)),
    "scan": scanned,
    "checkpoint": jax.checkpoint,
    "cond": lambda f: lambda x, w: jax.lax.cond(x.sum() > -9, f, jnp.add, x, w),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_derivatives_of_a_transform(transform):
    ours, theirs = map(TRANSFORMS[transform], (ops.rms_norm, rms_norm))
    assert_same_derivatives(ours, theirs, *normals((3, 3), (3, 3)))


def test_the_derivatives_of_a_mapped_gradient():
    """The map shares one cotangent between its examples, so that cotangent's own is a sum."""

    def mapped(f):
        return lambda x, w, cotangent: jax.vmap(lambda x: jax.vjp(f, x, w)[1](cotangent))(x)

    def first_order(f):
        return jax.jit(lambda *it: [forward(mapped(f))(*it), reverse(mapped(f))(*it)])

    arguments = normals((4, 2, 3), (3,), (2, 3))
    assert_close(first_order(ops.rms_norm)(*arguments), first_order(rms_norm)(*arguments))


def test_a_scalar_can_be_traced_and_mapped():
    def for_each_scalar(f):
        return jax.vmap(lambda eps: both_orders(lambda x, w: f(x, w, eps))(*normals((2, 3), (3,))))

    scalars = jnp.array([0.1, 2.0])
    assert_close(for_each_scalar(ops.rms_norm)(scalars), for_each_scalar(rms_norm)(scalars))


def test_a_batch_can_be_empty():
    got = both_orders(ops.rms_norm)(*normals((0, 3), (3,)))
    assert got["forward of forward"].shape == (0, 3)
    assert got["reverse of reverse"][1].tolist() == [0, 0, 0]


def test_each_way_calls_only_the_functions_that_it_needs():
    def numbers(way):
        calls = custom_calls(way(ops.rms_norm), *normals((2, 3), (3,)))
        assert {target for target, _ in calls} == {"rms_norm.backward"}
        return [number for _, number in calls]

    assert numbers(reverse) == [0]
    ways = [
        forward,
        lambda f: forward(reverse(f)),
        lambda f: forward(forward(f)),
        lambda f: reverse(reverse(f)),
    ]
    assert sorted(map(numbers, ways)) == [[1], [2], [3], [4]]


def test_a_family_whose_results_are_unused_is_not_called():
    def calls(f):
        return sorted(custom_calls(reverse(lambda x: f(probe.direction(x))), *normals((2, 3))))

    first = [("direction", 0), ("direction.backward", 0)]
    assert calls(lambda results: results[0]) == first
    assert calls(lambda results: results) == [*first, ("direction.backward", 5)]


def test_an_operator_with_too_many_tensors_has_only_the_first_order():
    def power(x):
        return probe.eleven(*[x] * 11)

    [x] = normals((3,))
    assert_close(jax.jit(forward(power))(x), 11 * x**10 * like(x, 1))
    for way in (forward, reverse):
        with pytest.raises(NotImplementedError, match=r"eleven\(\) has no second derivative; "):
            jax.jit(way(reverse(power)))(x)


def saved_shapes(f, *arguments):
    return sorted(it.shape for it in jax.tree.leaves(jax.vjp(f, *arguments)[1]))


@eager_and_jitted
def test_a_gradient_saves_only_what_the_backward_function_reads(wrap):
    m, e = normals((2, 3), (3,))
    assert saved_shapes(wrap(ops.kepler), m[:, :1], e**2 / 4) == [(2, 3), (3,)]
    assert saved_shapes(wrap(lambda x: probe.direction(x)[0]), m) == [(2,), (2, 3)]
    assert saved_shapes(wrap(lambda x: ops.top_k(x, 2)[0]), m) == [(2, 2)]


def test_a_third_derivative_is_refused():
    [x] = normals((3,))
    message = r"gelu\(\) has no third derivative, since operators have two orders; write"
    for outer in (forward, reverse):
        for second in (forward(forward(ops.gelu)), reverse(reverse(ops.gelu))):
            for wrap in (lambda f: f, jax.jit):
                with pytest.raises(NotImplementedError, match=message):
                    wrap(outer(second))(x)


def test_a_third_derivative_that_nothing_needs_is_no_error():
    x, direction = normals((3,), (3,))

    def uses(f):
        def along(x, direction):
            return jax.jvp(jax.grad(total(f)), (x,), (direction,))

        def preconditioned(x):
            gradient, curvature = along(x, direction)
            return (gradient * stop(curvature)).sum()

        return [
            jax.hessian(total(lambda direction: along(x, direction)[1]))(direction),
            jax.grad(preconditioned)(x),
            jax.jacfwd(preconditioned)(x),
        ]

    assert_close(*[jax.jit(functools.partial(uses, f))() for f in case_of("gelu")[:2]])


def second(f):
    return reverse(reverse(f))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (forward(probe.log_sum_exp), r"log_sum_exp\(\) has no forward-mode .*Number"),
        (second(probe.log_sum_exp), r"log_sum_exp\(\) has no second derivative; .*Number"),
        (second(curved(lambda x: probe.axpy(2, x, x))), "no forward-mode or second derivative"),
        (forward(probe.lazy), r"lazy\(\) has no backward function"),
        (forward(lambda x: ops.axpy(x[0], x, x)), "no gradient for the scalar 'a'"),
        (
            reverse(lambda x: reverse(lambda y: ops.rms_norm(y, y, x[0] ** 2))(stop(x))),
            "no gradient for the scalar 'eps'",
        ),
        (
            lambda x: jax.linear_transpose(ops.gelu, x)(x),
            r"gelu\(\) cannot be transposed, since it is not known to be linear",
        ),
        (
            lambda x: jax.linear_transpose(forward(ops.gelu), x)(x),
            r"gelu\(\) cannot be transposed",
        ),
    ],
)
@eager_and_jitted
def test_a_derivative_that_the_operator_lacks_is_refused(function, message, wrap):
    with pytest.raises(NotImplementedError, match=message):
        wrap(function)(*normals((3,)))


def test_a_tangent_that_nothing_uses_is_needed_only_outside_jit():
    [x] = normals((3,))
    derivative = forward(lambda x: x * stop(probe.lazy(x)))
    assert_close(jax.jit(derivative)(x), like(x, 1) * probe.lazy(x))
    with pytest.raises(NotImplementedError, match="put the whole derivative under jax.jit"):
        derivative(x)


@eager_and_jitted
def test_a_tangent_that_jax_fills_with_zeros_needs_no_gradient(wrap):
    correlate = jax.custom_jvp(lambda x, taps: probe.correlate(x, taps))
    correlate.defjvp(lambda primals, tangents: jax.jvp(probe.correlate, primals, tangents))
    x, taps = normals((5,), (2,))
    expected = jax.grad(total(probe.correlate))(x, taps)
    assert_close(wrap(jax.grad(total(correlate)))(x, taps), expected)
