"""Kernels on more than 2^31 elements. It takes 5 GB, and some minutes on the double."""

import dlferry_operators as ops
import pytest
import torch
from support.gpu import the_rest_needs_a_gpu
from support.twins import assert_agree, randoms, to_gpu

pytestmark = pytest.mark.slow


def test_calls_and_offsets_past_two_to_the_31():
    x, y = randoms((1 << 16) + 3, 1, dtype=torch.bfloat16), randoms(1 << 15, dtype=torch.bfloat16)
    z = ops.axpy(2, to_gpu(x), to_gpu(y))
    assert z.numel() > 1 << 31
    for row in [0, 1 << 15, (1 << 16) - 1, 1 << 16, -1]:
        assert torch.equal(z[row].cpu(), ops.axpy(2, x[row], y))
    step = (1 << 15) + 1
    expected = ops.axpy(2, x[::step], y)
    assert_agree(ops.softmax(z[::step]), ops.softmax(expected))
    assert_agree(ops.softmax(z[::step, :5].T), ops.softmax(expected[:, :5].T))
    assert_agree(ops.top_k(z[::step], 2)[0], ops.top_k(expected, 2)[0])
    the_rest_needs_a_gpu("one group of threads would take too long on the double")
    flat, label = z.flatten(), z.numel() - 5
    total = torch.stack([part.double().logsumexp(0) for part in flat.split(1 << 26)]).logsumexp(0)
    loss = ops.cross_entropy(flat, torch.tensor(label).cuda())
    assert loss.item() == pytest.approx((total - flat[label].double()).item(), rel=1e-4)
