"""Rotary position angles, with linear, Llama 3, YaRN and LongRoPE scaling.

Element k of a head turns with element k + head_dim / 2. A pair that does not turn has a cosine of one.
"""

import math
from typing import NamedTuple

import torch

from preheat_model.spec import RopeSpec


class Rotations(NamedTuple):
    """Each is [positions, head_dim] in float32: the cosines of a position's angles, then their sines.

    The stride between positions is zero for a layer that does not rotate.
    """

    queries: torch.Tensor
    keys: torch.Tensor


def make_rotations(rope: RopeSpec | None, head_dim: int, num_positions: int, device: torch.device) -> Rotations:
    if rope is None:
        still = (torch.arange(head_dim, device=device) < head_dim // 2).float().expand(num_positions, head_dim)
        return Rotations(still, still)
    table = _rotation_table(rope, head_dim, num_positions).to(device)
    if not rope.llama_4_scaling_beta:
        return Rotations(table, table)
    spans = torch.arange(num_positions, device=device) // rope.original_max_position_embeddings
    return Rotations(table * (1 + rope.llama_4_scaling_beta * spans.log1p())[:, None], table)


def head_order(rope: RopeSpec | None, head_dim: int) -> list[int] | None:
    """For a checkpoint that rotates only the start of a head: the order in which its pairs lie half a head apart."""
    if rope is None or rope.rope_type == "proportional" or rope.partial_rotary_factor == 1:
        return None
    pairs = rope.num_rotated_pairs(head_dim)
    still = list(range(2 * pairs, head_dim))
    return [*range(pairs), *still[::2], *range(pairs, 2 * pairs), *still[1::2]]


def _rotation_table(rope: RopeSpec, head_dim: int, num_positions: int) -> torch.Tensor:
    pairs = rope.num_rotated_pairs(head_dim)
    span = head_dim if rope.rope_type == "proportional" else 2 * pairs
    periods = rope.rope_theta ** (torch.arange(0, 2 * pairs, 2, dtype=torch.float32) / span)
    if rope.rope_type == "longrope":
        frequencies = 1.0 / (torch.tensor(rope.divisors) * periods)
    else:
        frequencies = 1.0 / periods
        slowed = _slowed_share(rope, frequencies)
        frequencies = frequencies / rope.factor * slowed + frequencies * (1 - slowed)
    angles = torch.outer(torch.arange(num_positions, dtype=torch.float32), frequencies)
    table = torch.zeros(num_positions, 2, head_dim // 2)
    table[:, 0, :pairs] = angles.cos() * _magnitude(rope)
    table[:, 0, pairs:] = 1
    table[:, 1, :pairs] = angles.sin() * _magnitude(rope)
    return table.flatten(1)


def _slowed_share(rope: RopeSpec, frequencies: torch.Tensor) -> torch.Tensor:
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
            first = math.floor(first)
            last = math.ceil(last)
        first = max(first, 0)
        last = min(last, 2 * pairs - 1)
        return ((torch.arange(pairs) - first) / (last - first or 1e-3)).clamp(0, 1)
    return torch.ones_like(frequencies)


def _magnitude(rope: RopeSpec) -> float:
    if rope.rope_type not in ("yarn", "longrope"):
        return 1.0
    if rope.attention_factor is not None:
        return rope.attention_factor
    if rope.rope_type == "longrope":
        return math.sqrt(1 + math.log(max(rope.factor, 1), rope.original_max_position_embeddings))
    growth = 0.1 * math.log(max(rope.factor, 1))
    if rope.mscale and rope.mscale_all_dim:
        return (1 + growth * rope.mscale) / (1 + growth * rope.mscale_all_dim)
    return 1 + growth
