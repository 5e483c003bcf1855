"""The products of a mixture of experts. One matrix holds the rows of all experts, one expert after the other.

Which weights a kernel needs depends on the routing, so unlike a projection's it reads none before its wait.
Each token's experts are summed in a fixed order, so a replay gives the same bits.
"""

import sys
from collections.abc import Callable
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from preheat_model.backends.cuda import gpu, routing
from preheat_model.backends.cuda.fused import finish, own_rows, rows_per_program
from preheat_model.backends.cuda.gpu import let_next_start, wait_for_last
from preheat_model.backends.cuda.routing import Choices, Groups
from preheat_model.backends.cuda.weights import load_scales, load_stored, load_weights, padded_depth, sum_products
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
    weight: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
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
    first_row = tl.load(chosen + rank) * (2 * width)
    row, live = own_rows(block, width, activation, block_rows)
    weights = load_stored(weight, first_row + row, live, 0, depth, block_depth)
    factors = None if scales is None else load_scales(scales, first_row + row, live, 0, depth, block_depth)
    k = tl.broadcast_to(tl.arange(0, block_depth)[None, :], block_rows, block_depth)
    sums = sum_products(weights, factors, tl.load(inputs + k, mask=k < depth, other=0.0).to(tl.float32))
    if bias is not None:
        bias += first_row
    finish(sums[None, :], bias, None, out, block, rank, tl.num_programs(1), width, activation)


@triton.jit
def _expert_down_kernel(
    inputs: tl.tensor,
    chosen: tl.tensor,
    shares: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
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
    row = tl.load(chosen + rank, mask=live, other=0) * width + output
    share = tl.load(shares + rank, mask=live, other=0.0)
    weights = load_stored(weight, row, live, 0, depth, block_depth)
    factors = None if scales is None else load_scales(scales, row, live, 0, depth, block_depth)
    sums = sum_products(weights, factors, load_stored(inputs, rank, live, 0, depth, block_depth).to(tl.float32))
    if bias is not None:
        sums += tl.load(bias + row, mask=live, other=0.0).to(tl.float32)
    mixed = tl.sum(tl.reshape(sums * share, block_chosen, block_rows), 0)
    finish(mixed[None, :], None, None, out, tl.program_id(0), 0, 1, width, None)


@triton.jit(do_not_specialize=["num_tokens"])
def _grouped_kernel(
    inputs: tl.tensor,
    sizes: tl.tensor,
    members: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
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
            x = load_stored(inputs, source, exists, start, depth, block_depth)
            weights = load_weights(weight, scales, first_row + row, live, start, depth, block_depth)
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


def stack(load: Callable[[int], Matrix], count: int) -> Matrix:
    """Each expert is copied to its place as it is loaded, so the device never holds a layer's experts twice."""
    first = load(0)

    def room_for(part: Tensor) -> Tensor:
        return part.new_empty(count * len(part), *part.shape[1:])

    stacked = first._replace(
        weight=room_for(first.weight),
        bias=None if first.bias is None else room_for(first.bias),
        scales=None if first.scales is None else room_for(first.scales),
    )
    for expert in range(count):
        own = load(expert) if expert else first
        for whole, part in zip(_tensors(stacked), _tensors(own), strict=True):
            if whole is not None and part is not None:
                whole[expert * len(part) : (expert + 1) * len(part)] = part
    return stacked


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
    block_rows = max(2, rows_per_program(gate_up))
    gpu.launch(
        _expert_gate_kernel, (triton.cdiv(gate_up.num_outputs, block_rows), spec.num_chosen),
        inputs, choices.experts, *_tensors(gate_up), gated, spec.mlp.width, hidden_size, spec.mlp.activation,
        block_rows, padded_depth(hidden_size), num_warps=8,
    )  # fmt: skip
    out = inputs.new_empty(inputs.shape)
    block_chosen = triton.next_power_of_2(spec.num_chosen)
    block_rows = max(1, rows_per_program(down) // block_chosen)
    gpu.launch(
        _expert_down_kernel, (triton.cdiv(hidden_size, block_rows),),
        gated, *choices, *_tensors(down), out, hidden_size, spec.mlp.width, spec.num_chosen,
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
        inputs, *groups, *_tensors(matrix), out, num_tokens, width, matrix.num_inputs, activation,
        num_experts, num_chosen, triton.next_power_of_2(num_experts),
        tiling.block_choices, tiling.block_rows, tiling.block_depth,
        num_warps=tiling.num_warps, num_stages=gpu.count_stages(stage_bytes, most=4),
    )  # fmt: skip
    return out


def _tensors(matrix: Matrix) -> tuple[Tensor | None, ...]:
    return matrix.weight, matrix.bias, matrix.scales
