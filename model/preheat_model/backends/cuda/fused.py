"""Projections of a few tokens, each in one kernel with the norm before it and the gate or the residual after it.

They are bound by reading the weights, and ask for the first of them before their input exists.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from preheat_model.backends.cuda import gpu
from preheat_model.backends.cuda.codes import operands_of
from preheat_model.backends.cuda.gpu import let_next_start, wait_for_last
from preheat_model.backends.cuda.outputs import finish, own_rows
from preheat_model.backends.cuda.weights import (
    input_of,
    load_inputs,
    load_stored,
    padded_depth,
    sum_runs,
    widen,
)
from preheat_model.backends.operands import Matrix, Norm
from preheat_model.backends.packed import Packed, low_bits
from preheat_model.spec import Activation

MAX_TOKENS = 16
MAX_PACKED_TOKENS = 256
"""Past this a product is bound by arithmetic, so the weights are expanded once and left to cuBLAS."""

_BYTES_PER_PROGRAM = 16384
_PART_BLOCK_DEPTH = 128
_MIN_PART_DEPTH = 3 * _PART_BLOCK_DEPTH  # with fewer rounds, the loads would not be pipelined


class Tile(NamedTuple):
    num_rows: int
    depth: int
    num_warps: int


class Projection(NamedTuple):
    matrix: Matrix
    norm: Norm | None = None
    activation: Activation | None = None
    """With one, the matrix has a gate's rows and then the up projection's."""
    residual: Tensor | None = None


@triton.jit
def _one_token_kernel(
    inputs: tl.tensor,
    norm: tl.tensor,
    planes: tl.tuple,
    form: tl.constexpr,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    eps: float,
    width: tl.constexpr,
    depth: tl.constexpr,
    activation: tl.constexpr,
    block_rows: tl.constexpr,
    block_depth: tl.constexpr,
    overlaps: tl.constexpr,
) -> None:
    """The first block of weights is in registers by the time that the input arrives."""
    let_next_start(overlaps)
    row, live = own_rows(tl.program_id(0), width, activation, block_rows)
    stored = load_stored(planes, form, row, live, 0, depth, block_depth)
    if norm is not None:
        gains = load_inputs(norm, planes, form, 0, 0, depth, block_rows, block_depth)
    wait_for_last(overlaps)

    sums = 0.0
    squares = 0.0
    for start in tl.static_range(0, depth, block_depth):
        x = load_inputs(inputs, planes, form, 0, start, depth, block_rows, block_depth)
        if norm is not None:  # every program repeats it, which costs less than a kernel of its own
            squares += x * x
            x *= gains
        current = stored
        if start + block_depth < depth:
            stored = load_stored(planes, form, row, live, start + block_depth, depth, block_depth)
            if norm is not None:
                gains = load_inputs(norm, planes, form, 0, start + block_depth, depth, block_rows, block_depth)
        sums += sum_runs(current, form, x)
    sums = tl.sum(sums, 1)
    if norm is not None:
        sums *= tl.rsqrt(tl.sum(squares, 1) / depth + eps)
    finish(sums[None, :], bias, residual, out, tl.program_id(0), 0, 1, width, activation)


@triton.jit(do_not_specialize=["num_tokens"])
def _tokens_kernel(
    inputs: tl.tensor,
    norm: tl.tensor,
    planes: tl.tuple,
    form: tl.constexpr,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    eps: float,
    width: tl.constexpr,
    depth: tl.constexpr,
    activation: tl.constexpr,
    num_tokens: int,
    parts: tl.tensor,
    part_depth: tl.constexpr,
    block_tokens: tl.constexpr,
    block_rows: tl.constexpr,
    block_depth: tl.constexpr,
    overlaps: tl.constexpr,
) -> None:
    """With `parts`, a program covers only a part of the depth, and `_sum_parts_kernel` finishes the work."""
    let_next_start(overlaps)
    # Programs that read the same weights are neighbours, so all but the first find them in the cache.
    token = (tl.program_id(0) * block_tokens + tl.arange(0, block_tokens))[:, None]
    block = tl.program_id(1)
    row, live = own_rows(block, width, activation, block_rows)
    base = 0 if parts is None else tl.program_id(2) * part_depth
    first = widen(load_stored(planes, form, row, live, base, depth, block_depth), form)
    wait_for_last(overlaps)

    sums = tl.zeros([block_tokens, block_rows], tl.float32)
    squares = tl.zeros([block_tokens], tl.float32)
    inputs += token * depth
    exists = token < num_tokens
    sums, squares = _accumulate(sums, squares, first, planes, inputs, norm, exists, base, depth)
    for offset in range(block_depth, part_depth, block_depth):
        weights = widen(load_stored(planes, form, row, live, base + offset, depth, block_depth), form)
        sums, squares = _accumulate(sums, squares, weights, planes, inputs, norm, exists, base + offset, depth)
    if parts is not None:
        sums_at, squares_at = _places_of_part(
            parts, block, tl.program_id(2), tl.num_programs(2), block_tokens, block_rows
        )
        tl.store(sums_at, sums)
        tl.store(squares_at, squares)
    else:
        if norm is not None:
            sums *= tl.rsqrt(squares / depth + eps)[:, None]
        finish(sums, bias, residual, out, block, token, num_tokens, width, activation)


@triton.jit
def _places_of_part(
    parts: tl.tensor,
    block: tl.tensor,
    part: tl.tensor,
    num_parts: tl.tensor,
    block_tokens: tl.constexpr,
    block_rows: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """`parts` is [blocks, parts, block_tokens * (block_rows + 1)]: the sums, then each token's sum of squares."""
    start = parts + (block * num_parts + part) * block_tokens * (block_rows + 1)
    token = tl.arange(0, block_tokens)
    sums = start + token[:, None] * block_rows + tl.arange(0, block_rows)[None, :]
    return sums, start + block_tokens * block_rows + token


