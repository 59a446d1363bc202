"""Forward-mode and second derivatives in PyTorch."""

import functools
import itertools

import dlferry_operators as ops
import dlferry_probe_operators as probe
import pytest
import torch
from support import interpreter
from support.derivatives import directions, floats_of, two_orders
from support.switch import USES_PRIVATE_APIS
from torch.autograd import forward_ad, functional, gradcheck, gradgradcheck
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as nn
from torch.testing import assert_close

INFINITY = float("inf")


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def doubles(values):
    return torch.tensor(values, dtype=torch.float64)


def followed(tensors):
    return tuple(it.detach().requires_grad_() for it in tensors)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
    torch.compiler.reset()


def rms_norm(x, w):
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * w


def layer_norm(x, w, b):
    centred = x - x.mean(-1, keepdim=True)
    return centred * (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * w + b


def softmax(x):
    # The tangent of PyTorch's own softmax cannot be differentiated in reverse.
    return x.exp() / x.exp().sum(-1, keepdim=True)


def kepler(m, e):
    anomaly = m
    for _ in range(8):
        anomaly = anomaly - (anomaly - e * anomaly.sin() - m) / (1 - e * anomaly.cos())
    return anomaly


LABELS = torch.tensor([2, -100, 0])
DONES = torch.tensor([False, True, False, False])


def returns(rewards):
    totals = [0]
    for step in reversed(range(len(DONES))):
        totals.append(rewards[..., step] + (0 if DONES[step] else 0.9 * totals[-1]))
    return torch.stack(totals[:0:-1], -1)


def soft_dtw(a, b):
    costs = {(-1, -1): torch.zeros((), dtype=a.dtype)}
    for i, j in itertools.product(range(a.shape[-1]), range(b.shape[-1])):
        before = [costs[at] for at in [(i - 1, j - 1), (i - 1, j), (i, j - 1)] if at in costs]
        least = -0.5 * sum((-it / 0.5).exp() for it in before).log()
        costs[i, j] = (a[..., i] - b[..., j]).square() + least
    return costs[i, j]


def lookup(table, x):
    knots = torch.arange(table.shape[-1])
    distances = (x.clamp(0, len(knots) - 1)[..., None] - knots).abs()
    return ((1 - distances).relu() * table).sum(-1)


KEEP = torch.tensor([True, False, True])


def gated(x, scale, w=1, keep=True):
    energy = (x * x * keep).sum(-1)
    y = (x * scale[..., None]).tanh() * w / (1 + energy[..., None])
    return y, energy.expand(y.shape[:-1])


def direction(x):
    scale = x.square().sum(-1).rsqrt()
    return x * scale[..., None], scale


def repeated(x):
    y = x.sum(-1)
    for _ in range(7):
        y = x.sum(-1) * y.cos()
    return y


# The operator, the same function in PyTorch, and inputs of which some are broadcast.
CASES = {
    "axpy": lambda: (
        functools.partial(ops.axpy, 1.5),
        lambda x, y: 1.5 * x + y,
        [normal(2, 1), normal(3)],
    ),
    "gelu": lambda: (ops.gelu, nn.gelu, [normal(2, 3).T]),
    "swiglu": lambda: (ops.swiglu, lambda a, b: a * a.sigmoid() * b, [normal(2, 1), normal(3)]),
    "kepler": lambda: (ops.kepler, kepler, [normal(2, 1), doubles([0.125, 0.25, 0.5])]),
    "rms_norm": lambda: (ops.rms_norm, rms_norm, [normal(2, 3), normal(3)]),
    "softmax": lambda: (ops.softmax, softmax, [normal(2, 3)]),
    "layer_norm": lambda: (ops.layer_norm, layer_norm, [normal(4), normal(4), normal(2, 4)]),
    "cross_entropy": lambda: (
        lambda x: ops.cross_entropy(x, LABELS),
        lambda x: -softmax(x).log()[LABELS.relu()] * (LABELS >= 0),
        [normal(4)],
    ),
    "returns": lambda: (lambda x: ops.returns(x, DONES, 0.9), returns, [normal(2, 4)]),
    "soft_dtw": lambda: (lambda a, b: ops.soft_dtw(a, b, 0.5), soft_dtw, [normal(2, 3), normal(2)]),
    "lookup": lambda: (ops.lookup, lookup, [normal(4), doubles([-1, 0.25, 0.5, 2.75])]),
    "top_k": lambda: (lambda x: ops.top_k(x, 2), lambda x: tuple(x.topk(2)), [normal(2, 4)]),
    "several results": lambda: (
        probe.polar,
        lambda x, y: (x.hypot(y), y.atan2(x)),
        [normal(2, 1), normal(2)],
    ),
    "an unused result": lambda: (
        lambda x, y: probe.polar(x, y)[1],
        lambda x, y: y.atan2(x),
        [normal(2, 1), normal(2)],
    ),
    "arrays": lambda: (
        probe.cross,
        lambda a, b: torch.linalg.cross(a, b.expand_as(a)),
        [normal(2, 3), normal(3)],
    ),
    "optional inputs": lambda: (
        lambda *it: probe.gated(*it, KEEP),
        lambda *it: gated(*it, KEEP),
        [normal(3), normal(), normal(2, 3)],
    ),
    "absent inputs": lambda: (probe.gated, gated, [normal(3), normal(2)]),
    "rows of two lengths": lambda: (
        probe.rescaled,
        lambda a, b: a * b.amax(-1, keepdim=True) + b.mean(-1, keepdim=True),
        [normal(2), normal(2, 3)],
    ),
    "views": lambda: (
        probe.swirled,
        lambda matrix, v: (matrix * v[..., None, :]).sum(-1, keepdim=True).sin() * matrix,
        [normal(2, 3).T, normal(2, 2)],
    ),
    "a row and a slice": lambda: (
        probe.mixed,
        lambda x, factors: x * x.sum(-1, keepdim=True) * factors[0] * factors[1],
        [normal(2, 3), normal(2)],
    ),
    "a saved result": lambda: (probe.bisected, lambda x: x ** (1 / 3), [doubles([0.5, 3])]),
    "a saved statistic": lambda: (probe.direction, direction, [normal(2, 3)]),
    "a hidden statistic": lambda: (
        lambda x: probe.direction(x)[0],
        lambda x: direction(x)[0],
        [normal(2, 3)],
    ),
    "an accumulator": lambda: (
        lambda table: probe.squared_entry(table, torch.tensor([2, 0, 2])),
        lambda table: table[[2, 0, 2]].square(),
        [normal(3)],
    ),
    "eight reductions": lambda: (lambda x: probe.repeated(x, 8), repeated, [normal(2, 3) / 3]),
}
every_case = pytest.mark.parametrize("case", CASES)


def loss_of(function):
    return lambda *inputs: sum(it.sin().sum() for it in floats_of(function)(*inputs))


@every_case
def test_against_finite_differences(case):
    function, _, inputs = CASES[case]()
    modes = {"check_forward_ad": True, "check_batched_forward_grad": True}
    assert gradcheck(floats_of(function), followed(inputs), check_batched_grad=True, **modes)
    assert gradgradcheck(
        floats_of(function), followed(inputs), check_batched_grad=True, check_fwd_over_rev=True
    )


@every_case
def test_every_pair_of_modes(case):
    ours, theirs, inputs = CASES[case]()
    assert_close(two_orders(ours, inputs), two_orders(theirs, inputs))


@pytest.mark.parametrize(
    "case", [*filter(vars(ops).get, CASES), "a saved result", "a saved statistic"]
)
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-4), (torch.bfloat16, 0.03)])
def test_narrower_floats(case, dtype, error):
    function, _, inputs = CASES[case]()
    narrow = [it.to(dtype) for it in inputs]
    expected = two_orders(function, [it.double() for it in narrow])
    for name, tensors in two_orders(function, narrow).items():
        for got, exact in zip(tensors, expected[name], strict=True):
            bound = error * max(1, exact.abs().max())
            assert_close(
                got.double(), exact, rtol=0, atol=bound, msg=lambda it, n=name: f"{n}: {it}"
            )


