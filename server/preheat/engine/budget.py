"""Chunked prefill: how much of a prompt fits into one step. The limit is a time, so it suits any device."""

import math
from collections.abc import Iterator

from preheat.engine.sequence import Sequence
from preheat_model.batch import Chunk

BUSY_STEP_SECONDS = 0.1  # This applies while streams are waiting for their next token.
QUIET_STEP_SECONDS = 0.25  # This applies when only new arrivals and hang-ups can be waiting.
BACKGROUND_STEP_SECONDS = 0.02
MIN_WORK = 24  # Below this, a step spends its time reading the weights.


class PrefillBudget:
    """Work is counted in tokens at position zero. Attention makes each later token cost more."""

    def __init__(self, attention_break_even: float) -> None:
        self._break_even = attention_break_even
        self._work_per_second = 0.0
        self._turn = 0

    def work(self, start: int, num_tokens: int) -> float:
        return num_tokens * (1 + (start + num_tokens / 2) / self._break_even)

    def work_of(self, chunks: list[Chunk]) -> float:
        return sum(self.work(chunk.start, chunk.stop - chunk.start) for chunk in chunks)

    def seconds(self, start: int, num_tokens: int) -> float:
        """The time to compute these tokens. It is infinite until a step has been measured."""
        if self._work_per_second:
            return self.work(start, num_tokens) / self._work_per_second
        return math.inf

    def step_seconds(self, chunks: list[Chunk], least_seconds: float) -> float:
        """Estimate a step's time. Until a step has been measured, it is scaled from `least_seconds`."""
        work = self.work_of(chunks)
        if not self._work_per_second:
            return least_seconds * max(work / MIN_WORK, 1)
        return max(work / self._work_per_second, least_seconds)

    def observe(self, work: float, seconds: float) -> None:
        """Learn from a step that spent its whole budget."""
        rate = work / seconds
        self._work_per_second = (self._work_per_second + rate) / 2 if self._work_per_second else rate

    def share(self, behind: list[Sequence], *, max_tokens: int, busy: bool) -> Iterator[tuple[Sequence, int]]:
        """Grant tokens to sequences, given oldest first.

        The shortest goes first, so a question does not queue behind a document. Half is held for the oldest
        of each tenant in turn, so a document is not starved by questions.
        """
        if not behind:
            return
        seconds = BUSY_STEP_SECONDS if busy else QUIET_STEP_SECONDS
        if behind[0].job.is_background:
            seconds = BACKGROUND_STEP_SECONDS
        left = max(self._work_per_second * seconds, MIN_WORK)
        room = max_tokens
        tenants = list(dict.fromkeys(sequence.owner.tenant for sequence in behind))
        self._turn = self._turn + 1
        oldest = next(sequence for sequence in behind if sequence.owner.tenant == tenants[self._turn % len(tenants)])
        held = min(max(left / 2, 1), self.work(oldest.num_scheduled_tokens, oldest.num_tokens_behind))
        held_room = min(max(room // 2, 1), oldest.num_tokens_behind)
        for sequence in sorted(behind, key=lambda sequence: sequence.num_tokens_behind):
            start = sequence.num_scheduled_tokens
            least = 0
            if sequence is oldest:
                held = 0
                held_room = 0
                least = 1
            affordable = max(self._affordable(start, left - held), least)
            if num_tokens := min(sequence.num_tokens_behind, affordable, room - held_room):
                left = left - self.work(start, num_tokens)
                room = room - num_tokens
                yield sequence, num_tokens

    def _affordable(self, start: int, work: float) -> int:
        """The inverse of `work`."""
        base = self._break_even + start
        return int(math.sqrt(base**2 + 2 * self._break_even * max(work, 0)) - base)
