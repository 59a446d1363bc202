"""Operators under inductor, which takes too long for `make test`."""

import functools
import subprocess
import sys
from pathlib import Path

import dlferry_operators as ops
import dlferry_probe_operators as probe
import pytest
import torch
from support import programs
from support.switch import USES_PRIVATE_APIS
from torch.testing import assert_close

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield


def check(function, compiled, *inputs):
    got, expected = compiled(*inputs), function(*inputs)
    assert_close(got, expected)
    assert got.stride() == expected.stride()
    given = torch.randn_like(got)
    assert_close(*(torch.autograd.grad(it, inputs, given) for it in (got, expected)))


def test_a_chain_with_dynamic_shapes():
    def function(x, w):
        y = ops.axpy(0.5, ops.rms_norm(x.sin(), w, eps=1e-3), x)
        values, indices = ops.top_k(probe.linear(y, y, negate=True), x.shape[0] // 2)
        return values * indices + ops.box_iou(x[:, :4].exp(), x[:1, :4])

    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    for rows, width in [(10, 7), (12, 9)]:
        shapes = [(rows, width), (width,)]
        check(function, compiled, *(torch.randn(it).double().requires_grad_() for it in shapes))


def test_an_operator_on_its_own_keeps_channels_last():
    x = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last).requires_grad_()
    compiled, bias = torch.compile(ops.axpy, fullgraph=True), torch.randn(3, 1, 1).requires_grad_()
    check(lambda *it: ops.axpy(2.0, *it), lambda *it: compiled(2.0, *it), bias, x)


def test_a_hessian_and_a_trained_tangent():
    def loss(x, w):
        return ops.kepler(ops.rms_norm(x, w), 0.5).sin().sum()

    def tangent(x, w):
        return torch.func.jvp(lambda x: loss(x, w), (x,), (x.cos(),))[1]

    x, w = (torch.randn(it, dtype=torch.float64) for it in [(2, 3), (3,)])
    hessian = torch.func.hessian(loss)
    # With only public names, `torch.func` cannot differentiate `torch.ops`, so the graph breaks.
    compile = functools.partial(torch.compile, fullgraph=USES_PRIVATE_APIS)
    assert_close(compile(hessian)(x, w), hessian(x, w))
    check(tangent, compile(tangent), x.requires_grad_(), w.requires_grad_())


def test_autocast():
    @torch.autocast("cpu", torch.bfloat16)
    def function(x, w):
        return ops.rms_norm(x @ x.T, w)

    x, w = (torch.randint(3, it).float().requires_grad_() for it in [(4, 3), (4,)])
    assert_close(torch.compile(function, fullgraph=True)(x, w), function(x, w))


def test_scalars_that_change_are_compiled_once_and_keep_their_bits():
    def function(x, real, whole):
        return probe.scalar_bits(x.sin(), real, whole, True), ops.axpy(real, x.double(), real)

    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    x = torch.ones(3, requires_grad=True)
    for real, whole in [(0.1, 2**62 + 1), (1e-300, -7), (5e-324, 4), (-0.0, 5), (1e30, 1 - 2**63)]:
        results = [it(x, real, whole) for it in (compiled, function)]
        assert_close(*results, rtol=0, atol=0)
        assert_close(*(torch.autograd.grad(it[1].sum(), x) for it in results), rtol=0, atol=0)


@pytest.mark.parametrize("real", [0.1, 5e-324, -0.0, float("inf")])
def test_a_constant_beside_a_scalar_tensor_keeps_its_bits(real):
    def function(x, whole):
        return probe.scalar_bits(x, real, whole)

    arguments = (torch.ones(3), torch.tensor(-(2**63)))
    assert torch.compile(function, fullgraph=True)(*arguments).equal(function(*arguments))


def test_broadcast_and_transposed_gradients_have_the_strides_that_were_traced():
    def function(x, y):
        return ops.axpy(2.0, x.expand(3, 4), y.T).T.sin()

    inputs = [torch.randn(shape, requires_grad=True) for shape in [(3, 1), (4, 3)]]
    check(function, torch.compile(function, fullgraph=True), *inputs)


def test_a_bad_shape_is_found_while_tracing():
    with pytest.raises(Exception, match=r"rms_norm\(\): argument 'w': expected shape") as caught:
        torch.compile(ops.rms_norm, fullgraph=True)(torch.ones(3), torch.ones(2))
    assert isinstance(caught.value, torch._dynamo.exc.TorchDynamoException)


def test_a_backward_function_sees_a_result_before_it_is_rounded():
    x = torch.tensor([290, 290, 288], dtype=torch.bfloat16, requires_grad=True)
    [got] = torch.autograd.grad(torch.compile(probe.log_sum_exp, fullgraph=True)(x), x)
    assert_close(got, x.double().softmax(0).bfloat16(), rtol=0, atol=0)


def test_the_cache_on_disk_serves_only_the_same_definition(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    # Each way has a length of its own, so that no two share a graph.
    program = """
        import warnings
        from concurrent.futures import ThreadPoolExecutor
        import dlferry_probe_operators as probe, torch
        from torch._dynamo.utils import counters
        warnings.simplefilter("ignore")

        class Model(torch.nn.Module):
            def forward(self, x):
                return torch.ops.dlferry_probe_operators.rebuilt(x).view(torch.uint8)

        def check(compile, length):
            x = torch.ones(length, dtype=torch.float64)
            expected = Model()(x).tolist()
            assert compile(x)(x).tolist() == expected, length

        def by_dynamo(x):
            return torch.compile(Model(), fullgraph=True, dynamic=False)

        def standalone(x):
            # Looks in the cache before anything has traced the operator.
            graph = torch.fx.symbolic_trace(Model())
            return torch._inductor.standalone_compile(
                graph, [x], dynamic_shapes="from_example_inputs"
            )

        def exported(x):
            return torch.export.export(Model(), (x,)).module()

        check(standalone, 2)
        check(lambda x: torch.compile(lambda x: probe.rebuilt(x).view(torch.uint8)), 3)
        check(by_dynamo, 4)
        check(lambda x: torch.compile(exported(x), dynamic=False), 5)
        ThreadPoolExecutor().submit(check, by_dynamo, 6).result()
        torch.compiler.config.cache_key_tag = "the program's own"
        check(by_dynamo, 7)
        print(counters["inductor"]["fxgraph_cache_hit"])
    """

    def hits(build):
        monkeypatch.setenv("PROBE_BUILD", build)
        return int(programs.run(program, timeout=600))

    assert [hits(it) for it in ("first", "longer", "narrower", "doubled")] == [0, 0, 0, 6]


def test_the_training_demo():
    demo = Path(__file__).parents[2] / "examples/train.py"
    printed = subprocess.check_output([sys.executable, demo], text=True)
    assert printed.count("ms a step") == 4