@every_case
def test_only_one_input_moves(case):
    ours, theirs, inputs = CASES[case]()

    def along(function, at):
        return two_orders(lambda it: function(*inputs[:at], it, *inputs[at + 1 :]), [inputs[at]])

    for at in range(len(inputs)):
        assert_close(along(ours, at), along(theirs, at))


@every_case
def test_hessians(case):
    ours, theirs, inputs = CASES[case]()
    every = tuple(range(len(inputs)))
    expected = hessian(loss_of(theirs), every)(*inputs)
    for outer, inner in itertools.product([jacfwd, jacrev], repeat=2):
        assert_close(outer(inner(loss_of(ours), every), every)(*inputs), expected)
    assert_close(functional.hessian(loss_of(ours), tuple(inputs)), expected)


@every_case
def test_products_by_repeated_backward_passes(case):
    """`hvp` makes three backward passes, though it needs only the second derivative."""
    ours, theirs, inputs = CASES[case]()
    arguments = (tuple(inputs), directions(inputs, 0))
    for product in (functional.hvp, functional.vhp, functional.jvp):
        assert_close(product(loss_of(ours), *arguments), product(loss_of(theirs), *arguments))


@every_case
def test_vmap_inside_and_outside(case):
    ours, theirs, (first, *others) = CASES[case]()
    stacked = torch.stack([first, first * 0.5], -1)

    def outside(function):
        return vmap(lambda it: two_orders(function, [it, *others]), -1)(stacked)

    def inside(function):
        return two_orders(vmap(function, (-1, *[None] * len(others))), [stacked, *others])

    assert_close([outside(ours), inside(ours)], [outside(theirs), inside(theirs)])


