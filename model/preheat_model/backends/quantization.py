"""Weights as 8-bit integers, for every back end. Each run of 64 weights of one output shares a scale."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from preheat_model.quantized import Coding, Factors, Quantized, Weight, join, parts_of

Quantization = Literal["none", "int8"]

GROUP = 64
INT8_BYTES_PER_WEIGHT = 1 + torch.bfloat16.itemsize / GROUP

_LARGEST = 127
_ZERO = 128
_WEIGHTS_AT_ONCE = 1 << 24  # bounds the copies in float32


def count_groups(depth: int) -> int:
    return -(-depth // GROUP)


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """[outputs, inputs] to int8 [outputs, groups, GROUP], padded with zeros, and bfloat16 scales [outputs, groups].

    A weight that is not finite leaves its group with such a scale, so it still spoils its output.
    """
    outputs, depth = weight.shape
    values = weight.new_empty(outputs, count_groups(depth), GROUP, dtype=torch.int8)
    scales = weight.new_empty(values.shape[:2], dtype=torch.bfloat16)
    step = 1 + _WEIGHTS_AT_ONCE // depth
    for rows, row_values, row_scales in zip(weight.split(step), values.split(step), scales.split(step), strict=True):
        groups = functional.pad(rows.float(), (0, -depth % GROUP)).view(row_values.shape)
        row_scales.copy_(groups.abs().amax(-1) / _LARGEST)
        # Rounding moves a scale by at most 2**-8 of itself, so the largest quotient still rounds to 127.
        divisors = row_scales.float().clamp_(min=torch.finfo(torch.bfloat16).tiny)
        row_values.copy_((groups / divisors[..., None]).round_())
    return values, scales


def round_floats(weight: Weight, device: torch.device) -> Weight:
    """To int8, on that device. Parts that are quantized already stay as they are."""
    parts = (part.to(device) for part in parts_of(weight))
    return join([_as_int8(part) if isinstance(part, Tensor) else part for part in parts])


def _as_int8(weight: Tensor) -> Quantized:
    values, scales = quantize(weight)
    codes = values.flatten(1)[:, : weight.shape[1]].view(torch.uint8) ^ _ZERO
    return Quantized(Coding(8, zero=_ZERO), codes, GROUP, Factors(scales))
