"""Turns a batch into the interpreter's step: checks its indices, and cuts its attention into tasks.

A tile is a run of one chunk's tokens. A whole tile is one task under each KV head. A split tile is cut into pieces
of one block each, whose results are merged afterwards. Where neighbours start with the same pages,
one piece computes a common block for them all.

The table of tiles lists the split ones, then the whole ones, then the pieces.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from preheat_model.backends.cpu.attention import BLOCK, TILE_ROWS, count_blocks
from preheat_model.backends.cpu.compiling import entry_point, inline, kernel
from preheat_model.backends.cpu.program import STEP, TILE_BYTES, Model, Step, Tile, model_at, step_at, tile_of
from preheat_model.backends.cpu.vectors import int32s, int64s
from preheat_model.batch import PAGE_SIZE, Indices

_JOBS_PER_THREAD = 4  # With fewer whole tiles and heads than this, threads would idle.
_DECODING_TOKENS = 8  # A chunk this short is a stream's next token and its drafts.
_STEP_BYTES = STEP.itemsize


def max_split_tokens(num_threads: int, num_kv_heads: int, group_size: int, max_logit_rows: int) -> int:
    """Enough for a step that only decodes, and for the largest step that has too few jobs."""
    return max(max_logit_rows, _JOBS_PER_THREAD * num_threads // num_kv_heads * (TILE_ROWS // group_size))


@entry_point
def plan(
    model_address: int,
    token_ids: Indices,
    positions: Indices,
    slots: Indices,
    chunk_starts: Indices,
    page_table: NDArray[np.int32],
    logit_rows: Indices,
) -> tuple[Indices, int]:
    """Memory that starts with a `STEP`, and its address. The step points into the arguments."""
    model = model_at(model_address)
    num_tokens = len(token_ids)
    # The kernels follow raw addresses, so this is the last place to stop a stray index.
    if not (
        len(positions) == num_tokens <= model.max_step_tokens
        and len(logit_rows) <= model.max_logit_rows
        and _all_below(token_ids, model.vocab_size)
        and _all_below(positions, model.max_context)
        and _all_below(page_table, model.num_pages)
    ):
        raise IndexError("the batch exceeds the back end's limits")

    num_tiles = 0
    tile_tokens = TILE_ROWS // model.group_size
    for chunk in range(len(page_table)):
        num_tiles += -(-(chunk_starts[chunk + 1] - chunk_starts[chunk]) // tile_tokens)
    num_blocks = -(-page_table.shape[1] * PAGE_SIZE // BLOCK)
    counter_bytes = 8 * (model.num_threads + 1) * model.program_length
    size = _STEP_BYTES + counter_bytes + 2 * 8 * num_tokens + TILE_BYTES * num_tiles * (1 + num_blocks)
    memory = np.zeros(size // 8, np.int64)
    address = np.int64(memory.ctypes.data)

    step = step_at(address)
    step.counters = address + _STEP_BYTES
    step.query_rows = step.counters + counter_bytes
    step.query_positions = step.query_rows + 8 * num_tokens
    step.tiles = step.query_positions + 8 * num_tokens
    step.num_tokens = num_tokens
    step.num_logit_rows = len(logit_rows)
    step.num_blocks = num_blocks
    step.token_ids = token_ids.ctypes.data
    step.positions = positions.ctypes.data
    step.slots = slots.ctypes.data
    step.logit_rows = logit_rows.ctypes.data
    step.num_tiles = num_tiles
    _cut_into_tiles(model, step, chunk_starts, page_table)
    _place_queries(step)
    _cut_into_pieces(model, step)
    return memory, int(address)


@inline
def _all_below(indices: NDArray[Any], limit: int) -> bool:
    within = True
    for index in indices.flat:
        within &= 0 <= index < limit
    return within


@kernel
def _cut_into_tiles(model: Model, step: Step, chunk_starts: Indices, page_table: NDArray[np.int32]) -> None:
    few_jobs = step.num_tiles * model.num_kv_heads < _JOBS_PER_THREAD * model.num_threads
    tile_tokens = TILE_ROWS // model.group_size
    last_free = step.num_tiles - 1
    for chunk in range(len(page_table)):
        first = chunk_starts[chunk]
        stop = chunk_starts[chunk + 1]
        for token in range(first, stop, tile_tokens):
            count = min(tile_tokens, stop - token)
            position = int64s(step.positions)[token]
            is_split = (
                (few_jobs or stop - first <= _DECODING_TOKENS)
                and position + count > BLOCK
                and step.num_split_tokens + count <= model.max_split_tokens
            )
            tile = tile_of(step, step.num_split_tiles if is_split else last_free)
            tile.token = token
            tile.num_tokens = count
            tile.position = position
            tile.pages = np.int64(page_table.ctypes.data) + chunk * page_table.strides[0]
            if is_split:
                step.num_split_tiles += 1
                step.num_split_tokens += count
            else:
                last_free -= 1


@inline
def _count_seen_pages(tile: Tile) -> int:
    """Pages that every token of the tile sees in full."""
    return int((tile.position + 1) // PAGE_SIZE)


@kernel
def _count_common_pages(first: Tile, second: Tile) -> int:
    count = 0
    limit = min(_count_seen_pages(first), _count_seen_pages(second))
    while count < limit and int32s(first.pages)[count] == int32s(second.pages)[count]:
        count += 1
    return count


@kernel
def _place_queries(step: Step) -> None:
    """Queries are stored in the order of the tiles, so that a piece finds those of its tiles side by side."""
    query = 0
    for index in range(step.num_tiles):
        tile = tile_of(step, index)
        tile.query = query
        for token in range(tile.token, tile.token + tile.num_tokens):
            int64s(step.query_rows)[token] = query
            int64s(step.query_positions)[query] = int64s(step.positions)[token]
            query += 1


@kernel
def _cut_into_pieces(model: Model, step: Step) -> None:
    tile_tokens = TILE_ROWS // model.group_size
    for index in range(1, step.num_split_tiles):
        before = tile_of(step, index - 1)
        tile = tile_of(step, index)
        if before.query // tile_tokens == tile.query // tile_tokens:  # This bounds the size of a piece.
            tile.block = _count_common_pages(before, tile) * PAGE_SIZE // BLOCK
    for index in range(step.num_split_tiles):
        tile = tile_of(step, index)
        for block in range(tile.block, count_blocks(tile)):
            piece = tile_of(step, step.num_tiles + step.num_pieces)
            piece.pages = tile.pages
            piece.query = tile.query
            piece.num_tokens = tile.num_tokens
            piece.position = tile.position
            piece.block = block
            for follower in range(index + 1, step.num_split_tiles):
                if tile_of(step, follower).block <= block:
                    break
                piece.num_tokens += tile_of(step, follower).num_tokens
            step.num_pieces += 1
