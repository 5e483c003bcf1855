"""gpt-oss: experts with biases, a window in every other layer, and a sink for each head."""

from preheat_model.families.base import Family, Gguf, Source, module, parameter
from preheat_model.families.config import Config
from preheat_model.spec import Activation, ExpertsSpec, LayerSpec, ModelSpec


def describe(config: Config) -> ModelSpec:
    activation = Activation(slope=config["swiglu_alpha"], limit=config["swiglu_limit"], up_offset=1)
    experts = ExpertsSpec(
        mlp=config.mlp(activation=activation, bias=True),
        num_experts=config["num_local_experts"],
        num_chosen=config["num_experts_per_tok"],
    )

    def layer(index: int) -> LayerSpec:
        attention = config.attention(window=config.window(index, index % 2 == 0), has_sinks=True)
        return LayerSpec(attention=attention, experts=experts)

    return config.model(layer)


def _stacked(name: str) -> Source:
    return parameter(name, is_stacked=True)._replace(is_transposed=True)


_DEFAULTS = {
    "head_dim": 64, "attention_bias": True, "sliding_window": 128, "rope_theta": 150_000, "rms_norm_eps": 1e-5,
    "swiglu_alpha": 1.702, "swiglu_limit": 7.0,
}  # fmt: skip
_SOURCES = {
    "sinks": parameter("self_attn.sinks"),
    "router": module("mlp.router"),
    "expert_gate_up": _stacked("mlp.experts.gate_up_proj")._replace(is_interleaved=True),
    "expert_down": _stacked("mlp.experts.down_proj"),
}
# Its first files do not say that YaRN's bounds are left unrounded.
_GGUF = Gguf(
    "gpt-oss",
    lambda _, config: {"rope_scaling": {"truncate": False} | config["rope_scaling"]},
    {"mlp_norm": module("post_attention_norm")},
)

FAMILIES = [Family(["gpt_oss"], ["GptOssForCausalLM"], describe, _DEFAULTS, _SOURCES, gguf=_GGUF)]
