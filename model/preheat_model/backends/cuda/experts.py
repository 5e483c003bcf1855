"""The products of a mixture of experts. One matrix holds the rows of all experts, one expert after the other.

Which weights a kernel needs depends on the routing, so unlike a projection's it reads none before its wait.
Each token's experts are summed in a fixed order, so a replay gives the same bits.
"""

import sys
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from preheat_model.backends.cuda import gpu, routing
from preheat_model.backends.cuda.codes import operands_of
from preheat_model.backends.cuda.fused import one_token_tile
from preheat_model.backends.cuda.gpu import let_next_start, wait_for_last
from preheat_model.backends.cuda.outputs import finish, own_rows
from preheat_model.backends.cuda.routing import Choices, Groups
from preheat_model.backends.cuda.weights import (
    input_of,
    load_inputs,
    load_stored,
    padded_depth,
    sum_runs,
    widen,
)
from preheat_model.backends.operands import Experts, Matrix
from preheat_model.spec import Activation

_SUM_BLOCK = 1024


class Tiling(NamedTuple):
    max_tokens: int
    """Of the steps that it serves."""
    block_choices: int
    block_rows: int
    block_depth: int
    num_warps: int


# The start runs a step of each, so none is compiled later.
TILINGS = (Tiling(128, 16, 64, 128, 4), Tiling(512, 64, 64, 64, 4), Tiling(sys.maxsize, 128, 128, 64, 8))


@triton.jit
def _expert_gate_kernel(
    inputs: tl.tensor,
    chosen: tl.tensor,
    planes: tl.tuple,
    form: tl.constexpr,
    bias: tl.tensor,
    out: tl.tensor,
    width: tl.constexpr,
    depth: tl.constexpr,
    activation: tl.constexpr,
    block_rows: tl.constexpr,
    block_depth: tl.constexpr,
    overlaps: tl.constexpr,
) -> None:
    """A step's only token, and a few rows of one of its experts."""
    let_next_start(overlaps)
    wait_for_last(overlaps)
    block = tl.program_id(0)
    rank = tl.program_id(1)
    expert = tl.load(chosen + rank)
    first_row = expert * (2 * width)
    row, live = own_rows(block, width, activation, block_rows)
    stored = load_stored(planes, form, first_row + row, live, 0, depth, block_depth)
    x = load_inputs(inputs, planes, form, expert, 0, depth, block_rows, block_depth)
    sums = tl.sum(sum_runs(stored, form, x), 1)
    if bias is not None:
        bias += first_row
    finish(sums[None, :], bias, None, out, block, rank, tl.num_programs(1), width, activation)


@triton.jit
def _expert_down_kernel(
    inputs: tl.tensor,
    chosen: tl.tensor,
    shares: tl.tensor,
    planes: tl.tuple,
    form: tl.constexpr,
    bias: tl.tensor,
    out: tl.tensor,
    width: tl.constexpr,
    depth: tl.constexpr,
    num_chosen: tl.constexpr,
    block_chosen: tl.constexpr,
    block_rows: tl.constexpr,
    block_depth: tl.constexpr,
    overlaps: tl.constexpr,
) -> None:
    """A step's only token, and the same few rows of all its experts, which are weighted and summed here."""
    let_next_start(overlaps)
    wait_for_last(overlaps)
    index = tl.arange(0, block_chosen * block_rows)
    rank = index // block_rows
    output = tl.program_id(0) * block_rows + index % block_rows
    live = (rank < num_chosen) & (output < width)
    expert = tl.load(chosen + rank, mask=live, other=0)
    row = expert * width + output
    share = tl.load(shares + rank, mask=live, other=0.0)
    stored = load_stored(planes, form, row, live, 0, depth, block_depth)
    k = tl.arange(0, block_depth)[None, :]
    places = rank[:, None] * depth + input_of(planes, expert[:, None], k, depth)
    x = tl.load(inputs + places, mask=live[:, None] & (k < depth), other=0.0)
    sums = tl.sum(sum_runs(stored, form, x.to(tl.float32)), 1)
    if bias is not None:
        sums += tl.load(bias + row, mask=live, other=0.0).to(tl.float32)
    mixed = tl.sum(tl.reshape(sums * share, block_chosen, block_rows), 0)
    finish(mixed[None, :], None, None, out, tl.program_id(0), 0, 1, width, None)


