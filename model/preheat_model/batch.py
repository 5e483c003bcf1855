"""One step's input to the decoder: pieces of several sequences, laid end to end."""

from collections.abc import Sequence
from dataclasses import dataclass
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
    page_table: NDArray[np.int32]  # [chunks, pages], padded with zeros
    logit_rows: Indices  # [logits]

    @classmethod
    def of(cls, chunks: Sequence[Chunk]) -> Self:
        page_table = np.zeros((len(chunks), pages_for(max(chunk.stop for chunk in chunks))), np.int32)
        chunk_starts, logit_rows = [0], list[int]()
        for row, (start, stop, pages, num_logits) in zip(page_table, chunks, strict=True):
            row[: pages_for(stop)] = pages[: pages_for(stop)]
            chunk_starts.append(chunk_starts[-1] + stop - start)
            logit_rows += range(chunk_starts[-1] - num_logits, chunk_starts[-1])
        starts = np.array(chunk_starts)
        owners = np.arange(len(chunks)).repeat(starts[1:] - starts[:-1])
        positions = np.arange(starts[-1]) + (np.array([chunk.start for chunk in chunks]) - starts[:-1])[owners]
        slots = page_table[owners, positions // PAGE_SIZE].astype(np.int64) * PAGE_SIZE + positions % PAGE_SIZE
        return cls(positions, slots, starts, page_table, np.array(logit_rows, np.int64))

    def query_tiles(self, max_tokens: int) -> Indices:
        """[tiles, 3]: each chunk cut into runs of at most `max_tokens`, as (chunk, first row, rows)."""
        starts = self.chunk_starts.tolist()
        return np.array(
            [
                (chunk, row, min(max_tokens, starts[chunk + 1] - row))
                for chunk in range(len(starts) - 1)
                for row in range(starts[chunk], starts[chunk + 1], max_tokens)
            ]
        )
