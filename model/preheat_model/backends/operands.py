"""What the operations take, as the back end that loaded it holds it."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from preheat_model.quantized import Weight
from preheat_model.spec import AttentionSpec, ExpertsSpec

Rows: TypeAlias = Any
"""[tokens, width], in a type that only the back end knows. The decoder may only pass it from operation to operation."""

Stored = tuple[Weight, Tensor | None]
"""A checkpoint's weight, [outputs, inputs], and its bias."""


class Matrix(NamedTuple):
    """A projection's weights, in the layout of the back end that loaded them."""

    weight: Any
    """On plain torch and CUDA, floats or `Packed`."""
    bias: Tensor | None
    num_outputs: int
    num_inputs: int


class Norm(NamedTuple):
    """An RMS norm."""

    weight: Tensor
    eps: float


class Attention(NamedTuple):
    spec: AttentionSpec
    kv_layer: int
    """The layer of the pool that it reads, and that it writes unless it shares another's."""
    norm_eps: float
    query_norm: Tensor | None
    key_norm: Tensor | None
    value_norm: Tensor | None
    sinks: Tensor | None


class Experts(NamedTuple):
    spec: ExpertsSpec
    gate_up: Sequence[Matrix]
    down: Sequence[Matrix]
    scales: Tensor | None
