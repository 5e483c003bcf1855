"""A checkpoint's config.json, and the parts of a spec that most families read from it alike."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from pydantic import ValidationError

from preheat_model.errors import LoadError
from preheat_model.spec import GELU_TANH, SILU, Activation, AttentionSpec, LayerSpec, MlpSpec, ModelSpec, RopeSpec

_ACTIVATIONS = {"silu": SILU, "swish": SILU, "gelu_pytorch_tanh": GELU_TANH, "gelu_new": GELU_TANH}
_TRAINED = "original_max_position_embeddings"
FULL = "full_attention"
SLIDING = "sliding_attention"


@dataclass(frozen=True)
class Config:
    family: str
    fields: Mapping[str, Any]
    """The text model's, over the family's defaults."""
    rope_scaling: Mapping[str, Any] | None = None
    """The operator's, which replaces the checkpoint's own."""
    served_context: int | None = None

    def __getitem__(self, name: str) -> Any:
        if self.fields.get(name) is None:
            raise LoadError(f"config.json has no '{name}'.")
        return self.fields[name]

    def get(self, name: str, default: Any = None) -> Any:
        value = self.fields.get(name)
        return default if value is None else value

    def refuse(self, *names: str) -> None:
        """For fields that change the arithmetic in a way that the decoder does not have."""
        for name in names:
            if self.get(name):
                raise LoadError(f"This model sets {name}, which is not supported.")

    def model(self, layer_at: Callable[[int], LayerSpec], **changes: Any) -> ModelSpec:
        layers = tuple(map(layer_at, range(self["num_hidden_layers"])))
        max_context = self["max_position_embeddings"]
        for rope in (layer.attention.rope for layer in layers):
            if rope and rope.rope_type == "yarn":  # such configs often keep the length from before the scaling
                max_context = max(max_context, int(rope.original_max_position_embeddings * rope.factor))
        return ModelSpec(
            family=self.family,
            vocab_size=self["vocab_size"],
            hidden_size=self["hidden_size"],
            max_context=max_context,
            layers=tuple(_without_idle_window(layer, max_context) for layer in layers),
            norm_eps=self.get("rms_norm_eps", 1e-6),
            tied_embeddings=self.get("tie_word_embeddings", False),
            **changes,
        )

    def attention(self, **changes: Any) -> AttentionSpec:
        num_heads = self["num_attention_heads"]
        usual = {
            "num_heads": num_heads,
            "num_kv_heads": self.get("num_key_value_heads") or num_heads,
            "head_dim": self.get("head_dim") or self["hidden_size"] // num_heads,
            "qkv_bias": self.get("attention_bias", False),
            "output_bias": self.get("attention_bias", False),
        }
        if "rope" not in changes:
            usual["rope"] = self.rope()
        attention = AttentionSpec(**usual | changes)
        if num_heads % attention.num_kv_heads:
            raise LoadError(f"{num_heads} heads cannot share {attention.num_kv_heads} KV heads equally.")
        rope = attention.rope
        if rope and rope.divisors and len(rope.divisors) != rope.num_rotated_pairs(attention.head_dim):
            raise LoadError("The RoPE scaling is not supported (its factors do not match the size of a head).")
        return attention

    def mlp(self, **changes: Any) -> MlpSpec:
        usual = {"width": self.get("intermediate_size"), "activation": self.activation()}
        if not (usual | changes)["width"]:
            raise LoadError("config.json has no 'intermediate_size'.")
        return MlpSpec(**usual | changes)

    def activation(self) -> Activation:
        name = self.get("hidden_activation") or self.get("hidden_act", "silu")
        if name not in _ACTIVATIONS:
            raise LoadError(f"The activation {name} is not supported.")
        return _ACTIVATIONS[name]

    def is_sliding(self, index: int, by_default: bool) -> bool:
        """`by_default` counts where the config does not list its layers' types."""
        types = self.get("layer_types")
        if not types:
            return by_default
        if index >= len(types) or types[index] not in (FULL, SLIDING):
            raise LoadError(f"The type of layer {index} in config.json's layer_types is not supported.")
        return bool(types[index] == SLIDING)

    def window(self, index: int, by_default: bool) -> int | None:
        window: int | None = self.get("sliding_window")
        return window if self.is_sliding(index, by_default) else None

    def of_layer_type(self, layer_type: str, theta: float) -> "Config":
        """For a family with a rotation for each type of layer. Scaling is for those that see the whole context."""
        fields = dict(self.fields, rope_theta=theta, rope_parameters=self.get("rope_parameters", {}).get(layer_type))
        if layer_type == FULL:
            return replace(self, fields=fields)
        return replace(self, fields=fields | {"rope_scaling": None}, rope_scaling=None)

    def rope(self, *, may_be_partial: bool = False) -> RopeSpec:
        parameters = self.get("rope_parameters", {})
        stored = self.get("rope_scaling") or parameters
        fields = {"rope_theta": 10_000, _TRAINED: self["max_position_embeddings"]}
        # These belong to the trained model, so they outlast a scaling that replaces the one stored beside them.
        for source in (self.fields, parameters, stored):
            fields |= {name: source[name] for name in ("rope_theta", "partial_rotary_factor") if source.get(name)}
        scaling = self.rope_scaling or stored
        fields |= {name: value for name, value in scaling.items() if value is not None}

        rope_type = fields.get("rope_type", fields.get("type"))
        if "long_factor" in fields:  # Phi's first configs had other names for it
            rope_type = fields["rope_type"] = "longrope"
        # As in transformers, the config's top level outranks its scaling. Only the operator outranks both.
        is_overridden = bool(self.rope_scaling and self.rope_scaling.get(_TRAINED))
        if self.get(_TRAINED) and rope_type in ("yarn", "llama3", "longrope") and not is_overridden:
            fields[_TRAINED] = self[_TRAINED]
        if rope_type == "longrope":
            fields |= self._long_rope(fields)
        if fields.get("partial_rotary_factor", 1) != 1 and not may_be_partial:
            raise LoadError(
                "The RoPE scaling is not supported (partial_rotary_factor: this family rotates whole heads)."
            )
        try:
            return RopeSpec.model_validate(fields)
        except ValidationError as error:
            problem = error.errors()[0]
            where = "".join(f"{part}: " for part in problem["loc"])
            raise LoadError(f"The RoPE scaling is not supported ({where}{problem['msg']}).") from None

    def _long_rope(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """One table serves all lengths, since a switch in mid-sequence would outdate the keys that are stored."""
        if not (fields.get("short_factor") and fields.get("long_factor")):
            raise LoadError("The RoPE scaling is not supported (longrope needs short_factor and long_factor).")
        stated = self["max_position_embeddings"]
        is_long = (self.served_context or stated) > fields[_TRAINED]
        return {
            "factor": fields.get("factor", stated / fields[_TRAINED]),
            "divisors": fields["long_factor" if is_long else "short_factor"],
        }


def _without_idle_window(layer: LayerSpec, max_context: int) -> LayerSpec:
    if layer.attention.window and layer.attention.window < max_context:
        return layer
    return replace(layer, attention=replace(layer.attention, window=None))
