"""Batches and checkpoints of Hugging Face's libraries and Flax. `make test-models` runs this."""

import json

import dlferry
import flax.core
import flax.linen
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.torch
import torch
from diffusers import UNet2DModel
from flax import nnx
from flax.training.train_state import TrainState
from huggingface_hub import hf_hub_download, load_torch_model, save_torch_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    BatchEncoding,
    GPT2Config,
    GPT2LMHeadModel,
)

pytestmark = pytest.mark.slow

MODEL = "distilbert/distilgpt2"


@pytest.fixture(scope="module")
def model():
    return AutoModelForCausalLM.from_pretrained(MODEL).eval()


@pytest.fixture(scope="module")
def tokens():
    return AutoTokenizer.from_pretrained(MODEL)(["The ferry leaves at noon"], return_tensors="np")


def logits(model, tokens):
    with torch.no_grad():
        return model(**dlferry.convert(tokens, "pt")).logits


def test_a_tokenizers_output(tokens):
    for to in (torch, jnp):
        result = dlferry.convert(tokens, to, dtype={"float": "bf16"}, narrow=True)
        assert type(result) is BatchEncoding and result.tokens() == tokens.tokens()
        assert result.input_ids.tolist() == tokens.input_ids.tolist()
        assert type(result.input_ids) is type(to.ones(1))
    assert type(tokens.input_ids) is np.ndarray


def test_a_models_output(model, tokens):
    with torch.no_grad():
        output = model(**dlferry.convert(tokens, "pt"), output_hidden_states=True)
    result = dlferry.convert(output, "numpy", others="keep")
    assert type(result) is type(output) and result.logits is result["logits"]
    assert result.hidden_states[-1].ctypes.data == output.hidden_states[-1].data_ptr()


def test_the_published_file_loads_as_with_safetensors():
    path = hf_hub_download(MODEL, "model.safetensors")
    ours, theirs = dlferry.load(path, to="torch"), safetensors.torch.load_file(path)
    assert ours.keys() == theirs.keys()
    assert all(torch.equal(ours[name], weight) for name, weight in theirs.items())


@pytest.mark.parametrize("size", ["100MB", "1GB"])
def test_from_pretrained_reads_our_checkpoint(model, tokens, tmp_path, size):
    model.config.save_pretrained(tmp_path)
    dlferry.save(tmp_path, model.state_dict(), {"format": "pt"}, ties="once", max_shard_size=size)
    files = list(tmp_path.glob("*.safetensors"))
    assert (len(files) > 1) == (size == "100MB")
    assert sum(file.stat().st_size for file in files) >> 20 == 312
    loaded, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert torch.equal(logits(loaded, tokens), logits(model, tokens))


def test_we_read_the_shards_of_save_pretrained(model, tmp_path):
    model.save_pretrained(tmp_path, max_shard_size="100MB")
    index = tmp_path / "model.safetensors.index.json"
    names, state = json.loads(index.read_text())["weight_map"].keys(), model.state_dict()
    for path in (tmp_path, index):
        loaded = dlferry.load(path, to="torch")
        assert loaded.keys() == names
        assert all(torch.equal(weight, state[name]) for name, weight in loaded.items())


def test_a_cast_model_stays_tied_in_memory_and_on_disk(model, tmp_path):
    dlferry.save(tmp_path, model.state_dict(), dtype="bf16", ties="once", max_shard_size="50MB")
    for state in (
        dlferry.convert(model.state_dict(), "torch", dtype="bf16"),
        dlferry.load(tmp_path, to="torch"),
    ):
        assert state["lm_head.weight"] is state["transformer.wte.weight"]
        assert all(torch.equal(state[name], w.bfloat16()) for name, w in model.state_dict().items())


