"""Operators under PyTorch's autograd, transforms and tracers. Inductor has a file of its own."""

import contextlib
import inspect
import traceback

import dlferry
import dlferry_example
import dlferry_operators as ops
import dlferry_probe_operators as probe
import numpy as np
import pytest
import torch
from support import programs
from support.switch import USES_PRIVATE_APIS
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

OPS, PROBES = torch.ops.dlferry_operators, torch.ops.dlferry_probe_operators


def normal(*shape, dtype=torch.float64, grad=True):
    return torch.randn(shape, dtype=torch.float64).to(dtype).requires_grad_(grad)


def rms_norm(x, w, eps=1e-6):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * w


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
    torch._dynamo.reset()


# The operator, the one that PyTorch has of it, and arguments.
CASES = {
    "axpy": lambda: (ops.axpy, OPS.axpy, (1.5, normal(2, 1, 3), normal(4, 1))),
    "axpy, channels last": lambda: (
        ops.axpy,
        OPS.axpy,
        (2.0, normal(2, 4, 5, 3).permute(0, 3, 1, 2).detach().requires_grad_(), normal()),
    ),
    "rms_norm": lambda: (ops.rms_norm, OPS.rms_norm, (normal(2, 3, 5), normal(5))),
    "rms_norm, x only": lambda: (
        ops.rms_norm,
        OPS.rms_norm,
        (normal(5), normal(3, 5, grad=False), 0.1),
    ),
    "top_k": lambda: (ops.top_k, OPS.top_k, (normal(3, 6), 2)),
    "linear": lambda: (
        probe.linear,
        PROBES.linear,
        (normal(2, 3), normal(4, 3), normal(4), 2, True),
    ),
    "linear, no bias": lambda: (
        probe.linear,
        PROBES.linear,
        (normal(2, 3), normal(4, 3, grad=False)),
    ),
    "correlate": lambda: (probe.correlate, PROBES.correlate, (normal(2, 7), normal(3, grad=False))),
    "sin_cos": lambda: (probe.sin_cos, PROBES.sin_cos, (normal(3),)),
}


@pytest.mark.parametrize("case", CASES)
def test_gradcheck_and_opcheck(case):
    function, op, arguments = CASES[case]()
    assert torch.autograd.gradcheck(function, arguments, check_batched_grad=True)
    assert torch.autograd.gradcheck(op, arguments)
    torch.library.opcheck(op, arguments)


def test_opcheck_without_gradients():
    torch.library.opcheck(OPS.box_iou, (torch.rand(3, 4, requires_grad=True), torch.rand(2, 5, 4)))
    torch.library.opcheck(PROBES.sample, (torch.ones(9, 3, dtype=torch.uint8), 2))
    torch.library.opcheck(PROBES.pick, (torch.rand(3), torch.tensor([2, 0])))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("shapes", [[(700, 300), (300,)], [(40, 1, 64), (50, 64)], [(0, 4), (4,)]])
def test_gradients_of_broadcast_inputs_are_summed_accurately(dtype, shapes):
    inputs = [normal(*shape, dtype=dtype) for shape in shapes]
    wide = [it.detach().double().requires_grad_() for it in inputs]
    for ours, theirs in [
        (ops.rms_norm, rms_norm),
        (lambda x, y: ops.axpy(3, x, y), lambda x, y: 3 * x + y),
    ]:
        y = ours(*inputs)
        given = torch.randn_like(y)
        expected = torch.autograd.grad(theirs(*wide), wide, given.double())
        loose = {"rtol": 1e-5, "atol": 1e-4} if dtype == torch.float32 else {}
        assert_close(
            torch.autograd.grad(y, inputs, given), [it.to(dtype) for it in expected], **loose
        )


def test_a_gradient_does_not_depend_on_the_number_of_threads():
    x, w, before = (
        normal(3000, 3, dtype=torch.float32),
        normal(400, 3, dtype=torch.float32),
        torch.get_num_threads(),
    )
    gradients = []
    for count in (1, 2):
        torch.set_num_threads(count)
        gradients.append(torch.autograd.grad(probe.linear(x[:600], w[:100]).sum(), [x, w]))
    torch.set_num_threads(before)
    assert_close(*gradients, rtol=0, atol=0)


