"""The Rust `rms_norm` in place of the norm layers of a pretrained T5."""

import copy

import dlferry_operators as ops
import pytest
from transformers import AutoTokenizer, T5ForConditionalGeneration
from transformers.models.t5.modeling_t5 import T5LayerNorm

pytestmark = pytest.mark.slow

NAME = "google-t5/t5-small"


class RustNorm(T5LayerNorm):
    def forward(self, x):
        return ops.rms_norm(x, self.weight, self.variance_epsilon)


def test_logits_and_gradients_are_the_same():
    theirs = T5ForConditionalGeneration.from_pretrained(NAME).eval()
    ours = copy.deepcopy(theirs)
    norms = [module for module in ours.modules() if isinstance(module, T5LayerNorm)]
    for norm in norms:
        norm.__class__ = RustNorm
    assert len(norms) == 32

    sources = ["The house is wonderful.", "Thank you."]
    batch = AutoTokenizer.from_pretrained(NAME)(
        [f"translate English to German: {source}" for source in sources],
        text_target=["Das Haus ist wunderbar.", "Danke."],
        padding=True,
        return_tensors="pt",
    )
    results = []
    for model in (ours, theirs):
        output = model(**batch)
        output.loss.backward()
        results.append({"logits": output.logits} | {n: p.grad for n, p in model.named_parameters()})
    for name, expected in results[1].items():
        assert (results[0][name] - expected).abs().max() <= 1e-4 * expected.abs().max(), name
