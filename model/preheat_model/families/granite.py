"""Granite 3, dense or with experts: Llama, with four multipliers."""

from preheat_model.errors import LoadError
from preheat_model.families.base import Family, Fields, Gguf, Source, Sources, module, parameter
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


def gguf_fields(keys: Fields, config: Fields) -> Fields:
    if keys.get("rope.scaling.finetuned") is False:  # Granite's files use this key to turn rotation off.
        raise LoadError("This Granite model does not rotate its heads, which is not supported.")
    return {
        "attention_multiplier": keys.get("attention.scale", config["head_dim"] ** -0.5),
        "embedding_multiplier": keys.get("embedding_scale"),
        "residual_multiplier": keys.get("residual_scale"),
        "logits_scaling": keys.get("logit_scale"),
    }


_GGUF = Gguf("granite", gguf_fields, interleaves_pairs=True)
_EXPERT_GGUF = _GGUF._replace(architecture="granitemoe")
_EXPERT_SOURCES: Sources = {
    "router": [module("block_sparse_moe.router.layer"), module("block_sparse_moe.router")],
    "expert_gate_up": [
        Source(("block_sparse_moe.input_linear",), is_stacked=True),
        parameter("block_sparse_moe.experts.gate_up_proj", is_stacked=True),
        module("block_sparse_moe.experts.{expert}.gate_proj", "block_sparse_moe.experts.{expert}.up_proj"),
    ],
    "expert_down": [
        Source(("block_sparse_moe.output_linear",), is_stacked=True),
        parameter("block_sparse_moe.experts.down_proj", is_stacked=True),
        module("block_sparse_moe.experts.{expert}.down_proj"),
    ],
}

FAMILIES = [
    Family(["granite"], ["GraniteForCausalLM"], describe, gguf=_GGUF),
    Family(["granitemoe"], ["GraniteMoeForCausalLM"], describe, sources=_EXPERT_SOURCES, gguf=_EXPERT_GGUF),
]
