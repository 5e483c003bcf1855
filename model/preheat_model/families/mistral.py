"""Mistral, with its window, and Ministral 3 and Devstral 2, whose queries grow with the position."""

from preheat_model.families.base import Family, Gguf
from preheat_model.families.config import Config
from preheat_model.spec import LayerSpec, ModelSpec


def describe(config: Config) -> ModelSpec:
    def layer(index: int) -> LayerSpec:
        attention = config.attention(window=config.window(index, True), qkv_bias=False, output_bias=False)
        return LayerSpec(attention=attention, mlp=config.mlp())

    return config.model(layer)


_WRAPPER = "Mistral3ForConditionalGeneration"

FAMILIES = [
    Family(
        ["mistral", "ministral", "mistral3_text"],
        ["MistralForCausalLM", "MinistralForCausalLM", _WRAPPER],
        describe,
        {"num_key_value_heads": 8, "sliding_window": 4096},
    ),
    Family(
        ["ministral3"],
        ["Ministral3ForCausalLM", _WRAPPER],
        describe,
        {"num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5},
        gguf=Gguf("mistral3", interleaves_pairs=True),  # The earlier models are stored as Llama.
    ),
]
