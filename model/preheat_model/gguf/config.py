"""Turns a GGUF file's metadata into the config.json that its family's `describe` reads."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from preheat_model.errors import LoadError
from preheat_model.families.base import Family
from preheat_model.families.config import FULL, SLIDING
from preheat_model.families.registry import all_families
from preheat_model.gguf.header import StoredTensor

ROPE_TABLES = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
_MAX_LAYERS = 10_000

# By the name in config.json: the key, less the architecture's name.
_KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
}
_SCALING_KEYS = {
    "rope_type": "rope.scaling.type",
    "factor": "rope.scaling.factor",
    "attention_factor": "rope.scaling.yarn_attn_factor",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "truncate": "rope.scaling.yarn_truncate",
    "mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "llama_4_scaling_beta": "attention.temperature_scale",
}
# Any other value of these changes the arithmetic in a way that the decoder does not have.
_ONLY_VALUES = {
    "attention.causal": True,
    "attention.max_alibi_bias": 0,
    "attention.clamp_kqv": 0,
    "expert_gating_func": 1,
    "expert_shared_feed_forward_length": 0,
}


def family_of(metadata: Mapping[str, Any]) -> Family:
    architecture = metadata.get("general.architecture")
    families = {family.gguf.architecture: family for family in all_families().values() if family.gguf}
    if not isinstance(architecture, str) or architecture not in families:
        supported = ", ".join(sorted(families))
        raise LoadError(f"The architecture {architecture!r} is not supported. Preheat runs GGUF files of: {supported}.")
    return families[architecture]


def _own_keys(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The architecture's keys, less its name. A list with one number for all layers becomes that number."""
    prefix = f"{metadata.get('general.architecture')}."
    keys = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    for key, value in keys.items():
        if isinstance(value, np.ndarray):
            is_uniform = value.dtype != bool and len(set(value.tolist())) == 1 and not key.endswith("pattern")
            keys[key] = value[0].item() if is_uniform else value.tolist()
    return keys


def common_fields(metadata: Mapping[str, Any], tensors: Mapping[str, StoredTensor]) -> dict[str, Any]:
    """What can be said of any architecture, also of one that cannot be served."""
    keys = _own_keys(metadata)
    config = {field: keys[key] for field, key in _KEYS.items() if key in keys}
    if embedding := tensors.get("token_embd.weight"):
        config["vocab_size"] = embedding.shape[0]
    else:
        config["vocab_size"] = metadata["tokenizer.ggml.tokens"].count
    return config | {"tie_word_embeddings": "output.weight" not in tensors}


def read_config(metadata: Mapping[str, Any], tensors: Mapping[str, StoredTensor], *, has_data: bool) -> dict[str, Any]:
    family = family_of(metadata)
    assert family.gguf
    keys = _own_keys(metadata)
    if has_data:
        keys |= {name: tensors[name].floats().tolist() for name in ROPE_TABLES if name in tensors}
    for key, value in _ONLY_VALUES.items():
        if keys.get(key, value) != value:
            raise LoadError(f"This model sets {key} to {keys[key]}, which is not supported.")

    config = common_fields(metadata, tensors)
    config["model_type"] = family.model_types[0]
    config["num_hidden_layers"] = keys["block_count"] - keys.get("nextn_predict_layers", 0)
    if not 0 < config["num_hidden_layers"] <= keys["block_count"] <= _MAX_LAYERS:
        raise ValueError(f"it states {keys['block_count']} layers")
    config.setdefault("head_dim", keys["embedding_length"] // keys["attention.head_count"])
    config.setdefault("num_key_value_heads", keys["attention.head_count"])
    config["attention_bias"] = "blk.0.attn_output.bias" in tensors
    config["mlp_bias"] = "blk.0.ffn_down.bias" in tensors
    config["sliding_window"] = keys.get("attention.sliding_window") or None
    if pattern := keys.get("attention.sliding_window_pattern"):
        if isinstance(pattern, int):
            pattern = [(index + 1) % pattern for index in range(keys["block_count"])]
        config["layer_types"] = [SLIDING if is_sliding else FULL for is_sliding in pattern]
    config["partial_rotary_factor"] = keys.get("rope.dimension_count", config["head_dim"]) / config["head_dim"]
    config["rope_scaling"] = _rope_scaling(keys)
    return {**config, **family.gguf.fields(keys, config)}


def _rope_scaling(keys: Mapping[str, Any]) -> dict[str, Any]:
    scaling = {field: keys[key] for field, key in _SCALING_KEYS.items() if key in keys}
    if "rope.scale_linear" in keys:  # The first files had this key.
        scaling["factor"] = keys["rope.scale_linear"]
    if scaling.get("rope_type") == "none" or not scaling.get("factor"):
        scaling = {}
    else:
        scaling.setdefault("rope_type", "linear")
    if scaling.get("mscale_all_dim"):
        scaling["mscale"] = 1.0

    # Llama 3's scaling is stored as a divisor for each frequency, which is LongRoPE with one table.
    divisors, short, long = map(keys.get, ROPE_TABLES)
    if not (divisors or long):
        return scaling
    if scaling.get("factor", 1) != 1:
        raise LoadError(f"The RoPE scaling is not supported ({scaling['rope_type']} on top of stored frequencies).")
    return {
        "rope_type": "longrope",
        "short_factor": short or divisors,
        "long_factor": long or divisors,
        "attention_factor": keys.get("rope.scaling.attn_factor", 1.0),
    }
