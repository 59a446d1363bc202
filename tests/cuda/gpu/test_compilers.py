"""Operators in programs that PyTorch and XLA compile, and that they may capture as graphs."""

import dlferry_cuda_example as ex
import dlferry_probe_operators as probe
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support.gpu import array, array_for_kernels, the_rest_needs_a_gpu, values, with_inductor

axpy = ex.operators.axpy


def formula(a, x, y):
    return a * x + y


def sines(step, shape):
    return np.sin(np.arange(np.prod(shape)) + step).reshape(shape)


class Layer(torch.nn.Module):
    """Calls `function` with one input that is strided, and one that is broadcast."""

    def __init__(self, function, make):
        super().__init__()
        self.function, self.bias = function, torch.nn.Parameter(make("torch", range(7)))

    def forward(self, x):
        return self.function(0.5, self.function(2.0, x.T, self.bias), self.bias)


def train(layer, call, make):
    """The results and gradients of five steps. A graph reuses its memory, so they are copied."""
    found = []
    for step in range(5):
        x = make("torch", sines(step, (7, 5))).requires_grad_()
        y = call(x)
        found.append(y.detach().clone())
        gradients = torch.autograd.grad(y, [x, layer.bias], make("torch", sines(-step, (5, 7))))
        found += [gradient.clone() for gradient in gradients]
    return found


def assert_trains_as_the_formula_does(found):
    layer = Layer(formula, array_for_kernels)
    torch.testing.assert_close(found, train(layer, layer, array_for_kernels))


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_layer_trains_under_inductor(mode):
    torch.compiler.reset()
    layer = Layer(axpy, array_for_kernels)
    found = train(layer, with_inductor(layer, mode=mode), array_for_kernels)
    assert_trains_as_the_formula_does(found)


def test_a_layer_trains_as_two_cuda_graphs():
    layer, example = Layer(axpy, array), array("torch", sines(9, (7, 5))).requires_grad_()
    found = train(layer, torch.cuda.make_graphed_callables(layer, (example,)), array)
    the_rest_needs_a_gpu("the values come by way of PyTorch's kernels")
    assert_trains_as_the_formula_does(found)


def test_a_body_may_allocate_in_a_graph_that_pytorch_captures():
    x, graph = array("torch", [1, 2]), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = probe.by_way_of_scratch(x)
    x.copy_(array("torch", [3, 4]))
    graph.replay()
    assert values(y) == [3, 4]


@torch.no_grad()
def test_a_layer_that_is_compiled_ahead_of_time_runs_on_the_current_stream(tmp_path):
    from torch._inductor import aoti_compile_and_package, aoti_load_package

    layer, path = Layer(axpy, array_for_kernels), str(tmp_path / "layer.pt2")
    example, x = (array_for_kernels("torch", sines(step, (7, 5))) for step in range(2))
    program, expected = torch.export.export(layer, (example,)), Layer(formula, array_for_kernels)(x)
    torch.testing.assert_close(program.module()(x), expected)
    the_rest_needs_a_gpu("AOTInductor builds and runs kernels")
    loaded = aoti_load_package(aoti_compile_and_package(program, package_path=path))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.testing.assert_close(loaded(x), expected)


def jit_in_command_buffers(function, **options):
    """XLA usually makes a command buffer, which is a graph, only of several steps in a row."""
    return jax.jit(function, compiler_options={"xla_gpu_graph_min_graph_size": 1}, **options)


def gradient_of_a_scan(function, x):
    """Rows of seven floats lie at addresses that are aligned to only four bytes."""

    def step(carry, row):
        carry = function(0.5, carry, row)
        return carry, carry

    return jax.grad(lambda x: jnp.sin(jax.lax.scan(step, x[0], x)[1]).sum())(x)


def broadcast_gradient_of_an_empty_batch(function, x):
    return x + jax.grad(lambda row: jnp.sin(function(2.0, row, x[:0])).sum())(x[0])


def branch_in_a_loop(function, x):
    def step(state):
        count, y = state
        return count + 1, jax.lax.cond(count == 1, lambda: function(2.0, y, x), lambda: y + 1)

    return jax.lax.while_loop(lambda state: state[0] < 3, step, (0, x))[1]


def reversed_operand(function, x):
    return function(2.0, x, x[::-1])


def update_in_place(function, x):
    return x.at[1:4].set(function(2.0, x[0:3], x[2:5]))


@pytest.mark.parametrize(
    ("program", "donated"),
    [
        (gradient_of_a_scan, ()),
        (broadcast_gradient_of_an_empty_batch, ()),
        (branch_in_a_loop, ()),
        (reversed_operand, (1,)),
        (update_in_place, ()),
    ],
)
def test_an_operator_runs_among_xlas_command_buffers(program, donated):
    jitted, kept = jit_in_command_buffers(program, static_argnums=0, donate_argnums=donated), []
    # Each step has new addresses, and there are more of those than XLA keeps captures for.
    for step in range(24):
        kept += [array_for_kernels("jax", sines(step, (5, 7))) for _ in range(2)]
        np.testing.assert_allclose(jitted(axpy, kept[-1]), jitted(formula, kept[-2]), 1e-4, 1e-5)


def test_a_body_may_allocate_in_a_program_that_xla_would_capture():
    """A GPU refuses a command buffer that allocates, and so does the double."""

    @jit_in_command_buffers
    def chain(x, y):
        for _ in range(8):
            y = axpy(1, x, probe.by_way_of_scratch(y))
        return y

    for step in range(4):
        result = chain(array("jax", [step]), array("jax", [1]))
        assert values(result) == [8 * step + 1]
