"""An operator takes its arguments as PyTorch's own operators do, in every way that it is called."""

import itertools

import dlferry_example
import dlferry_operators as ops
import dlferry_probe_operators as probe
import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def compiled(function):
    torch.compiler.reset()
    return torch.compile(lambda x: function(x), fullgraph=True, backend="aot_eager")


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


WAYS = {
    "eager": lambda f, x: f(x),
    "vmap": lambda f, x: torch.vmap(f)(x[None])[0],
    "compile": lambda f, x: compiled(f)(x),
    "export": lambda f, x: torch.export.export(Calling(f), (x,)).module()(x),
    "make_fx": lambda f, x: make_fx(lambda x: f(x))(x)(x),
    "symbolic_trace": lambda f, x: torch.fx.symbolic_trace(Calling(f))(x),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "y",
    [
        0.25,
        3,
        True,
        [0.5, 1],
        [[1], [2]],
        torch.tensor(0.5).double(),
        torch.ones(2),
        torch.arange(2),
    ],
    ids=str,
)
def test_numbers_lists_and_mixed_dtypes(way, y):
    x = torch.tensor([1, 2], dtype=torch.bfloat16, requires_grad=True)
    expected = 2 * x + (torch.tensor(y) if isinstance(y, list) else y)
    got = WAYS[way](lambda x: ops.axpy(2, x, y), x)
    assert_close(got, expected, rtol=0, atol=0)
    assert_close(*(torch.autograd.grad(it.sum(), x) for it in (got, expected)))


def test_each_pair_of_dtypes_is_promoted_as_in_torch_add():
    dtypes = [*FLOATS, torch.int64, torch.bool]
    tensors = [torch.ones(shape, dtype=dtype) for shape in [(), (2,)] for dtype in dtypes]
    for x, y in itertools.product(tensors, [*tensors, 0.1, 2, np.float32(0.5)]):
        expected = torch.add(x, y)
        if expected.is_floating_point():
            assert_close(ops.axpy(1, x, y), expected)
            assert_close(ops.axpy(1, y, x), expected)
        else:
            with pytest.raises(TypeError, match="expected one of float32"):
                ops.axpy(1, x, y)
    with pytest.raises(TypeError, match="cast it first"):
        ops.axpy(1, torch.ones(2), 1j)
    assert ops.axpy(0, torch.zeros(1).double(), 0.1).item() == 0.1


def test_mixed_floats_get_gradients_of_their_own_dtypes():
    x = torch.randn(3, 4).bfloat16()
    w = torch.randn(4)

    def gradients(norm):
        return torch.func.grad(lambda x, w: norm(x, w).sin().sum(), (0, 1))(x, w)

    expected = gradients(lambda x, w: torch.rms_norm(x.float(), (4,), w, 1e-6))
    assert_close(gradients(ops.rms_norm), expected)


@pytest.mark.parametrize("way", ["eager", "vmap", "compile"])
def test_a_number_or_a_list_can_be_an_index(way):
    x = torch.tensor([5.0, 6.0, 7.0])
    assert WAYS[way](lambda x: probe.pick(x, 1), x).tolist() == 6
    assert WAYS[way](lambda x: probe.pick(x, [2, 0]), x).tolist() == [7, 5]


