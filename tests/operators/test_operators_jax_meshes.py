"""Operators on four of JAX's CPU devices, each beside the same formula in `jnp`."""

import functools
import multiprocessing
import re
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import dlferry_operators as ops
import dlferry_probe_operators as probe
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

KINDS = {
    "explicit": (AxisType.Explicit, AxisType.Explicit),
    "automatic": (AxisType.Auto, AxisType.Auto),
    "mixed": (AxisType.Explicit, AxisType.Auto),
}
COLLECTIVE = re.compile(
    r" (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
)
every_kind = pytest.mark.parametrize("kind", KINDS)
WORKERS = []


@pytest.fixture(scope="module", autouse=True)
def worker():
    """The number of devices is fixed once JAX has started, so the tests share another process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), start_worker) as executor:
        WORKERS[:] = [executor]
        yield


def start_worker():
    warnings.simplefilter("error")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)


def run_in_worker(name, parameters):
    globals()[name].__wrapped__(**parameters)


def on_four_devices(test):
    @functools.wraps(test)
    def submit(**parameters):
        WORKERS[0].submit(run_in_worker, test.__name__, parameters).result()

    return submit


def make_mesh(kind):
    return jax.make_mesh((2, 2), ("a", "b"), KINDS[kind])


def values(*shape, phase=0.0):
    return np.sin(np.arange(np.prod(shape), dtype="f4") + np.float32(phase)).reshape(shape)


def put(mesh, array, *partitions, **sums):
    return jax.device_put(array, NamedSharding(mesh, P(*partitions, **sums)))


def rms_norm(x, w):
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * w


def axpy(a, x, y):
    return a * x + y


def with_gradients(f):
    def both(*arguments):
        result, pull_back = jax.vjp(f, *arguments)
        return result, pull_back(jnp.cos(result))

    return both


def assert_close(got, expected):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(a, b, 1e-4, 1e-5)


def assert_alike(got, expected):
    """Both the values, and where they are."""
    assert_close(got, expected)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert jax.typeof(a) == jax.typeof(b)
        assert a.sharding.is_equivalent_to(b.sharding, a.ndim), (a.sharding, b.sharding)


def compiled_text(f, *arguments):
    return jax.jit(f).lower(*arguments).compile().as_text()


def collectives(f, *arguments):
    return Counter(COLLECTIVE.findall(compiled_text(f, *arguments)))


def assert_reduced_once(f, *arguments):
    """XLA may take a step for each of the mesh's axes, as it does for a sum in `jnp`."""
    counts = collectives(f, *arguments)
    axes = [it for it in arguments[0].sharding.spec if it]
    assert counts.keys() == {"all-reduce"}, counts
    assert counts["all-reduce"] <= len(axes), counts


@on_four_devices
def test_a_committed_input_decides_the_device_of_the_result():
    x, w = jnp.asarray(values(8, 6)), jnp.arange(6.0)
    for device in jax.devices()[::3]:
        there = [jax.device_put(it, device) for it in (x, w)]
        for f in (ops.rms_norm, jax.jit(ops.rms_norm), lambda *it: jax.vjp(ops.rms_norm, *it)[0]):
            for arguments in [(there[0], w), (x, there[1]), there, (np.asarray(x), there[1])]:
                got = f(*arguments)
                assert_close(got, rms_norm(x, w))
                assert (got.devices(), got.committed) == ({device}, True)
            assert not f(x, w).committed
    with pytest.raises(ValueError, match="incompatible devices"):
        ops.rms_norm(jax.device_put(x, jax.devices()[0]), there[1])


@every_kind
@pytest.mark.parametrize("partitions", [("a",), (None, "b"), ("b", "a"), (("a", "b"),)], ids=str)
@on_four_devices
def test_leading_axes_stay_split(kind, partitions):
    mesh = make_mesh(kind)
    x, w = put(mesh, values(8, 6, 5), *partitions), jnp.arange(5.0)
    assert_alike(ops.rms_norm(x, w), rms_norm(x, w))
    assert_close(with_gradients(ops.rms_norm)(x, w), with_gradients(rms_norm)(np.asarray(x), w))
    assert_alike(ops.top_k(x, 2), [jax.jit(lambda x: -jnp.sort(-x)[..., :2])(x), top_indices(x)])
    with jax.set_mesh(mesh):
        w = put(mesh, w)
        assert_alike(*[jax.jit(with_gradients(f))(x, w) for f in (ops.rms_norm, rms_norm)])
        assert collectives(ops.rms_norm, x, w) == {}
        assert collectives(lambda x: with_gradients(lambda x: ops.rms_norm(x, w))(x), x) == {}
        assert_reduced_once(with_gradients(ops.rms_norm), x, w)


