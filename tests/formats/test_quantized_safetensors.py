"""Checkpoints that each format's own library wrote. tests/support/write_quantized.py says how."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from preheat_model.checkpoint import Checkpoint
from preheat_model.errors import LoadError
from preheat_model.families.registry import read_spec
from preheat_model.packing import read_packing
from preheat_model.quantized import Quantized, parts_of
from preheat_model.text.embeddings import EmbeddingTable
from preheat_model.weights.base import Role
from preheat_model.weights.footprint import footprint, stored_shares
from preheat_model.weights.int4 import Int4Weights
from preheat_model.weights.stored import StoredWeights
from tests.support.checkpoints import all_logits, load_decoder
from tests.support.steps import reference
from tests.support.write_quantized import FOLDER, TOKEN_IDS, WRITERS

DOWN = "model.layers.0.mlp.down_proj."


def opened(folder):
    checkpoint = Checkpoint(folder)
    spec = read_spec(checkpoint.read_json("config.json"))
    return spec, StoredWeights(checkpoint, spec)


def changed(name, tmp_path, tensors=None, **quantization):
    """`tensors` has a function for each tensor to change, or None for one to drop."""
    folder = shutil.copytree(FOLDER / name, tmp_path / name)
    stored = load_file(FOLDER / name / "model.safetensors")
    for key, change in (tensors or {}).items():
        old = stored.pop(key, None)
        if change:
            stored[key] = change(old)
    save_file({key: tensor.contiguous() for key, tensor in stored.items()}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = config.get("quantization_config", {}) | quantization
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("name", WRITERS)
def test_logits_are_those_of_the_formats_own_library(name):
    logits = all_logits(load_decoder(FOLDER / name, reference), TOKEN_IDS)
    expected = load_file(FOLDER / name / "expected.safetensors")["logits"]
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
    spec, weights = opened(FOLDER / name)
    experts = spec.layers[0].experts
    role = Role("expert_down", 0, 1) if experts else Role("down", 0)
    assert isinstance(weights.read_matrix(role, 64, (experts or spec.layers[0]).mlp.width), Quantized)


def all_ones(tensor):
    return torch.full_like(tensor.reshape(-1).view(torch.uint8), 255).view(tensor.dtype).view(tensor.shape)


@pytest.mark.parametrize(
    ("name", "part", "change", "message"),
    [
        ("awq", "qzeros", None, "has no tensor .*qzeros"),
        ("awq", "qweight", lambda old: old[:-1], "qweight has the shape"),
        ("awq", "qweight", lambda old: old.short(), "qweight has the type int16"),
        ("awq", "scales", all_ones, "scales is damaged"),
        ("gptq-3", "g_idx", lambda old: old * 0, "g_idx is damaged"),
        ("gptq-3", "qweight", lambda old: old[:4], "qweight has the shape"),
        ("gptq-4-old", "bias", lambda old: old + 1, "bias, which its config.json gives no use for"),
        ("fp8-tensor", "weight_scale_inv", None, "weight is FP8, but has no scale"),
        ("fp8-tensor", "weight_scale_inv", lambda _: torch.ones(3, 5), "weight_scale_inv has the shape"),
        ("fp8-tensor", "weight", all_ones, "weight is damaged"),
        ("fp8-tensor", "weight", lambda old: old.to(torch.float8_e5m2), "type float8_e5m2"),
        ("fp8-tensor", "weight", lambda old: old.bfloat16(), "weight_scale_inv, which its config.json gives no use"),
        ("fp8-tensor", "pre_quant_scale", lambda _: torch.ones(64), "pre_quant_scale, which"),
        ("ct-packed", "weight_shape", lambda old: old + 1, "weight_shape does not fit"),
        ("ct-fp4", "weight_scale", all_ones, "weight_scale is damaged"),
    ],
)
def test_a_damaged_tensor_is_named_in_one_line(tmp_path, name, part, change, message):
    with pytest.raises(LoadError, match=message) as caught:
        load_decoder(changed(name, tmp_path, {DOWN + part: change}), reference)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "quantization", "message"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, "method bitsandbytes is not supported"),
        ("awq", {"version": "gemv"}, "it has version gemv"),
        ("awq", {"group_size": 16}, "scales has the shape"),
        ("awq", {"quant_method": "fp8"}, "qweight holds codes of int32"),
        ("gptq-2", {"checkpoint_format": "marlin"}, "checkpoint_format marlin"),
        ("gptq-2", {"group_size": "wide"}, "wrong kind"),
        ("ct-packed", {"format": "marlin-24"}, "format marlin-24"),
        ("ct-packed", {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        ("modelopt-fp8", {"quant_algo": "NVFP4_AWQ"}, "quant_algo NVFP4_AWQ"),
        ("modelopt-fp8", {"quant_algo": "MIXED_PRECISION"}, "lacks 'quantized_layers'"),
    ],
)
def test_a_config_that_would_be_misread_is_refused(tmp_path, name, quantization, message):
    with pytest.raises(LoadError, match=message):
        load_decoder(changed(name, tmp_path, **quantization), reference)


def test_codes_with_no_config_are_not_taken_for_floats(tmp_path):
    folder = changed("modelopt-nvfp4", tmp_path)
    (folder / "hf_quant_config.json").unlink()
    with pytest.raises(LoadError, match="holds codes of uint8"):
        load_decoder(folder, reference)


def test_a_packed_head_is_not_taken_for_embeddings():
    assert EmbeddingTable(Checkpoint(FOLDER / "gptq-8")).num_rows == 32
    with pytest.raises(LoadError, match="quantized"):
        EmbeddingTable(Checkpoint(FOLDER / "gptq-8"), for_output=True)


def test_the_same_bytes_with_another_meaning_have_another_digest(tmp_path):
    folders = (FOLDER / "gptq-2", changed("gptq-2", tmp_path, checkpoint_format="gptq_v2"))
    assert len({opened(folder)[1].digest() for folder in folders}) == 2


@pytest.mark.parametrize(
    ("name", "names"),
    [
        ("Devstral-Small-2-24B", {"FP8"}),
        ("Qwen3-30B-A3B-FP8", {"FP8"}),
        ("Gemma-4-31B-IT-NVFP4", {"NVFP4"}),
        ("Qwen3.6-27B-NVFP4", {"NVFP4", "FP8"}),
        ("gpt-oss-20b", {"MXFP4"}),
        ("gemma-3-27b", set()),
    ],
)
def test_published_configs_are_understood(test_data, name, names):
    config = json.loads((test_data / "configs" / f"{name}.json").read_text())
    assert set(read_packing(config, {}).names.values()) == names


@pytest.mark.parametrize(
    ("name", "quantize", "expected"),
    [
        ("awq", None, "AWQ"),
        ("gptq-8", "int8", "GPTQ 8-bit + int8"),
        ("gptq-8", "int4", "int4"),
        ("mxfp4", "int4", "int4 + MXFP4"),
        ("modelopt-mixed", None, "FP8 + NVFP4"),
    ],
)
def test_formats_are_named_and_their_bytes_counted(name, quantize, expected):
    spec, _ = opened(FOLDER / name)
    shares = stored_shares(Checkpoint(FOLDER / name), spec)
    assert footprint(shares, spec, quantize, 2).quantization == expected
    tensors = load_file(FOLDER / name / "model.safetensors").values()
    assert footprint(shares, spec, None, 2).num_bytes == pytest.approx(sum(each.nbytes for each in tensors), rel=0.07)


def test_int4_rounds_bytes_and_leaves_smaller_codes(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    spec, stored = opened(FOLDER / "modelopt-mixed")
    weights = Int4Weights(stored, spec, torch.device("cpu"), 1)
    assert [part.coding.bits for part in parts_of(weights.read_matrix(Role("qkv", 0), 128, 64))] == [5, 6]
    expert = (Role("expert_gate_up", 0, 1), 64, 64)
    assert torch.equal(weights.read_matrix(*expert).expand(), stored.read_matrix(*expert).expand())