def test_only_what_the_backward_function_takes_is_saved():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda it: saved.append(it.dtype) or it, lambda it: it
    ):
        probe.axpy(1, normal(3), normal(3))
        ops.top_k(normal(3), 1)
    assert saved == [torch.int64]


def by_autograd(f, x):
    return torch.autograd.grad(f(x.requires_grad_()).sum(), x)[0]


GRADIENTS = {
    "autograd": by_autograd,
    "checkpoint": lambda f, x: by_autograd(
        lambda x: torch.utils.checkpoint.checkpoint(f, x, use_reentrant=False), x
    ),
    "autocast": lambda f, x: by_autograd(torch.autocast("cpu")(f), x),
    "compile": lambda f, x: by_autograd(
        torch.compile(lambda x: f(x), fullgraph=True, backend="aot_eager"), x
    ),
    "export": lambda f, x: by_autograd(torch.export.export(Calling(f), (x,)).module(), x),
    "vmap": lambda f, x: by_autograd(torch.vmap(f), x),
    "grad": lambda f, x: torch.func.grad(lambda x: f(x).sum())(x),
    "vmap of grad": lambda f, x: torch.vmap(torch.func.grad(f))(x),
    "grad of vmap": lambda f, x: torch.func.grad(lambda x: torch.vmap(f)(x).sum())(x),
    "jacrev": lambda f, x: torch.func.jacrev(f)(x).sum(0),
}


def as_any_custom_operator(op, uses_torch_func):
    """With only public names, `torch.func` can differentiate the function but not `torch.ops`."""
    is_refused = not USES_PRIVATE_APIS and uses_torch_func and not inspect.isfunction(op)
    return pytest.raises(NotImplementedError) if is_refused else contextlib.nullcontext()


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = lambda x: function(x)


