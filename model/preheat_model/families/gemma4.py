"""Gemma 4: dense, with experts beside each MLP, or as an E model, whose last layers share earlier KV."""

import math
from typing import TYPE_CHECKING, Any

from preheat_model.errors import LoadError
from preheat_model.families.base import Family, Fields, Gguf, Source, Sources, module, parameter
from preheat_model.families.config import FULL, SLIDING, Config
from preheat_model.spec import ExpertsSpec, LayerSpec, ModelSpec

if TYPE_CHECKING:
    from torch import Tensor


def describe(config: Config) -> ModelSpec:
    if config.get("use_bidirectional_attention") == "all":
        raise LoadError("This model attends in both directions, which is not supported.")
    count = config["num_hidden_layers"]
    slides = [config.is_sliding(index, (index + 1) % 6 != 0) and index < count - 1 for index in range(count)]
    num_storing = count - config.get("num_kv_shared_layers", 0)
    last_storing = {is_sliding: index for index, is_sliding in enumerate(slides[:num_storing])}
    experts = None
    if config.get("enable_moe_block"):
        counts = {"num_experts": config["num_experts"], "num_chosen": config["top_k_experts"]}
        experts = ExpertsSpec(mlp=config.mlp(width=config["moe_intermediate_size"]), has_scales=True, **counts)

    def layer(index: int) -> LayerSpec:
        shares_kv = index >= num_storing
        own = config.of_layer_type(SLIDING, 1e4) if slides[index] else config.of_layer_type(FULL, 1e6)
        attention = config.attention(
            rope=own.rope(may_be_partial=True),
            window=config["sliding_window"] if slides[index] else None,
            kv_from=last_storing[slides[index]] if shares_kv else None,
            scale=1.0,
            qk_norm=True,
            value_norm=True,
            **({} if slides[index] else _global_heads(config, index)),
        )
        width = config["intermediate_size"] * (2 if shares_kv and config.get("use_double_wide_mlp") else 1)
        return LayerSpec(attention=attention, mlp=config.mlp(width=width), experts=experts)

    return config.model(
        layer,
        post_norm_eps=config["rms_norm_eps"],
        embedding_scale=math.sqrt(config["hidden_size"]),
        has_layer_scales=True,
        layer_input_size=config.get("hidden_size_per_layer_input", 0),
        logit_cap=config.get("final_logit_softcapping"),
    )


def _global_heads(config: Config, index: int) -> dict[str, Any]:
    """Newer configs list them for each layer."""
    stated = {"head_dim": config["global_head_dim"]}
    if config.get("attention_k_eq_v"):
        stated["num_key_value_heads"] = config.get("num_global_key_value_heads")
    if "per_layer_config" in config.fields:
        stated = {int(key): own for key, own in config.get("per_layer_config", {}).items()}.get(index, {})
    return {
        "head_dim": stated.get("head_dim", config["head_dim"]),
        "num_kv_heads": stated.get("num_key_value_heads") or config["num_key_value_heads"],
    }


def gguf_fields(keys: Fields, config: Fields) -> Fields:
    """The usual keys describe the layers that see the whole context. Some are lists, with a value for each layer."""
    count = config["num_hidden_layers"]
    kv_heads, widths = (
        config[name] if isinstance(config[name], list) else [config[name]] * count
        for name in ("num_key_value_heads", "intermediate_size")
    )
    divisors = keys.get("rope_freqs.weight")  # They are huge for the pairs that do not rotate.
    rotated_share = divisors.count(1) / len(divisors) if divisors else 0.25
    return {
        "head_dim": keys["attention.key_length_swa"],
        "num_key_value_heads": kv_heads[config["layer_types"].index(SLIDING)],
        "per_layer_config": {
            index: {"head_dim": config["head_dim"], "num_key_value_heads": kv_heads[index]} for index in range(count)
        },
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "num_kv_shared_layers": keys.get("attention.shared_kv_layers"),
        "hidden_size_per_layer_input": keys.get("embedding_length_per_layer_input"),
        "enable_moe_block": bool(keys.get("expert_count")),
        "num_experts": keys.get("expert_count"),
        "top_k_experts": keys.get("expert_used_count"),
        "rope_scaling": None,
        "rope_parameters": {
            SLIDING: {"rope_theta": keys.get("rope.freq_base_swa")},
            FULL: {
                "rope_type": "proportional",
                "rope_theta": config.get("rope_theta"),
                "partial_rotary_factor": rotated_share,
            },
        },
    }


