"""What PyTorch's exchange table exports without a word, and autograd."""

import dlferry
import dlferry_example as ex
import dlferry_probe as probe
import numpy as np
import pytest
import torch
from support import programs
from support.threads import on_a_joined_thread
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode


class Subclass(torch.Tensor):
    pass


# The exchange table, and the plain protocol that a subclass gets.
both_routes = pytest.mark.parametrize(
    "route", [lambda x: x, lambda x: x.as_subclass(Subclass)], ids=["table", "protocol"]
)


@both_routes
def test_requires_grad_is_refused_while_autograd_records(route):
    x = route(torch.ones(2, 2, requires_grad=True))
    for take in (ex.first, ex.total, dlferry.from_dlpack, lambda x: ex.scale_(x, 2)):
        with pytest.raises(BufferError, match=r"requires grad.*x\.detach\(\)"):
            take(x)
    with torch.no_grad():
        ex.scale_(x, 2)
        assert ex.total(x) == 8


def test_a_parameter_can_be_updated_under_no_grad():
    weight = torch.nn.Parameter(torch.ones(2))
    with pytest.raises(BufferError, match="requires grad"):
        ex.scale_(weight, 3)
    with torch.no_grad():
        ex.scale_(weight, 3)
    assert (weight.tolist(), weight._version) == ([3, 3], 1)


def test_requires_grad_is_asked_afresh():
    x = torch.ones(2, 2)
    assert ex.first(x) == 1
    for recording in (x.requires_grad_(), x.T, x + 1):
        with pytest.raises(BufferError, match="requires grad"):
            ex.first(recording)
    assert ex.first(x.requires_grad_(False)) == 1


def test_a_view_is_refused_once_its_base_requires_grad():
    base = torch.ones(2, 2)
    view = base[:]
    base.requires_grad_()
    with pytest.raises(BufferError, match="requires grad"):
        ex.first(view)


@both_routes
def test_conjugated_and_negated_views_never_have_the_wrong_sign(route):
    conjugated = route(torch.tensor([1 + 2j])).conj()
    for view, values, remedy in [
        (conjugated, [1 - 2j], "resolve_conj"),
        (conjugated.imag, [-2], "resolve_neg"),
    ]:
        assert dlferry.from_dlpack(view).tolist() == values
        assert dlferry.convert(view, "numpy").tolist() == values
        for take in (ex.total, probe.borrowed, lambda x: dlferry.from_dlpack(x, copy=False)):
            with pytest.raises(BufferError, match=remedy):
                take(view)


WRITES = [
    lambda x: ex.scale_(x, 2),
    lambda x: ex.scale_(x[1:], 2),
    lambda x: ex.scale_(dlferry.from_dlpack(x), 2),
    lambda x: ex.scale_(probe.kept(dlferry.from_dlpack(x)[1:]), 2),
    lambda x: ex.scale_(x.as_subclass(Subclass), 2),
    lambda x: dlferry.copyto(x, np.ones(3)),
    lambda x: probe.fill_detached(x, 2),
    lambda x: probe.fill_on_thread(x, 2),
]


@pytest.mark.parametrize("write", WRITES)
def test_autograd_notices_a_write(write):
    saved = torch.ones(3)
    loss = (torch.ones(3, requires_grad=True) * saved).sum()
    write(saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("write", WRITES)
def test_a_write_off_the_main_thread_is_counted_when_the_call_returns(write):
    x, versions = torch.ones(3), []
    on_a_joined_thread(lambda: (write(x), versions.append(x._version)))
    assert versions[0] > 0


def test_reads_and_refused_writes_do_not_count():
    x = torch.ones(3)
    ex.total(x)
    with pytest.raises(ValueError):
        ex.add_into(x, torch.ones(4))
    with pytest.raises(BufferError):
        ex.add_into(x, x)
    assert x._version == 0


def test_inference_mode():
    with torch.inference_mode():
        x = torch.ones(2)
        ex.scale_(x, 2)
        assert ex.add(x, x).tolist() == [4, 4]


def fake():
    with FakeTensorMode():
        return torch.ones(2, 2)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: torch.ones(2, 2, device="meta"), "meta"),
        (lambda: torch.eye(2).to_sparse(), "sparse_coo.*to_dense"),
        (lambda: torch.eye(2).to_sparse_csr(), "sparse_csr.*to_dense"),
        (lambda: torch.eye(2).to_mkldnn(), "mkldnn"),
        (lambda: torch._efficientzerotensor((2, 2)), "zero tensor"),
        (lambda: torch.nested.nested_tensor([torch.ones(2)]), "nested"),
        (lambda: torch._to_functional_tensor(torch.ones(2, 2)), "functionalized"),
        (fake, "fake"),
    ],
)
def test_a_tensor_without_plain_memory_gets_a_short_error(make, cause):
    for take in (ex.first, dlferry.from_dlpack):
        with pytest.raises(BufferError, match=cause) as refusal:
            take(make())
        assert len(str(refusal.value)) < 200


