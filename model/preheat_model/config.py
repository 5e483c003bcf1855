"""The shape of a decoder, read from a checkpoint's config.json."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic import AliasChoices, BaseModel, Field, PositiveFloat, PositiveInt, ValidationError, model_validator

from preheat_model.errors import LoadError

ARCHITECTURES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}


class RopeConfig(BaseModel, frozen=True):
    """Rotary position settings, under the names that checkpoints use."""

    rope_type: Literal["default", "linear", "llama3", "yarn"] = Field(
        default="default", validation_alias=AliasChoices("rope_type", "type")
    )
    rope_theta: PositiveFloat
    original_max_position_embeddings: PositiveInt
    factor: PositiveFloat = 1.0
    partial_rotary_factor: float = Field(default=1.0, ge=1, le=1)
    # Llama 3
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    # YaRN
    attention_factor: float | None = None
    beta_fast: float | None = None
    beta_slow: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True

    @model_validator(mode="after")
    def _scaling_names_its_factor(self) -> Self:
        lacks_factor = self.rope_type != "default" and "factor" not in self.model_fields_set
        lacks_type = self.rope_type == "default" and self.factor != 1
        if lacks_factor or lacks_type:
            raise ValueError("scaling needs both rope_type and factor")
        return self


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_eps: float
    max_context: int
    rope: RopeConfig
    qk_norm: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    tied_embeddings: bool

    @classmethod
    def parse(cls, raw: Mapping[str, Any], rope_scaling: Mapping[str, Any] | None = None) -> Self:
        """`rope_scaling` replaces the checkpoint's own scaling."""
        _check_supported(raw)
        try:
            family, num_heads = raw["model_type"], raw["num_attention_heads"]
            rope = _parse_rope(raw, rope_scaling)
            max_context = _max_context(raw["max_position_embeddings"], rope)
            if _has_sliding_window(raw, max_context):
                raise LoadError("Sliding-window attention is not supported.")
            return cls(
                vocab_size=raw["vocab_size"],
                hidden_size=raw["hidden_size"],
                intermediate_size=raw["intermediate_size"],
                num_layers=raw["num_hidden_layers"],
                num_heads=num_heads,
                num_kv_heads=raw.get("num_key_value_heads") or num_heads,
                head_dim=raw.get("head_dim") or (128 if family == "qwen3" else raw["hidden_size"] // num_heads),
                norm_eps=raw.get("rms_norm_eps", 1e-6),
                max_context=max_context,
                rope=rope,
                qk_norm=family == "qwen3",
                qkv_bias=family == "qwen2" or raw.get("attention_bias", False),
                output_bias=family != "qwen2" and raw.get("attention_bias", False),
                mlp_bias=family == "llama" and raw.get("mlp_bias", False),
                tied_embeddings=raw.get("tie_word_embeddings", False),
            )
        except KeyError as missing:
            raise LoadError(f"config.json has no {missing}.") from None

    @property
    def group_size(self) -> int:
        """Query heads that share one KV head."""
        return self.num_heads // self.num_kv_heads

    @property
    def layer_parameters(self) -> int:
        attention = 2 * (self.num_heads + self.num_kv_heads) * self.head_dim
        return self.hidden_size * (attention + 3 * self.intermediate_size)

    @property
    def num_parameters(self) -> int:
        tables = 1 if self.tied_embeddings else 2
        return self.num_layers * self.layer_parameters + tables * self.vocab_size * self.hidden_size

    @property
    def attention_break_even(self) -> float:
        """The context length at which a token's attention costs as much as its matrix products."""
        return self.layer_parameters / (2 * self.num_heads * self.head_dim)

    def kv_bytes_per_token(self, itemsize: int) -> int:
        return self.num_layers * 2 * self.num_kv_heads * self.head_dim * itemsize


def _check_supported(raw: Mapping[str, Any]) -> None:
    expected = ARCHITECTURES.get(raw.get("model_type", ""))
    named = raw.get("architectures") or [expected or raw.get("model_type")]
    if expected is None or expected.lower() not in (str(name).lower() for name in named):
        raise LoadError(f"The architecture {named[0]} is not supported. Preheat runs Qwen3, Qwen2 and Llama models.")
    if raw.get("quantization_config"):
        raise LoadError("Quantized checkpoints are not supported. Use the model's 16-bit checkpoint.")
    if raw.get("hidden_act", "silu") not in ("silu", "swish"):  # two names of one function
        raise LoadError(f"The activation {raw['hidden_act']} is not supported.")


def _has_sliding_window(raw: Mapping[str, Any], max_context: int) -> bool:
    """Whether a window hides anything from any layer. The defaults are Qwen's, and Llama has no windows."""
    window = raw.get("sliding_window", 4096)
    if raw["model_type"] == "llama" or not raw.get("use_sliding_window") or window is None or window >= max_context:
        return False
    if raw.get("layer_types"):
        return "sliding_attention" in raw["layer_types"]
    return bool(raw.get("max_window_layers", 28) < raw["num_hidden_layers"])


def _parse_rope(raw: Mapping[str, Any], override: Mapping[str, Any] | None) -> RopeConfig:
    parameters = raw.get("rope_parameters") or {}
    stored = raw.get("rope_scaling") or parameters
    fields = {"rope_theta": 10_000, "original_max_position_embeddings": raw["max_position_embeddings"]}
    # These belong to the trained model, so they outlast a scaling that replaces the one stored beside them.
    for source in (raw, parameters, stored):
        fields |= {name: source[name] for name in ("rope_theta", "partial_rotary_factor") if source.get(name)}
    scaling = override or stored
    fields |= {name: value for name, value in scaling.items() if value is not None}

    rope_type = fields.get("rope_type", fields.get("type"))
    trained_context = raw.get("original_max_position_embeddings")
    # As in transformers, the config's top level outranks its scaling. Only the operator outranks both.
    is_overridden = bool(override and override.get("original_max_position_embeddings"))
    if trained_context and rope_type in ("yarn", "llama3") and not is_overridden:
        fields["original_max_position_embeddings"] = trained_context
    try:
        return RopeConfig.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        where = "".join(f"{part}: " for part in problem["loc"])
        raise LoadError(f"The RoPE scaling is not supported ({where}{problem['msg']}).") from None


def _max_context(stated: int, rope: RopeConfig) -> int:
    # Configs with YaRN often keep the length from before the scaling.
    if rope.rope_type == "yarn":
        return max(stated, int(rope.original_max_position_embeddings * rope.factor))
    return stated
