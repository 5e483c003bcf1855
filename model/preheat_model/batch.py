"""One step's input to the decoder: pieces of several sequences, laid end to end."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import sub
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

PAGE_SIZE = 16
"""Tokens in a page of KV."""

Indices = NDArray[np.int64]


def pages_for(num_tokens: int) -> int:
    return -(-num_tokens // PAGE_SIZE)


class Chunk(NamedTuple):
    """Positions `start` to `stop` of a sequence whose KV lives in `pages`."""

    start: int
    stop: int
    pages: Sequence[int]
    num_logits: int = 1
    """How many of the last positions need logits."""


@dataclass(frozen=True)
class Batch:
    positions: Indices  # [tokens]
    slots: Indices  # [tokens], where each token's KV goes: page * PAGE_SIZE + offset
    chunk_starts: Indices  # [chunks + 1], the first row of each chunk
    page_table: NDArray[np.int32]  # [chunks, pages], where entries past a chunk's end mean nothing
    logit_rows: Indices  # [logits]

    @classmethod
    def of(cls, chunks: Sequence[Chunk]) -> Self:
        starts, stops, all_pages, num_logits = zip(*chunks, strict=True)
        lengths = list(map(sub, stops, starts))
        width = pages_for(max(stops))
        page_table = np.zeros((len(chunks), width), np.int32)
        for row, pages in enumerate(all_pages):
            page_table[row, : len(pages)] = pages if len(pages) <= width else pages[:width]
        chunk_starts = [0, *accumulate(lengths)]
        # Few kinds of NumPy call, because a step leaves the caches cold, and then each kind costs microseconds.
        owners, shifts = np.array([range(len(chunks)), list(map(sub, starts, chunk_starts))]).repeat(lengths, axis=1)
        positions = np.arange(chunk_starts[-1]) + shifts
        slots = page_table[owners, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
        logit_rows = [
            row for end, count in zip(chunk_starts[1:], num_logits, strict=True) for row in range(end - count, end)
        ]
        return cls(positions, slots, np.array(chunk_starts), page_table, np.array(logit_rows, np.int64))