@both_routes
@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_a_plain_function_is_refused_while_a_graph_is_traced(route, pre_dispatch):
    weight = route(torch.ones(2, 2))
    for use in [
        lambda x: ex.add(x, x),
        lambda x: x * ex.first(weight),
        lambda x: x * ex.total(x),
        lambda x: dlferry.convert(dlferry.convert(weight, "numpy") + 1, "torch"),
    ]:
        with pytest.raises(BufferError, match=r"traces a graph.*#\[dlferry::op\]"):
            make_fx(use, pre_dispatch=pre_dispatch)(torch.ones(2, 2))
    graph = make_fx(lambda x: dlferry.convert(x, "torch") + 1)(torch.ones(2, 2))
    assert graph(weight).tolist() == ex.add(weight, weight).tolist()


def test_a_plain_function_works_under_a_mode_that_records_no_graph():
    with FlopCounterMode(display=False):
        assert ex.add(torch.ones(1), torch.ones(1)).tolist() == [2]


def test_a_tensor_under_vmap_is_refused():
    with pytest.raises(BufferError, match="PyTorch cannot share"):
        torch.vmap(ex.total)(torch.ones(2, 2))


@both_routes
@pytest.mark.parametrize("nbytes", [0, 39_996])
def test_a_tensor_whose_storage_was_freed_or_shrunk_is_refused(route, nbytes):
    x = route(torch.ones(100, 100))
    views, empty = [x, x[99:], x.T[1::2], x[99, 99]], x[99:, :0]
    x.untyped_storage().resize_(nbytes)
    for index in range(len(views)):  # Printing such a view would crash PyTorch.
        with pytest.raises(BufferError, match="freed or shrunk"):
            probe.borrowed(views[index])
    assert ex.total(empty) == 0


def test_the_read_only_wrapper():
    x = torch.utils.dlpack.ReadOnlyTensorWrapper(torch.ones(2, 2))
    assert ex.first(x) == 1
    with pytest.raises(BufferError, match="read-only"):
        ex.scale_(x, 2)


def test_a_lazy_clone_is_not_written_through():
    original = torch.ones(4)
    clone = torch._lazy_clone(original)
    ex.scale_(clone, 2)
    assert (original.tolist(), clone.tolist()) == ([1] * 4, [2] * 4)


def test_the_first_tensor_runs_no_finalizer_on_another_thread():
    """That thread would wait forever for a lock that the caller holds."""
    output = programs.run("""
        import gc, threading, dlferry, torch
        threads = set()
        gc.callbacks.append(lambda *_: threads.add(threading.get_ident()))
        x, empty = torch.ones(1), torch.empty

        def littering(*arguments, **keywords):
            litter.append([[] for _ in range(10_000)])
            return empty(*arguments, **keywords)

        litter, torch.empty = [], littering
        dlferry.from_dlpack(x)
        print(bool(litter), threads <= {threading.get_ident()}, gc.isenabled())
    """)
    assert output.split() == ["True"] * 3


def test_pytorchs_own_from_dlpack_cannot_write_to_read_only_memory():
    data = bytes(range(3))
    torch.from_dlpack(dlferry.from_dlpack(data)).add_(1)
    assert list(data) == [0, 1, 2]
    writable = dlferry.from_dlpack(data, assume_writable=True)
    assert torch.from_dlpack(writable).data_ptr() == writable.data_ptr
