"""Muse Glimmer: three layers with a window, then one with neither window nor rotation. Its attention has a gate."""

import math
from dataclasses import replace

from preheat_model.families.base import ONES, Family, Fields, Gguf, centred, module
from preheat_model.families.config import Config
from preheat_model.spec import LayerSpec, ModelSpec


def describe(config: Config) -> ModelSpec:
    usual = config.attention(
        qk_norm=True, has_gate=True, scale=config["qk_scale_factor"] / math.sqrt(config["head_dim"])
    )

    def layer(index: int) -> LayerSpec:
        is_local = (config["num_hidden_layers"] - 1 - index) % 4 != 0
        rotates = config["layer_rope_theta"][index] if config.get("layer_rope_theta") else is_local
        attention = replace(usual, rope=usual.rope if rotates else None, window=config.window(index, is_local))
        return LayerSpec(attention=attention, mlp=config.mlp())

    return config.model(
        layer,
        post_norm_eps=config["post_norm_eps"],
        embedding_norm=True,
        logit_scale=config["output_multiplier"],
        logit_cap=config["final_logit_softcapping"],
    )


def gguf_fields(keys: Fields, _: Fields) -> Fields:
    """The converter makes a norm for the queries, whose weights are their factor."""
    rotates = keys.get("attention.sliding_window_pattern")
    return {
        "qk_scale_factor": 1.0,
        "output_multiplier": keys["logit_scale"],
        "layer_rope_theta": rotates if isinstance(rotates, list) else None,
    }


_GGUF = Gguf("muse-glimmer", gguf_fields, interleaves_pairs=True)
_DEFAULTS = {
    "head_dim": 128, "num_key_value_heads": 2, "sliding_window": 2048, "rms_norm_eps": 1e-5, "post_norm_eps": 1e-8,
    "qk_scale_factor": 3.87, "output_multiplier": 26**-0.5, "final_logit_softcapping": 20.0,
}  # fmt: skip
_SOURCES = {
    "attention_norm": centred("input_layernorm"),
    "query_norm": ONES,
    "key_norm": ONES,
    "attention_gate": module("self_attn.gate_proj"),
    "attention_post_norm": centred("post_attention_layernorm"),
    "mlp_norm": centred("pre_feedforward_layernorm"),
    "mlp_post_norm": centred("post_feedforward_layernorm"),
}

FAMILIES = [
    Family(["muse_glimmer_text"], ["MuseGlimmerForConditionalGeneration"], describe, _DEFAULTS, _SOURCES, gguf=_GGUF)
]