def test_a_symbolic_length_can_be_a_tensor_or_a_scalar():
    def function(x):
        return ops.axpy(1 / x.shape[0], x, x.shape[0])

    shapes = [{0: torch.export.Dim("rows")}]
    program = torch.export.export(Calling(function), (torch.ones(3),), dynamic_shapes=shapes)
    assert program.module()(torch.ones(4)).tolist() == [4.25] * 4


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_scalar_that_changes_is_not_compiled_again(dynamic):
    """Unless `dynamic` is set, Dynamo takes any number for a constant until it changes."""

    def step(x, w, rate, times):
        return probe.linear(ops.rms_norm(ops.axpy(rate, x, rate), w[0], rate / 2), w, None, times)

    traced = torch.compile(step, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    inputs = [torch.randn(shape).double().requires_grad_() for shape in [(2, 3), (4, 3)]]
    for count in range(5, 17):
        may_compile = count < (6 if dynamic else 7)
        with torch.compiler.set_stance("default" if may_compile else "fail_on_recompile"):
            results = [it(*inputs, 0.1 * 0.9**count, count) for it in (traced, step)]
        assert_close(*results, rtol=0, atol=0)
        assert_close(*(torch.autograd.grad(it.sum(), inputs) for it in results), rtol=0, atol=0)


def test_a_scalar_that_changes_keeps_all_its_bits():
    counter = CompileCounterWithBackend("aot_eager")
    traced = torch.compile(probe.scalar_bits, fullgraph=True, dynamic=True, backend=counter)
    x = torch.ones(2)
    for real, whole in [(0.1, 2**62 + 1), (1e-300, -7), (5e-324, 2), (-0.0, 3), (1e300, 1 - 2**63)]:
        assert traced(x, real, whole, True).equal(probe.scalar_bits(x, real, whole, True))
    assert counter.frame_count == 1


@pytest.mark.parametrize("way", WAYS)
def test_a_tensor_with_no_axes_is_a_scalar(way):
    x = torch.ones(1)
    numbers = (0.1, -(2**62) - 1, True)
    tensors = (torch.tensor(0.1, dtype=torch.float64), *map(torch.tensor, numbers[1:]))
    for scalars in (tensors, (*numbers[:2], tensors[2])):
        got = WAYS[way](lambda x, scalars=scalars: probe.scalar_bits(x, *scalars), x)
        assert got.equal(probe.scalar_bits(x, *numbers))


def test_a_scalar_tensor_is_saved_by_value_and_can_be_mapped():
    a = torch.tensor(2.0)
    x = torch.ones(3, requires_grad=True)
    z = ops.axpy(a, x, 0)
    a *= 5
    assert torch.autograd.grad(z.sum(), x)[0].tolist() == [2, 2, 2]
    gradient = torch.func.grad(lambda x, a: ops.axpy(a, x, x).sum())
    assert torch.vmap(gradient, (None, 0))(x, torch.arange(2.0)).tolist() == [[1] * 3, [2] * 3]
    assert ops.top_k(torch.arange(3.0), torch.tensor(2))[1].tolist() == [2, 1]
    assert ops.top_k(x * torch.arange(3), torch.tensor(2))[1].tolist() == [2, 1]
    assert ops.axpy(a, np.ones(1), np.ones(1)).tolist() == [11]
    torch.library.opcheck(torch.ops.dlferry_operators.axpy_variable, (a, x, torch.ones(3)))


def test_a_scalar_tensor_must_lose_nothing():
    a = torch.ones((), requires_grad=True)
    x = torch.ones(3, requires_grad=True)
    mapped = torch.vmap(ops.axpy, (None, 0, 0))
    for call, array in [(ops.axpy, x), (ops.axpy, x.detach()), (ops.axpy, np.ones(3)), (mapped, x)]:
        with pytest.raises(TypeError, match=r"argument 'a': .* gradient would be lost; .* detach"):
            call(a, array, array)
        with pytest.raises(TypeError, match="argument 'a': expected a number, or a tensor with no"):
            call(torch.ones(1), array, array)
        with torch.no_grad():
            assert call(a, array, array).tolist() == [2, 2, 2]
    for refused in [
        lambda: torch.func.grad(lambda a: ops.axpy(a, x, x).sum())(a),
        lambda: torch.func.jvp(lambda a: ops.axpy(a, x, x), (a.detach(),), (a.detach(),)),
        lambda: torch.vmap(ops.axpy)(x, x, x),
        lambda: compiled(lambda a: ops.axpy(a, x, x))(a),
    ]:
        with pytest.raises((TypeError, RuntimeError), match="gradient would be lost"):
            refused()
    with pytest.raises(TypeError, match="argument 'a': expected a tensor on cpu, got one on meta"):
        ops.axpy(torch.ones((), device="meta"), x, x)
    with pytest.raises(TypeError, match="argument 'whole'"):
        probe.scalar_bits(x, 1.0, torch.tensor(1.5))


@pytest.mark.parametrize("way", ["eager", "compile", "make_fx"])
def test_a_broadcast_input_does_not_lend_its_layout(way):
    x = torch.ones(3, 1).expand(3, 4)
    assert WAYS[way](lambda y: ops.axpy(1, x, y).view(-1), torch.ones(3, 4)).tolist() == [2] * 12
    for y in (torch.ones(4), torch.ones(4, 3).T):
        assert WAYS[way](lambda y: ops.axpy(1, x, y), y).stride() == torch.add(x, y).stride()


def test_a_sparse_gradient_can_come_in():
    table = torch.randn(4, 3, requires_grad=True)
    rows = torch.tensor([1, 3, 1])
    looked_up = torch.nn.functional.embedding(rows, ops.axpy(2, table, table), sparse=True)
    assert torch.autograd.grad(looked_up.sum(), table)[0][:, 0].tolist() == [0, 6, 0, 3]


def test_an_inference_tensor_is_written_only_in_inference_mode():
    x = torch.ones(2)
    with torch.inference_mode():
        out = torch.zeros(2)
        assert ops.axpy(2, x, x, out=out).tolist() == [3, 3]
    for call in [
        lambda: ops.axpy(5, x, x, out=out),
        lambda: probe.sin_cos(x, out=(torch.zeros(2), out)),
    ]:
        with pytest.raises(RuntimeError, match="argument 'out': an inference tensor"):
            call()
    assert out.tolist() == [3, 3]
    assert ops.axpy(5, x, x, out=out.clone()).tolist() == [6, 6]


def test_the_remedy_for_a_jagged_tensor_works():
    rows = [torch.randn(2, 4), torch.randn(3, 4)]
    x = torch.nested.nested_tensor(rows, layout=torch.jagged)
    w = torch.randn(4)
    with pytest.raises(BufferError, match=r"argument 'x': a nested tensor .* x\.values\(\)"):
        ops.rms_norm(x, w)
    y = torch.nested.nested_tensor_from_jagged(ops.rms_norm(x.values(), w), x.offsets())
    assert_close(list(y.unbind()), [ops.rms_norm(it, w) for it in rows])
    with pytest.raises(BufferError, match="a nested tensor .*to_padded_tensor"):
        dlferry_example.total(x.double())
    assert dlferry_example.total(x.double().to_padded_tensor(0)) == pytest.approx(x.sum().item())


@torch.fx.wrap
def wrapped_total(x):
    return dlferry_example.total(x)


def test_symbolic_trace():
    def function(x, a, out):
        values, indices = ops.top_k(x, x.shape[0] - 1)
        ops.axpy(a, values, indices, out=out)
        return wrapped_total(out)

    x = torch.tensor([1.0, 5.0, 3.0]).double()
    assert torch.fx.symbolic_trace(function)(x, 2.0, torch.zeros(2).double()) == 19
    with pytest.raises(BufferError, match=r"a proxy or a symbol .* @torch\.fx\.wrap"):
        torch.fx.symbolic_trace(lambda x: dlferry_example.total(x))
