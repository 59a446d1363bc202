"""Optional scalars, enums and signed indices, in each framework and under each of its tracers."""

import inspect

import dlferry_probe_operators as probe
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

X = [[1.0, 2.0, 6.0], [3.0, 0.0, 3.0]]


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


# How to make an array, and how to wrap a function of arrays.
WAYS = {
    "numpy": (np.float32, lambda f: f),
    "torch": (torch.tensor, lambda f: f),
    "torch.vmap": (torch.tensor, torch.vmap),
    "torch.compile": (torch.tensor, compiled),
    "jax": (jnp.array, lambda f: f),
    "jax.jit": (jnp.array, jax.jit),
    "jax.vmap": (jnp.array, jax.vmap),
}
REDUCTIONS = [
    ({}, [3, 2], [1 / 3] * 3),
    ({"how": "sum"}, [9, 6], [1, 1, 1]),
    ({"most": 3.0}, [2, 2], [1 / 3, 1 / 3, 0]),
    ({"most": 0.0, "how": "sum"}, [0, 0], [0, 0, 0]),
    ({"most": None, "how": "sum_of_squares"}, [41, 18], [2, 4, 12]),
]


@pytest.mark.parametrize("way", WAYS)
def test_optional_scalars_and_enums(way):
    array, wrap = WAYS[way]
    for options, values, gradient in REDUCTIONS:
        function = wrap(lambda x, options=options: probe.reduce(x, **options))
        assert function(array(X)).tolist() == values
        if way.startswith("torch"):
            x = array(X).requires_grad_()
            [got] = torch.autograd.grad(function(x).sum(), x)
        elif way.startswith("jax"):
            got = jax.grad(lambda x, function=function: function(x).sum())(array(X))
        else:
            continue
        assert got[0].tolist() == pytest.approx(gradient)


@pytest.mark.parametrize("way", WAYS)
def test_none_differs_from_zero_and_false(way):
    array, wrap = WAYS[way]
    for scalars, expected in [
        ((), [-1, -1, -1]),
        ((0, False, "sum"), [0, 0, 7]),
        ((None, True, "mean"), [-1, 1, 8]),
    ]:
        function = wrap(lambda x, scalars=scalars: probe.given(x, *scalars))
        assert function(array([1.0])).tolist() == [expected]


@pytest.mark.parametrize("way", [it for it in WAYS if it != "torch.compile"])
def test_a_bad_scalar_is_named(way):
    array, wrap = WAYS[way]
    for options, error, message in [
        (
            {"how": "Mean"},
            ValueError,
            r'expected one of \["sum", "mean", "sum_of_squares"\], got "Mean"',
        ),
        ({"how": 1}, TypeError, "expected one of .* got int"),
        ({"how": None}, TypeError, "expected one of .* got NoneType"),
        ({"most": "1"}, TypeError, ""),
    ]:
        with pytest.raises(error, match=rf"reduce\(\): argument '{min(options)}': {message}"):
            wrap(lambda x, options=options: probe.reduce(x, **options))(array(X))


def test_the_signature_shows_the_defaults():
    assert str(inspect.signature(probe.reduce)) == "(x, most=None, how='mean', *, out=None)"


def test_an_optional_scalar_can_be_traced():
    assert jax.jit(probe.reduce)(jnp.array(X), 3.0).tolist() == [2, 2]


def test_the_custom_operator_takes_them_too():
    op = torch.ops.dlferry_probe_operators.reduce
    x = torch.tensor(X, dtype=torch.float64, requires_grad=True)
    assert [op(x).tolist(), op(x, 3.0, "sum").tolist()] == [[3, 2], [6, 6]]
    torch.library.opcheck(op, (x, None, "sum_of_squares"))


@pytest.mark.parametrize("way", WAYS)
def test_an_index_can_be_negative(way):
    array, wrap = WAYS[way]
    index = np.array([-1, 1]) if way == "numpy" else array([-1, 1])
    values, shifted = wrap(lambda x, index: probe.wrap(x, index, -5))(array(X), index)
    assert (values.tolist(), shifted.tolist()) == ([6, 0], [-6, -4])
    assert shifted.dtype == index.dtype


def test_a_signed_index_is_never_wrapped_to_fit_int32():
    x, index = jnp.array(X[0]), jnp.int32(-1)
    for call in (probe.wrap, jax.jit(probe.wrap, static_argnums=2)):
        assert [call(x, index, it)[1] for it in (1 - 2**31, 2**31)] == [-(2**31), 2**31 - 1]
        for shift in (-(2**31), 2**31 + 1):
            with pytest.raises(
                (IndexError, ValueError, jax.errors.JaxRuntimeError),
                match=f"{shift - 1} does not fit",
            ):
                jax.block_until_ready(call(x, index, shift))
    gradient = jax.grad(lambda x: probe.wrap(x, index)[0])(x)
    assert gradient.tolist() == [0, 0, 1]


def test_int32_indices_can_go_to_an_out_that_overlaps_an_input():
    index = np.int32([-1, 1])
    values = np.zeros(2)
    probe.wrap(np.float64(X), index, -5, out=(values, index[::-1]))
    assert (values.tolist(), index.tolist()) == ([6, 0], [-4, -6])