def _router_norm(scale: "Tensor") -> "Tensor":
    return scale.float() / math.sqrt(len(scale))


_DEFAULTS = {
    "head_dim": 256, "global_head_dim": 512, "num_key_value_heads": 4, "hidden_activation": "gelu_pytorch_tanh",
    "rms_norm_eps": 1e-6, "tie_word_embeddings": True,
    "rope_parameters": {FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25}},
}  # fmt: skip
_SOURCES: Sources = {
    # Layers that see the whole context may take their values from the keys' projection.
    "qkv": [
        module("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        module("self_attn.q_proj", "self_attn.k_proj", "self_attn.k_proj"),
    ],
    "query": module("self_attn.q_proj"),
    "attention_post_norm": module("post_attention_layernorm"),
    "mlp_norm": module("pre_feedforward_layernorm"),
    "mlp_post_norm": module("post_feedforward_layernorm"),
    "dense_post_norm": module("post_feedforward_layernorm_1"),
    "experts_norm": module("pre_feedforward_layernorm_2"),
    "experts_post_norm": module("post_feedforward_layernorm_2"),
    "router_norm": parameter("router.scale", change=_router_norm),
    "router": module("router.proj"),
    "expert_scales": parameter("router.per_expert_scale"),
    # Tools that quantize give each expert modules of its own.
    "expert_gate_up": [
        parameter("experts.gate_up_proj", is_stacked=True),
        module("experts.{expert}.gate_proj", "experts.{expert}.up_proj"),
    ],
    "expert_down": [parameter("experts.down_proj", is_stacked=True), module("experts.{expert}.down_proj")],
    "layer_scale": parameter("layer_scalar"),
    "layer_input_embeddings": Source(("embed_tokens_per_layer",), is_side_by_side=True),
    "layer_input_projections": module("per_layer_model_projection"),
    "layer_input_norm": module("per_layer_projection_norm"),
    "layer_input_gate": module("per_layer_input_gate"),
    "layer_input_output": module("per_layer_projection"),
    "layer_input_post_norm": module("post_per_layer_input_norm"),
}
_UNUSED = ["self_attn.k_", "self_attn.v_"]  # by the layers that share KV
_GGUF_SOURCES: Sources = {
    "qkv": [module("attn_q", "attn_k", "attn_v"), module("attn_qkv"), module("attn_q", "attn_k", "attn_k")],
    "dense_post_norm": module("post_ffw_norm_1"),
    "experts_norm": module("pre_ffw_norm_2"),
    "experts_post_norm": module("post_ffw_norm_2"),
    "router_norm": parameter("ffn_gate_inp.scale", change=_router_norm),
    "expert_scales": parameter("ffn_down_exps.scale"),
    "layer_scale": module("layer_output_scale"),
    "layer_input_embeddings": Source(("per_layer_token_embd",), is_side_by_side=True),
    "layer_input_projections": module("per_layer_model_proj"),
    "layer_input_norm": module("per_layer_proj_norm"),
    "layer_input_gate": module("inp_gate"),
    "layer_input_output": module("proj"),
    "layer_input_post_norm": module("post_norm"),
}

FAMILIES = [
    Family(
        ["gemma4_text"],
        ["Gemma4ForCausalLM", "Gemma4ForConditionalGeneration"],
        describe,
        _DEFAULTS | {"sliding_window": 512, "hidden_size_per_layer_input": 256},
        _SOURCES,
        _UNUSED,
        Gguf("gemma4", gguf_fields, _GGUF_SOURCES, ["attn_k", "attn_v"]),
    ),
    Family(
        ["gemma4_unified_text"],
        ["Gemma4UnifiedForCausalLM", "Gemma4UnifiedForConditionalGeneration"],
        describe,
        _DEFAULTS | {"sliding_window": 1024},
        _SOURCES,
        _UNUSED,
    ),
]
