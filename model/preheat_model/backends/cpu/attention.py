"""Paged attention over KV in the layouts of `kv`.

A query attends to each block of 128 absolute positions by itself, and the blocks' results are merged in
order. Prefill, decode, a context split among threads and a shared prefix thus do the same arithmetic.

A result is `dim` weighted sums, then the highest score and the total weight, padded to a whole vector.
"""

import numpy as np

from preheat_model.backends.cpu.compiling import inline, kernel
from preheat_model.backends.cpu.kv import hadamard, kv_planes, page_words, scales_of
from preheat_model.backends.cpu.program import Instruction, Model, Step, Tile, tile_of
from preheat_model.backends.cpu.tiles import (
    MAX_ROWS,
    panels_at_once,
    times_codes,
    times_float16,
    times_paged_codes,
    times_paged_float16,
)
from preheat_model.backends.cpu.vectors import (
    LANES,
    LOG2_E,
    Pointer,
    exp2,
    floats,
    fma,
    int32s,
    int64s,
    keep_first,
    lane_max,
    lane_sum,
    load,
    maximum,
    splat,
    store,
)
from preheat_model.batch import PAGE_SIZE

BLOCK = 128
TILE_ROWS = 96  # A task has at most this many (token, query head) pairs.
# This is the peak of a block that lies before a query's window. Merging its empty result changes no bit.
_NO_PEAK = -3e38
_CODE_LINE = LANES // 2  # A line of int8 takes this many 16-bit words.
_CODE_PACE = _CODE_LINE + 1  # Prefetching a word more for each line reaches a page's scales too.


def result_size(head_dim: int) -> int:
    return head_dim + LANES


def scratch_size(head_dim: int) -> int:
    return MAX_ROWS * BLOCK + 2 * TILE_ROWS * result_size(head_dim)