@every_case
def test_a_gradient_penalty_and_a_tangent_can_be_trained(case):
    ours, theirs, inputs = CASES[case]()

    def penalties(function):
        leaves = followed(inputs)
        with forward_ad.dual_level():
            duals = map(forward_ad.make_dual, leaves, directions(leaves, 0))
            loss, tangent = forward_ad.unpack_dual(loss_of(function)(*duals))
        gradients = torch.autograd.grad(loss, leaves, create_graph=True)
        (tangent + sum(it.square().sum() for it in gradients)).backward()
        return [it.grad for it in leaves]

    assert_close(penalties(ours), penalties(theirs))


def tangent_of(function, x, tangent):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, tangent))).tangent


@pytest.mark.parametrize("op", [ops.softmax, torch.ops.dlferry_operators.softmax])
def test_duals(op):
    x, tangent = normal(2, 3), normal(2, 3)
    expected = tangent_of(softmax, x, tangent)
    assert_close(tangent_of(op, x, tangent), expected)
    with torch.no_grad():
        got = tangent_of(op, x.clone().requires_grad_(), tangent)
    assert_close(got, expected)
    assert not got.requires_grad
    assert_close(tangent_of(op, x.float(), tangent), expected.float())
    assert_close(tangent_of(lambda x: op(x).mul_(2), x, tangent), 2 * expected)


def test_a_tangent_of_an_outer_transform_is_not_missed():
    x, w = normal(3), normal(3)

    def mixed(function):
        return jvp(lambda x: grad(lambda w: (function(x) * w).sum())(w), (x,), (w,))

    assert_close(mixed(ops.softmax), mixed(softmax))


def test_scalars_that_are_tensors_or_are_mapped():
    x, w, sizes = normal(2, 3), normal(3), doubles([0.5, 2])

    def scaled(norm):
        return vmap(lambda eps: two_orders(lambda x, w: norm(x, w, eps), [x, w]))(sizes)

    expected = scaled(lambda x, w, eps: rms_norm(x / (eps / 1e-6).sqrt(), w))
    assert_close(scaled(ops.rms_norm), expected)
    for moving in [
        lambda eps: ops.rms_norm(x, w, eps),
        lambda eps: grad(lambda x: ops.rms_norm(x, w, eps).sum())(x),
    ]:
        with pytest.raises(TypeError, match="argument 'eps': .* whose gradient would be lost"):
            jvp(moving, (sizes[0],), (sizes[1],))


def test_no_calls_and_no_elements():
    for shape in [(0, 3), (2, 0)]:
        inputs = [normal(*shape), normal(shape[1])]
        assert_close(two_orders(ops.swiglu, inputs), two_orders(CASES["swiglu"]()[1], inputs))
    inputs = [normal(0, 3), normal(3)]
    assert_close(two_orders(ops.rms_norm, inputs), two_orders(rms_norm, inputs))


