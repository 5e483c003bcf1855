"""Cuts a step's attention into pieces, each of which is one program for each KV head.

A tile is a run of tokens that attend to one range of keys. Neighbouring chunks that start with the same pages make
one tile for that prefix, so it is read once for all of them. Long tiles are cut into pieces until the GPU is full.
A token that is in several pieces gets a part from each, and its parts are merged by their log-sum-exp.
Under a window, a tile has only the keys that one of its tokens sees.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from preheat_model.batch import PAGE_SIZE, Batch, Indices

KEY_BLOCK = 64
MIN_SHARED_KEYS = 128
_MAX_NESTING = 4  # such as a system prompt, a task, a history, and the choices of one request
_MAX_SHARING_TOKENS = 512  # of a step, from its first. Streams come first, and a long chunk fills its own tiles.
_WAVES = 4


Tile = tuple[int, int, int, int, int, bool]
"""Where its chunk's row starts in the page table; its first token; how many; its first key; the key after its last;
and whether its tokens attend to other keys as well. A named tuple would cost several times as much to make.
"""

Piece = tuple[int, int, int, int, int, int]
"""Its tile's first five fields, with its own keys, and then the part that its first token gets.

Parts count from 1. A piece with none covers all that its tokens see, and writes their results itself.
"""


class TileSize(NamedTuple):
    num_tokens: int
    wave: int
    """How many such pieces keep the GPU busy."""

    def count_wanted(self, num_tiles: int) -> int:
        """A few tiles are cut to fill one wave. Many are cut finer, so that none runs on long after the others."""
        return self.wave if 2 * num_tiles <= self.wave else _WAVES * self.wave


class Plan(NamedTuple):
    pieces: tuple[list[Piece], ...]
    """For each size of tile, the longest first."""
    parts: Indices
    """Those of the first token, then those of the second, and so on."""
    num_parts: Indices  # [up to the last token that has any]


NO_PLAN = Plan(([], []), np.zeros(0, np.int64), np.zeros(0, np.int64))


def max_parts(sizes: Sequence[TileSize]) -> int:
    from_cuts = sum(_WAVES * size.wave * size.num_tokens for size in sizes)
    return 1 + _MAX_SHARING_TOKENS * (_MAX_NESTING + 1) + from_cuts


def plan_attention(
    batch: Batch, sizes: Sequence[TileSize], taken: Sequence[range] = (), window: int | None = None
) -> Plan:
    """`sizes` go from small to large. `taken` lists, in order, the runs of tokens that something else attends for."""
    small, large = sizes
    tiles: tuple[list[Tile], list[Tile]] = ([], [])
    all_tiles = _tiles(batch, large.num_tokens, taken)
    if window:
        all_tiles = _within_window(all_tiles, batch.positions.tolist(), window)
    for tile in all_tiles:
        tiles[tile[2] > small.num_tokens].append(tile)
    owners: list[int] = []
    pieces = tuple(_cut(some, size, owners) for some, size in zip(tiles, sizes, strict=True))
    tokens = np.array(owners, np.int64)
    return Plan(pieces, tokens.argsort(kind="stable") + 1, np.bincount(tokens))


def _tiles(batch: Batch, max_tokens: int, taken: Sequence[range]) -> Iterator[Tile]:
    starts = batch.chunk_starts.tolist()
    width = batch.page_table.shape[1]
    positions = batch.positions[batch.chunk_starts[:-1]].tolist()
    covered = [0] * len(positions)
    for first, last, start, stop in _shared_prefixes(batch, taken[0].start if taken else _MAX_SHARING_TOKENS):
        covered[first:last] = [stop] * (last - first)
        for token in range(starts[first], starts[last], max_tokens):
            yield first * width, token, min(max_tokens, starts[last] - token), start, stop, True
    for chunk, (first, last) in enumerate(pairwise(starts)):
        if last - first == 1:  # a stream's next token, as most are
            yield chunk * width, first, 1, covered[chunk], positions[chunk] + 1, covered[chunk] > 0
            continue
        for run in _without(range(first, last), taken):
            for token in run[::max_tokens]:
                count = min(max_tokens, run.stop - token)
                stop = positions[chunk] + token - first + count
                yield chunk * width, token, count, covered[chunk], stop, covered[chunk] > 0


def _within_window(tiles: Iterable[Tile], positions: list[int], window: int) -> Iterator[Tile]:
    for pages, first, num_tokens, start, stop, is_partial in tiles:
        first_seen = min(positions[first : first + num_tokens]) + 1 - window
        if first_seen < stop:
            yield pages, first, num_tokens, max(start, first_seen), stop, is_partial


def _without(tokens: range, taken: Sequence[range]) -> Iterator[range]:
    inside = [run for run in taken if run.start in tokens]
    edges = [tokens.start, *(edge for run in inside for edge in (run.start, run.stop)), tokens.stop]
    return map(range, edges[::2], edges[1::2])


def _shared_prefixes(batch: Batch, num_tokens: int) -> Iterator[tuple[int, int, int, int]]:
    """(first chunk, last chunk + 1, first key, last key + 1) among the first tokens, outer prefixes first."""
    count = int(batch.chunk_starts.searchsorted(min(num_tokens, _MAX_SHARING_TOKENS), "right")) - 1
    table = batch.page_table[:count]
    num_past = batch.positions[batch.chunk_starts[:count]]
    if count < 2 or not (table[1:, 0] == table[:-1, 0]).any():
        return
    differs = table[1:] != table[:-1]
    num_equal = np.where(differs.any(1), differs.argmax(1), table.shape[1]) * PAGE_SIZE
    common = np.minimum(num_equal, np.minimum(num_past[1:], num_past[:-1])).tolist()  # of each chunk and the next
    groups = [(0, count, 0, 0)]
    while groups:
        first, last, start, depth = groups.pop()
        between = common[first : last - 1]
        if not between or depth == _MAX_NESTING or max(between) < start + MIN_SHARED_KEYS:
            continue
        if (stop := min(between)) >= start + MIN_SHARED_KEYS:
            yield first, last, start, stop
            start = stop
            depth += 1
        edges = [index for index, length in enumerate(between, first + 1) if length < start + MIN_SHARED_KEYS]
        groups += ((left, right, start, depth) for left, right in pairwise([first, *edges, last]))


def _cut(tiles: list[Tile], size: TileSize, owners: list[int]) -> list[Piece]:
    """`owners` gets the token of each new part."""
    total = sum([tile[4] - tile[3] for tile in tiles])
    wanted = size.count_wanted(len(tiles))
    pieces = []
    for pages, first, num_tokens, start, stop, is_partial in tiles:
        count = (stop - start) * wanted // total or 1
        step = -((start - stop) // (count * KEY_BLOCK)) * KEY_BLOCK
        if stop - start <= step and not is_partial:
            pieces.append((pages, first, num_tokens, start, stop, 0))
            continue
        for key in range(start, stop, step):
            pieces.append((pages, first, num_tokens, key, min(key + step, stop), len(owners) + 1))
            owners += range(first, first + num_tokens)
    return sorted(pieces, key=lambda piece: piece[3] - piece[4])
