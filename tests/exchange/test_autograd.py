"""No gradient is silently wrong: not for memory that PyTorch was given, nor in forward mode."""

import array
import gc
import weakref

import dlferry
import dlferry_example as ex
import dlferry_probe as probe
import numpy as np
import pytest
import torch
from support.threads import on_a_joined_thread
from torch.autograd import forward_ad

MODIFIED = "modified by an inplace operation"


class Subclass(torch.Tensor):
    pass


def loss_of(saved):
    return (torch.ones(saved.shape, requires_grad=True) * saved).sum()


def test_a_write_through_a_guard_after_into_torch():
    with pytest.raises(RuntimeError, match=MODIFIED):
        probe.overwrite_after(loss_of).backward()


OWNERS = {
    "package": lambda: dlferry.zeros(4, "float32"),
    "extension": lambda: ex.ones(4),
    "imported numpy": lambda: dlferry.from_dlpack(np.ones(4, "f4")),
    "imported torch": lambda: dlferry.from_dlpack(torch.ones(4)),
}
HANDOVERS = {
    "convert": lambda t: dlferry.convert(t, "torch"),
    "into_like": lambda t: probe.like(t, torch.ones(1)),
    "a view": lambda t: dlferry.convert(t[1::2], "torch"),
    "detached": lambda t: dlferry.convert(t, "torch").detach()[1:],
    "parameter": lambda t: torch.nn.Parameter(dlferry.convert(t, "torch")),
}
WRITES = {
    "argument": lambda t: ex.scale_(t, 2),
    "view": lambda t: ex.scale_(t[3:], 2),
    "copyto": lambda t: dlferry.copyto(t, np.ones(4)),
    "numpy alias": lambda t: ex.scale_(np.asarray(t), 2),
    "small copy": lambda t: dlferry.copyto(np.asarray(t), np.ones(4, "f4")),
    "second handover": lambda t: ex.scale_(dlferry.convert(t, "torch"), 2),
    "detached": lambda t: probe.fill_detached(t, 2),
    "rust thread": lambda t: probe.fill_on_thread(t, 2),
}


@pytest.mark.parametrize("make", OWNERS.values(), ids=OWNERS)
@pytest.mark.parametrize("hand_over", HANDOVERS.values(), ids=HANDOVERS)
def test_every_write_to_memory_that_pytorch_was_given_is_noticed(make, hand_over):
    for name, write in WRITES.items():
        tensor = make()
        loss = loss_of(hand_over(tensor))
        write(tensor)
        with pytest.raises(RuntimeError, match=MODIFIED):
            loss.backward()
            pytest.fail(f"{name} went unnoticed")


ALIASES = {
    "convert": lambda x: dlferry.convert(x, "numpy"),
    "a view of that": lambda x: dlferry.convert(x, "numpy")[::-1][1:],
    "of a view that has gone": lambda x: dlferry.convert(x.detach()[1:], "numpy"),
    "of a subclass": lambda x: dlferry.convert(x.as_subclass(Subclass), "numpy"),
    "in a container": lambda x: dlferry.convert([x], "numpy")[0],
    "into_like": lambda x: probe.like(x, np.ones(1)),
    "of a Tensor": lambda x: np.asarray(dlferry.from_dlpack(x)),
    "of an extension's Tensor": lambda x: np.asarray(probe.kept(x)),
}


@pytest.mark.parametrize("alias_of", ALIASES.values(), ids=ALIASES)
@pytest.mark.parametrize(
    "write", [lambda a: ex.scale_(a, 2), lambda a: dlferry.copyto(a, np.ones(a.shape, "f4"))]
)
def test_a_write_through_an_alias_that_dlferry_made_is_noticed(alias_of, write):
    x = torch.ones(4)
    alias = alias_of(x)
    loss = loss_of(x)
    write(alias)
    with pytest.raises(RuntimeError, match=MODIFIED):
        loss.backward()


