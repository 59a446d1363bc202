"""An operator's own kernels in each framework: its streams, allocator, graphs and errors."""

import subprocess
import sys
from pathlib import Path

import dlferry
import dlferry_operators as ops
import dlferry_probe_operators as probe
import jax
import numpy as np
import pytest
import torch
from support.double_run import double
from support.example_cases import ALL, WITHOUT_A_GRADIENT, case, dense
from support.gpu import (
    FRAMEWORKS,
    NEW,
    OLD,
    WITH_STREAMS,
    array,
    cupy,
    fill_slowly,
    is_busy,
    side_stream,
    the_rest_needs_a_gpu,
    values,
    warmed,
    with_inductor,
)
from support.twins import assert_agree, randoms, to_gpu


def in_jax(x, platform="cuda"):
    return jax.device_put(dlferry.convert(x, "jax"), jax.devices(platform)[0])


def on_host(x):
    return np.asarray(dlferry.convert(x, "numpy"))


def assert_close(got, expected, tolerance=2e-5):
    for own, other in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert (own.dtype, own.shape) == (other.dtype, other.shape)
        own, other = np.asarray(own, "float64"), np.asarray(other, "float64")
        np.testing.assert_allclose(own, other, 0, tolerance * max(np.abs(other).max(initial=0), 1))


def with_gradients(function):
    """Gives the results, and the gradients for cotangents that are the last arguments."""

    def run(*arguments):
        *inputs, cotangent = arguments
        floats = [at for at, it in enumerate(inputs) if jax.numpy.issubdtype(it.dtype, np.floating)]

        def first_result(*own):
            given = dict(zip(floats, own, strict=True))
            results = function(*[given.get(at, it) for at, it in enumerate(inputs)])
            return jax.tree.leaves(results)[0], results

        _, pull, results = jax.vjp(first_result, *[inputs[at] for at in floats], has_aux=True)
        return results, pull(cotangent)

    return run


def jax_case(name, dtype=torch.float32):
    """An example, with its gradient if it has one on a GPU, and its inputs on the CPU."""
    function, *inputs = case(name, (3, 11), 24, dense(dtype))
    inputs = [it.int() if it.dtype == torch.int64 else it for it in inputs]
    if name in WITHOUT_A_GRADIENT:
        return function, inputs
    first = jax.tree.leaves(function(*inputs))[0]
    return with_gradients(function), [*inputs, randoms(*first.shape, dtype=first.dtype, seed=5)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ALL)
def test_values_and_gradients_under_jit(name, dtype):
    function, inputs = jax_case(name, dtype)
    expected = jax.jit(function)(*[in_jax(it, "cpu") for it in inputs])
    if dtype == torch.bfloat16 and name == "kepler":
        the_rest_needs_a_gpu("a kernel of XLA's widens the result that the backward function reads")
    got = jax.jit(function)(*map(in_jax, inputs))
    assert {it.device.platform for it in jax.tree.leaves(got)} == {"gpu"}
    assert_close(got, expected, 2e-5 if dtype == torch.float32 else 1.6e-2)


def test_jax_eagerly_in_forward_mode_and_mapped():
    x, w = randoms(5, 16), randoms(16)
    for function in [
        ops.rms_norm,
        jax.jit(lambda x, w: jax.jvp(ops.rms_norm, (x, w), (x, w))),
        jax.jit(jax.vmap(ops.rms_norm, (0, None))),
    ]:
        assert_close(function(in_jax(x), in_jax(w)), function(in_jax(x, "cpu"), in_jax(w, "cpu")))


def test_xla_captures_kernels_and_their_workspace_in_a_command_buffer():
    function, inputs = jax_case("layer_norm")
    captured = jax.jit(function, compiler_options={"xla_gpu_graph_min_graph_size": 1})
    kept = []
    graphs = double and double.graph_launches.value
    # Each step has new addresses, so XLA must update its graph.
    for step in range(6):
        own = [it + step for it in inputs]
        kept.append([*map(in_jax, own)])
        assert_close(captured(*kept[-1]), jax.jit(function)(*[in_jax(it, "cpu") for it in own]))
    assert not double or double.graph_launches.value >= graphs + 5