@pytest.mark.parametrize("way", GRADIENTS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("op", [probe.log_sum_exp, PROBES.log_sum_exp], ids=["function", "op"])
def test_a_backward_function_sees_a_result_before_it_is_rounded(op, dtype, way):
    x = torch.tensor([[290, 290, 288], [600, 600, 600]], dtype=dtype)
    with as_any_custom_operator(op, uses_torch_func={"grad", "jacrev"} & set(way.split())):
        expected = x.double().softmax(-1).to(dtype)
        assert_close(GRADIENTS[way](op, x.clone()), expected, rtol=0, atol=0)


def test_keeping_results_unrounded_changes_no_value_and_no_dtype():
    x = normal(4, 3, dtype=torch.bfloat16).T
    for op in (probe.sin_cos, probe.normalize):
        assert_close(op(x), op(x.detach()), rtol=0, atol=0, check_stride=True)
    torch.library.opcheck(PROBES.sin_cos, (x.detach().requires_grad_(),))


def test_a_change_to_a_saved_input_is_noticed():
    x, w = normal(3), normal(3, grad=False)
    y = ops.rms_norm(x, w)
    ops.axpy(1, w, w, out=w)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_scalar_is_saved_by_value():
    a, x = np.array(2.0), normal(2)
    z = ops.axpy(a, x, x.detach())
    a *= 5
    assert torch.autograd.grad(z.sum(), x)[0].tolist() == [2, 2]


def test_a_numpy_scalar_can_be_compiled():
    compiled = torch.compile(lambda a, x: ops.axpy(a, x, x), backend="aot_eager")
    assert [compiled(np.float64(a), torch.ones(())).item() for a in (1, 2)] == [2, 3]


@pytest.mark.parametrize("way", ["vmap", "compile"])
def test_a_traced_scalar_is_the_eager_one(way):
    def traced(x, *scalars):
        def call(x):
            return probe.scalar_bits(x, *scalars)

        torch.compiler.reset()
        return (torch.vmap(call) if way == "vmap" else torch.compile(call, backend="aot_eager"))(x)

    x = torch.ones(1)
    reals = [1e-40, 5e-324, 0.1, -0.0, float("inf"), 2**53 + 1, True, np.float32(1e-40)]
    for scalars in [*[(it, -(2**63), True) for it in reals], (1, True, np.False_), ()]:
        assert traced(x, *scalars).tolist() == probe.scalar_bits(x, *scalars).tolist(), scalars
    for scalars, name in [((1, 1.5, True), "whole"), ((1, 1, 2), "flag"), ((1, 1, 0.5), "flag")]:
        for call in (probe.scalar_bits, traced):
            with pytest.raises(TypeError, match=f"argument '{name}'"):
                call(x, *scalars)


def test_a_result_can_be_changed_in_place_and_checkpointed():
    x, w = normal(2, 3), normal(3)
    y = torch.utils.checkpoint.checkpoint(
        lambda x: ops.rms_norm(x, w).relu_(), x, use_reentrant=False
    )
    assert_close(*(torch.autograd.grad(it.sum(), [x, w]) for it in (y, rms_norm(x, w).relu())))


def test_a_plain_call_skips_the_dispatcher():
    x = normal(3)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        ops.axpy(1, x.detach(), x.detach())
        ops.axpy(1, x, x).sum().backward()
        OPS.rms_norm(x, x)
    names = {event.name for event in profile.events() if "::" in event.name}
    expected = ["rms_norm"] if USES_PRIVATE_APIS else ["rms_norm", "axpy", "axpy_backward"]
    ours = {it for it in names if it.startswith("dlferry")}
    assert ours == {f"dlferry_operators::{it}" for it in expected}


@pytest.mark.parametrize("dims", [(0, None), (None, 0), (1, 0), (2, 1)])
def test_vmap_and_func_grad(dims):
    x, w = normal(3, 3, 3, grad=False), normal(3, 3, grad=False)
    x, w = (it if dim is not None else it[0] for it, dim in zip((x, w), dims, strict=True))

    def transformed(f):
        gradient = torch.func.grad(lambda x, w: f(x, w).sin().sum(), (0, 1))
        mapped = torch.vmap(f, dims)
        return [
            mapped(x, w),
            torch.vmap(gradient, dims)(x, w),
            torch.func.grad(lambda x, w: mapped(x, w).sin().sum(), (0, 1))(x, w),
            torch.func.jacrev(mapped, 1)(x, w),
        ]

    assert_close(transformed(ops.rms_norm), transformed(rms_norm))


def test_vmap_of_several_results_and_of_optional_tensors():
    x = normal(4, 5)
    assert_close(torch.vmap(lambda x: ops.top_k(x, 2), 1)(x), tuple(x.T.topk(2)))
    assert_close(torch.vmap(probe.linear, (0, None))(x, x), x @ x.T)
    with pytest.raises(ValueError, match=r"argument 'x': expected shape \[\.\.\., n\], got \[\]"):
        torch.vmap(lambda x: ops.top_k(x, 1))(x[0])


def test_a_tensor_from_outside_a_transform_keeps_its_gradient():
    w = normal(3)
    torch.vmap(lambda x: x * ops.axpy(2, w, w))(torch.ones(2, 3)).sum().backward()
    assert w.grad.tolist() == [6, 6, 6]


def gradient_of(y, x):
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def with_tangent(f, x):
    with forward_ad.dual_level():
        return f(forward_ad.make_dual(x.detach(), torch.ones_like(x)))


@pytest.mark.parametrize(
    "derive",
    [
        lambda f, x: gradient_of(gradient_of(f(x) + x**3, x), x),
        lambda f, x: torch.func.grad(lambda x: torch.func.grad(lambda x: f(x).sum())(x).sum())(x),
        lambda f, x: torch.func.grad(lambda x: f(x).sum())(x).sum().backward(),
        lambda f, x: torch.func.hessian(f)(x),
        lambda f, x: torch.func.jvp(f, (x,), (x,)),
        with_tangent,
        torch.no_grad()(with_tangent),
    ],
)
@pytest.mark.parametrize("op", [probe.log_sum_exp, PROBES.log_sum_exp])
def test_other_derivatives_of_an_operator_over_floats_are_refused(derive, op):
    message = r"log_sum_exp\(\) has no (second|forward-mode) derivative; .*Number"
    if not USES_PRIVATE_APIS and not inspect.isfunction(op):
        message += "|custom_function_call"
    with pytest.raises((NotImplementedError, BufferError), match=message):
        derive(op, normal(3))


def test_a_gradient_that_nobody_wrote_is_an_error():
    x = normal(4)
    for result, message in [
        (probe.lazy(x), r"lazy\(\) has no backward function"),
        (PROBES.lazy(x), r"lazy\(\) has no backward function"),
        (probe.correlate(x, x), "has no grad_taps"),
        (probe.normalize(x)[1], "has no grad_total"),
    ]:
        with pytest.raises(NotImplementedError, match=message):
            result.sum().backward()
    with pytest.raises(NotImplementedError, match="no backward"):
        torch.func.grad(lambda x: probe.lazy(x).sum())(x)
    assert torch.autograd.gradcheck(lambda x: probe.normalize(x)[0], x)
    boxes = normal(2, 4)
    assert not ops.box_iou(boxes, boxes).requires_grad
    assert not torch.func.grad(lambda it: ops.box_iou(it, it).sum())(boxes).any()


@pytest.mark.parametrize("kind", [complex, np.complex64, np.complex128, np.clongdouble])
def test_a_complex_scalar_is_refused(kind):
    x = normal(2, 3)
    mapped = torch.vmap(ops.axpy, (None, 0, 0))
    for call, array in [(ops.axpy, x), (ops.axpy, x.detach()), (ops.axpy, np.ones(2)), (mapped, x)]:
        with pytest.raises(TypeError, match="argument 'a': expected a real number"):
            call(kind(2 + 1j), array, array)
        assert (call(kind(2 + 1j).real, array, array) == 3 * array).all()


def test_a_panic_is_an_exception():
    x = torch.ones(2, requires_grad=True)
    for op in (probe.touchy, PROBES.touchy):
        with pytest.raises(RuntimeError, match=r"touchy\(\): .* -1 is negative"):
            op(-x)
        with pytest.raises(RuntimeError, match=r"touchy\(\): .* -1 is negative"):
            (-op(x)).sum().backward()


@pytest.mark.parametrize("grad", [False, True])
def test_autocast_widens_what_it_has_mixed(grad):
    x, w = normal(2, 4, dtype=torch.float32, grad=grad), normal(4, dtype=torch.float32, grad=grad)
    with torch.autocast("cpu", torch.bfloat16):
        hidden = x @ x.T @ x
        y = ops.rms_norm(hidden, w)
        assert ops.rms_norm(hidden, hidden).dtype == torch.bfloat16
        assert probe.touchy(hidden.abs()).dtype == torch.float32
    expected = rms_norm(hidden.float(), w)
    assert_close(y, expected)
    if grad:
        assert_close(torch.autograd.grad(y.sum(), w), torch.autograd.grad(expected.sum(), w))


def test_autocast_under_vmap():
    x, w = normal(2, 3, dtype=torch.float32), normal(3, dtype=torch.bfloat16)
    with torch.autocast("cpu"):
        assert_close(torch.vmap(ops.rms_norm, (0, None))(x, w), rms_norm(x, w.float()))


def test_compiled_autograd_over_an_eager_call():
    x = normal(2)
    for a in (2.0, 3.0, 5.0):
        x.grad, total = None, ops.axpy(a, x, x).sum()
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
            total.backward()
        assert x.grad.tolist() == [a + 1] * 2


def test_meta_and_fake_tensors():
    x = torch.empty(2, 5, device="meta", dtype=torch.half)
    assert [(it.shape, it.dtype, it.is_meta) for it in ops.top_k(x, 3)] == [
        ((2, 3), torch.half, True),
        ((2, 3), torch.int64, True),
    ]
    with pytest.raises(TypeError, match="argument 'w': expected a tensor on meta, got one on cpu"):
        ops.rms_norm(x, torch.ones(5).half())
    with FakeTensorMode():
        assert ops.box_iou(torch.ones(2, 4), torch.ones(7, 3, 4)).shape == (7, 2, 3)
        with pytest.raises(ValueError, match=r"rms_norm\(\): argument 'w': .* got \[3\]"):
            ops.rms_norm(torch.ones(2), torch.ones(3))


def test_odd_tensors():
    class Subclass(torch.Tensor):
        pass

    x = torch.tensor([1.0, 2.0])
    assert ops.axpy(2, x._neg_view(), x).tolist() == [-1, -2]
    assert type(ops.axpy(2, x.as_subclass(Subclass), x)) is Subclass
    with torch.inference_mode():
        assert ops.axpy(2, x + 0, torch.nn.Parameter(x)).tolist() == [3, 6]
    with torch.device("meta"):
        assert ops.axpy(2, x, x).tolist() == [3, 6]
    with pytest.raises(BufferError, match="argument 'y': .*to_dense"):
        ops.axpy(2, x, x.to_sparse())
    with pytest.raises(TypeError, match="argument 'y': expected the same kind of array as 'x'"):
        ops.axpy(2, x, x.numpy())


def write_both(x, first, second):
    probe.sin_cos(x, out=(first, second))
    return first + 0


@pytest.mark.parametrize("is_compiled", [False, True])
def test_places_for_results_must_not_overlap(is_compiled):
    """Without `fullgraph`, Dynamo leaves the call out of its graph, and so each one is checked."""
    call = torch.compile(write_both, backend="aot_eager") if is_compiled else write_both
    x, b = torch.zeros(3), torch.full((6,), 9.0)
    call(x, torch.ones(3), torch.ones(3))
    for out in [(b[:3], b[:3]), (b[:3], b[2:5])]:
        with pytest.raises(BufferError, match="argument 'out'"):
            call(x, *out)
    call(x, b[::2], b[1::2])
    assert b.tolist() == [0, 1] * 3


@pytest.mark.parametrize(
    "trace",
    [
        lambda f, *it: torch.compile(f, fullgraph=True, backend="aot_eager")(*it),
        lambda f, *it: torch.export.export(Calling(lambda it: f(*it)), (it,)),
        lambda f, *it: torch.export.export(Calling(lambda it: f(*it)), (it,), strict=True),
        lambda f, *it: make_fx(f)(*it),
        lambda f, *it: torch.vmap(f)(*it),
        lambda f, *it: torch.func.functionalize(f)(*it),
    ],
)
def test_several_outs_are_refused_under_tracing(trace):
    with pytest.raises((BufferError, RuntimeError), match="several arrays are refused"):
        trace(write_both, torch.zeros(3), torch.zeros(3), torch.zeros(3))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_place_for_one_result_must_not_overlap_itself(is_compiled):
    def call(x, out):
        return ops.axpy(2.0, x, x, out=out)

    if is_compiled:
        call = torch.compile(call, fullgraph=True, backend="aot_eager")
    x = torch.ones(2, 3)
    for out in [torch.zeros(3, 2).T, torch.zeros(2, 6)[:, ::2], torch.zeros(2, 3)]:
        assert call(x, out).tolist() == [[3] * 3] * 2
    for strides in [(1, 1), (2, 1), (0, 1)]:
        with pytest.raises(RuntimeError if is_compiled else BufferError, match="overlap"):
            call(x, torch.zeros(9).as_strided((2, 3), strides))


def test_out():
    x, out = torch.ones(3), torch.zeros(3)
    assert ops.axpy(2, x, x, out=out) is out
    assert (out.tolist(), out._version) == ([3, 3, 3], 1)
    with pytest.raises(RuntimeError, match="argument 'out': autograd cannot follow it"):
        ops.axpy(2, x.clone().requires_grad_(), x, out=out)
    with pytest.raises((BufferError, RuntimeError), match="argument 'out': .*(requires |auto)grad"):
        ops.axpy(2, x, x, out=x.clone().requires_grad_())
    torch.compile(lambda: ops.axpy(5, x, x, out=out), fullgraph=True, backend="aot_eager")()
    assert out.tolist() == [6, 6, 6]


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.randn(6))

    def forward(self, x):
        y = ops.axpy(0.5, ops.rms_norm(x, self.w), probe.axpy(2, x, x))
        return ops.top_k(probe.correlate(y.T, self.w[:2].detach()), 2)[0]


