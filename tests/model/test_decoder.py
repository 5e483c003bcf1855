"""Our decoder against transformers."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from preheat_model.backends.cpu.backend import CpuBackend
from preheat_model.backends.reference import TorchBackend
from preheat_model.errors import LoadError
from preheat_model.families.registry import read_spec
from tests.support.checkpoints import TINY, all_logits, load_decoder, mean_kl, random_model

BACKENDS = {
    "torch": lambda config: TorchBackend(config, torch.device("cpu"), torch.float32),
    "cpu": lambda config: CpuBackend(config, 2),
}
TOLERANCE = {"torch": 2e-4, "cpu": 2e-2}  # the CPU back end stores KV in float16


def rope(rope_type, **fields):
    scaling = {"rope_type": rope_type, "factor": 4.0, "rope_theta": 5000.0, "original_max_position_embeddings": 256}
    return {"rope_parameters": scaling | fields}


VARIANTS = {
    "llama": ("llama", {}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama without grouping": ("llama", {"num_key_value_heads": 4}),
    "llama 3": ("llama", {"tie_word_embeddings": True} | rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0)),
    "qwen2": ("qwen2", {"hidden_size": 112, "num_attention_heads": 7, "num_key_value_heads": 1}),
    "qwen2 with yarn": ("qwen2", rope("yarn")),
    "qwen3": ("qwen3", {"head_dim": 48, "hidden_size": 40, "tie_word_embeddings": True}),
    "qwen3 with tuned yarn": ("qwen3", rope("yarn", beta_fast=8, mscale=1.0, mscale_all_dim=0.5, truncate=False)),
    "linear scaling": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}),
}
TOKEN_IDS = torch.randint(TINY["vocab_size"], (300,), generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def assert_agrees(folder, model, backend):
    logits = all_logits(load_decoder(folder, BACKENDS[backend]), TOKEN_IDS)
    torch.testing.assert_close(logits, model(TOKEN_IDS[None]).logits[0], atol=TOLERANCE[backend], rtol=0)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_transformers(variant, backend, tmp_path):
    family, overrides = VARIANTS[variant]
    model = random_model(family, **overrides)
    model.save_pretrained(tmp_path)
    assert_agrees(tmp_path, model, backend)


def test_sharded_checkpoint(tmp_path):
    model = random_model("llama")
    model.save_pretrained(tmp_path, max_shard_size="60KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_agrees(tmp_path, model, "cpu")


@pytest.mark.parametrize("factor", [1, 2])
def test_tied_checkpoint_that_stores_its_head(factor, tmp_path):
    random_model("qwen3", tie_word_embeddings=True).save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] * factor
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    assert_agrees(tmp_path, transformers.AutoModelForCausalLM.from_pretrained(tmp_path), "torch")
    decoder = load_decoder(tmp_path, BACKENDS["cpu"])
    assert (decoder.head is decoder.embedding) == (factor == 1)


@pytest.mark.slow
@torch.no_grad()
def test_real_weights_on_real_text(smol_folder):
    text = (Path(__file__).parents[2] / "README.md").read_text() + Path(json.__file__).read_text()
    token_ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(smol_folder)(text[:9000]).input_ids[:1000])
    expected = transformers.AutoModelForCausalLM.from_pretrained(smol_folder, dtype=torch.float32)(token_ids[None])
    assert mean_kl(expected.logits[0], all_logits(load_decoder(smol_folder, BACKENDS["cpu"]), token_ids)) < 1e-5


def test_qwen3_kv_size(test_data):
    config = read_spec(json.loads((test_data / "qwen3-0.6b/config.json").read_text()))
    assert config.kv_bytes_per_token(2) == 114_688


def test_rope_scaling_in_the_older_spelling_and_as_an_override():
    raw = TINY | {"model_type": "qwen2", "rope_theta": 1e6}
    scaling = {"type": "yarn", "factor": 4}
    config = read_spec(raw | {"rope_scaling": scaling})
    assert config == read_spec(raw, scaling)
    rope = config.layers[0].attention.rope
    assert (rope.rope_type, rope.rope_theta, config.max_context) == ("yarn", 1e6, 4096)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "mamba", "architectures": ["MambaForCausalLM"]}, "MambaForCausalLM is not supported"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification is not supported"),
        ({"partial_rotary_factor": 0.5}, "rotates whole heads"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "RoPE scaling"),
        ({"rope_scaling": {"factor": 2}}, "both rope_type and factor"),
    ],
)
def test_what_would_run_wrongly_is_refused(fields, message):
    with pytest.raises(LoadError, match=message):
        read_spec(TINY | {"model_type": "llama"} | fields)


def test_damaged_weights_are_named(tmp_path):
    random_model("llama").save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"intermediate_size": 96}))
    with pytest.raises(LoadError, match=r"gate_proj\.weight with .* has the shape"):
        load_decoder(tmp_path, BACKENDS["torch"])
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(LoadError, match=r"Cannot read .*model\.safetensors"):
        load_decoder(tmp_path, BACKENDS["torch"])