def test_a_block_that_is_only_xlas_padding_is_skipped():
    """XLA pads only between several GPUs, so the handler is called here as it would be then."""
    logits, labels = randoms(3, 2, 8), torch.tensor([[0, 1], [-7, 99], [2, 3]]).int()
    ops.cross_entropy(in_jax(logits[0]), in_jax(labels[0]))
    call = jax.ffi.ffi_call(
        "dlferry_operators.cross_entropy.allocating", jax.ShapeDtypeStruct((3, 2), "float32")
    )
    liveness, has_liveness = torch.tensor([2, 0, 1]).int(), 0b10
    losses = call(*map(in_jax, [logits, labels, liveness]), words=np.int64([0, has_liveness, -100]))
    assert_close(np.asarray(losses)[::2], ops.cross_entropy(logits[::2], labels[::2]).numpy())


def test_a_recursive_kernel_is_loaded_outside_any_capture():
    x = randoms(3, 333).abs()
    if double:
        twin, refusal = to_gpu(x), pytest.raises(BufferError, match="call it once before")
        with torch.cuda.graph(torch.cuda.CUDAGraph()), refusal:
            probe.gamma_of_median(twin, 300)
    function = jax.jit(
        lambda x: probe.gamma_of_median(x, 300),
        compiler_options={"xla_gpu_graph_min_graph_size": 1},
    )
    for _ in range(3):
        assert_close(function(in_jax(x)), probe.gamma_of_median(x.numpy(), 300))
    assert not double or double.stack_limit.value == 8192


def test_a_program_with_symbolic_shapes_asks_xla_for_its_workspace():
    function, inputs = jax_case("rms_norm")
    [rows] = jax.export.symbolic_shape("rows")
    types = [
        jax.ShapeDtypeStruct((rows, *it.shape[1:]) if it.ndim > 1 else it.shape, "float32")
        for it in inputs
    ]
    targets = [f"dlferry_operators.rms_norm{it}.allocating" for it in ["", ".backward"]]
    checks = [*map(jax.export.DisabledSafetyCheck.custom_call, targets)]
    exported = jax.export.export(jax.jit(function), platforms=["cuda"], disabled_checks=checks)(
        *types
    )
    assert_close(
        exported.call(*map(in_jax, inputs)), function(*[in_jax(it, "cpu") for it in inputs])
    )


@pytest.mark.parametrize("framework", ["cupy", "dlferry"])
@pytest.mark.parametrize("name", ALL)
def test_cupy_and_dlferrys_own_tensors(name, framework):
    function, *inputs = case(name, (3, 11), 24, dense(torch.float32))
    # PyTorch has no negative strides, and here no pool hides an overrun from the sanitizer.
    arrays = [cupy.asarray(it.flip(0).numpy())[::-1] for it in inputs]
    if framework == "dlferry":
        arrays = [*map(dlferry.from_dlpack, arrays)]
    got = jax.tree.leaves(function(*arrays))
    assert {type(it) for it in got} == {type(arrays[0])}
    assert_close([*map(on_host, got)], function(*[it.numpy() for it in inputs]))


@pytest.mark.parametrize("framework", WITH_STREAMS)
def test_kernels_and_their_workspace_are_on_the_current_stream_and_nothing_waits(framework):
    new = array(framework, NEW)

    def scenario():
        x = array(framework, OLD)
        with side_stream(framework) as stream:
            fill_slowly(x, new, stream)
            # Its indices pass through a workspace.
            largest, _ = ops.top_k(ops.axpy(1, x, x), 2)
            return is_busy(stream), values(largest)

    assert warmed(scenario) == (True, [14, 14])


