"""The kernels that are compiled from an operator's Rust function, against the CPU's results."""

import dlferry_operators as ops
import dlferry_probe_operators as probe
import pytest
import torch
from support.double_run import double
from support.example_cases import (
    ALL,
    ELEMENTWISE,
    ROWS,
    SEQUENTIAL,
    WITHOUT_A_GRADIENT,
    case,
    dense,
)
from support.twins import (
    Twins,
    as_tuple,
    assert_agree,
    differentiate,
    randoms,
    to_cpu,
    to_gpu,
    whole,
)

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
floats = pytest.mark.parametrize("dtype", FLOATS, ids=str)


def compare(name, function, *inputs, exactly=False, **options):
    with Twins(exactly) as twins:
        if name in WITHOUT_A_GRADIENT:
            function(*inputs)
        else:
            differentiate(function, *inputs, **options)
    assert len(twins.seen) >= (1 if name in WITHOUT_A_GRADIENT else 2)


def launched():
    """The kernels that the double has queued since the last call, without their hashes."""
    names = [line.split(" on ")[0] for line in double.trace()]
    return [it.rpartition("_")[0] or it for it in names if it.endswith("transfer") or "_" in it]


def test_every_example_is_listed():
    assert sorted(ALL) == sorted(it for it in ops.__all__ if callable(getattr(ops, it)))


@floats
@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize(("rows", "n"), [((), 1), ((3,), 7), ((2, 19), 24), ((5,), 131)])
def test_values_and_gradients(name, dtype, rows, n):
    exactly = name in [*ELEMENTWISE, "returns", "top_k", "box_iou"]
    compare(name, *case(name, rows, n, dense(dtype)), exactly=exactly)


