"""A step as the kernels read it: one array of integers, which reaches the device in one copy."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from preheat_model.backends.cuda.planning import Plan
from preheat_model.batch import Batch, Indices

PIECE_FIELDS = 6
_ALIGNMENT = 4  # integers. Triton would compile a kernel again for a pointer that is not aligned.


class PlanShape(NamedTuple):
    num_merged: int = 0
    num_small_pieces: int = 0
    num_large_pieces: int = 0


class Shape(NamedTuple):
    """How much a step launches. It is all that a graph fixes, so any step that fits into it can be replayed."""

    num_tokens: int
    num_logit_rows: int
    plans: tuple[PlanShape, ...]
    """One for each kind of attention."""

    @classmethod
    def of(cls, batch: Batch, plans: Sequence[Plan]) -> Self:
        shapes = tuple(PlanShape(len(plan.num_parts), *map(len, plan.pieces)) for plan in plans)
        return cls(len(batch.positions), len(batch.logit_rows), shapes)

    def holds(self, other: "Shape") -> bool:
        if self.num_tokens < other.num_tokens or self.num_logit_rows < other.num_logit_rows:
            return False
        return all(mine >= theirs for mine, theirs in zip(chain(*self.plans), chain(*other.plans), strict=True))


class PlanInputs(NamedTuple):
    part_ends: Tensor  # [merged tokens + 1], where each token's parts are listed in `lists`
    small_pieces: Tensor
    large_pieces: Tensor


class Inputs(NamedTuple):
    num_tokens: Tensor  # [1], without those that pad the batch
    token_ids: Tensor
    positions: Tensor
    slots: Tensor
    logit_rows: Tensor
    plans: list[PlanInputs]
    lists: Tensor
    """The page table, then the parts of each plan."""


class Layout:
    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self._fixed_size = 0
        tokens = shape.num_tokens
        self._places = self._reserve(1, tokens, tokens, tokens, shape.num_logit_rows)
        self._plan_places = [
            self._reserve(merged + 1, small * PIECE_FIELDS, large * PIECE_FIELDS)
            for merged, small, large in shape.plans
        ]

    def _reserve(self, *sizes: int) -> list[slice]:
        places = []
        for size in sizes:
            places.append(slice(self._fixed_size, self._fixed_size + size))
            self._fixed_size += size + -size % _ALIGNMENT
        return places

    def view(self, packed: Tensor) -> Inputs:
        num_tokens, token_ids, positions, slots, logit_rows = (packed[place] for place in self._places)
        plans = [PlanInputs(*(packed[place] for place in places)) for places in self._plan_places]
        return Inputs(num_tokens, token_ids, positions, slots, logit_rows, plans, packed[self._fixed_size :])

    def pack(self, batch: Batch, token_ids: Indices, plans: Sequence[Plan], spare_slot: int) -> NDArray[np.int32]:
        """Tokens that pad the batch write to the spare slot. They have no pieces, and nobody reads their results."""
        table = batch.page_table.ravel()
        count = len(token_ids)
        packed = np.zeros(self._fixed_size + len(table) + sum(len(plan.parts) for plan in plans), np.int32)
        num_tokens, ids, positions, slots, logit_rows = (packed[place] for place in self._places)
        num_tokens[0] = count
        ids[:count] = token_ids
        positions[:count] = batch.positions
        slots[:count] = batch.slots
        slots[count:] = spare_slot
        logit_rows[: len(batch.logit_rows)] = batch.logit_rows
        lists = packed[self._fixed_size :]
        num_listed = len(table)
        lists[:num_listed] = table
        for plan, places in zip(plans, self._plan_places, strict=True):
            part_ends, *all_pieces = (packed[place] for place in places)
            for target, pieces in zip(all_pieces, plan.pieces, strict=True):
                if pieces:
                    target[: len(pieces) * PIECE_FIELDS] = np.fromiter(chain.from_iterable(pieces), np.int32)
            if len(plan.parts):
                lists[num_listed : num_listed + len(plan.parts)] = plan.parts
                part_ends[0] = num_listed
                part_ends[1 : 1 + len(plan.num_parts)] = plan.num_parts
                part_ends.cumsum(out=part_ends)
                num_listed += len(plan.parts)
        return packed