def test_second_derivatives_through_a_checkpoint():
    def checkpointed(x, w):
        return torch.utils.checkpoint.checkpoint(ops.rms_norm, x, w, use_reentrant=False)

    assert gradgradcheck(checkpointed, followed([normal(2, 3), normal(3)]))


@pytest.mark.parametrize(
    "case", ["rms_norm", "kepler", "top_k", "absent inputs", "a saved statistic"]
)
def test_traced_graphs(case):
    function, _, inputs = CASES[case]()
    others = [it * 0.5 for it in inputs]
    graph = make_fx(lambda *it: two_orders(function, it), tracing_mode="symbolic")(*inputs)
    assert_close(graph(*others), two_orders(function, others))
    _, linear = torch.func.linearize(loss_of(function), *inputs)
    assert_close(linear(*others), jvp(loss_of(function), tuple(inputs), tuple(others))[1])


@pytest.mark.parametrize("transform", [grad, jacfwd, hessian])
def test_compiled_transforms(transform):
    def loss(x, w):
        return ops.rms_norm(x, w).sin().sum()

    x, w = normal(2, 3), normal(3).requires_grad_(transform is not hessian)
    # With only public names, `torch.func` cannot differentiate `torch.ops`, so the graph breaks.
    compiled = torch.compile(transform(loss), fullgraph=USES_PRIVATE_APIS, backend="aot_eager")
    got, expected = compiled(x, w), transform(loss)(x, w)
    assert_close(got, expected)
    if w.requires_grad:
        assert_close(*(torch.autograd.grad(it.square().sum(), w) for it in (got, expected)))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_duals_inside_a_compiled_function(backend):
    x, tangent = normal(2, 3), normal(2, 3)
    compiled = torch.compile(tangent_of, fullgraph=True, backend=backend)
    assert_close(compiled(ops.softmax, x, tangent), tangent_of(softmax, x, tangent))


@pytest.mark.parametrize("modes", [*itertools.product([jacfwd, jacrev], repeat=3)])
def test_a_third_derivative_is_refused(modes):
    for function in (ops.gelu, lambda m: ops.kepler(m, 0.5)):
        for mode in modes:
            function = mode(function)
        with pytest.raises(NotImplementedError, match=r"(gelu|kepler)\(\) has no third derivative"):
            function(normal(2))


def test_a_third_derivative_is_refused_only_when_it_is_needed():
    x, w = followed([normal(3), normal(3)])

    def second(gelu):
        [first] = torch.autograd.grad((gelu(x) * w).square().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x, create_graph=True)[0].sum()

    assert_close(*(torch.autograd.grad(second(it), w) for it in (ops.gelu, nn.gelu)))
    with pytest.raises(NotImplementedError, match=r"gelu\(\) has no third derivative"):
        second(ops.gelu).backward()


def test_a_backward_function_that_reads_no_floats_has_every_order():
    ours, theirs, inputs = CASES["top_k"]()
    assert_close(*(jacfwd(hessian(loss_of(it)))(*inputs) for it in (ours, theirs)))


def test_an_operator_with_too_many_tensors_has_only_the_first_order():
    factors = torch.arange(1.0, 12).double()

    def product(factors):
        return probe.eleven(*factors)

    expected = factors.prod() / factors
    assert_close([jacrev(product)(factors), jacfwd(product)(factors)], [expected] * 2)
    assert_close(functional.jvp(product, factors, factors)[1], 11 * factors.prod())
    for outer, inner in itertools.product([jacfwd, jacrev], repeat=2):
        with pytest.raises(NotImplementedError, match=r"eleven\(\) has no second derivative"):
            outer(inner(product))(factors)


def test_a_ninth_reduction_is_refused():
    [x] = followed([normal(3)])
    with pytest.raises(BufferError, match=r"repeated\(\).* 8 reductions"):
        probe.repeated(x, 9).backward()


def test_forward_mode_needs_a_backward_function():
    x = normal(3)
    with pytest.raises(NotImplementedError, match=r"lazy\(\) has no backward function"):
        tangent_of(probe.lazy, x, x)
    boxes = normal(2, 4)
    assert tangent_of(lambda it: ops.box_iou(it, it), boxes, boxes) is None


