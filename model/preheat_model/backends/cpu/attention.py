"""Paged attention over float16 KV.

A query attends to each block of 128 absolute positions by itself, and the blocks' results are merged in
order. Prefill, decode, a context split among threads and a shared prefix thus do the same arithmetic.

Both halves of a page are panels for `tiles`. Keys are [dim, 16 tokens]; values are [dim / 16, 16 tokens, 16].
A result is `dim` weighted sums, then the highest score and the total weight, padded to a whole vector.
"""

import math

import numpy as np
from numba import float32

from preheat_model.backends.cpu.compiling import inline, kernel
from preheat_model.backends.cpu.dense import rms_norm
from preheat_model.backends.cpu.program import Instruction, Model, Step, Tile, tile_of
from preheat_model.backends.cpu.tiles import MAX_ROWS, panels_at_once, times_float16, times_paged
from preheat_model.backends.cpu.vectors import (
    LANES,
    LOG2_E,
    Pointer,
    exp2,
    floats,
    fma,
    halves,
    int32s,
    int64s,
    keep_first,
    lane_max,
    lane_sum,
    load,
    maximum,
    splat,
    store,
    to_float16,
)
from preheat_model.batch import PAGE_SIZE

BLOCK = 128
TILE_ROWS = 96  # the most (token, query head) pairs in one task


def result_size(head_dim: int) -> int:
    return head_dim + LANES


def scratch_size(head_dim: int) -> int:
    return MAX_ROWS * BLOCK + 2 * TILE_ROWS * result_size(head_dim)


@inline
def _planes(op: Instruction, model: Model, head: int) -> tuple[Pointer, Pointer]:
    """Where one KV head's pages of keys and of values begin."""
    plane = model.num_pages * PAGE_SIZE * model.head_dim
    return halves(op.kv) + head * plane, halves(op.kv) + (model.num_kv_heads + head) * plane


@inline
def _rotate(source: Pointer, norm: int, rotation: Pointer, target: Pointer, scale: float, model: Model) -> None:
    if norm:
        rms_norm(source, floats(norm), source, model.head_dim, model.norm_eps)
    half = model.head_dim // 2
    for k in range(half):
        low, high, cos, sin = source[k], source[half + k], rotation[k], rotation[half + k]
        target[k] = (low * cos - high * sin) * scale
        target[half + k] = (high * cos + low * sin) * scale


@kernel
def rotate_and_store(op: Instruction, model: Model, step: Step, task: int, scratch: Pointer) -> None:
    """One token and one KV head. Queries come out as [kv heads, query rows, group, dim], scaled for exp2."""
    head, token = divmod(task, step.num_tokens)
    dim, group, num_kv_heads = model.head_dim, model.group_size, model.num_kv_heads
    qkv = floats(op.source) + token * op.source_width
    rotation = floats(model.rotations) + int64s(step.positions)[token] * dim
    scale = float32(LOG2_E / math.sqrt(dim))
    query = head * step.num_tokens + int64s(step.query_rows)[token]
    for member in range(group):
        target = floats(op.target) + (query * group + member) * dim
        _rotate(qkv + (head * group + member) * dim, op.weights, rotation, target, scale, model)
    key = qkv + (num_kv_heads * group + head) * dim
    _rotate(key, op.extra, rotation, scratch, float32(1), model)

    page, offset = divmod(int64s(step.slots)[token], PAGE_SIZE)
    keys, values = _planes(op, model, head)
    keys, values = keys + (page * PAGE_SIZE * dim + offset), values + (page * PAGE_SIZE * dim + offset * LANES)
    value = key + num_kv_heads * dim
    for k in range(dim):
        keys[k * PAGE_SIZE] = to_float16(scratch[k])
    for k in range(0, dim, LANES):
        for lane in range(LANES):
            values[k * PAGE_SIZE + lane] = to_float16(value[k + lane])


