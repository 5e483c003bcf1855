"""Qwen2, Qwen2.5 and Qwen3, and Qwen3 with experts, which includes Qwen3-Coder."""

from preheat_model.families.base import Family, Gguf, Sources, module, parameter
from preheat_model.families.config import Config
from preheat_model.spec import ExpertsSpec, LayerSpec, ModelSpec


def describe_dense(config: Config) -> ModelSpec:
    traits = {"qk_norm": True} if config.family == "qwen3" else {"qkv_bias": True, "output_bias": False}

    def layer(index: int) -> LayerSpec:
        window = (
            config.window(index, index >= config["max_window_layers"]) if config.get("use_sliding_window") else None
        )
        return LayerSpec(attention=config.attention(window=window, **traits), mlp=config.mlp())

    return config.model(layer)


def describe_experts(config: Config) -> ModelSpec:
    config.refuse("shared_expert_intermediate_size")
    window = config.get("sliding_window") if config.get("use_sliding_window") else None
    attention = config.attention(qk_norm=True, window=window)
    experts = ExpertsSpec(
        mlp=config.mlp(width=config["moe_intermediate_size"]),
        num_experts=config.get("num_local_experts") or config["num_experts"],
        num_chosen=config["num_experts_per_tok"],
        renormalises=config.get("norm_topk_prob", False),
    )

    def layer(index: int) -> LayerSpec:
        if index in config.get("mlp_only_layers", ()) or (index + 1) % config.get("decoder_sparse_step", 1):
            return LayerSpec(attention=attention, mlp=config.mlp())
        return LayerSpec(attention=attention, experts=experts)

    return config.model(layer)


_DEFAULTS = {"sliding_window": 4096, "max_window_layers": 28}
_EXPERT_SOURCES: Sources = {
    "router": module("mlp.gate"),
    "expert_gate_up": [
        module("mlp.experts.{expert}.gate_proj", "mlp.experts.{expert}.up_proj"),
        parameter("mlp.experts.gate_up_proj", is_stacked=True),
    ],
    "expert_down": [module("mlp.experts.{expert}.down_proj"), parameter("mlp.experts.down_proj", is_stacked=True)],
}
_EXPERT_GGUF = Gguf("qwen3moe", lambda keys, _: {"norm_topk_prob": keys.get("expert_weights_norm", True)})

FAMILIES = [
    Family(["qwen2"], ["Qwen2ForCausalLM"], describe_dense, _DEFAULTS, gguf=Gguf("qwen2")),
    Family(["qwen3"], ["Qwen3ForCausalLM"], describe_dense, _DEFAULTS | {"head_dim": 128}, gguf=Gguf("qwen3")),
    Family(["qwen3_moe"], ["Qwen3MoeForCausalLM"], describe_experts, _DEFAULTS, _EXPERT_SOURCES, gguf=_EXPERT_GGUF),
]