def top_indices(x):
    return jax.device_put(jax.lax.top_k(np.asarray(x), 2)[1], x.sharding)


@on_four_devices
def test_each_device_computes_only_its_own_part():
    mesh = make_mesh("automatic")
    shardings = NamedSharding(mesh, P(("a", "b"))), NamedSharding(mesh, P())
    jitted = jax.jit(with_gradients(ops.rms_norm), in_shardings=shardings)
    text = jitted.lower(values(28, 5), values(5)).compile().as_text()
    calls = re.findall(r"= (.*) custom-call\(.*rms_norm", text)
    assert [re.findall(r"f32\[(.*?)\]", it) for it in calls] == [["1,7,5"], ["1,7,5", "1,1,5"]]
    assert COLLECTIVE.findall(text) == ["all-reduce"]
    arguments = values(28, 5), values(5)
    assert_close(jitted(*arguments), with_gradients(rms_norm)(*arguments))


@every_kind
@on_four_devices
def test_inputs_that_are_split_and_broadcast_in_different_ways(kind):
    mesh = make_mesh(kind)
    with jax.set_mesh(mesh):
        for x, y in [
            (put(mesh, values(4, 1), "a"), put(mesh, values(6), "b")),
            (put(mesh, values(4, 6)), put(mesh, values(4, 6), "a", "b")),
            (put(mesh, values(0, 6), "a"), put(mesh, values(6), "b")),
        ]:
            got, expected = [
                jax.jit(lambda a, x, y, f=f: with_gradients(functools.partial(f, a))(x, y))(3, x, y)
                for f in (ops.axpy, axpy)
            ]
            assert_close(got, expected)
            assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, expected)
        # `jnp` refuses these on explicit axes. An operator follows its first input.
        x, y = put(mesh, values(4, 6), "a"), put(mesh, values(4, 6), None, "a")
        got = jax.jit(with_gradients(functools.partial(ops.axpy, 3)))(x, y)
    assert_close(got, with_gradients(functools.partial(axpy, 3))(values(4, 6), values(4, 6)))


@pytest.mark.parametrize("rows", [1, 2, 3, 6, 7])
@on_four_devices
def test_rows_that_do_not_divide_between_the_devices(rows):
    """XLA pads such shards, and the padding must reach neither the function nor a sum."""
    mesh = jax.make_mesh((4,), ("a",), (AxisType.Auto,))

    def uneven(f, x, w):
        x = jax.lax.with_sharding_constraint(x[:rows], P("a"))
        positive = jax.lax.with_sharding_constraint(x - 1, P("a"))
        return jax.lax.with_sharding_constraint(f(positive, w), P("a"))

    def checked(x, w):
        return ops.rms_norm(probe.touchy(x), w)

    x, w = values(8, 5) + 3, values(5)
    with jax.set_mesh(mesh):
        results = [
            jax.jit(jax.value_and_grad(lambda w, x, f=f: uneven(f, x, w).sum()))(
                w, put(mesh, x, "a")
            )
            for f in (checked, rms_norm)
        ]
    assert_close(*results)


TRANSFORMS = {
    "vmap": lambda f: jax.vmap(f, (0, None)),
    "vmap twice": lambda f: jax.vmap(jax.vmap(f, (0, None)), (1, None), 1),
    "vmap of jit": lambda f: jax.vmap(jax.jit(f), (0, None)),
    "vmap of scan": lambda f: jax.vmap(scanned(f), (0, None)),
    "scan of vmap": lambda f: scanned(jax.vmap(f, (0, None))),
    "checkpoint": lambda f: jax.checkpoint(jax.vmap(f, (0, None))),
}


def scanned(f):
    return lambda x, w: jax.lax.scan(lambda x, _: (jnp.sin(f(x, w)), None), x, length=2)[0]


@every_kind
@pytest.mark.parametrize("transform", TRANSFORMS)
@on_four_devices
def test_a_mapped_axis_stays_split(kind, transform):
    mesh = make_mesh(kind)
    with jax.set_mesh(mesh):
        x, w = put(mesh, values(4, 6, 5), "a", "b"), put(mesh, values(5, phase=1))
        ours, theirs = [TRANSFORMS[transform](f) for f in (ops.rms_norm, rms_norm)]
        assert_alike(jax.jit(with_gradients(ours))(x, w), jax.jit(with_gradients(theirs))(x, w))
        assert collectives(ours, x, w) == {}
        assert_reduced_once(with_gradients(ours), x, w)


