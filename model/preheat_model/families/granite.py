"""Granite 3, dense or with experts: Llama, with four multipliers."""

from preheat_model.families.base import Family, Source, Sources, module, parameter
from preheat_model.families.config import Config
from preheat_model.spec import ExpertsSpec, LayerSpec, ModelSpec


def describe(config: Config) -> ModelSpec:
    attention = config.attention(scale=config.get("attention_multiplier", 1.0))
    layer = LayerSpec(attention=attention, mlp=config.mlp(bias=config.get("mlp_bias", False)))
    if config.family == "granitemoe":
        counts = {"num_experts": config["num_local_experts"], "num_chosen": config["num_experts_per_tok"]}
        layer = LayerSpec(attention=attention, experts=ExpertsSpec(mlp=config.mlp(), **counts))
    return config.model(
        lambda _: layer,
        embedding_scale=config.get("embedding_multiplier", 1.0),
        residual_scale=config.get("residual_multiplier", 1.0),
        logit_scale=1 / config.get("logits_scaling", 1.0),
    )


_EXPERT_SOURCES: Sources = {
    "router": [module("block_sparse_moe.router.layer"), module("block_sparse_moe.router")],
    "expert_gate_up": [
        Source(("block_sparse_moe.input_linear",), is_stacked=True),
        parameter("block_sparse_moe.experts.gate_up_proj", is_stacked=True),
    ],
    "expert_down": [
        Source(("block_sparse_moe.output_linear",), is_stacked=True),
        parameter("block_sparse_moe.experts.down_proj", is_stacked=True),
    ],
}

FAMILIES = [
    Family(["granite"], ["GraniteForCausalLM"], describe),
    Family(["granitemoe"], ["GraniteMoeForCausalLM"], describe, sources=_EXPERT_SOURCES),
]
