"""An operator's CUDA body, in PyTorch and JAX.

A copy that broadcasts, gathers strides or sums is a kernel of the framework's own.
"""

import dlferry
import dlferry_cuda_example as ex
import jax
import numpy as np
import pytest
import torch
from support.gpu import (
    FRAMEWORKS,
    NEW,
    OLD,
    WITH_STREAMS,
    Subclass,
    array,
    array_for_kernels,
    fill_slowly,
    is_busy,
    side_stream,
    values,
    warmed,
    with_inductor,
)

axpy, head = ex.operators.axpy, ex.operators.head


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("shape", [(), (3,), (2, 257)])
def test_values(framework, shape):
    host = np.arange(np.prod(shape, dtype=int)).reshape(shape) + 1
    x, y = array(framework, host), array(framework, host * 10)
    out = axpy(2, x, y)
    assert (type(out), out.shape, values(out)) == (type(x), shape, (host * 12).tolist())


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_cores_and_the_body_for_each_dtype(framework, dtype):
    host = np.arange(12).reshape(2, 2, 3)
    x = dlferry.convert(array("torch", host), framework, dtype=dtype)
    out = head(x, 2)
    assert (out.dtype, values(out)) == (x.dtype, host[..., :2].tolist())
    with pytest.raises(ValueError, match="expected k <= n"):
        head(x, 4)


def test_no_elements_and_other_kinds_of_array():
    empty, x = array("torch", np.ones((0, 3))), array("torch", [1, 2])
    assert axpy(2, empty, empty).shape == (0, 3)
    assert values(axpy(2, x.as_subclass(Subclass), x)) == [3, 6]
    tensor = dlferry.from_dlpack(x)
    assert np.asarray(axpy(2, tensor, tensor)).tolist() == [3, 6]
    assert (
        axpy(2, x.cpu(), x.cpu()).tolist() == axpy(2, *[np.float16([1, 2])] * 2).tolist() == [3, 6]
    )


@pytest.mark.parametrize("framework", WITH_STREAMS)
def test_it_is_ordered_on_the_current_stream_and_does_not_wait(framework):
    new = array(framework, NEW)

    def scenario():
        x = array(framework, OLD)
        with side_stream(framework) as stream:
            fill_slowly(x, new, stream)
            out = axpy(1, x, x)
            return is_busy(stream), values(out)

    assert warmed(scenario) == (True, [14] * 4)


def test_it_is_ordered_on_xlas_stream_and_does_not_wait():
    new = array("torch", NEW)

    def scenario():
        x = array("torch", OLD)
        with side_stream("torch") as stream:
            fill_slowly(x, new, stream)
            late = dlferry.convert(x, "jax", copy=False)
        out = axpy(1, late, late)
        return is_busy(stream), values(out)

    assert warmed(scenario) == (True, [14] * 4)


def test_out_is_written_even_if_it_is_an_input():
    x, y, out = array("torch", [1, 2]), array("torch", [10, 20]), array("torch", [0, 0])
    version = out._version
    assert axpy(2, x, y, out=out) is out
    assert (values(out), out._version > version) == ([12, 24], True)
    assert axpy(2, x, y, out=y) is y
    assert values(y) == [12, 24]


def test_gradients_in_pytorch():
    given = array("torch", [1, 10])
    for wanted in [(True, True), (True, False), (False, True)]:
        x, y = (array("torch", [1, 2]).requires_grad_(it) for it in wanted)
        axpy(3, x, y).backward(given)
        gradients = [it.grad is not None and values(it.grad) for it in (x, y)]
        assert gradients == [wanted[0] and [3, 30], wanted[1] and [1, 10]]


def test_jit_gradients_and_vmap_in_jax():
    x, y, given = array("jax", [1, 2]), array("jax", [10, 20]), array("jax", [1, 10])
    assert values(jax.jit(lambda x, y: axpy(2, x, axpy(1, x, y)))(x, y)) == [13, 26]
    pull = jax.jit(lambda x, y, given: jax.vjp(lambda x, y: axpy(3, x, y), x, y)[1](given))
    assert [values(it) for it in pull(x, y, given)] == [[3, 30], [1, 10]]
    pull = jax.jit(lambda x, y, given: jax.vjp(lambda x: axpy(3, x, y), x)[1](given))
    assert values(*pull(x, y, given)) == [3, 30]
    assert values(jax.jit(jax.vmap(lambda x, y: axpy(2, x, y)))(x, y)) == [12, 24]


def test_jax_uses_the_rust_function_for_arrays_on_the_cpu():
    x = jax.device_put(np.float32([[1], [2]]), jax.devices("cpu")[0])
    total, gradient = jax.jit(jax.value_and_grad(lambda x: axpy(3, x, x.T).sum()))(x)
    assert (total.device.platform, total, gradient.tolist()) == ("cpu", 24, [[8], [8]])


def test_pytorch_captures_a_graph():
    x, y = array("torch", [1, 2]), array("torch", [10, 20])
    axpy(1, x, x)  # This loads the kernel.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = axpy(2, x, axpy(1, x, y))
    x.copy_(array("torch", [2, 3]))
    graph.replay()
    assert values(out) == [16, 29]


def test_pytorchs_dispatcher_and_compiler_reach_it():
    x, y = array("torch", [1, 2]), array("torch", [10, 20])
    compiled = torch.compile(lambda x, y: axpy(2, x, y), fullgraph=True, backend="eager")
    assert values(compiled(x, y)) == values(torch.vmap(axpy, (None, 0, 0))(2, x, y)) == [12, 24]