@every_kind
@on_four_devices
def test_a_gradient_and_a_scalar_for_each_example(kind):
    mesh = make_mesh(kind)

    def per_example(f):
        return jax.vmap(lambda a, x: with_gradients(functools.partial(f, a))(x, y))

    def summed(f):
        return lambda a, x: with_gradients(lambda *it: jax.vmap(f, (0, 0, None))(a, *it))(x, y)

    with jax.set_mesh(mesh):
        a, x = put(mesh, values(4), "a"), put(mesh, values(4, 6, 5), "a", "b")
        y = put(mesh, values(5))
        for way in (per_example, summed):
            assert_alike(jax.jit(way(ops.axpy))(a, x), jax.jit(way(axpy))(a, x))
            assert collectives(way(ops.axpy), a, x) == collectives(way(axpy), a, x)


@every_kind
@pytest.mark.parametrize("partitions", [("a", "b"), ("b", "a"), (None, ("a", "b"))], ids=str)
@on_four_devices
def test_a_split_core_can_be_the_carry_of_a_scan(kind, partitions):
    mesh = make_mesh(kind)
    x, w = put(mesh, values(4, 8), *partitions), put(mesh, values(8), partitions[1])
    assert jax.typeof(ops.rms_norm(x, w)) == jax.typeof(x)
    with jax.set_mesh(mesh):
        got, expected = [
            jax.jit(with_gradients(scanned(f)))(x, w) for f in (ops.rms_norm, rms_norm)
        ]
        assert_close(got, expected)
        assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, expected)
        assert_close(ops.top_k(x, 2), jax.lax.top_k(put(mesh, x), 2))


@on_four_devices
def test_a_reduced_weight_leaves_its_gradient_unreduced():
    mesh = make_mesh("explicit")

    def gradient(f):
        return jax.grad(lambda w, x: jnp.sin(f(x, w)).sum())

    expected = gradient(rms_norm)(values(5), values(4, 6, 5))
    with jax.set_mesh(mesh):
        x = put(mesh, values(4, 6, 5), "a", "b")
        for axes, count in [({"a", "b"}, 0), ({"a"}, 1)]:
            w = jax.reshard(values(5), P(reduced=axes))
            got = jax.jit(gradient(ops.rms_norm))(w, x)
            assert got.sharding.spec.unreduced == axes
            assert_close(jax.reshard(got, P()), expected)
            assert collectives(gradient(ops.rms_norm), w, x).total() == count
        for other in (put(mesh, x), put(mesh, x, "b")):
            assert_close(jax.reshard(jax.jit(gradient(ops.rms_norm))(w, other), P()), expected)
        mapped = gradient(jax.vmap(ops.rms_norm, (0, None)))
        x = put(mesh, x, "a")
        assert_close(jax.reshard(jax.jit(mapped)(w, x), P()), expected)
        assert collectives(mapped, w, x) == {}
        together = put(mesh, x, ("b", "a"))
        assert_close(jax.reshard(jax.jit(gradient(ops.rms_norm))(w, together), P()), expected)
        each = jax.jit(jax.vmap(gradient(ops.rms_norm), (None, 1)))(w, x)
        assert_close(jax.reshard(each, P()).sum(0), expected)
        y = jax.reshard(values(4, 6, 5), P(reduced={"a"}))
        whole = jax.jit(jax.grad(lambda y: ops.axpy(2, y, x).sum()))(y)
        assert_close(jax.reshard(whole, P()), np.full(y.shape, 2, "f4"))
        assert jax.typeof(ops.axpy(2, w, w)) == jax.typeof(w + w)

        def total(w):
            return jax.reshard(ops.axpy(2, w, w), P("a")).sum()

        w = jax.reshard(values(4), P(reduced={"a"}))
        assert_close(jax.reshard(jax.jit(jax.grad(total))(w), P()), np.full(4, 3, "f4"))
        with pytest.raises(ValueError, match="argument 'x': it is unreduced"):
            ops.axpy(2, got, got)