def test_the_weights_reach_jax_as_a_nested_dict(model):
    path = hf_hub_download(MODEL, "model.safetensors")
    block = dlferry.load(path, to="jax", nested=True)["transformer"]["h"]["0"]
    layer = block["mlp"]["c_fc"]
    variables = {"params": {"kernel": layer["weight"], "bias": layer["bias"]}}
    ours = flax.linen.Dense(3072).apply(variables, jnp.ones(768))
    theirs = model.transformer.h[0].mlp.c_fc(torch.ones(768)).detach()
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


def gpt2(seed):
    torch.manual_seed(seed)
    sizes = {"n_layer": 2, "n_head": 2, "n_embd": 16, "n_positions": 8, "vocab_size": 64}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def unet(seed):
    torch.manual_seed(seed)
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    return UNet2DModel(**blocks, block_out_channels=(8,), norm_num_groups=2, layers_per_block=1)


SIZES = ["1GB", "10KB"]


def assert_has_weights_of(state, model):
    """`save_pretrained` leaves out a tied weight."""
    expected = model.state_dict()
    assert expected.keys() - state.keys() <= {"lm_head.weight"}
    assert all(torch.equal(weight, expected[name]) for name, weight in state.items())


@pytest.mark.parametrize("make", [gpt2, unet])
@pytest.mark.parametrize("variant", [None, "fp16"])
@pytest.mark.parametrize("old_size", SIZES)
@pytest.mark.parametrize("new_size", [None, *SIZES])
def test_we_read_and_replace_what_save_pretrained_wrote(
    tmp_path, make, variant, old_size, new_size
):
    old, other, new = make(0), make(1), make(2)
    other_variant = None if variant else "fp16"
    # Saving the plain checkpoint second would make transformers delete the variant's shards.
    for model, name in [(old, variant), (other, other_variant)][:: -1 if variant else 1]:
        model.save_pretrained(tmp_path, max_shard_size=old_size, variant=name)
    assert bool(list(tmp_path.glob("*index*"))) == (old_size == "10KB")
    assert_has_weights_of(dlferry.load(tmp_path, to="torch", variant=variant), old)

    dlferry.save(tmp_path, new.state_dict(), max_shard_size=new_size, variant=variant)
    for model, name in [(new, variant), (other, other_variant)]:
        loaded = type(model).from_pretrained(tmp_path, variant=name)
        assert_has_weights_of(loaded.state_dict(), model)
        assert_has_weights_of(dlferry.load(tmp_path, to="torch", variant=name), model)


@pytest.mark.parametrize("make", [gpt2, unet])
def test_a_stale_whole_file_that_save_pretrained_leaves_is_not_taken(tmp_path, make):
    for seed, size in enumerate(SIZES):
        make(seed).save_pretrained(tmp_path, max_shard_size=size)
    with pytest.raises(ValueError, match=r'both ".*model.safetensors" and ".*index.json"'):
        dlferry.load(tmp_path)


@pytest.mark.parametrize("old_size", SIZES)
@pytest.mark.parametrize("new_size", [None, *SIZES])
def test_we_read_and_replace_what_huggingface_hub_wrote(tmp_path, old_size, new_size):
    old, new, restored = gpt2(0), gpt2(1), gpt2(2)
    save_torch_model(old, tmp_path, max_shard_size=old_size, metadata={"step": "7"})
    state, metadata = dlferry.load(tmp_path, to="torch", with_metadata=True)
    assert metadata["step"] == "7"
    assert all(torch.equal(weight, old.state_dict()[name]) for name, weight in state.items())

    # It refuses a file whose metadata has no format, and this state has ties and a structure.
    dlferry.save(tmp_path, new.state_dict(), max_shard_size=new_size)
    load_torch_model(restored, tmp_path, strict=True)
    assert_has_weights_of(restored.state_dict(), new)


def train_state():
    network = flax.linen.Sequential([flax.linen.Dense(4), flax.linen.Dense(2)])
    params = flax.core.freeze(network.init(jax.random.key(0), jnp.ones(3)))
    state = TrainState.create(apply_fn=network.apply, params=params, tx=optax.adam(0.1))
    return state.apply_gradients(grads=params)