@pytest.mark.parametrize("framework", WITH_STREAMS)
def test_a_scalar_on_the_device_is_read_in_the_order_of_the_stream(framework):
    x, seven = array(framework, [1, 2]), array(framework, 7)

    def scenario():
        a = array(framework, 0)
        with side_stream(framework) as stream:
            fill_slowly(a, seven, stream)
            out = ops.axpy(a, x, x)
            return is_busy(stream), values(out)

    assert warmed(scenario) == (True, [8, 16])


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize(
    "dtype", ["bfloat16", "float16", "float32", "int8", "uint8", "int32", "bool"]
)
def test_a_scalar_on_the_device_has_any_real_dtype(framework, dtype):
    number = {"bool": 1, "uint8": 200}.get(dtype, -3)
    a = dlferry.convert(array("torch", number), framework, dtype=dtype)
    x = array(framework, [1, 2])
    assert values(ops.axpy(a, x, x)) == [number + 1, 2 * number + 2]


def test_integers_and_flags_on_the_device():
    x, count, flag = to_gpu(randoms(1)), torch.tensor(7).cuda(), torch.tensor(True).cuda()
    assert values(probe.given(x, count, flag)) == [[7, 1, -1]]
    # The host needs a scalar that sets a length, and reads it.
    assert values(ops.top_k(array("torch", [1, 3, 2]), torch.tensor(2).cuda())[0]) == [3, 2]
    with pytest.raises(TypeError, match="argument 'count' cannot be float32"):
        probe.given(x, torch.tensor(7.5).cuda())
    with pytest.raises(
        TypeError, match="argument 'a': expected a number, or a tensor with no axes"
    ):
        ops.axpy(x, x, x)
    assert ops.axpy(count, x.cpu(), x.cpu()) == 8 * x.cpu()


def test_jax_traces_and_maps_a_scalar_on_the_device():
    x, a = array("jax", [[1, 2], [3, 4]]), array("jax", [10, 100])
    assert values(jax.jit(ops.axpy)(array("jax", 2), x, x)) == [[3, 6], [9, 12]]
    assert values(jax.jit(jax.vmap(ops.axpy))(a, x, x)) == [[11, 22], [303, 404]]


def test_autograd_in_a_graph_that_pytorch_captures():
    def step(x, w, labels, scales):
        loss = ops.cross_entropy(ops.gelu(ops.rms_norm(x, w)), labels)
        return loss, *torch.autograd.grad(loss, [x, w], scales)

    def inputs(seed):
        floats = [randoms(*shape, seed=seed).requires_grad_() for shape in [(9, 40), (40,), (9,)]]
        return floats[0], floats[1], torch.arange(9) + seed, floats[2]

    static = [to_gpu(it).requires_grad_(it.requires_grad) for it in inputs(0)]
    # No kernel has to be loaded before the capture.
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = step(*static)
    for seed in [1, 2]:
        for place, it in zip(static, inputs(seed), strict=True):
            place.detach().copy_(it.detach())
        graph.replay()
        for got, expected in zip(results, step(*inputs(seed)), strict=True):
            assert_agree(got, expected)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_layer_trains_under_torch_compile(mode):
    def layer(x, w, b):
        return ops.softmax(ops.layer_norm(ops.gelu(x), w, b))

    torch.compiler.reset()
    compiled = with_inductor(layer, mode=mode)
    for seed in range(4):
        *inputs, cotangent = (randoms(*it, seed=seed) for it in [(6, 32), (32,), (32,), (6, 32)])
        twins = [to_gpu(it).requires_grad_() for it in inputs]
        y, expected = compiled(*twins), layer(*[it.requires_grad_() for it in inputs])
        assert_agree(y, expected)
        gradients = torch.autograd.grad(y, twins, to_gpu(cotangent))
        for got, wanted in zip(
            gradients, torch.autograd.grad(expected, inputs, cotangent), strict=True
        ):
            assert_agree(got, wanted)


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize(
    ("operator", "reason"),
    [
        (probe.reversed, "it is declared `cpu_only`"),
        (probe.lazy, "list the file in `dlferry_build::gpu`"),
    ],
)
def test_an_operator_with_no_kernels_says_why(framework, operator, reason):
    x = array(framework, [1, 2])
    with pytest.raises(TypeError, match=f"cannot run on a GPU: .*{reason}"):
        operator(x)
    if framework == "jax":
        with pytest.raises(jax.errors.JaxRuntimeError, match=reason):
            jax.jit(operator)(x).block_until_ready()
    if framework == "torch":
        with pytest.raises(Exception, match=reason):
            torch.compile(operator, fullgraph=True, backend="eager")(x)