@torch._dynamo.config.patch(error_on_recompile=True)
def test_compile_with_dynamic_shapes_traces_once():
    model = Model()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (4, 7, 9):
        x = normal(rows, 6, dtype=torch.float32)
        got, expected = compiled(x), model(x)
        assert_close(got, expected)
        assert_close(*(torch.autograd.grad(it.sum(), [x, model.w]) for it in (got, expected)))


def test_a_length_that_depends_on_data_can_be_compiled():
    def f(x, w):
        return ops.rms_norm(x[x[:, 0] > 0], w)

    x = torch.randn(9, 4)
    assert_close(torch.compile(f, fullgraph=True, backend="aot_eager")(x, x[0]), f(x, x[0]))


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    model, rows = Model(), torch.export.Dim("rows", min=4)
    program = torch.export.export(
        model, (torch.randn(5, 6),), dynamic_shapes=[{0: rows}], strict=strict
    )
    x = torch.randn(8, 6)
    assert_close(program.run_decompositions().module()(x), model(x))


@pytest.mark.filterwarnings("ignore")
def test_tracers_of_real_tensors_record_the_call():
    x, other = torch.randn(3), torch.randn(3)

    def f(x):
        return ops.rms_norm(x, x)

    scripts = [torch.jit.trace(f, x)] if hasattr(torch.jit, "trace") else []
    for traced in [make_fx(f)(x), make_fx(f, pre_dispatch=True)(x), *scripts]:
        assert_close(traced(other), rms_norm(other, other))


