"""Bodies and launches that the example lacks, from the extension in tests/extensions/operators."""

import dlferry
import dlferry_probe_operators as probe
import jax
import pytest
import torch
from support.gpu import FRAMEWORKS, NEW, OLD, array, side_stream, stall, values, warmed


def test_a_slice_of_another_stream_is_ordered_with_the_launch():
    x = array("torch", OLD)

    def scenario():
        with side_stream("torch") as stream:
            stall(stream)
            outs = [probe.by_way_of_a_slice(x, it) for it in (NEW, OLD)]
            return [values(out) for out in outs]

    assert warmed(scenario) == [NEW, OLD]


def test_a_launch_keeps_to_its_device_beside_another():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x, other = dlferry.from_dlpack(array("torch", NEW)), torch.tensor([0.0], device="cuda:1")
    out = probe.copy_beside(x, x, other)
    assert torch.cuda.current_device() == 0
    assert (out.device, dlferry.convert(out, "numpy").tolist()) == ("cuda:0", NEW)


def test_results_that_overlap_each_other_are_refused():
    x, b = array("torch", [1, 2]), array("torch", OLD)
    for out in [(b[:2], b[:2]), (b[:2], b[1:3])]:
        with pytest.raises(BufferError, match="argument 'out'"):
            probe.swap(x, None, out=out)
    assert values(b) == OLD


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_an_optional_input_and_two_results(framework, dtype):
    x, y = (dlferry.convert(array("torch", it), framework, dtype=dtype) for it in (OLD, NEW))
    for given, first in [(y, NEW), (None, OLD)]:
        results = [(it.dtype, values(it)) for it in probe.swap(x, given)]
        assert results == [(x.dtype, first), (x.dtype, OLD)]


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_body_that_panics_raises(framework):
    with pytest.raises(RuntimeError, match="13 is unlucky"):
        jax.block_until_ready(probe.swap(array(framework, [1] * 13), None))
    assert values(probe.swap(array(framework, NEW), None)[1]) == NEW
