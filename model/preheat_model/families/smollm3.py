"""SmolLM3: Llama, with no rotation in every fourth layer."""

from preheat_model.families.base import Family, Gguf
from preheat_model.families.config import Config
from preheat_model.spec import LayerSpec, ModelSpec


def describe(config: Config) -> ModelSpec:
    def layer(index: int) -> LayerSpec:
        rotates = (index + 1) % config["no_rope_layer_interval"] != 0
        if config.get("no_rope_layers"):
            rotates = bool(config["no_rope_layers"][index])  # despite the name, 1 means that it does
        window = config.window(index, not rotates and config.get("use_sliding_window", False))
        attention = config.attention(rope=config.rope() if rotates else None, window=window)
        return LayerSpec(attention=attention, mlp=config.mlp(bias=config.get("mlp_bias", False)))

    return config.model(layer)


_DEFAULTS = {"rope_theta": 2e6, "num_key_value_heads": 4, "no_rope_layer_interval": 4, "tie_word_embeddings": True}
_GGUF = Gguf("smollm3", lambda keys, _: {"no_rope_layers": keys.get("attention.rope_pattern")}, interleaves_pairs=True)

FAMILIES = [Family(["smollm3"], ["SmolLM3ForCausalLM"], describe, _DEFAULTS, gguf=_GGUF)]
