"""How often each token has occurred in each penalised sequence, kept on the device from step to step."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from preheat_model.sampling.arrays import Array, DeviceArrays
from preheat_model.sampling.params import Draw

# One integer holds both facts: its lowest bit is set for a token of the prompt, and the rest counts the output.
_IN_PROMPT = 1
PER_OUTPUT = 2


@dataclass(slots=True)
class _Slot:
    index: int
    num_counted: int = 0


class TokenCounts:
    """The table holds only accepted tokens, so a rejected draft leaves nothing to roll back."""

    def __init__(self, ops: DeviceArrays, max_sequences: int) -> None:
        self._ops = ops
        self._max_sequences = max_sequences
        self._slots = OrderedDict[Hashable, _Slot]()  # The least recently used comes first.
        self._table: Array = None  # [sequences, vocabulary]
        self._last_drawn = ops.upload(np.zeros(max_sequences, np.int64))

    def update(self, draws: Sequence[Draw], vocab_size: int, last_drawn: Array) -> None:
        """Count what has been accepted since these sequences were last seen. Call it before the step draws anything."""
        if self._table is None:
            self._table = self._ops.zeros((self._max_sequences, vocab_size), self._last_drawn)
        self._last_drawn[:] = last_drawn
        # Sequences that have a slot claim it first, so that a new sequence takes none of theirs.
        for draw in draws:
            if draw.sequence_key in self._slots:
                self._slots.move_to_end(draw.sequence_key)
        places: list[int] = []
        amounts: list[int] = []
        for draw in draws:
            slot = self._slots.get(draw.sequence_key) or self._start_counting(draw)
            accepted = draw.history[slot.num_counted : draw.num_accepted]
            slot.num_counted += len(accepted)
            places += (slot.index * vocab_size + token_id for token_id in accepted)
            amounts += [PER_OUTPUT] * len(accepted)
        if places:
            self._ops.add_at(self._table, *self._ops.upload(np.array([places, amounts])))

    def read(self, draws: Sequence[Draw], ops: DeviceArrays) -> Array:
        """[draws, vocabulary]. This copy also counts each draw's draft, and the token that the host has yet to see."""

        def slot_and_pending_row(draw: Draw) -> tuple[int, int]:
            pending_row = -1 if draw.pending_row is None else draw.pending_row
            return self._slots[draw.sequence_key].index, pending_row

        slots, pending_rows = ops.per_draw(draws, slot_and_pending_row, np.int64).T
        counts = self._table[slots]
        vocab_size = counts.shape[1]
        row_starts = ops.spaced_columns(len(draws) * vocab_size, len(draws), counts)
        ops.add_at(counts, row_starts + self._last_drawn[pending_rows], (pending_rows >= 0) * PER_OUTPUT)
        drafted = [row * vocab_size + token_id for row, draw in enumerate(draws) for token_id in draw.draft]
        if drafted:
            ops.add_at(counts, *ops.upload(np.array([drafted, [PER_OUTPUT] * len(drafted)])))
        return counts

    def resolve(self, token_ids: Array) -> Array:
        """Replaces each `~row` with the token that the last step drew for that row."""
        return self._ops.xp.where(token_ids < 0, self._last_drawn[(~token_ids).clip(min=0)], token_ids)

    def _start_counting(self, draw: Draw) -> _Slot:
        index = len(self._slots)
        if index == self._max_sequences:
            _, unused = self._slots.popitem(last=False)
            index = unused.index
        prompt = np.array(draw.history[: draw.prompt_length], np.int64)
        self._table[index] = 0
        self._ops.fill_at(self._table[index], self._ops.upload(prompt), _IN_PROMPT)
        slot = self._slots[draw.sequence_key] = _Slot(index, draw.prompt_length)
        return slot
