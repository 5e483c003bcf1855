"""Phi-3 and Phi-4: Llama, with joined projections. The small ones have LongRoPE, and may rotate only part of a head."""

from preheat_model.families.base import Family, Gguf, module
from preheat_model.families.config import Config
from preheat_model.spec import LayerSpec, ModelSpec


def describe(config: Config) -> ModelSpec:
    attention = config.attention(
        rope=config.rope(may_be_partial=True), window=config.get("sliding_window"), qkv_bias=False, output_bias=False
    )
    return config.model(lambda _: LayerSpec(attention=attention, mlp=config.mlp()))


_DEFAULTS = {"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096}
_SOURCES = {"qkv": module("self_attn.qkv_proj"), "gate_up": module("mlp.gate_up_proj")}
_GGUF = Gguf("phi3", sources={"gate_up": module("ffn_up")}, controls_strip_right=True)

FAMILIES = [Family(["phi3"], ["Phi3ForCausalLM"], describe, _DEFAULTS, _SOURCES, gguf=_GGUF)]
