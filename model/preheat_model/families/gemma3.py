"""Gemma 3: five layers with a window, then one without, and a norm on each side of every block."""

import math

from preheat_model.families.base import Family, Fields, Gguf, centred
from preheat_model.families.config import FULL, SLIDING, Config
from preheat_model.spec import LayerSpec, ModelSpec


def describe(config: Config) -> ModelSpec:
    config.refuse("attn_logit_softcapping", "use_bidirectional_attention")
    local_rope = config.of_layer_type(SLIDING, config["rope_local_base_freq"]).rope()
    global_rope = config.of_layer_type(FULL, config["rope_theta"]).rope()

    def layer(index: int) -> LayerSpec:
        is_sliding = config.is_sliding(index, (index + 1) % config["sliding_window_pattern"] != 0)
        attention = config.attention(
            rope=local_rope if is_sliding else global_rope,
            window=config.get("sliding_window") if is_sliding else None,
            scale=config["query_pre_attn_scalar"] ** -0.5,
            qk_norm=True,
        )
        return LayerSpec(attention=attention, mlp=config.mlp())

    return config.model(
        layer,
        post_norm_eps=config["rms_norm_eps"],
        embedding_scale=math.sqrt(config["hidden_size"]),
        logit_cap=config.get("final_logit_softcapping"),
    )


def gguf_fields(keys: Fields, config: Fields) -> Fields:
    """A file does not hold the scores' scale. Only the 27B, with its 62 layers, has an unusual one."""
    scalar = config["head_dim"]
    if config["num_hidden_layers"] == 62:
        scalar = config["hidden_size"] / config["num_attention_heads"]
    return {"query_pre_attn_scalar": scalar, "rope_local_base_freq": keys.get("rope.freq_base_swa", 1e4)}


# The multimodal checkpoints leave out every field that has its default.
_DEFAULTS = {
    "vocab_size": 262_208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
    "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256,
    "max_position_embeddings": 131_072, "rope_theta": 1e6, "rope_local_base_freq": 1e4, "sliding_window": 4096,
    "sliding_window_pattern": 6, "hidden_activation": "gelu_pytorch_tanh", "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
}  # fmt: skip
_SOURCES = {
    "final_norm": centred("norm"),
    "attention_norm": centred("input_layernorm"),
    "query_norm": centred("self_attn.q_norm"),
    "key_norm": centred("self_attn.k_norm"),
    "attention_post_norm": centred("post_attention_layernorm"),
    "mlp_norm": centred("pre_feedforward_layernorm"),
    "mlp_post_norm": centred("post_feedforward_layernorm"),
}

FAMILIES = [
    Family(
        ["gemma3_text"],
        ["Gemma3ForCausalLM", "Gemma3ForConditionalGeneration"],
        describe,
        _DEFAULTS,
        _SOURCES,
        gguf=Gguf("gemma3", gguf_fields),
    )
]
