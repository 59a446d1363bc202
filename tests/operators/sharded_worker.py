"""One of two processes: `sharded_worker.py RANK FOLDER CHECK...`."""

import datetime
import io
import itertools
import sys
from collections import Counter
from pathlib import Path

import dlferry
import dlferry_example
import dlferry_operators as ops
import dlferry_probe_operators as probe
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.testing import assert_close

WHOLE = Replicate()


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def spread(tensor, placement):
    shared = distribute_tensor(tensor.detach(), MESH, [placement], src_data_rank=None)
    return shared.requires_grad_(tensor.requires_grad)


def compare(function, inputs, placements):
    """Checks the values and the gradients against those of whole tensors. Gives the placements of
    the result and the gradients, and the number of collectives."""
    expected = function(*inputs)
    given = torch.randn_like(expected)
    shared = [spread(*it) for it in zip(inputs, placements, strict=True)]
    with CommDebugMode() as collectives:
        result = function(*shared)
        wanted = [it for it in shared if it.requires_grad]
        gradients = torch.autograd.grad(result, wanted, spread(given, result.placements[0]))
    whole = torch.autograd.grad(expected, [it for it in inputs if it.requires_grad], given)
    assert_close([it.full_tensor() for it in (result, *gradients)], [expected, *whole])
    return [it.placements[0] for it in (result, *gradients)], collectives.get_total_counts()


def placements():
    def axpy(x, y):
        return ops.axpy(1.5, x, y)

    def top_k(x):
        return ops.top_k(x, 2)[0]

    def scaled(x):
        return ops.axpy(torch.tensor(3.0), x, 0.5)

    rows, columns = Shard(0), Shard(1)
    for function, shapes, given, expected in [
        (ops.rms_norm, [(4, 6), (6,)], [WHOLE, WHOLE], [WHOLE, WHOLE, WHOLE]),
        (ops.rms_norm, [(4, 6), (6,)], [rows, WHOLE], [rows, rows, Partial()]),
        # The shards are uneven, and one has a length of 1 without being broadcast.
        (ops.rms_norm, [(2, 3, 6), (6,)], [columns, WHOLE], [columns, columns, Partial()]),
        (ops.rms_norm, [(2, 3, 6), (3, 6)], [columns, rows], [columns, columns, rows]),
        # The backward function of these sees the same tensors, and must give other shapes.
        (axpy, [(4, 5), (4, 5)], [rows, rows], [rows, rows, rows]),
        (axpy, [(1, 5), (4, 5)], [WHOLE, rows], [rows, Partial(), rows]),
        (axpy, [(4, 1), (4, 5)], [rows, rows], [rows, rows, rows]),
        (axpy, [(4, 1), (5,)], [WHOLE, rows], [columns, Partial(), rows]),
        (scaled, [(5, 2)], [rows], [rows, rows]),
        (top_k, [(5, 6)], [rows], [rows, rows]),
        (probe.linear, [(5, 3), (4, 3)], [rows, WHOLE], [rows, rows, Partial()]),
        (
            probe.linear,
            [(5, 3), (4, 3), (4,)],
            [rows, WHOLE, WHOLE],
            [rows, rows, Partial(), Partial()],
        ),
    ]:
        got = compare(function, [normal(*it) for it in shapes], given)
        assert got == (expected, 0), (shapes, given, got)
    constant = [normal(4, 6), normal(6).detach()]
    assert compare(ops.rms_norm, constant, [rows, WHOLE]) == ([rows, rows], 0)

    # A split core is redistributed, and so are inputs that are split along different axes.
    for shapes in [[(4, 6), (4, 6)], [(1, 6), (3, 6)]]:
        for given in itertools.product([WHOLE, rows, columns], repeat=2):
            found, count = compare(ops.rms_norm, [normal(*it) for it in shapes], given)
            assert found[0] != columns
            assert count or columns not in given

    x = normal(4, 6).detach()
    partial = spread(x, rows).sum(0)
    assert partial.placements == (Partial(),)
    assert_close(ops.rms_norm(partial, partial).full_tensor(), ops.rms_norm(x.sum(0), x.sum(0)))
    mixed = ops.rms_norm(spread(x.bfloat16(), rows), spread(x[0].float(), WHOLE))
    assert_close(mixed.full_tensor(), ops.rms_norm(x.bfloat16(), x[0].float()))


def missing_gradient():
    found, count = compare(lambda x: probe.sin_cos(x)[1], [normal(5, 2)], [Shard(0)])
    assert (found, count) == ([Shard(0)] * 2, 0)


def second_derivatives():
    def penalty(function, inputs):
        gradients = torch.autograd.grad(function(*inputs).sin().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum((it * it).sum() for it in gradients), inputs)

    rows = Shard(0)
    for function, inputs, given in [
        (ops.rms_norm, [normal(5, 6), normal(6)], [rows, WHOLE]),
        (ops.rms_norm, [normal(4, 6), normal(6)], [Shard(1), rows]),
        (ops.swiglu, [normal(3, 1), normal(4)], [WHOLE, rows]),
        (lambda m: ops.kepler(m, 0.5), [normal(5)], [rows]),
    ]:
        got = penalty(function, [spread(*it) for it in zip(inputs, given, strict=True)])
        assert_close([it.full_tensor() for it in got], list(penalty(function, inputs)))

    # The tangent is taken by two backward passes, since a DTensor cannot be a dual.
    def tangent(x, w, direction, given):
        gradient = torch.autograd.grad(ops.rms_norm(x, w), x, given, create_graph=True)
        return torch.autograd.grad(gradient, given, direction)[0]

    inputs = [normal(5, 6), normal(6), normal(5, 6), normal(5, 6)]
    shared = [spread(*it) for it in zip(inputs, [rows, WHOLE, rows, rows], strict=True)]
    with CommDebugMode() as collectives:
        got = tangent(*shared)
    assert (got.placements, collectives.get_total_counts()) == ((rows,), 0)
    assert_close(got.full_tensor(), tangent(*inputs))