def test_a_plain_function_points_to_operators():
    with pytest.raises(BufferError, match=r"requires grad.*#\[dlferry::op\]"):
        dlferry_example.total(normal(2))


def test_the_extension_may_be_imported_first(tmp_path):
    torch.export.save(torch.export.export(Model(), (torch.randn(5, 6),)), tmp_path / "model.pt2")
    # Without its import hook, the extension learns of PyTorch while Dynamo traces the first call.
    program = f"""
        import sys, warnings
        import dlferry_operators as ops
        del sys.meta_path[0]
        import dlferry_probe_operators as probe, torch
        warnings.simplefilter("ignore")
        x = torch.ones(2)
        print(torch.ops.dlferry_probe_operators.axpy(3, x, x).tolist())
        f = lambda x: ops.top_k(ops.axpy(3, x, x), 1)[0]
        print(torch.compile(f, fullgraph=True, backend="eager")(x).tolist())
        loaded = torch.export.load({str(tmp_path / "model.pt2")!r})
        print(tuple(loaded.module()(torch.ones(5, 6)).shape))
    """
    assert programs.run(program).splitlines() == ["[2.0, 2.0]", "[4.0]", "(6, 2)"]


def test_the_first_call_may_be_made_anywhere():
    """The first call probes PyTorch's tensors, which no mode, transform or shutdown may disturb."""
    program = """
        import gc, os, warnings
        import dlferry_example, dlferry_operators as ops, numpy as np, torch
        from torch._subclasses.fake_tensor import FakeTensorMode
        warnings.simplefilter("ignore", DeprecationWarning)
        x, double = torch.ones(2), lambda x: ops.axpy(1, x, x)

        def on_fakes(x):
            with FakeTensorMode() as mode:
                double(mode.from_tensor(x))

        for first in [on_fakes, torch.vmap(double), torch.func.functionalize(double)]:
            if os.fork() == 0:
                first(x)
                try:
                    ops.axpy(1, x, x, out=np.ones(2))
                except TypeError as error:
                    # The dispatcher's way has other words.
                    print("same kind of array" in str(error), flush=True)
                os._exit(0)
            os.wait()

        class AtShutdown:
            def __del__(self, add=dlferry_example.add, x=x, write=os.write):
                write(1, str(add(x, x).tolist()).encode())

        gc.set_threshold(10**9)
        cycle = AtShutdown()
        cycle.itself = cycle
        del cycle
    """
    assert programs.run(program).splitlines() == [str(USES_PRIVATE_APIS)] * 3 + ["[2.0, 2.0]"]