def assert_same_values(ours, theirs):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    assert jax.tree.all(jax.tree.map(np.array_equal, ours, theirs))


def test_flaxs_containers():
    state = train_state()
    result = dlferry.convert(state, "numpy")
    assert_same_values(result, state)
    assert {type(leaf) for leaf in jax.tree.leaves(result.params)} == {np.ndarray}


def test_flaxs_state_is_saved_and_restored(tmp_path):
    state, path = train_state(), tmp_path / "state.safetensors"
    dlferry.save(path, {"params": state.params, "opt_state": state.opt_state, "step": state.step})
    assert "opt_state.0.mu.params.layers_0.kernel" in safetensors.torch.load_file(path)
    assert_same_values(dlferry.load(path, to="jax")["params"], state.params.unfreeze())

    dlferry.save(path, flax.serialization.to_state_dict(state))
    restored = flax.serialization.from_state_dict(state, dlferry.load(path, to="jax", nested=True))
    assert_same_values(restored, state)


@pytest.mark.parametrize("shards", [None, 64])
def test_a_train_state_comes_back_whole_by_example(tmp_path, shards):
    fresh = train_state()
    step = jax.jit(lambda state: state.apply_gradients(grads=state.params))
    state = {"train": step(fresh), "key": jax.random.key(3)}
    dlferry.save(tmp_path, state, max_shard_size=shards)
    for example in (fresh, jax.eval_shape(lambda: fresh)):
        loaded = dlferry.load(tmp_path, like={"train": example, "key": jax.random.key(0)})
        assert loaded["key"] == state["key"]
        assert_same_values(step(loaded["train"]), step(state["train"]))


@pytest.mark.parametrize(
    "optimiser",
    [
        optax.chain(optax.clip(1), optax.adamw(optax.cosine_decay_schedule(0.1, 9))),
        optax.inject_hyperparams(optax.sgd)(0.1, momentum=0.9),
        optax.MultiSteps(optax.adafactor(0.1), 2),
        optax.masked(optax.adam(0.1), {"w": True, "b": False}),
        optax.noisy_sgd(0.1, key=0),
    ],
)
def test_optaxs_state_comes_back_whole_by_example(tmp_path, optimiser):
    params = {"w": jnp.ones((2, 2)), "b": jnp.ones(2)}
    _, state = optimiser.update(params, optimiser.init(params), params)
    dlferry.save(tmp_path, state)
    loaded = dlferry.load(tmp_path, like=optimiser.init(params))
    assert jax.tree.structure(loaded) == jax.tree.structure(state)
    assert_same_values(*(optimiser.update(params, it, params)[0] for it in (loaded, state)))


def test_an_nnx_models_state_comes_back_whole_by_example(tmp_path):
    def make(seed):
        rngs = nnx.Rngs(seed)
        return nnx.Sequential(nnx.Linear(3, 30, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    model = make(0)
    dlferry.save(tmp_path, nnx.state(model))
    graph, example = nnx.split(nnx.eval_shape(lambda: make(1)))
    restored = nnx.merge(graph, dlferry.load(tmp_path, like=example))
    assert restored(jnp.ones(3)).tolist() == model(jnp.ones(3)).tolist()


def test_an_nnx_model_is_saved_and_restored(tmp_path):
    def make(seed):
        return nnx.Sequential(*(nnx.Linear(3, 3, rngs=nnx.Rngs(seed + i)) for i in range(2)))

    saved, restored, path = make(0), make(5), tmp_path / "model.safetensors"
    dlferry.save(path, nnx.state(saved))
    nnx.update(restored, dlferry.load(path, to="jax", nested=True))
    assert restored(jnp.ones(3)).tolist() == saved(jnp.ones(3)).tolist()
    state = nnx.state(saved)
    assert_same_values(dlferry.convert(state, "numpy"), state)