@triton.jit(do_not_specialize=["num_tokens"])
def _grouped_kernel(
    inputs: tl.tensor,
    sizes: tl.tensor,
    members: tl.tensor,
    planes: tl.tuple,
    form: tl.constexpr,
    bias: tl.tensor,
    out: tl.tensor,
    num_tokens: int,
    width: tl.constexpr,
    depth: tl.constexpr,
    activation: tl.constexpr,
    num_experts: tl.constexpr,
    num_chosen: tl.constexpr,
    block_experts: tl.constexpr,
    block_choices: tl.constexpr,
    block_rows: tl.constexpr,
    block_depth: tl.constexpr,
    overlaps: tl.constexpr,
) -> None:
    """One tile of an expert's choices, and a block of its rows. A gate's inputs are by token, the others by choice."""
    let_next_start(overlaps)
    wait_for_last(overlaps)
    block = tl.program_id(0)
    tile = tl.program_id(1)
    every = tl.arange(0, block_experts)
    num_tiles = tl.cdiv(tl.load(sizes + every, mask=every < num_experts, other=0), block_choices)
    is_earlier = tl.cumsum(num_tiles, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int32), 0)
    if expert < num_experts:  # the launch has as many tiles as any routing could need
        place = (tile - tl.sum(tl.where(is_earlier, num_tiles, 0), 0)) * block_choices + tl.arange(0, block_choices)
        exists = place < tl.load(sizes + expert)
        num_choices = num_tokens * num_chosen
        choice = tl.load(members + expert * num_tokens + place, mask=exists, other=num_choices)
        source = choice if activation is None else choice // num_chosen
        first_row = expert * (width if activation is None else 2 * width)
        row, live = own_rows(block, width, activation, block_rows)
        sums = tl.zeros([block_choices, block_rows], tl.float32)
        for start in range(0, depth, block_depth):
            k = start + tl.arange(0, block_depth)[None, :]
            places = source[:, None].to(tl.int64) * depth + input_of(planes, expert, k, depth)
            x = tl.load(inputs + places, mask=exists[:, None] & (k < depth), other=0.0)
            weights = widen(load_stored(planes, form, first_row + row, live, start, depth, block_depth), form)
            sums = tl.dot(x, tl.trans(weights.to(x.dtype)), sums, input_precision="ieee")
        own_bias = None if bias is None else bias + first_row
        finish(sums, own_bias, None, out, block, choice.to(tl.int64)[:, None], num_choices, width, activation)


@triton.jit
def _sum_choices_kernel(
    outputs: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    width: tl.constexpr,
    num_chosen: tl.constexpr,
    block: tl.constexpr,
    overlaps: tl.constexpr,
) -> None:
    let_next_start(overlaps)
    wait_for_last(overlaps)
    token = tl.program_id(0).to(tl.int64)
    k = tl.program_id(1) * block + tl.arange(0, block)
    sums = tl.zeros([block], tl.float32)
    for rank in tl.static_range(num_chosen):
        choice = token * num_chosen + rank
        sums += tl.load(shares + choice) * tl.load(outputs + choice * width + k, mask=k < width).to(tl.float32)
    tl.store(out + token * width + k, sums, mask=k < width)


def mix(inputs: Tensor, scores: Tensor, experts: Experts, num_tokens: Tensor) -> Tensor:
    """Rows from `num_tokens` on get no result."""
    choices = routing.choose(scores, experts)
    if len(inputs) == 1:
        return _mix_one(inputs, choices, experts)
    spec = experts.spec
    groups = routing.group(choices, spec.num_experts, num_tokens)
    gated = _project_groups(inputs, groups, experts.gate_up[0], spec.mlp.activation, spec.num_chosen)
    outputs = _project_groups(gated, groups, experts.down[0], None, spec.num_chosen)
    out = inputs.new_empty(inputs.shape)
    width = out.shape[1]
    grid = (len(out), triton.cdiv(width, _SUM_BLOCK))
    gpu.launch(_sum_choices_kernel, grid, outputs, choices.weights, out, width, spec.num_chosen, _SUM_BLOCK)
    return out


def _mix_one(inputs: Tensor, choices: Choices, experts: Experts) -> Tensor:
    spec = experts.spec
    (gate_up,) = experts.gate_up
    (down,) = experts.down
    hidden_size = inputs.shape[1]
    gated = inputs.new_empty(spec.num_chosen, spec.mlp.width)
    block_rows = max(2, one_token_tile(gate_up).num_rows)
    gpu.launch(
        _expert_gate_kernel, (triton.cdiv(gate_up.num_outputs, block_rows), spec.num_chosen),
        inputs, choices.experts, *operands_of(gate_up), gate_up.bias, gated, spec.mlp.width, hidden_size,
        spec.mlp.activation, block_rows, padded_depth(hidden_size), num_warps=8,
    )  # fmt: skip
    out = inputs.new_empty(inputs.shape)
    block_chosen = triton.next_power_of_2(spec.num_chosen)
    block_rows = max(1, one_token_tile(down).num_rows // block_chosen)
    gpu.launch(
        _expert_down_kernel, (triton.cdiv(hidden_size, block_rows),),
        gated, *choices, *operands_of(down), down.bias, out, hidden_size, spec.mlp.width, spec.num_chosen,
        block_chosen, block_rows, padded_depth(spec.mlp.width), num_warps=8,
    )  # fmt: skip
    return out


def _project_groups(
    inputs: Tensor, groups: Groups, matrix: Matrix, activation: Activation | None, num_chosen: int
) -> Tensor:
    """[choices, outputs]"""
    num_experts, num_tokens = groups.members.shape
    num_choices = num_tokens * num_chosen
    tiling = next(each for each in TILINGS if num_tokens <= each.max_tokens)
    width = matrix.num_outputs if activation is None else matrix.num_outputs // 2
    out = inputs.new_empty(num_choices, width)
    # Each group ends in at most one tile that is not full.
    max_tiles = min(num_choices, num_experts + num_choices // tiling.block_choices)
    stage_bytes = tiling.block_depth * (tiling.block_choices + tiling.block_rows) * inputs.itemsize
    gpu.launch(
        _grouped_kernel, (triton.cdiv(matrix.num_outputs, tiling.block_rows), max_tiles),
        inputs, *groups, *operands_of(matrix), matrix.bias, out, num_tokens, width, matrix.num_inputs, activation,
        num_experts, num_chosen, triton.next_power_of_2(num_experts),
        tiling.block_choices, tiling.block_rows, tiling.block_depth,
        num_warps=tiling.num_warps, num_stages=gpu.count_stages(stage_bytes, most=4),
    )  # fmt: skip
    return out