def one_operation(name, way):
    """An operation of `Number` on three values, by one way of deriving its gradient."""
    code = [(name, 0, 0, 1, 2)]
    if way == "values":
        program = interpreter.encoded(code)
        return lambda a, b, c: probe.program_on_values(program, a, b, torch.stack([c, c], -1))[0]
    # The third operand is the register that a row's program starts with.
    program = interpreter.encoded([(("stage", "sum"), 0, 1, 0, 0), (name, 0, 0, 1, 4)])

    def on_rows(a, b, c):
        a, b = a[..., None], b[..., None]
        return probe.program_on_rows(program, a, b, b, c)[0][..., 0]

    return on_rows


@pytest.mark.parametrize("way", ["values", "rows"])
@pytest.mark.parametrize("name", interpreter.OPERATIONS)
def test_each_function_of_a_number(name, way):
    a = doubles([-2.625, -0.75, -0.1, 0.3, 0.875, 1.25, 4.4])
    if name in ("sqrt", "rsqrt", "powf", "ln", "log2", "log10"):
        a = a[a > 0]
    elif name in ("asin", "acos", "atanh", "ln_1p", "acosh"):
        a = a[a > 1] if name == "acosh" else a[a.abs() < 1]
    inputs = torch.broadcast_tensors(a[:, None], doubles([-3.2, -0.6, 0.5, 2.3]), doubles(2.5))
    expected = two_orders(interpreter.OPERATIONS[name], inputs)
    assert_close(two_orders(one_operation(name, way), inputs), expected, rtol=1e-10, atol=1e-12)


KINKS = [
    ("abs", 0, 1, 1),
    ("abs", -0.0, 1, 1),
    ("copysign", 0, -1, 1),
    ("max", 2, 2, 1),
    ("min", 2, 2, 1),
    ("clamp", 0, 3, 2),
    ("floor", 1, 1, 1),
    ("fract", 1, 1, 1),
    ("sqrt", 0, 1, 1),
    ("ln", 0, 1, 1),
    *[("powf", 0, exponent, 1) for exponent in (0, 0.5, 1, 2)],
    *[("powi", 0, exponent, 1) for exponent in (0, 1, 2)],
]


@pytest.mark.parametrize("way", ["values", "rows"])
@pytest.mark.parametrize("kink", KINKS, ids=str)
def test_kinks_and_ties_are_as_in_pytorch(kink, way):
    name, *operands = kink
    inputs = tuple(map(doubles, operands))
    expected = jacrev(interpreter.OPERATIONS[name], (0, 1, 2))(*inputs)
    for mode in (jacrev, jacfwd):
        assert_close(mode(one_operation(name, way), (0, 1, 2))(*inputs), expected)


@pytest.mark.parametrize("way", ["values", "rows"])
@pytest.mark.parametrize(
    ("name", "operands", "expected"),
    [
        ("clamp", [1, 1, 2], [1, 0, 0]),
        ("clamp", [2, 1, 2], [1, 0, 0]),
        ("hypot", [0, 0, 1], [0, 0, 0]),
        ("atan2", [0, 0, 1], [0, 0, 0]),
    ],
)
def test_kinks_where_pytorch_gives_nan_or_differs_by_release(name, operands, expected, way):
    for mode in (jacrev, jacfwd):
        slopes = mode(one_operation(name, way), (0, 1, 2))(*map(doubles, operands))
        assert [it.item() for it in slopes] == expected


@pytest.mark.parametrize("kind", ["max", "min"])
def test_elements_that_tie_share_the_derivative(kind):
    code = [(("stage", kind), 3, 1, 0, 0), ("mul", 0, 0, 1, 0), (("stage", "sum"), 0, 0, 0, 0)]
    inputs = [doubles([2, -1, 2, 0, -1, 2]), torch.ones(6).double(), normal(1), normal()]
    ours = functools.partial(probe.program_on_rows, interpreter.encoded(code))
    theirs = functools.partial(interpreter.program_on_rows, code)
    assert_close(two_orders(ours, inputs), two_orders(theirs, inputs))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("function", [ops.softmax, lambda x: ops.cross_entropy(x, LABELS[0])])
def test_a_masked_logit_has_finite_derivatives(function, dtype):
    masked = torch.tensor([0.5, -INFINITY, 1, -INFINITY], dtype=dtype)
    assert_close(two_orders(function, [masked]), two_orders(function, [masked.clamp(min=-1e4)]))
    assert jacrev(function)(masked)[..., 1::2].eq(0).all()
