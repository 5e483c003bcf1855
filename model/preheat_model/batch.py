"""One step's input to the decoder: pieces of several sequences, laid end to end."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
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
        # Plain Python, because a step leaves the caches cold, and then each kind of NumPy call costs microseconds.
        page_table = np.zeros((len(chunks), pages_for(max(chunk.stop for chunk in chunks))), np.int32)
        positions, slots, chunk_starts, logit_rows = list[int](), list[int](), [0], list[int]()
        for index, (start, stop, pages, num_logits) in enumerate(chunks):
            num_pages = pages_for(stop)
            page_table[index, :num_pages] = pages[:num_pages]
            positions += range(start, stop)
            for page in range(start // PAGE_SIZE, num_pages):
                shift = (pages[page] - page) * PAGE_SIZE
                slots += range(max(start, page * PAGE_SIZE) + shift, min(stop, (page + 1) * PAGE_SIZE) + shift)
            chunk_starts.append(len(positions))
            logit_rows += range(len(positions) - num_logits, len(positions))
        indices = partial(np.array, dtype=np.int64)
        return cls(indices(positions), indices(slots), indices(chunk_starts), page_table, indices(logit_rows))
