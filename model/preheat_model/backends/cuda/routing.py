"""Chooses each token's experts, and lists each expert's tokens. The host never learns either.

A choice is one token's use of one expert. Its number is the token times `num_chosen`, plus the expert's rank.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from preheat_model.backends.cuda import gpu
from preheat_model.backends.cuda.gpu import let_next_start, wait_for_last
from preheat_model.backends.operands import Experts

_BLOCK_CHOICES = 2048


class Choices(NamedTuple):
    """Both are [tokens, chosen], the best first."""

    experts: Tensor
    weights: Tensor


class Groups(NamedTuple):
    sizes: Tensor  # [experts]
    members: Tensor  # [experts, tokens], where each row starts with the numbers of that expert's choices


@triton.jit
def _route_kernel(
    scores: tl.tensor,
    scales: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    num_experts: tl.constexpr,
    num_chosen: tl.constexpr,
    renormalises: tl.constexpr,
    block_experts: tl.constexpr,
    overlaps: tl.constexpr,
) -> None:
    """One token. An expert's rank is the count of those that beat it, so no sort is needed."""
    let_next_start(overlaps)
    wait_for_last(overlaps)
    token = tl.program_id(0)
    expert = tl.arange(0, block_experts)
    exists = expert < num_experts
    score = tl.load(scores + token * num_experts + expert, mask=exists, other=float("-inf")).to(tl.float32)
    # A NaN ranks first, as in torch. So the ranks are distinct whatever the scores, and it spoils the token's output.
    order = tl.where(score == score, score, float("inf"))
    is_tied = order[None, :] == order[:, None]
    is_beaten = (order[None, :] > order[:, None]) | (is_tied & (expert[None, :] < expert[:, None]))
    rank = tl.sum(is_beaten.to(tl.int32), 1)
    is_chosen = rank < num_chosen

    shares = tl.exp(score - tl.max(order, 0))
    if renormalises:
        shares = tl.where(is_chosen, shares, 0.0)
    shares /= tl.sum(shares, 0)
    if scales is not None:
        shares *= tl.load(scales + expert, mask=exists, other=0.0).to(tl.float32)
    tl.store(chosen + token * num_chosen + rank, expert, mask=is_chosen)
    tl.store(weights + token * num_chosen + rank, shares, mask=is_chosen)


@triton.jit(do_not_specialize=["num_rows"])
def _group_kernel(
    chosen: tl.tensor,
    num_tokens: tl.tensor,
    sizes: tl.tensor,
    members: tl.tensor,
    num_rows: int,
    num_chosen: tl.constexpr,
    block_choices: tl.constexpr,
    overlaps: tl.constexpr,
) -> None:
    """One expert. It lists its choices in order and needs no atomics, so a replay groups them alike."""
    let_next_start(overlaps)
    expert = tl.program_id(0)
    num_choices = tl.minimum(tl.load(num_tokens), num_rows) * num_chosen
    wait_for_last(overlaps)

    size = tl.zeros([], tl.int32)
    for first in range(0, num_choices, block_choices):
        choice = first + tl.arange(0, block_choices)
        is_own = tl.load(chosen + choice, mask=choice < num_choices, other=-1) == expert
        place = size + tl.cumsum(is_own.to(tl.int32), 0) - 1
        tl.store(members + expert * num_rows + place, choice, mask=is_own)
        size += tl.sum(is_own.to(tl.int32), 0)
    tl.store(sizes + expert, size)


def choose(scores: Tensor, experts: Experts) -> Choices:
    spec = experts.spec
    chosen = scores.new_empty(len(scores), spec.num_chosen, dtype=torch.int32)
    weights = torch.empty_like(chosen, dtype=torch.float32)
    gpu.launch(
        _route_kernel, (len(scores),), scores, experts.scales, chosen, weights,
        spec.num_experts, spec.num_chosen, spec.renormalises, triton.next_power_of_2(spec.num_experts), num_warps=8,
    )  # fmt: skip
    return Choices(chosen, weights)


def group(choices: Choices, num_experts: int, num_tokens: Tensor) -> Groups:
    """Rows from `num_tokens` on only pad a graph. They join no group, so no expert is read for them."""
    num_rows, num_chosen = choices.experts.shape
    groups = Groups(choices.experts.new_empty(num_experts), choices.experts.new_empty(num_experts, num_rows))
    gpu.launch(
        _group_kernel, (num_experts,), choices.experts, num_tokens, *groups, num_rows, num_chosen, _BLOCK_CHOICES,
        num_warps=8,
    )  # fmt: skip
    return groups