def test_autograd_notices_an_out_that_dlferry_made_from_a_saved_tensor():
    x = torch.ones(2)
    loss = (torch.ones(2, requires_grad=True) * x).sum()
    ops.axpy(2.0, np.ones(2, "f4"), np.ones(2, "f4"), out=dlferry.convert(x, "numpy"))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.holds_memory
@pytest.mark.parametrize("move", [torch.Tensor.share_memory_, lambda y: y.resize_(1 << 22)])
def test_a_result_can_be_moved_while_an_import_keeps_its_values(move):
    x = torch.ones(1 << 20)
    y = ops.axpy(2.0, x, x)
    imported = dlferry.convert(y, "numpy")
    move(y).zero_()
    assert np.unique(imported).tolist() == [3]


def test_a_traceback_through_the_glue_shows_its_source():
    with pytest.raises(TypeError) as caught:
        torch.vmap(ops.axpy, (None, 0, 0))(normal(), normal(3), normal(3))
    assert "raise lost_gradient(" in "".join(traceback.format_tb(caught.tb))


def test_a_failure_to_register_is_logged_and_spares_the_import():
    program = """
        import logging, sys, torch
        logging.basicConfig(stream=sys.stdout)
        torch.library.Library = None
        import dlferry_operators
        print("imported")
    """
    output = programs.run(program)
    assert "cannot register operators with PyTorch" in output
    assert output.splitlines()[-1] == "imported"