def test_a_compiled_graph_trains():
    x, y = (array("torch", it).requires_grad_() for it in [[1, 2], [10, 20]])
    out = torch.compile(lambda x, y: axpy(3, x, y), fullgraph=True, backend="aot_eager")(x, y)
    out.backward(array("torch", [1, 10]))
    assert [values(it) for it in (out, x.grad, y.grad)] == [[13, 26], [3, 30], [1, 10]]


def test_a_scalar_that_changes_is_compiled_once_and_does_not_wait():
    compiled = torch.compile(
        lambda a, x: axpy(a, x, x), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    new = array("torch", NEW)
    compiled(0.5, array("torch", OLD))

    def scenario():
        x = array("torch", OLD)
        with side_stream("torch") as stream, torch.compiler.set_stance("fail_on_recompile"):
            fill_slowly(x, new, stream)
            out = compiled(1.0, x)
            return is_busy(stream), values(out)

    assert warmed(scenario) == (True, [14] * 4)


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_a_second_device(framework):
    if torch.cuda.device_count() < 2:
        pytest.skip("only one CUDA device")
    x = dlferry.convert(torch.tensor([1.0, 2.0]).to("cuda:1"), framework)
    out = dlferry.from_dlpack(axpy(2, x, x))
    assert (out.device, np.asarray(out).tolist()) == ("cuda:1", [3, 6])


def test_an_array_that_is_sharded_over_two_devices():
    if torch.cuda.device_count() < 2:
        pytest.skip("only one CUDA device")
    mesh = jax.make_mesh((2,), ("rows",), devices=jax.devices("cuda")[:2])
    x = jax.device_put(np.float32([1, 2, 3, 4]), jax.NamedSharding(mesh, jax.P("rows")))
    out = axpy(2, x, x)
    assert [shard.data.tolist() for shard in out.addressable_shards] == [[3, 6], [9, 12]]


def test_bad_arguments_are_named():
    x, three = array("torch", [1, 2]), array("torch", [1, 2, 3])
    double, tensor = x.cpu().double().cuda(), dlferry.from_dlpack(three)
    for arguments, out, error, message in [
        ((x, x.cpu()), None, TypeError, "argument 'y': expected a tensor on cuda, got .* on cpu"),
        ((x.cpu(), x), None, TypeError, "argument 'y': .* on cuda:0"),
        ((x, three), None, ValueError, "argument 'y': its leading axes"),
        ((x, double), None, TypeError, "no CUDA body takes 'x' of float64"),
        ((double, double), None, TypeError, "no CUDA body takes 'x' of float64"),
        ((x, x), three, ValueError, r"argument 'out': expected shape \[2\]"),
        ((x, x), double, TypeError, "argument 'out': expected float32"),
        ((x, x), x.cpu(), TypeError, "argument 'out': expected a tensor on cuda"),
        ((tensor[::2], tensor[1:]), None, BufferError, "argument 'x': .* pass a contiguous array"),
    ]:
        with pytest.raises(error, match=rf"axpy\(\): {message}"):
            axpy(2, *arguments, out=out)


def test_out_on_another_device_is_refused_through_the_dispatcher_too():
    x = array("torch", [1, 2])
    with pytest.raises(TypeError, match="'out': expected a tensor on cuda:0, got one on cpu"):
        axpy(2, x.as_subclass(Subclass), x, out=x.cpu())


def test_bad_arguments_are_named_in_jax():
    x = array("jax", [1, 2])
    with pytest.raises(jax.errors.JaxRuntimeError, match="argument 'a': .* must be static"):
        jax.jit(axpy)(2.0, x, x).block_until_ready()
    half = jax.device_put(np.float16([1, 2]), x.device)
    with pytest.raises(jax.errors.JaxRuntimeError, match="no CUDA body takes 'x' of float16"):
        axpy(2, half, half).block_until_ready()


def test_the_handler_refuses_shapes_that_would_overrun():
    x, words = array("jax", [1, 2]), np.zeros(3, "int64")
    text = jax.jit(lambda x: axpy(2, x, x)).lower(x).as_text()
    target = text.partition("custom_call @")[2].partition("(")[0].strip('"')
    call = jax.ffi.ffi_call(target, jax.ShapeDtypeStruct((9,), "float32"))
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"'z' cannot be float32\[9\]"):
        call(x, x, words=words).block_until_ready()


@pytest.mark.parametrize(
    "wrap",
    [lambda function: function, torch.compile(fullgraph=True, backend="aot_eager"), with_inductor],
    ids=["eager", "aot_eager", "inductor"],
)
def test_broadcast_and_strided_inputs_train_in_pytorch(wrap):
    results = []
    for loss in [
        wrap(lambda x, y: axpy(2.0, x.T, y + 1).square().sum()),
        lambda x, y: (2.0 * x.T + y + 1).square().sum(),
    ]:
        leaves = [
            array_for_kernels("torch", it).requires_grad_()
            for it in [[[1, 2], [3, 4], [5, 6]], [7, 8, 9]]
        ]
        value = loss(*leaves)
        results.append((value, *torch.autograd.grad(value, leaves)))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_broadcast_inputs_train_in_jax():
    x, y = (array_for_kernels("jax", it) for it in ([[1], [2]], [[7, 8, 9], [4, 5, 6]]))

    def gradients(function):
        gradient = jax.grad(lambda x, y: (function(x, y) ** 2).sum(), (0, 1))
        return [it.tolist() for it in jax.jit(jax.vmap(gradient, (None, 0)))(x, y)]

    assert gradients(lambda x, y: axpy(2, x, y)) == gradients(lambda x, y: 2 * x + y)
