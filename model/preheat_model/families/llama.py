"""Llama 2 and 3, and the many models in their shape, such as SmolLM2."""

from preheat_model.families.base import Family, Gguf
from preheat_model.families.config import Config
from preheat_model.spec import LayerSpec, ModelSpec


def describe(config: Config) -> ModelSpec:
    layer = LayerSpec(attention=config.attention(), mlp=config.mlp(bias=config.get("mlp_bias", False)))
    return config.model(lambda _: layer)


FAMILIES = [Family(["llama"], ["LlamaForCausalLM"], describe, gguf=Gguf("llama", interleaves_pairs=True))]