def plain_functions():
    x = spread(torch.arange(4.0).double(), Shard(0))
    path = FOLDER / f"{RANK}.safetensors"
    for call in (
        dlferry_example.total,
        dlferry.from_dlpack,
        lambda x: dlferry.save(path, {"x": x}),
    ):
        with pytest.raises(BufferError, match=r"a DTensor's .* x\.full_tensor\(\) .* x\.to_local"):
            call(x)
        call(x.full_tensor())
        call(x.to_local())
    assert dlferry_example.total(x.full_tensor()) == 6


class Norm(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.weight = nn.Parameter(torch.rand(8) + 0.5)

    def forward(self, x):
        return self.function(x, self.weight)


def network(function):
    torch.manual_seed(1)
    layers = [Norm(function), nn.Linear(8, 12, bias=False), nn.Tanh(), nn.Linear(12, 8, bias=False)]
    return nn.Sequential(*layers).double()


def train(model, x):
    """Gives the trained weights, and the collectives of all the steps."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    counts = Counter()
    for _ in range(3):
        with CommDebugMode() as collectives:
            optimizer.zero_grad()
            (model(x).square().sum() / 100).backward()
            optimizer.step()
        counts.update({str(op): count for op, count in collectives.get_comm_counts().items()})
    weights = [it.full_tensor() if hasattr(it, "placements") else it for it in model.parameters()]
    return weights, counts


def training():
    def own(x, w):
        return x * (x * x).mean(-1, keepdim=True).add(1e-6).rsqrt() * w

    def with_fsdp(model):
        fully_shard(model[0], mesh=MESH)
        fully_shard(model, mesh=MESH)
        # FSDP averages the gradients of the processes, and the loss is a sum.
        model.register_forward_hook(lambda _, __, y: y * 2**0.5)
        return train(model, x.chunk(2)[RANK])

    def with_sequence_parallelism(model):
        plan = {
            "0": SequenceParallel(),
            "1": ColwiseParallel(input_layouts=Shard(1)),
            "3": RowwiseParallel(output_layouts=Shard(1)),
        }
        return train(parallelize_module(model, MESH, plan), x.chunk(2, dim=1)[RANK])

    x = normal(4, 6, 8).detach()
    expected, _ = train(network(own), x)
    for way in (with_fsdp, with_sequence_parallelism):
        weights, collectives = way(network(ops.rms_norm))
        assert_close(weights, expected)
        assert collectives == way(network(own))[1]
    # The norm's weight has the only gradient that is summed over the processes, once in each step.
    assert [count for op, count in collectives.items() if "all_reduce" in op] == [3], collectives


def graphs():
    model = Norm(ops.rms_norm).double()
    saved = io.BytesIO()
    torch.export.save(torch.export.export(model, (normal(5, 8).detach(),)), saved)
    loaded = torch.export.load(saved).graph_module
    compiled = torch.compile(
        lambda x, w, eps: ops.rms_norm(x, w, eps), fullgraph=True, backend="aot_eager"
    )
    scaled = torch.compile(lambda x, w: ops.axpy(0.5, x, w), fullgraph=True, backend="aot_eager")
    for function in [
        scaled,
        *[lambda x, w, eps=eps: compiled(x, w, eps) for eps in (0.1, 0.2, 0.3)],
        lambda x, w: loaded(w, x)[0],
    ]:
        x, w = normal(5, 8), normal(8)
        shared = [spread(x, Shard(0)), spread(w, WHOLE)]
        result = function(*shared)
        gradients = torch.autograd.grad(result.square().sum(), shared)
        assert [it.placements[0] for it in (result, *gradients)] == [Shard(0), Shard(0), Partial()]
        expected = function(x, w)
        whole = torch.autograd.grad(expected.square().sum(), [x, w])
        assert_close([it.full_tensor() for it in (result, *gradients)], [expected, *whole])


def first_in_inference_mode():
    x = normal(4, 6).detach()
    with torch.inference_mode():
        for k in (2, 3, 2):
            values, _ = torch.ops.dlferry_operators.top_k(spread(x, Shard(0)), k)
            assert_close(values.full_tensor(), x.topk(k).values)


if __name__ == "__main__":
    RANK = int(sys.argv[1])
    FOLDER = Path(sys.argv[2])
    store = dist.FileStore(str(FOLDER / "store"), 2)
    patience = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", store=store, rank=RANK, world_size=2, timeout=patience)
    MESH = init_device_mesh("cpu", (2,))
    for name in sys.argv[3:]:
        torch.manual_seed(0)
        globals()[name]()
        print(name, "passed", flush=True)
    dist.barrier()
    dist.destroy_process_group()
