"""Configs and weights as people store and edit them, against transformers."""

import json

import numpy as np
import pytest
import transformers
from safetensors.torch import load_file, save_file

from preheat_model.checkpoint import Checkpoint
from preheat_model.families.registry import read_spec
from preheat_model.fingerprint import fingerprint
from preheat_model.text.embeddings import EmbeddingTable
from tests.model.test_decoder import assert_agrees
from tests.support.checkpoints import TINY, random_model

YARN = {"rope_type": "yarn", "factor": 4.0}
LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
TRAINED = "original_max_position_embeddings"
WINDOW = {"use_sliding_window": True, "sliding_window": 64, "layer_types": None}
EDITS = {
    "yarn, trained context on top": ("qwen2", {"rope_parameters": YARN, TRAINED: 256}),
    "yarn, trained context twice": ("qwen2", {"rope_parameters": YARN | {TRAINED: 512}, TRAINED: 256}),
    "llama 3, trained context on top": ("llama", {"rope_parameters": LLAMA3 | {TRAINED: 512}, TRAINED: 256}),
    "no scaling, with a factor of one": ("llama", {"rope_parameters": {"rope_type": "default", "factor": 1.0}}),
    "swish": ("llama", {"hidden_act": "swish"}),
    "the first spelling of llama": ("llama", {"architectures": ["LLaMAForCausalLM"]}),
    "window past the last layer": ("qwen2", WINDOW | {"max_window_layers": 2}),
    "window in no layer type": ("qwen3", WINDOW | {"max_window_layers": 0, "layer_types": ["full_attention"] * 2}),
    "window of no size": ("qwen2", WINDOW | {"max_window_layers": 0, "sliding_window": None}),
    "window as long as the context": ("qwen2", WINDOW | {"max_window_layers": 0, "sliding_window": 1024}),
    "window in a family with none": ("llama", {"use_sliding_window": True}),
}


def edit_config(folder, fields):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_config_runs_as_in_transformers(edit, tmp_path):
    family, fields = EDITS[edit]
    random_model(family).save_pretrained(tmp_path)
    edit_config(tmp_path, fields)
    assert_agrees(tmp_path, transformers.AutoModelForCausalLM.from_pretrained(tmp_path), "torch")


def test_scaling_added_by_hand_keeps_theta(tmp_path):
    plain = {"rope_type": "default", "rope_theta": 1e6}
    model = random_model("qwen3", rope_parameters=plain | YARN | {TRAINED: 256})
    model.save_pretrained(tmp_path)
    edit_config(tmp_path, {"rope_parameters": plain, "rope_scaling": YARN | {TRAINED: 256}})
    assert_agrees(tmp_path, model, "torch")
    assert read_spec(Checkpoint(tmp_path).read_json("config.json"), YARN).attentions[0].rope.rope_theta == 1e6


def test_the_trained_context_changes_the_cache_key_only_where_it_changes_the_arithmetic():
    def key(scaling, override=None, **fields):
        return fingerprint(read_spec(TINY | {"model_type": "llama", "rope_scaling": scaling} | fields, override))

    on_top = {TRAINED: 256}
    for scaling in (None, {"rope_type": "linear", "factor": 2}):
        assert key(scaling, **on_top) == key(scaling)
    assert key(YARN, **on_top) == key(None, YARN, **on_top) == key(YARN | on_top) != key(YARN)
    assert key(None, YARN | {TRAINED: 512}, **on_top) == key(YARN | {TRAINED: 512})


@pytest.mark.parametrize(
    "fields",
    [
        {"layer_types": ["full_attention", "sliding_attention"]},
        {"max_window_layers": 0, "sliding_window": 1024, "rope_scaling": YARN},
    ],
)
def test_a_window_that_hides_tokens_is_kept(fields):
    assert read_spec(TINY | {"model_type": "qwen2"} | WINDOW | fields).layers[-1].attention.window


def test_a_tied_checkpoint_that_stores_only_its_head(tmp_path):
    model = random_model("llama", tie_word_embeddings=True)
    model.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    assert_agrees(tmp_path, model, "torch")
    assert np.array_equal(EmbeddingTable(Checkpoint(tmp_path)).vector(7), tensors["lm_head.weight"][7])
