"""A small random checkpoint of each family, saved by transformers, with odd shapes and short windows."""

import torch
import transformers

from tests.support.checkpoints import TINY, random_model, randomize

SLIDING, FULL = "sliding_attention", "full_attention"
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 5000.0, "original_max_position_embeddings": 256}
_ODD = {"hidden_size": 72, "num_attention_heads": 6, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.11,
    "logits_scaling": 3.0,
    "attention_bias": True,
}
_LONG_ROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1 + index / 20 for index in range(12)],
    "long_factor": [1.0 + index for index in range(12)],
}
_GEMMA4 = _ODD | {
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 37,
    "layer_types": [SLIDING, FULL],
    "final_logit_softcapping": 5.0,
    "hidden_size_per_layer_input": 0,
    "spread": 0.08,  # its scores have no scale, so larger weights would make attention all or nothing
}
_GROWING_QUERIES = {"original_max_position_embeddings": 64, "llama_4_scaling_beta": 0.3}
_EXPERTS = {"num_local_experts": 7, "num_experts_per_tok": 3}

# By name: the model's type, and its config.
FAMILIES = {
    "qwen2 with a window": ("qwen2", {"use_sliding_window": True, "sliding_window": 130, "max_window_layers": 1}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2, "pad_token_id": 0}),
    "granite": ("granite", _GRANITE | {"mlp_bias": True}),
    "granitemoe": ("granitemoe", _GRANITE | _EXPERTS | {"intermediate_size": 40}),
    "mistral": ("mistral", _ODD | {"head_dim": 48, "sliding_window": 50}),
    "ministral3": (
        "ministral3",
        {"head_dim": 16, "rope_parameters": YARN | _GROWING_QUERIES},
    ),
    "phi3": ("phi3", {"sliding_window": 200, "pad_token_id": 0}),
    "phi4 mini": (
        "phi3",
        {"hidden_size": 128, "pad_token_id": 0, "original_max_position_embeddings": 128, "rope_parameters": _LONG_ROPE},
    ),
    "qwen3_moe": (
        "qwen3_moe",
        _ODD | {"head_dim": 16, "num_experts": 37, "num_experts_per_tok": 5, "moe_intermediate_size": 24}
        | {"norm_topk_prob": True},
    ),
    "qwen3_moe with a dense layer": (
        "qwen3_moe",
        {"head_dim": 16, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
        | {"mlp_only_layers": [1]},
    ),
    "gemma3": (
        "gemma3_text",
        _ODD | {"head_dim": 32, "sliding_window": 20, "layer_types": [SLIDING, FULL], "query_pre_attn_scalar": 50}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "spread": 0.08},
    ),
    "gemma4": ("gemma4_text", _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}),
    "gemma4 with experts": (
        "gemma4_text",
        _GEMMA4 | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 20},
    ),
    "gemma4 e": (
        "gemma4_text",
        _GEMMA4 | {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2}
        | {"use_double_wide_mlp": True, "hidden_size_per_layer_input": 24, "vocab_size_per_layer_input": 203},
    ),
    "gemma4 unified": (
        "gemma4_unified_text",
        {name: value for name, value in _GEMMA4.items() if name != "hidden_size_per_layer_input"},
    ),
    "gpt_oss": (
        "gpt_oss",
        _ODD | _EXPERTS | {"head_dim": 16, "sliding_window": 16, "swiglu_limit": 1.5}
        | {"rope_parameters": YARN | {"truncate": False}},
    ),
    "glimmer": (
        "muse_glimmer",
        _ODD | {"head_dim": 16, "sliding_window": 129, "final_logit_softcapping": 2.0, "output_multiplier": 0.7}
        | {"spread": 0.08, "post_norm_eps": 0.01},
    ),
    "gemma3 multimodal": ("gemma3", {"head_dim": 16, "sliding_window": 20, "spread": 0.08}),
    "mistral3 multimodal": ("mistral3", {"model_type": "mistral", "sliding_window": None}),
}  # fmt: skip

_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_WRAPPERS = {
    "gemma3": {"vision_config": _VISION | {"image_size": 28, "patch_size": 14}, "mm_tokens_per_image": 4},
    "mistral3": {"vision_config": _VISION | {"model_type": "pixtral"}, "tie_word_embeddings": False},
    "muse_glimmer": {"vision_config": _VISION, "out_hidden_size": 32, "projector_hidden_size": 32},
}


def save_family(name, folder):
    """Returns the model, in float32."""
    model_type, fields = FAMILIES[name]
    if model_type in _WRAPPERS:
        torch.manual_seed(0)
        text = {key: value for key, value in (TINY | fields).items() if key != "spread"}
        config = transformers.AutoConfig.for_model(model_type, text_config=text, **_WRAPPERS[model_type])
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
        randomize(model, fields.get("spread", 0.15))
    else:
        model = random_model(model_type, **fields)
    model.save_pretrained(folder)
    return model