@every_kind
@pytest.mark.parametrize("manual", ["a", "ab"])
@pytest.mark.parametrize("check_vma", [True, False])
@on_four_devices
def test_shard_map(kind, manual, check_vma):
    mesh = make_mesh(kind)
    spec = P(*manual)
    options = {"out_specs": spec, "axis_names": set(manual), "check_vma": check_vma}
    ours, theirs = [
        jax.shard_map(f, in_specs=(spec, P()), **options) for f in (ops.rms_norm, rms_norm)
    ]
    with jax.set_mesh(mesh):
        x, w = put(mesh, values(4, 6, 5), "a", "b"), put(mesh, values(5))
        assert_alike(jax.jit(with_gradients(ours))(x, w), jax.jit(with_gradients(theirs))(x, w))
        assert collectives(ours, x, w) == collectives(theirs, x, w)
        assert collectives(with_gradients(ours), x, w) <= collectives(with_gradients(theirs), x, w)
        if manual == "ab":
            assert_alike(ours(x, w), theirs(x, w))
        summed = jax.shard_map(probe.log_sum_exp, in_specs=spec, **options)
        large = put(mesh, np.full((4, 2, 2), 290, jnp.bfloat16), *manual)
        assert (jax.jit(jax.grad(lambda x: summed(x).astype("f4").sum()))(large) == 0.5).all()


@on_four_devices
def test_reduced_and_unreduced_values_in_shard_map():
    mesh = jax.make_mesh((4,), ("a",), (AxisType.Explicit,))

    def twice(f):
        return lambda x, w: f(x, f(w, jnp.ones(5)))

    def gradient(local):
        mapped = jax.shard_map(local, in_specs=(P("a"), P(reduced={"a"})), out_specs=P("a"))
        return jax.grad(lambda w, x: jnp.sin(mapped(x, w)).sum())

    def of_partial_sums(x):
        return ops.rms_norm(jax.lax.pcast(x, "a", to="unreduced"), jnp.ones(x.shape[-1]))

    x, w = values(8, 5), values(5)
    ways = [lambda f: f, twice]
    expected = [jax.grad(lambda w, way=way: jnp.sin(way(rms_norm)(x, w)).sum())(w) for way in ways]
    with jax.set_mesh(mesh):
        x, w = put(mesh, x, "a"), jax.reshard(w, P(reduced={"a"}))
        got = [jax.jit(gradient(way(ops.rms_norm)))(w, x) for way in ways]
        assert_close([jax.reshard(it, P()) for it in got], expected)
        assert collectives(gradient(ops.rms_norm), w, x) == {}
        with pytest.raises(ValueError, match="argument 'x': it is unreduced"):
            jax.jit(jax.shard_map(of_partial_sums, out_specs=P()))(x)


def with_second_order(f):
    """Between them, these derivatives call each function of a family."""

    def tangent(*arguments):
        return jax.jvp(f, arguments, tuple(map(jnp.cos, arguments)))[1]

    def gradients(*arguments):
        return with_gradients(f)(*arguments)[1]

    def penalty(*arguments):
        return sum(jnp.sin(it).sum() for it in gradients(*arguments))

    return lambda *arguments: [
        jax.jvp(tangent, arguments, arguments),
        jax.jvp(gradients, arguments, arguments),
        jax.grad(penalty, (0, 1))(*arguments),
    ]


def assert_same_second_order(ours, theirs, *arguments):
    """The values and their places are the same, and only sums cross between the devices."""
    programs = [jax.jit(with_second_order(f)).lower(*arguments).compile() for f in (ours, theirs)]
    assert_alike(*[program(*arguments) for program in programs])
    got, expected = [Counter(COLLECTIVE.findall(it.as_text())) for it in programs]
    assert got.keys() == {"all-reduce"}
    assert got <= expected


@every_kind
@on_four_devices
def test_second_derivatives_stay_split(kind):
    mesh = make_mesh(kind)
    with jax.set_mesh(mesh):
        x, w = put(mesh, values(4, 6, 5), "a", "b"), put(mesh, values(5, phase=1))
        assert_same_second_order(*map(TRANSFORMS["vmap"], (ops.rms_norm, rms_norm)), x, w)

        def second_tangent(x, w):
            return with_second_order(ops.rms_norm)(x, w)[0]

        assert collectives(second_tangent, x, w) == {}


@pytest.mark.parametrize(("manual", "check_vma"), [("ab", True), ("a", True), ("ab", False)])
@on_four_devices
def test_second_derivatives_of_shard_map(manual, check_vma):
    mesh = make_mesh("mixed")
    spec = P(*manual)
    options = {"out_specs": spec, "axis_names": set(manual), "check_vma": check_vma}
    mapped = [jax.shard_map(f, in_specs=(spec, P()), **options) for f in (ops.rms_norm, rms_norm)]
    with jax.set_mesh(mesh):
        x, w = put(mesh, values(4, 6, 5), "a", "b"), put(mesh, values(5, phase=1))
        assert_same_second_order(*mapped, x, w)