@inline
def count_blocks(tile: Tile) -> int:
    return int(-(-(tile.position + tile.num_tokens) // BLOCK))


@inline
def _partial(op: Instruction, model: Model, step: Step, tile: Tile, head: int, block: int) -> Pointer:
    """Results of pieces are [kv heads, blocks, split tokens, group]."""
    query = (head * step.num_blocks + block) * step.num_split_tokens + tile.query
    return floats(model.partials) + query * op.group_size * (op.head_dim + LANES)


@inline
def count_attention_jobs(step: Step) -> int:
    """Whole tiles and pieces: see `planning`."""
    return int(step.num_tiles - step.num_split_tiles + step.num_pieces)


@inline
def _first_block(op: Instruction, position: int) -> int:
    """The earliest block of which a query at this position sees any part."""
    if op.window:
        return int(max(position + 1 - op.window, 0) // BLOCK)
    return 0


@inline
def _is_seen(op: Instruction, step: Step, piece: Tile) -> bool:
    """A shared piece holds queries at many positions."""
    for query in range(piece.query, piece.query + piece.num_tokens):
        if _first_block(op, int64s(step.query_positions)[query]) <= piece.block:
            return True
    return False


@kernel
def attend(op: Instruction, model: Model, step: Step, task: int, scratch: Pointer) -> None:
    head, job = divmod(task, count_attention_jobs(step))
    tile = tile_of(step, step.num_split_tiles + job)
    if step.num_split_tiles + job >= step.num_tiles:
        if _is_seen(op, step, tile):
            results = _partial(op, model, step, tile, head, tile.block)
            _attend_block(op, model, step, tile, head, tile.block, scratch, results)
        return
    merged = scratch + MAX_ROWS * BLOCK
    latest = merged + TILE_ROWS * (op.head_dim + LANES)
    first = _first_block(op, tile.position)
    for block in range(first, count_blocks(tile)):
        _attend_block(op, model, step, tile, head, block, scratch, latest if block > first else merged)
        if block > first:
            _merge(op, tile, block, merged, latest)
    _write_output(op, tile, head, merged)


@kernel
def merge_pieces(op: Instruction, model: Model, step: Step, task: int) -> None:
    head, index = divmod(task, step.num_split_tiles)
    tile = tile_of(step, index)
    first = _first_block(op, tile.position)
    merged = _partial(op, model, step, tile, head, first)
    for block in range(first + 1, count_blocks(tile)):
        _merge(op, tile, block, merged, _partial(op, model, step, tile, head, block))
    _write_output(op, tile, head, merged)


@kernel
def _attend_block(
    op: Instruction, model: Model, step: Step, tile: Tile, head: int, block: int, scores: Pointer, results: Pointer
) -> None:
    dim = op.head_dim
    group = op.group_size
    page_size = page_words(op)
    stride = dim + LANES
    keys, values = kv_planes(op, model, head)
    pages = int32s(tile.pages) + block * (BLOCK // PAGE_SIZE)
    queries = floats(op.source) + (head * step.num_tokens + tile.query) * group * dim
    num_rows = tile.num_tokens * group
    position = tile.position - block * BLOCK

    for row in range(max(-position, 0) * group, num_rows, MAX_ROWS):  # Earlier rows precede the block.
        rows = min(MAX_ROWS, num_rows - row)
        width = panels_at_once(rows)
        length = min(position + (row + rows - 1) // group + 1, BLOCK)
        num_pages = -(-length // PAGE_SIZE)
        for index in range(0, num_pages, width):
            count = min(width, num_pages - index)
            start = pages[index] * page_size
            gap = (pages[index + count - 1] - pages[index]) * page_size
            inputs = queries + row * dim
            target = scores + index * PAGE_SIZE
            if op.has_int8_kv:
                times_codes(rows, count, dim, inputs, dim, keys + start, gap, target, BLOCK, values + start, _CODE_PACE)
            else:
                times_float16(rows, count, dim, inputs, dim, keys + start, gap, target, BLOCK, values + start, LANES)
        if op.has_int8_kv:
            _apply_scales(op, scores, rows, keys, pages, num_pages)
        for member in range(rows):
            visible = min(position + (row + member) // group + 1, BLOCK)
            hidden = 0
            if op.window:
                own_position = int64s(step.query_positions)[tile.query + (row + member) // group]
                hidden = min(own_position + 1 - op.window - block * BLOCK, BLOCK)
            _weigh(scores + member * BLOCK, hidden, visible, length, results + ((row + member) * stride + dim))
        if op.has_int8_kv:
            _apply_scales(op, scores, rows, values, pages, num_pages)
        ahead = keys + (pages[num_pages - 1] + 1) * page_size  # Pages mostly follow one another.
        for k in range(0, dim, width * LANES):
            count = min(width, (dim - k) // LANES)
            target = results + (row * stride + k)
            if op.has_int8_kv:
                times_paged_codes(
                    rows, count, length, scores, BLOCK, values + k * _CODE_LINE, PAGE_SIZE * _CODE_LINE, target, stride,
                    ahead + k // LANES * BLOCK * _CODE_PACE, width * _CODE_PACE, pages, page_size,
                )  # fmt: skip
            else:
                times_paged_float16(
                    rows, count, length, scores, BLOCK, values + k * PAGE_SIZE, PAGE_SIZE * LANES, target, stride,
                    ahead + k * BLOCK, width * LANES, pages, page_size,
                )  # fmt: skip


@inline
def _apply_scales(op: Instruction, scores: Pointer, rows: int, plane: Pointer, pages: Pointer, num_pages: int) -> None:
    """The scales of int8 go on the scores and the weights, which are far fewer than the codes."""
    for index in range(num_pages):
        scales = load(scales_of(plane + pages[index] * page_words(op), op.head_dim))
        for row in range(rows):
            at = scores + (row * BLOCK + index * PAGE_SIZE)
            store(at, load(at) * scales)


@inline
def _weigh(scores: Pointer, hidden: int, visible: int, length: int, summary: Pointer) -> None:
    """Turn scores into weights, zero before `hidden` and from `visible` on, and note their peak and total."""
    for k in range(hidden):
        scores[k] = -np.inf
    for k in range(visible - visible % LANES, length, LANES):
        store(scores + k, keep_first(load(scores + k), visible - k, -np.inf))
    peaks = load(scores)
    for k in range(LANES, length, LANES):
        peaks = maximum(peaks, load(scores + k))
    peak = lane_max(maximum(splat(_NO_PEAK), peaks))
    totals = splat(0)
    for k in range(0, length, LANES):
        weights = exp2(load(scores + k) - splat(peak))
        store(scores + k, weights)
        totals = totals + weights
    store(summary, keep_first(splat(peak), 1, lane_sum(totals)))


@kernel
def _merge(op: Instruction, tile: Tile, block: int, merged: Pointer, latest: Pointer) -> None:
    dim = op.head_dim
    group = op.group_size
    for row in range(max(block * BLOCK - tile.position, 0) * group, tile.num_tokens * group):
        old = merged + row * (dim + LANES)
        new = latest + row * (dim + LANES)
        peak = max(old[dim], new[dim])
        old_share = exp2(splat(old[dim] - peak))
        new_share = exp2(splat(new[dim] - peak))
        for k in range(0, dim + LANES, LANES):  # The total weight is merged like the sums.
            store(old + k, fma(load(old + k), old_share, load(new + k) * new_share))
        old[dim] = peak


@kernel
def _write_output(op: Instruction, tile: Tile, head: int, merged: Pointer) -> None:
    dim = op.head_dim
    group = op.group_size
    token = tile.token
    for row in range(tile.num_tokens * group):
        result = merged + row * (dim + LANES)
        target = floats(op.target) + ((token + row // group) * op.target_width + (head * group + row % group) * dim)
        total = splat(result[dim + 1])
        if op.sinks:
            sink = floats(op.sinks)[head * group + row % group] * LOG2_E
            total = total + exp2(splat(min(sink - result[dim], 126)))
        for k in range(0, dim, LANES):
            store(target + k, load(result + k) / total)
        if op.has_int8_kv:
            hadamard(target, dim)