LAYOUTS = {
    "misaligned": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "gaps in the core": lambda x: torch.stack([x, x], -1)[..., 0],
    "gaps between cores": lambda x: torch.cat([x, x[..., :1]], -1)[..., :-1],
    "transposed": lambda x: (
        x.permute(*reversed(range(x.ndim))).contiguous().permute(*reversed(range(x.ndim)))
    ),
    "expanded": lambda x: x[:1].expand(x.shape),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(name, dtype, layout):
    function, *inputs = case(name, (3, 5), 16, dense(dtype))
    compare(name, function, *map(LAYOUTS[layout], inputs))


@pytest.mark.parametrize("name", [it for it in ALL if it != "lookup"])
@pytest.mark.parametrize(("rows", "n"), [((0,), 8), ((2, 0), 8), ((3,), 0)])
def test_no_calls_and_empty_cores(name, rows, n):
    function, *inputs = case(name, rows, n, dense(torch.float32))
    if name == "cross_entropy":
        inputs[1].fill_(-100)
    compare(name, function, *inputs)


@floats
@pytest.mark.parametrize("name", ELEMENTWISE)
def test_elementwise_results_have_the_bits_of_the_cpu(name, dtype):
    info = torch.finfo(dtype)
    special = [
        0.0,
        -0.0,
        torch.inf,
        -torch.inf,
        torch.nan,
        info.max,
        info.min,
        info.tiny,
        info.tiny / 8,
    ]
    scales = torch.logspace(-12, 12, 4099, dtype=torch.float64)
    x = torch.cat([torch.tensor(special, dtype=dtype), (randoms(4099).double() * scales).to(dtype)])
    function, *inputs = case(name, (), len(x), dense(dtype))
    for length in [4096, len(x)]:
        compare(name, function, x[:length], *[it[:length] for it in inputs[1:]], exactly=True)


@pytest.mark.parametrize("name", ROWS)
@pytest.mark.parametrize("threads", [2**bit for bit in range(11)])
@pytest.mark.parametrize("is_ragged", [False, True])
def test_every_size_of_group(name, threads, is_ragged):
    n = 8 * threads - is_ragged
    function, *inputs = case(name, (max(2, 300 // threads) + 1,), n, dense(torch.float32))
    compare(name, function, *inputs)
    if double:
        double.trace()
        function(*map(to_gpu, inputs))
        assert launched() == [f"{name}_forward_f32_{'strided' if is_ragged else 'packs'}"]
        assert double.last_block_size.value == (threads if threads > 32 else 256)


@pytest.mark.parametrize("name", ROWS)
def test_long_rows_whose_totals_do_not_fit_in_shared_memory(name):
    compare(name, *case(name, (9,), 20_000, dense(torch.bfloat16)))


def test_the_error_of_a_sum_hardly_grows_with_the_length():
    x = torch.full((1 << 22,), 0.1)
    assert_agree(ops.rms_norm(to_gpu(x), to_gpu(x)), x / (0.01 + 1e-6) ** 0.5 * 0.1)


def test_a_ragged_end_leaves_the_rest_in_packs():
    x = randoms(100_003)
    compare("gelu", ops.gelu, x, exactly=True)
    if double:
        double.trace()
        ops.gelu(to_gpu(x))
        assert launched() == ["gelu_forward_f32_strided", "gelu_forward_f32_packs"]


BROADCASTS = [
    ((40, 16), (16,)),
    ((40, 16), (40, 1)),
    ((40, 1), (1, 16)),
    ((37, 5), ()),
    ((130, 1024), ()),
    ((6, 1, 9, 8), (7, 1, 8)),
    ((2, 1, 3, 1, 2, 1, 4), (1, 3, 1, 2, 1, 5, 1)),
    ((2, 2) * 5 + (2,), (1, 2) * 5 + (1,)),
    ((0, 4), (4,)),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("a", "b"), BROADCASTS, ids=str)
def test_gradients_of_broadcast_inputs(a, b, dtype):
    inputs = randoms(*a, dtype=dtype), randoms(*b, dtype=dtype, seed=1)
    compare("swiglu", ops.swiglu, *inputs)
    for wanted in [0, 1]:
        compare("swiglu", ops.swiglu, *inputs, wanted=[wanted])


@pytest.mark.parametrize(("a", "b"), [it for it in BROADCASTS if it[0] != (130, 1024)], ids=str)
def test_gradients_of_broadcast_cores(a, b):
    compare("layer_norm", ops.layer_norm, randoms(*a, 8), randoms(*b, 8), randoms(8))
    compare("soft_dtw", ops.soft_dtw, randoms(*a, 3), randoms(*b, 2))
    compare("lookup", ops.lookup, randoms(*b, 5), randoms(*a).abs())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("batches", [1, 3, 5, 7])
@pytest.mark.parametrize("n", [6, 800])
def test_slices_that_are_summed_in_blocks_of_any_size(batches, n, dtype):
    inputs = [
        randoms(*it, dtype=dtype) for it in [(batches, 128, n), (batches, 1, n), (batches, 1)]
    ]
    compare("weighed", probe.weighed, *inputs, wanted=[1, 2])


@pytest.mark.parametrize("wanted", [[0], [1], [0, 1]], ids=str)
def test_small_arrays_whose_gradients_are_left_out(wanted):
    with Twins(may_refuse=True) as twins:
        differentiate(probe.paired, randoms(5, 16), randoms(5, 16, seed=1), wanted=wanted, orders=2)
    assert "paired__backward_tangent" in twins.seen


def test_many_axes_that_cannot_be_joined():
    x = randoms(*[2] * 10, 3).permute(*reversed(range(11)))
    compare("gelu", ops.gelu, x, exactly=True)
    compare("softmax", ops.softmax, x)
    compare("top_k", lambda x: ops.top_k(x, 1), x.bfloat16())
    out = to_gpu(x)
    assert_agree(
        ops.gelu(out.permute(*range(9), 10, 9), out=out.permute(*range(9), 10, 9)),
        ops.gelu(x).transpose(9, 10),
    )
    assert_agree(ops.softmax(out := to_gpu(x), out=out), ops.softmax(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", SEQUENTIAL)
@pytest.mark.parametrize("layout", [None, "gaps in the core", "transposed"])
def test_cores_that_are_too_large_for_shared_memory(name, dtype, layout):
    function, *inputs = case(name, (40,) if name != "lookup" else (1,), 700, dense(dtype))
    compare(name, function, *map(LAYOUTS.get(layout, lambda x: x), inputs))


def test_scratch_past_the_limit_of_the_workspace_takes_several_launches():
    if double:
        double.trace()
    compare(
        "roomy", lambda x, y: probe.roomy(x, y, 1 << 20), randoms(70, 1), randoms(2), wanted=[0]
    )
    if double:
        kernels = launched()
        assert kernels.count("roomy_forward_fixed_strided") == 3
        assert kernels.count("roomy_backward_fixed_strided") == 2


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ELEMENTWISE + ROWS)
@pytest.mark.parametrize("n", [5, 264])
def test_every_derivative(name, dtype, n):
    function, *inputs = case(name, (6,), n, dense(dtype))
    with Twins() as twins:
        differentiate(function, *inputs, orders=2)
    members = [
        "",
        "_backward",
        "__tangent",
        "__backward_tangent",
        "__second_tangent",
        "__second_backward",
    ]
    assert twins.seen == {name + it for it in members}


def doubles(*shape, seed=0):
    return randoms(*shape, dtype=torch.float64, seed=seed)


WITH_NO_TAPE = {
    "cross": (probe.cross, doubles(5, 3), doubles(3, 2)[:, 0]),
    "gated": (probe.gated, doubles(5, 70), doubles(5)),
    "gated, with its optional tensors": (
        probe.gated,
        doubles(5, 70),
        doubles(),
        doubles(70),
        doubles(70) > 0,
    ),
    "rescaled": (probe.rescaled, doubles(3, 300), doubles(3, 9)),
    "rescaled by nothing": (probe.rescaled, doubles(3, 4), doubles(3, 0)),
    "bisected": (probe.bisected, doubles(9).abs() + 0.5),
    "direction": (probe.direction, doubles(4, 100)),
    "repeated": (lambda x: probe.repeated(x, 3), doubles(4, 600) / 30),
}


@pytest.mark.parametrize("name", WITH_NO_TAPE)
def test_the_corners_of_derivatives(name):
    with Twins() as twins:
        differentiate(*WITH_NO_TAPE[name], orders=2)
    assert len(twins.seen) >= 5


WITH_A_TAPE = {
    "returns": case("returns", (3,), 9, doubles),
    "swirled": (probe.swirled, doubles(2, 4, 3).transpose(1, 2), doubles(4)),
    "mixed": (probe.mixed, doubles(3, 20), doubles(4)),
}


@pytest.mark.parametrize("name", WITH_A_TAPE)
def test_a_gradient_that_needs_a_tape_asks_for_a_backward_function(name):
    with Twins(may_refuse=True) as twins:
        differentiate(*WITH_A_TAPE[name], orders=2)
    assert twins.seen == {name, f"{name}__tangent", f"{name}__second_tangent"}
    assert (
        "needs a tape, which only the CPU has; write a backward"
        in twins.refused[f"{name}_backward"]
    )


@pytest.mark.parametrize("name", ["soft_dtw", "lookup"])
def test_a_backward_function_of_slices_has_its_own_tangent(name):
    with Twins(may_refuse=True) as twins:
        differentiate(*case(name, (3,), 6, doubles), orders=2)
    assert twins.seen == {name, f"{name}_backward", f"{name}__backward_tangent"}
    assert "take them as a `Row`" in twins.refused[f"{name}__tangent"]


def integers(*shape, dtype):
    return (randoms(*shape) * 40).abs().to(dtype)


OTHER_ELEMENTS = {
    "uint8": (probe.take, integers(9, 5, dtype=torch.uint8), torch.arange(9) % 5),
    "int32 indices": (probe.take, integers(5, 9, dtype=torch.int32).T, (torch.arange(9) % 5).int()),
    "signed indices": (
        lambda *it: probe.wrap(*it, -2),
        randoms(4, 3),
        torch.tensor([-1, 5, 0, -3]).int(),
    ),
    "mixed sizes in packs": (
        probe.masked,
        doubles(3, 16),
        integers(16, dtype=torch.int16),
        doubles(3, 1) > 0,
    ),
    "mixed sizes": (
        probe.masked,
        doubles(7),
        integers(7, dtype=torch.int16),
        doubles(7, seed=1) > 0,
    ),
    "complex": (
        probe.rotated,
        torch.view_as_complex(randoms(6, 4, 2)).T,
        torch.view_as_complex(randoms(4, 2)),
    ),
    "searches": (lambda x: probe.from_first_above(x, 2.5), randoms(9, 320, dtype=torch.bfloat16)),
    "a choice": (lambda x: probe.reduce(x, 0.5, "sum_of_squares"), randoms(4, 5)),
    "no optional scalar": (probe.given, randoms(2)),
    "optional scalars": (lambda x: probe.given(x, 7, False, "mean"), randoms(2)),
}


@pytest.mark.parametrize("name", OTHER_ELEMENTS)
def test_other_elements_and_scalars(name):
    function, *inputs = OTHER_ELEMENTS[name]
    results = zip(
        as_tuple(function(*map(to_gpu, inputs))), as_tuple(function(*inputs)), strict=True
    )
    for got, expected in results:
        assert_agree(got, expected, exactly=True)


@pytest.mark.parametrize("name", ["gelu", "softmax", "top_k"])
@pytest.mark.parametrize("layout", [it for it in LAYOUTS if it != "expanded"])
def test_out_is_written_where_it_lies_and_nowhere_else(name, layout):
    function = {"top_k": lambda x, out: ops.top_k(x, 16, out=out)}.get(name) or getattr(ops, name)
    x = randoms(3, 5, 16, dtype=torch.float16)
    outs = [
        LAYOUTS[layout](it)
        for it in [x * 0 + 7, torch.full(x.shape, 7).int()][: 1 + (name == "top_k")]
    ]
    twins = [to_gpu(it) for it in outs]
    function(x, out=outs)
    assert all(a is b for a, b in zip(as_tuple(function(to_gpu(x), out=twins)), twins, strict=True))
    for twin, out in zip(twins, outs, strict=True):
        assert_agree(whole(twin), whole(out))


@pytest.mark.parametrize("function", [ops.gelu, ops.softmax])
@pytest.mark.parametrize("shift", [0, 1, 64])
def test_out_may_overlap_an_input(function, shift):
    memory = randoms(40 * 64)
    twin = to_gpu(memory)
    for it in [memory, twin]:
        function(it[: 39 * 64].view(39, 64), out=it[shift:][: 39 * 64].view(39, 64))
    assert_agree(twin, memory)


def test_a_broadcast_gradient_is_not_stored_at_full_size():
    x, w = to_gpu(randoms(4096, 256)), to_gpu(randoms(256)).requires_grad_()
    y = ops.rms_norm(x, w)
    torch.cuda.reset_peak_memory_stats()
    torch.autograd.grad(y, w, x)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < x.nbytes / 3


def test_an_accumulator_is_deterministic_when_pytorch_asks():
    def gradient(table, x, scales):
        return torch.autograd.grad(ops.lookup(table.requires_grad_(), x), table, scales)[0]

    inputs = doubles(7), doubles(3000).abs() * 3, doubles(3000, seed=1) * torch.logspace(0, 8, 3000)
    expected = gradient(*inputs)
    torch.use_deterministic_algorithms(True)
    try:
        first, *others = [gradient(*map(to_gpu, inputs)) for _ in range(3)]
    finally:
        torch.use_deterministic_algorithms(False)
    assert_agree(first, expected)
    assert all(torch.equal(to_cpu(first), to_cpu(it)) for it in others)
    if double:
        # The control: the double reverses its threads at every other launch.
        varied = [to_cpu(gradient(*map(to_gpu, inputs))) for _ in range(2)]
        assert not torch.equal(*varied)


def test_a_kernel_with_too_many_registers_gets_a_smaller_group():
    x = randoms(2, 8192, dtype=torch.bfloat16)
    if double:
        double.largest_block.value = 256
    try:
        for got, expected in zip(probe.direction(to_gpu(x)), probe.direction(x), strict=True):
            assert_agree(got, expected)
    finally:
        if double:
            double.largest_block.value = 1024
    assert not double or double.last_block_size.value == 256