@every_kind
@on_four_devices
def test_the_tangent_of_a_shared_input_is_split_as_the_result_is(kind):
    mesh = make_mesh(kind)
    x, y = put(mesh, values(4, 6), "a", "b"), jnp.asarray(values(6))
    got, expected = [jax.jvp(functools.partial(f, 3, x), (y,), (y,)) for f in (ops.axpy, axpy)]
    assert_close(got, expected)
    assert jax.typeof(got[1]) == jax.typeof(x)
    assert_close(jax.vjp(functools.partial(probe.axpy, 3, x), y)[1](x), -np.asarray(x).sum(0))


@pytest.mark.parametrize("is_manual", [False, True])
@on_four_devices
def test_second_derivatives_for_a_reduced_weight(is_manual):
    mesh = jax.make_mesh((4,), ("a",), (AxisType.Explicit,))

    def derivatives(f, gathered):
        def gradient(w, x):
            return gathered(jax.grad(lambda w: jnp.sin(f(x, f(w, w))).sum())(w))

        penalty = jax.grad(lambda w, x: jnp.sin(gradient(w, x)).sum())
        return jax.jit(lambda w, x: [gathered(penalty(w, x)), jax.jvp(gradient, (w, x), (w, x))])

    x, w = values(8, 5), values(5, phase=1)
    expected = derivatives(rms_norm, lambda it: it)(w, x)

    def ours(x, w):
        if not is_manual:
            return ops.rms_norm(x, w)
        specs = jax.typeof(x).sharding.spec, jax.typeof(w).sharding.spec
        return jax.shard_map(ops.rms_norm, in_specs=specs, out_specs=specs[0])(x, w)

    with jax.set_mesh(mesh):
        x, w = put(mesh, x, "a"), jax.reshard(w, P(reduced={"a"}))
        assert_close(derivatives(ours, lambda it: jax.reshard(it, P()))(w, x), expected)


def train(norm, step, parameters, batch, targets):
    """Returns the losses and parameters of five steps, and the text of one step."""

    def loss(parameters, batch, targets):
        def layer(x, weights):
            return step(0.5, jnp.tanh(norm(x, weights["scale"]) @ weights["matrix"]), x), None

        return jnp.mean((jax.lax.scan(layer, batch, parameters)[0] - targets) ** 2)

    @jax.jit
    def update(parameters, batch, targets, rate):
        value, gradients = jax.value_and_grad(loss)(parameters, batch, targets)
        return value, jax.tree.map(functools.partial(step, -rate), gradients, parameters)

    losses = []
    for count in range(1, 6):
        value, parameters = update(parameters, batch, targets, 0.5 / count)
        losses.append(value)
    return (losses, parameters), compiled_text(update, parameters, batch, targets, 0.1)


@every_kind
@on_four_devices
def test_a_network_trains_as_it_does_on_one_device(kind):
    parameters = {"scale": values(2, 8) + 2, "matrix": values(2, 8, 8, phase=1) / 4}
    data = values(4, 6, 8), values(4, 6, 8, phase=2)
    expected, _ = train(rms_norm, axpy, parameters, *data)
    assert expected[0][-1] < expected[0][0]
    assert_close(train(ops.rms_norm, ops.axpy, parameters, *data)[0], expected)
    mesh = make_mesh(kind)
    with jax.set_mesh(mesh):
        arguments = put(mesh, parameters), *put(mesh, data, "a", "b")
        got, text = train(ops.rms_norm, ops.axpy, *arguments)
        _, their_text = train(rms_norm, axpy, *arguments)
    assert_close(got, expected)
    assert set(COLLECTIVE.findall(text)) == {"all-reduce"}
    assert len(COLLECTIVE.findall(text)) <= len(COLLECTIVE.findall(their_text))


@every_kind
@on_four_devices
def test_an_exported_program_stays_split(kind):
    mesh = make_mesh(kind)
    targets = ["dlferry_operators.rms_norm", "dlferry_operators.rms_norm.backward"]
    checks = [jax.export.DisabledSafetyCheck.custom_call(it) for it in targets]
    with jax.set_mesh(mesh):
        x, w = put(mesh, values(4, 6, 5), "a", "b"), put(mesh, values(5))
        jitted = jax.jit(with_gradients(ops.rms_norm))
        exported = jax.export.export(jitted, disabled_checks=checks)(x, w)
        assert_close(exported.call(x, w), jitted(x, w))
        assert_reduced_once(exported.call, x, w)
