"""The operator recipe under PyTorch's default compiler, on the CPU."""

import torch
from support.custom_op import check_values_and_gradients


def test_one_graph_compiled_by_inductor():
    check_values_and_gradients("cpu", torch.compile(fullgraph=True))
