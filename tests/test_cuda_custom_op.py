"""The recipe that makes a Rust function a PyTorch operator, on the CPU."""

import torch
from support.custom_op import check_values_and_gradients, inputs, operator


def test_autograd():
    check_values_and_gradients("cpu", lambda function: function)


def test_one_compiled_graph():
    check_values_and_gradients("cpu", torch.compile(fullgraph=True, backend="aot_eager"))


def test_pytorchs_own_checks_of_an_operator():
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    results = torch.library.opcheck(operator(), (2.0, *inputs("cpu")), test_utils=checks)
    assert results == dict.fromkeys(checks, "SUCCESS")
