"""A step as the kernels read it: one array of integers, which reaches the device in one copy."""

from itertools import accumulate, chain, pairwise
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from preheat_model.backends.cuda.planning import Plan
from preheat_model.batch import Batch, Indices

PIECE_FIELDS = 6
_ALIGNMENT = 4  # integers. Triton would compile a kernel again for a pointer that is not aligned.


class Shape(NamedTuple):
    """How much a step launches. It is all that a graph fixes, so any step that fits into it can be replayed."""

    num_tokens: int
    num_logit_rows: int
    num_merged: int
    num_small_pieces: int
    num_large_pieces: int

    @classmethod
    def of(cls, batch: Batch, plan: Plan) -> Self:
        return cls(len(batch.positions), len(batch.logit_rows), len(plan.num_parts), *map(len, plan.pieces))

    def holds(self, other: "Shape") -> bool:
        return all(mine >= theirs for mine, theirs in zip(self, other, strict=True))


class Inputs(NamedTuple):
    token_ids: Tensor
    positions: Tensor
    slots: Tensor
    logit_rows: Tensor
    part_ends: Tensor  # [merged tokens + 1], where each token's parts are listed in `lists`
    small_pieces: Tensor
    large_pieces: Tensor
    lists: Tensor
    """The page table, then the parts."""


class Layout:
    def __init__(self, shape: Shape) -> None:
        self.shape, (tokens, logit_rows, merged, small, large) = shape, shape
        sizes = (tokens, tokens, tokens, logit_rows, merged + 1, small * PIECE_FIELDS, large * PIECE_FIELDS)
        starts = [0, *accumulate(size + -size % _ALIGNMENT for size in sizes)]
        self.fixed_size = starts[-1]
        self._places = [slice(start, start + size) for (start, _), size in zip(pairwise(starts), sizes, strict=True)]
        self._places.append(slice(self.fixed_size, None))

    def view(self, packed: Tensor) -> Inputs:
        return Inputs(*(packed[place] for place in self._places))

    def pack(self, batch: Batch, token_ids: Indices, plan: Plan, spare_slot: int) -> NDArray[np.int32]:
        """Tokens that pad the batch write to the spare slot. They have no pieces, and nobody reads their results."""
        table, count = batch.page_table.ravel(), len(token_ids)
        packed = np.zeros(self.fixed_size + len(table) + len(plan.parts), np.int32)
        ids, positions, slots, logit_rows, part_ends, *all_pieces, lists = (packed[place] for place in self._places)
        ids[:count], positions[:count], slots[:count] = token_ids, batch.positions, batch.slots
        slots[count:] = spare_slot
        logit_rows[: len(batch.logit_rows)] = batch.logit_rows
        lists[: len(table)] = table
        for target, pieces in zip(all_pieces, plan.pieces, strict=True):
            if pieces:
                target[: len(pieces) * PIECE_FIELDS] = np.fromiter(chain.from_iterable(pieces), np.int32)
        if len(plan.parts):
            lists[len(table) :] = plan.parts
            part_ends[0], part_ends[1 : 1 + len(plan.num_parts)] = len(table), plan.num_parts
            part_ends.cumsum(out=part_ends)
        return packed
