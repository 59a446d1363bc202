"""The ResNet example, on the real weights and a real photograph. `make test-resnet` runs this."""

import os
import subprocess
import sys
from pathlib import Path

import dlferry
import dlferry_resnet
import numpy as np
import PIL.Image
import psutil
import pytest
import safetensors.torch
import timm
import torch

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples" / "resnet"
sys.path.insert(0, str(EXAMPLE))

import classify  # noqa: E402


def through_the_package(path):
    return dlferry.load(path, to="torch")


def test_logits_equal_those_of_the_usual_loaders():
    pixels = dlferry_resnet.decode(classify.CAT)
    usual_pixels = torch.from_numpy(np.array(PIL.Image.open(classify.CAT)))
    usual_model = timm.create_model(f"hf_hub:{classify.MODEL}", pretrained=True).eval()
    ours = classify.logits(classify.mapped_model(), pixels)
    assert torch.equal(pixels, usual_pixels)
    assert torch.equal(ours, classify.logits(usual_model, usual_pixels))


@pytest.mark.parametrize("load", [dlferry_resnet.map_weights, through_the_package])
def test_weights_take_no_memory_until_they_are_touched(load, tmp_path):
    # A first call pages in the code.
    dlferry.save(tmp_path / "small", {"x": np.ones(1)})
    load(tmp_path / "small")
    path = classify.weights_path()
    expected = safetensors.torch.load(Path(path).read_bytes())
    size, process = os.path.getsize(path), psutil.Process()

    before = process.memory_info().rss
    weights = load(path)
    assert process.memory_info().rss - before < 0.05 * size
    assert weights.keys() == expected.keys()
    assert all(torch.equal(weights[name], expected[name]) for name in expected)
    assert process.memory_info().rss - before > 0.9 * size


def test_the_example_sees_a_cat():
    command = [sys.executable, EXAMPLE / "classify.py"]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=300)
    assert any(word in output.stdout.splitlines()[0] for word in ("cat", "tabby"))
