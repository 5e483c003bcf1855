"""Rotary position angles, with linear, Llama 3 and YaRN scaling."""

import math

import torch

from preheat_model.config import RopeConfig


def rotation_table(rope: RopeConfig, head_dim: int, num_positions: int) -> torch.Tensor:
    """[positions, head_dim] in float32: the cosines of a position's angles, then their sines."""
    frequencies = 1.0 / rope.rope_theta ** (torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim)
    slowed = _slowed_share(rope, frequencies)
    frequencies = frequencies / rope.factor * slowed + frequencies * (1 - slowed)
    angles = torch.outer(torch.arange(num_positions, dtype=torch.float32), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1) * _magnitude(rope)


def _slowed_share(rope: RopeConfig, frequencies: torch.Tensor) -> torch.Tensor:
    """Every scaling blends each frequency with itself divided by `factor`. They differ in the share."""
    turns = frequencies * rope.original_max_position_embeddings / math.tau  # within the trained context
    if rope.rope_type == "llama3":
        return ((rope.high_freq_factor - turns) / (rope.high_freq_factor - rope.low_freq_factor)).clamp(0, 1)
    if rope.rope_type == "yarn":
        pairs = len(frequencies)
        first, last = (
            pairs * math.log(rope.original_max_position_embeddings / (math.tau * beta), rope.rope_theta)
            for beta in (rope.beta_fast or 32, rope.beta_slow or 1)
        )
        if rope.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        return ((torch.arange(pairs) - first) / (last - first or 1e-3)).clamp(0, 1)
    return torch.ones_like(frequencies)


def _magnitude(rope: RopeConfig) -> float:
    if rope.rope_type != "yarn":
        return 1.0
    if rope.attention_factor is not None:
        return rope.attention_factor
    growth = 0.1 * math.log(max(rope.factor, 1))
    if rope.mscale and rope.mscale_all_dim:
        return (1 + growth * rope.mscale) / (1 + growth * rope.mscale_all_dim)
    return 1 + growth
