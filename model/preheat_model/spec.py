"""What a model computes, layer by layer. It needs no torch, and knows nothing of any family's names."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

from pydantic import AliasChoices, BaseModel, Field, PositiveFloat, PositiveInt, model_validator

KV_SCALE_BYTES = 4


def kv_head_bytes(head_dim: int, itemsize: int) -> int:
    """Of one token's key, or its value. An itemsize of one is int8, which comes with a scale."""
    if itemsize == 1:
        return head_dim + KV_SCALE_BYTES
    return head_dim * itemsize


class RopeSpec(BaseModel, frozen=True):
    """Rotary position settings, under the names that checkpoints use."""

    rope_type: Literal["default", "linear", "llama3", "yarn", "longrope", "proportional"] = Field(
        default="default", validation_alias=AliasChoices("rope_type", "type")
    )
    rope_theta: PositiveFloat
    original_max_position_embeddings: PositiveInt
    factor: PositiveFloat = 1.0
    partial_rotary_factor: float = Field(default=1.0, gt=0, le=1)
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
    # LongRoPE's divisor for each frequency: the long or the short ones
    divisors: tuple[PositiveFloat, ...] = ()
    # How fast Ministral's queries grow past the trained context
    llama_4_scaling_beta: float = 0.0

    @model_validator(mode="after")
    def _scaling_names_its_factor(self) -> Self:
        needs_factor = self.rope_type not in ("default", "proportional")
        lacks_factor = needs_factor and "factor" not in self.model_fields_set
        lacks_type = self.rope_type == "default" and self.factor != 1
        if lacks_factor or lacks_type:
            raise ValueError("scaling needs both rope_type and factor")
        return self

    def num_rotated_pairs(self, head_dim: int) -> int:
        return int(head_dim * self.partial_rotary_factor) // 2


class Activation(NamedTuple):
    """Every gate is `g * sigmoid(slope * g + cubic * g**3) * (up + up_offset)`, so each device needs one kernel."""

    slope: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    """The gate is clamped to it from above, and the up projection from both sides."""
    up_offset: float = 0.0
    is_sigmoid_alone: bool = False
    """Whether the first factor is left out."""


SILU = Activation()
SIGMOID = Activation(is_sigmoid_alone=True)
GELU_TANH = Activation(slope=math.sqrt(8 / math.pi), cubic=0.044715 * math.sqrt(8 / math.pi))


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope: RopeSpec | None
    scale: float | None = None
    """What the scores are multiplied by, if not by the inverse root of `head_dim`."""
    window: int | None = None
    """How many tokens a query sees, itself included."""
    qk_norm: bool = False
    value_norm: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    has_sinks: bool = False
    """Whether each head has a logit that joins its softmax and attends to nothing."""
    has_gate: bool = False
    """Whether the heads' output is multiplied by the sigmoid of another projection."""
    kv_from: int | None = None
    """An earlier layer whose keys and values it reads, having none of its own."""

    @property
    def group_size(self) -> int:
        """Query heads that share one KV head."""
        return self.num_heads // self.num_kv_heads

    @property
    def score_scale(self) -> float:
        if self.scale is None:
            return 1 / math.sqrt(self.head_dim)
        return self.scale

    @property
    def query_width(self) -> int:
        return self.num_heads * self.head_dim

    @property
    def kv_width(self) -> int:
        """Of the keys and values that the layer itself stores for a token."""
        if self.kv_from is None:
            return 2 * self.num_kv_heads * self.head_dim
        return 0


@dataclass(frozen=True, kw_only=True)
class MlpSpec:
    width: int
    activation: Activation = SILU
    bias: bool = False


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec:
    mlp: MlpSpec
    num_experts: int
    num_chosen: int
    renormalises: bool = True
    """Whether the softmax of the router's scores covers only the chosen experts, or all."""
    has_scales: bool = False
    """Whether each expert's output has a learnt factor."""

    def __post_init__(self) -> None:
        if not 0 < self.num_chosen <= self.num_experts:
            raise ValueError(f"it chooses {self.num_chosen} of {self.num_experts} experts")


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """With both an MLP and experts, each has norms of its own, and their outputs are added."""

    attention: AttentionSpec
    mlp: MlpSpec | None = None
    experts: ExpertsSpec | None = None


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    family: str
    vocab_size: int
    hidden_size: int
    max_context: int
    layers: tuple[LayerSpec, ...]
    norm_eps: float
    tied_embeddings: bool = False
    post_norm_eps: float | None = None
    """If set, each block's output is normed before it joins the residual stream."""
    embedding_scale: float = 1.0
    embedding_norm: bool = False
    residual_scale: float = 1.0
    """For each block's output."""
    has_layer_scales: bool = False
    """Whether each layer ends by multiplying the residual stream with a learnt number."""
    layer_input_size: int = 0
    """The width of a second embedding of the token, of which each layer has its own."""
    logit_scale: float = 1.0
    logit_cap: float | None = None

    @property
    def attentions(self) -> list[AttentionSpec]:
        """The distinct ones, in the order of their first layers."""
        return list(dict.fromkeys(layer.attention for layer in self.layers))

    @property
    def has_experts(self) -> bool:
        return any(layer.experts for layer in self.layers)

    @property
    def num_parameters(self) -> int:
        table_width = self.hidden_size * (1 if self.tied_embeddings else 2) + len(self.layers) * self.layer_input_size
        return self._layer_parameters(all_experts=True) + self.vocab_size * table_width

    @property
    def active_layer_parameters(self) -> int:
        """Those that one token is multiplied with, short of the head."""
        return self._layer_parameters(all_experts=False)

    @property
    def active_parameters(self) -> int:
        """Those that a step of one token reads."""
        return self.active_layer_parameters + self.vocab_size * self.hidden_size

    @property
    def attention_break_even(self) -> float:
        """The context length at which a token's attention costs as much as its matrix products."""
        attentions = [layer.attention for layer in self.layers]
        growing = [each for each in attentions if each.window is None] or attentions
        return self.active_layer_parameters / sum(2 * each.query_width for each in growing)

    def kv_bytes_per_token(self, itemsize: int) -> int:
        storing = (layer.attention for layer in self.layers if layer.attention.kv_width)
        return sum(2 * each.num_kv_heads * kv_head_bytes(each.head_dim, itemsize) for each in storing)

    def _layer_parameters(self, *, all_experts: bool) -> int:
        width = 0
        for layer in self.layers:
            attention = layer.attention
            width += (2 + attention.has_gate) * attention.query_width + attention.kv_width + 3 * self.layer_input_size
            if layer.mlp:
                width += 3 * layer.mlp.width
            if experts := layer.experts:
                count = experts.num_experts if all_experts else experts.num_chosen
                width += experts.num_experts + 3 * count * experts.mlp.width
        return self.hidden_size * width