@inline
def count_blocks(tile: Tile) -> int:
    return int(-(-(tile.position + tile.num_tokens) // BLOCK))


@inline
def _partial(model: Model, step: Step, tile: Tile, head: int, block: int) -> Pointer:
    """Results of pieces are [kv heads, blocks, split tokens, group]."""
    query = (head * step.num_blocks + block) * step.num_split_tokens + tile.query
    return floats(model.partials) + query * model.group_size * (model.head_dim + LANES)


@inline
def count_attention_jobs(step: Step) -> int:
    """Whole tiles and pieces: see `planning`."""
    return int(step.num_tiles - step.num_split_tiles + step.num_pieces)


@kernel
def attend(op: Instruction, model: Model, step: Step, task: int, scratch: Pointer) -> None:
    head, job = divmod(task, count_attention_jobs(step))
    tile = tile_of(step, step.num_split_tiles + job)
    if step.num_split_tiles + job >= step.num_tiles:
        _attend_block(op, model, step, tile, head, tile.block, scratch, _partial(model, step, tile, head, tile.block))
        return
    merged = scratch + MAX_ROWS * BLOCK
    latest = merged + TILE_ROWS * (model.head_dim + LANES)
    for block in range(count_blocks(tile)):
        _attend_block(op, model, step, tile, head, block, scratch, latest if block else merged)
        if block:
            _merge(model, tile, block, merged, latest)
    _write_output(op, model, tile, head, merged)


@kernel
def merge_pieces(op: Instruction, model: Model, step: Step, task: int) -> None:
    head, index = divmod(task, step.num_split_tiles)
    tile = tile_of(step, index)
    merged = _partial(model, step, tile, head, 0)
    for block in range(1, count_blocks(tile)):
        _merge(model, tile, block, merged, _partial(model, step, tile, head, block))
    _write_output(op, model, tile, head, merged)


@kernel
def _attend_block(
    op: Instruction, model: Model, step: Step, tile: Tile, head: int, block: int, scores: Pointer, results: Pointer
) -> None:
    dim, group = model.head_dim, model.group_size
    page_size, stride = PAGE_SIZE * dim, dim + LANES
    keys, values = _planes(op, model, head)
    pages = int32s(tile.pages) + block * (BLOCK // PAGE_SIZE)
    queries = floats(op.source) + (head * step.num_tokens + tile.query) * group * dim
    num_rows, position = tile.num_tokens * group, tile.position - block * BLOCK

    for row in range(max(-position, 0) * group, num_rows, MAX_ROWS):  # earlier rows precede the block
        rows = min(MAX_ROWS, num_rows - row)
        width = panels_at_once(rows)
        length = min(position + (row + rows - 1) // group + 1, BLOCK)
        num_pages = -(-length // PAGE_SIZE)
        for index in range(0, num_pages, width):
            count = min(width, num_pages - index)
            start, gap = pages[index] * page_size, (pages[index + count - 1] - pages[index]) * page_size
            inputs, target = queries + row * dim, scores + index * PAGE_SIZE
            times_float16(rows, count, dim, inputs, dim, keys + start, gap, target, BLOCK, values + start, LANES)
        for member in range(rows):
            visible = min(position + (row + member) // group + 1, BLOCK)
            _weigh(scores + member * BLOCK, visible, length, results + ((row + member) * stride + dim))
        ahead = keys + (pages[num_pages - 1] + 1) * page_size  # pages mostly follow one another
        for k in range(0, dim, width * LANES):
            count, panel, target = min(width, (dim - k) // LANES), values + k * PAGE_SIZE, results + (row * stride + k)
            times_paged(
                rows, count, length, scores, BLOCK, panel, PAGE_SIZE * LANES, target, stride,
                ahead + k * BLOCK, width * LANES, pages, page_size,
            )  # fmt: skip


@inline
def _weigh(scores: Pointer, visible: int, length: int, summary: Pointer) -> None:
    """Turn scores into weights, zero from `visible` to `length`, and note their peak and total."""
    for k in range(visible - visible % LANES, length, LANES):
        store(scores + k, keep_first(load(scores + k), visible - k, -np.inf))
    peaks = load(scores)
    for k in range(LANES, length, LANES):
        peaks = maximum(peaks, load(scores + k))
    peak, totals = lane_max(peaks), splat(0)
    for k in range(0, length, LANES):
        weights = exp2(load(scores + k) - splat(peak))
        store(scores + k, weights)
        totals = totals + weights
    store(summary, keep_first(splat(peak), 1, lane_sum(totals)))


@kernel
def _merge(model: Model, tile: Tile, block: int, merged: Pointer, latest: Pointer) -> None:
    dim, group = model.head_dim, model.group_size
    for row in range(max(block * BLOCK - tile.position, 0) * group, tile.num_tokens * group):
        old, new = merged + row * (dim + LANES), latest + row * (dim + LANES)
        peak = max(old[dim], new[dim])
        old_share, new_share = exp2(splat(old[dim] - peak)), exp2(splat(new[dim] - peak))
        for k in range(0, dim + LANES, LANES):  # the total weight merges like the sums
            store(old + k, fma(load(old + k), old_share, load(new + k) * new_share))
        old[dim] = peak


@kernel
def _write_output(op: Instruction, model: Model, tile: Tile, head: int, merged: Pointer) -> None:
    dim, group, token = model.head_dim, model.group_size, tile.token
    for row in range(tile.num_tokens * group):
        result = merged + row * (dim + LANES)
        target = floats(op.target) + ((token + row // group) * op.target_width + (head * group + row % group) * dim)
        for k in range(0, dim, LANES):
            store(target + k, load(result + k) / splat(result[dim + 1]))
