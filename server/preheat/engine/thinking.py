"""Ends a reply's reasoning when its budget is spent."""

from collections.abc import Sequence
from typing import NamedTuple

TokenPattern = tuple[frozenset[int], ...]
"""The tokens that may stand at each place of a marker."""

_MAX_TOKENS_BEFORE_OPENING = 3  # This leaves room for line breaks.


class ThinkingBudget(NamedTuple):
    """In its methods, `history` holds the prompt and the reply, and the reply begins at `start`."""

    max_tokens: int
    """Between the markers."""
    opening: TokenPattern
    """Empty if the prompt has opened the reasoning."""
    closing: TokenPattern
    forced_closing: tuple[int, ...]
    reopening: tuple[int, ...] = ()
    """Tokens that would begin more reasoning. The last of them is banned after the others."""

    def forced_at(self, position: int, history: Sequence[int], start: int) -> int | None:
        if self.opening:
            lead = history[start : min(start + _MAX_TOKENS_BEFORE_OPENING + len(self.opening), position)]
            if (opening_end := _end_of(self.opening, lead)) is None:
                return None
            start += opening_end
        limit = start + self.max_tokens
        if 0 <= position - limit < len(self.forced_closing) and _end_of(self.closing, history[start:limit]) is None:
            return self.forced_closing[position - limit]
        return None

    def banned_at(self, position: int, history: Sequence[int], start: int) -> tuple[int, ...]:
        lead = self.reopening[:-1]
        if lead and tuple(history[max(position - len(lead), start) : position]) == lead:
            return self.reopening[-1:]
        return ()


def _end_of(pattern: TokenPattern, token_ids: Sequence[int]) -> int | None:
    """Where the first match ends."""
    for index in range(len(token_ids) - len(pattern) + 1):
        if token_ids[index] in pattern[0] and all(token_ids[index + step] in each for step, each in enumerate(pattern)):
            return index + len(pattern)
    return None