def test_a_backward_function_can_stay_on_the_cpu_alone():
    x = array("torch", [1, 2]).requires_grad_()
    y = probe.halved(x)
    assert values(y) == [0.5, 1]
    with pytest.raises(BufferError, match="`cpu_only`"):
        y.backward(y)


def test_tensors_on_two_devices_are_refused():
    x = array("torch", [1, 2])
    for inputs in [(x, x.cpu()), (x.cpu(), x)]:
        with pytest.raises(TypeError, match="argument 'y'"):
            ops.axpy(1, *inputs)


def test_each_gpu_loads_its_own_kernels():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    for device in ["cuda:0", "cuda:1", "cuda:0"]:
        x = torch.tensor([1.0, 2.0], device=device)
        assert values(ops.axpy(2, x, x)) == [3, 6]
        assert torch.cuda.current_device() == 0


FAILING = """
import sys
if sys.argv[2:]:
    from support import fake_cuda
    fake_cuda.Double(fake_cuda.build())
import dlferry, dlferry_operators as ops, dlferry_probe_operators as probe, numpy as np

def gpu(values, dtype):
    on_host = dlferry.from_dlpack(np.array(values, dtype))
    return dlferry.from_dlpack(on_host.__dlpack__(dl_device=(2, 0), max_version=(1, 0)))

result = eval(sys.argv[1])
print("queued", flush=True)
try:
    print("read", dlferry.convert(result[0] if isinstance(result, tuple) else result, "numpy"))
except RuntimeError as error:
    print(error)
"""
ROOT = Path(__file__).parents[2]
# Each call, with the place and the message of its assertion.
ASSERTIONS = {
    "a panic": (
        "ops.cross_entropy(gpu([[1] * 600] * 2, 'f'), gpu([0, -5], 'q'))",
        "src/operators/cross_entropy.rs:14",
        "a label is negative",
    ),
    "a row's index": (
        "ops.cross_entropy(gpu([1] * 600, 'f'), gpu(600, 'q'))",
        "src/operators/cross_entropy.rs:20",
        "an index is out of bounds",
    ),
    "a slice's index": (
        "probe.squared_entry(gpu([1, 2], 'f'), gpu([0, 2], 'q'))",
        "src/derivatives.rs:",
        "as for an index out of bounds",
    ),
    "an error": ("probe.take(gpu([1], 'B'), gpu(1, 'q'))", "src/on_gpu.rs:", "returned an error"),
    "a negative index": (
        "probe.take(gpu([1], 'B'), gpu(-1, 'i'))",
        "transfer.rs:",
        "an index is negative",
    ),
    "an index for int32": (
        "probe.wrap(gpu([1], 'f'), gpu(0, 'q'), 2**31, out=(gpu(0, 'f'), gpu(0, 'i')))",
        "transfer.rs:",
        "does not fit in int32",
    ),
    "a scalar": ("probe.given(gpu(1, 'f'), gpu(-1, 'q'))", "values.rs:", "outside the range"),
    "other types": ("probe.two_faced(gpu([1], 'f'))", "kernel.rs:", "other types on the GPU"),
}


@pytest.mark.parametrize("name", ASSERTIONS)
def test_a_failure_is_an_assertion_and_no_value_can_be_read(name):
    """An assertion ends a process's use of the GPU, so each has a process of its own."""
    call, place, message = ASSERTIONS[name]
    command = [sys.executable, "-c", FAILING, call, *["--double"] * bool(double)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert done.stdout.startswith("queued") and "CUDA_ERROR_ASSERT" in done.stdout, done
    assert place in done.stderr and message in done.stderr, done
    assert done.stderr.count("Assertion") == 1