@pytest.mark.parametrize("make", [lambda: np.ones(4, "f4"), lambda: array.array("f", [1] * 4)])
def test_a_write_to_the_source_of_a_converted_tensor_is_noticed(make):
    source = make()
    loss = loss_of(dlferry.convert(source, "torch").detach())
    ex.scale_(source, 2)
    with pytest.raises(RuntimeError, match=MODIFIED):
        loss.backward()


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_it_is_noticed_by_the_time_a_worker_thread_goes_on(write):
    tensor, versions = ex.ones(4), []
    x = dlferry.convert(tensor, "torch")
    on_a_joined_thread(lambda: (write(tensor), versions.append(x._version)))
    assert versions[0] > 0


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "int64", "complex64", "bool"])
def test_it_is_noticed_in_every_dtype(dtype):
    tensor = dlferry.zeros(4, dtype)
    x = dlferry.convert(tensor, "torch")
    dlferry.copyto(tensor, np.ones(4))
    assert x._version > 0


def test_reads_and_writes_to_other_elements_leave_the_gradient_alone():
    matrix = ex.ones(6).reshape((3, 2))
    weight = torch.ones(3, requires_grad=True)
    loss = (weight * dlferry.convert(matrix[:, 0], "torch")).sum()
    ex.total(matrix)
    ex.scale_(matrix[:, 1], 5)
    loss.backward()
    assert weight.grad.tolist() == [1, 1, 1]


def test_an_alias_of_some_columns_is_not_disturbed_by_a_write_to_the_others():
    matrix = np.ones((4, 4), "f4")
    left = dlferry.convert(matrix[:, :2], "torch")
    alias = dlferry.convert(left, "numpy")
    ex.scale_(matrix[:, 2:], 2)
    assert left._version == 0
    ex.scale_(alias[3:], 2)
    assert left._version > 0


def test_watching_does_not_keep_the_memory():
    class Token:
        pass

    token = Token()
    is_alive, tensor = weakref.ref(token), probe.holding(token)
    x = dlferry.convert(tensor, "torch")
    del token, tensor, x
    gc.collect()
    assert is_alive() is None


def test_a_handover_in_inference_mode_or_under_a_transform():
    tensor = ex.ones(3)
    with torch.inference_mode():
        x = dlferry.convert(tensor, "torch")
    ex.scale_(tensor, 2)
    assert x.tolist() == [2, 2, 2]
    gradient = torch.func.grad(lambda w: (w * dlferry.convert(tensor, "torch")).sum())
    assert gradient(torch.ones(3)).tolist() == [2, 2, 2]


USES = [
    lambda x: ex.scale_(x, 3),
    lambda x: ex.add(x, x),
    lambda x: ex.add_into(torch.ones(x.shape), x),
    ex.total,
    dlferry.from_dlpack,
    lambda x: dlferry.convert(x, "numpy"),
    lambda x: dlferry.convert(x, "torch", dtype="f64"),
    lambda x: dlferry.convert(x, "torch", copy=True),
    lambda x: dlferry.explain(x, "numpy"),
    lambda x: dlferry.copyto(x, np.ones(x.shape)),
    lambda x: dlferry.stack([x]),
]


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[1:], lambda x: x.as_subclass(Subclass)])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_a_dual_tensor_is_refused(view, mode):
    with forward_ad.dual_level(), mode():
        dual = view(forward_ad.make_dual(torch.ones(3), torch.ones(3)))
        for use in USES:
            with pytest.raises(BufferError, match=r"tangent.*x\.detach\(\)"):
                use(dual)
        assert dlferry.convert(dual, "torch") is dual
        assert ex.total(dual.detach()) == len(dual)
        assert ex.total(torch.ones(3)) == 3
    assert ex.total(dual) == len(dual)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_a_view_is_refused_once_its_base_has_a_tangent():
    base = torch.ones(3)
    view = base[1:]
    with forward_ad.dual_level():
        base.add_(forward_ad.make_dual(torch.ones(3), torch.ones(3)))
        with pytest.raises(BufferError, match="tangent"):
            ex.total(view)