@triton.jit(do_not_specialize=["num_tokens"])
def _sum_parts_kernel(
    parts: tl.tensor,
    norm: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    eps: float,
    width: tl.constexpr,
    depth: tl.constexpr,
    activation: tl.constexpr,
    num_tokens: int,
    num_parts: tl.constexpr,
    block_tokens: tl.constexpr,
    block_rows: tl.constexpr,
    overlaps: tl.constexpr,
) -> None:
    """The parts are added in order, so a replay gives the same bits."""
    let_next_start(overlaps)
    wait_for_last(overlaps)
    block = tl.program_id(0)
    sums = tl.zeros([block_tokens, block_rows], tl.float32)
    squares = tl.zeros([block_tokens], tl.float32)
    for part in tl.static_range(num_parts):
        sums_at, squares_at = _places_of_part(parts, block, part, num_parts, block_tokens, block_rows)
        sums += tl.load(sums_at)
        squares += tl.load(squares_at)
    if norm is not None:
        sums *= tl.rsqrt(squares / depth + eps)[:, None]
    finish(sums, bias, residual, out, block, tl.arange(0, block_tokens)[:, None], num_tokens, width, activation)


@triton.jit
def _accumulate(
    sums: tl.tensor,
    squares: tl.tensor,
    weights: tl.tensor,
    planes: tl.tuple,
    inputs: tl.tensor,
    norm: tl.tensor,
    exists: tl.tensor,
    start: tl.tensor,
    depth: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    k = start + tl.arange(0, weights.shape[1])[None, :]
    x = tl.load(inputs + input_of(planes, 0, k, depth), mask=exists & (k < depth), other=0.0)
    if norm is not None:
        squares += tl.sum(x.to(tl.float32) * x.to(tl.float32), 1)
        x *= tl.load(norm + input_of(planes, 0, k, depth), mask=k < depth, other=0.0)
    return tl.dot(x, tl.trans(weights.to(x.dtype)), sums, input_precision="ieee"), squares


def one_token_tile(matrix: Matrix) -> Tile:
    """A program of floats holds whole rows. With codes, a thread takes 16 bytes of each row, for the same inputs."""
    depth = padded_depth(matrix.num_inputs)
    if not isinstance(matrix.weight, Packed):
        return Tile(max(_BYTES_PER_PROGRAM // (depth * matrix.weight.itemsize), 1), depth, 8)
    depth_per_warp = 32 * 128 // low_bits(matrix.weight.coding.bits)
    num_warps = min(max(depth // depth_per_warp, 1), 4)
    return Tile(8, min(depth, num_warps * depth_per_warp), num_warps)


def can_project(inputs: Tensor, matrix: Matrix) -> bool:
    return len(inputs) <= (MAX_PACKED_TOKENS if isinstance(matrix.weight, Packed) else MAX_TOKENS)


def project(inputs: Tensor, projection: Projection) -> Tensor:
    matrix, _, activation, residual = projection
    norm, eps = projection.norm or (None, 0.0)
    num_tokens, depth = inputs.shape
    num_rows = matrix.num_outputs
    rows_per_output = 1 if activation is None else 2
    out = inputs.new_empty(num_tokens, num_rows // rows_per_output)
    operands = (inputs, norm, *operands_of(matrix), matrix.bias, residual, out, eps, out.shape[1], depth, activation)
    if num_tokens == 1:
        block_rows, block_depth, num_warps = one_token_tile(matrix)
        block_rows = max(block_rows, rows_per_output)
        grid = (triton.cdiv(num_rows, block_rows),)
        gpu.launch(_one_token_kernel, grid, *operands, block_rows, block_depth, num_warps=num_warps)
        return out
    block_tokens, block_rows, block_depth = (16, 64, 256) if num_tokens <= MAX_TOKENS else (64, 64, 128)
    block_depth = min(block_depth, padded_depth(depth))
    num_blocks = triton.cdiv(num_rows, block_rows)
    part_depth = _part_depth(depth, num_blocks) if num_tokens <= block_tokens else depth
    num_parts = triton.cdiv(depth, part_depth)
    parts = None
    if num_parts > 1:
        block_depth = _PART_BLOCK_DEPTH
        parts = inputs.new_empty(num_blocks, num_parts, block_tokens * (block_rows + 1), dtype=torch.float32)
    stage_bytes = block_depth * (block_tokens + block_rows) * inputs.itemsize
    gpu.launch(
        _tokens_kernel, (triton.cdiv(num_tokens, block_tokens), num_blocks, num_parts),
        *operands, num_tokens, parts, part_depth, block_tokens, block_rows, block_depth,
        num_stages=gpu.count_stages(stage_bytes, most=5),
    )  # fmt: skip
    if parts is not None:
        gpu.launch(
            _sum_parts_kernel, (num_blocks,),
            parts, norm, matrix.bias, residual, out, eps, out.shape[1], depth, activation,
            num_tokens, num_parts, block_tokens, block_rows,
        )  # fmt: skip
    return out


def _part_depth(depth: int, num_blocks: int) -> int:
    """A matrix of few rows is also cut along its depth, so that most of the GPU's processors read it."""
    num_parts = min(gpu.current().num_processors // num_blocks, depth // _MIN_PART_DEPTH)
    if num_parts < 2:
        return depth
    return int(triton.cdiv(depth, num_parts * _PART_BLOCK_DEPTH)) * _PART_BLOCK_DEPTH
