"""What the operations take, as the back end that loaded it holds it."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from preheat_model.backends.quantization import dequantize
from preheat_model.quantized import Weight
from preheat_model.spec import AttentionSpec, ExpertsSpec

Rows: TypeAlias = Any
"""[tokens, width], in a type that only the back end knows. The decoder may only pass it from operation to operation."""

Stored = tuple[Weight, Tensor | None]
"""A checkpoint's weight, [outputs, inputs], and its bias."""


class Matrix(NamedTuple):
    """A projection's weights, in the layout of the back end that loaded them."""

    weight: Tensor
    bias: Tensor | None
    scales: Tensor | None
    """What to multiply the stored weights by. Plain floats have none."""
    num_outputs: int
    num_inputs: int

    def read(self, outputs: Tensor | slice, dtype: torch.dtype) -> Tensor:
        """Those outputs' weights as floats. It does not know the layouts of the CPU back end."""
        if self.scales is None:
            return self.weight[outputs]
        return dequantize(self.weight[outputs], self.scales[outputs], self.num_inputs, dtype)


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
