"""Which tokens may be drawn next, given a list of allowed tokens and phrases that must not be written."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from preheat_model.sampling.grammar import Mask

TokenIds = NDArray[np.int32]


class Completions(NamedTuple):
    """The tokens that would complete a banned phrase, by the part of it that has been written."""

    by_beginning: Mapping[bytes, Sequence[TokenIds]]
    longest: int
    """The length of the longest beginning, in bytes."""
    ignores_case: bool
    needs_word_start: bool

    def after(self, text: bytes) -> list[TokenIds]:
        if self.ignores_case:
            text = text.lower()
        found: list[TokenIds] = []
        for start in range(max(len(text) - self.longest, 0), len(text)):
            if not (self.needs_word_start and is_inside_word(text, start)):
                found += self.by_beginning.get(text[start:], ())
        return found


def is_inside_word(text: bytes, place: int) -> bool:
    """Only ASCII counts, since many scripts put no spaces between words."""
    return 0 < place < len(text) and text[place - 1 : place + 1].isalnum()


@dataclass(frozen=True, eq=False)
class TokenFilter:
    allowed: Mask
    """The tokens that are allowed at any position."""
    completions: Sequence[Completions] = ()
    spelled: bytes = b""
    """With `ends`, the tokenizer's `vocabulary`. Only phrases need it."""
    ends: Sequence[int] = ()

    @property
    def needs_history(self) -> bool:
        return bool(self.completions)

    def mask_at(self, history: Sequence[int], start: int, position: int) -> Mask:
        """The output is `history[start:position]`."""
        if not self.completions:
            return self.allowed
        # This many tokens are enough, since each has at least one byte.
        reach = 1 + max(each.longest for each in self.completions)
        text = b"".join(map(self._spell, history[max(position - reach, start) : position]))
        if not (banned := [token_ids for each in self.completions for token_ids in each.after(text)]):
            return self.allowed
        is_allowed = np.unpackbits(self.allowed, bitorder="little")
        for token_ids in banned:
            is_allowed[token_ids] = 0
        return narrowed(self.allowed, np.packbits(is_allowed, bitorder="little"))

    def _spell(self, token_id: int) -> bytes:
        if token_id >= len(self.ends):
            return b""
        return self.spelled[self.ends[token_id - 1] if token_id else 0 : self.ends[token_id] - 1]


def narrowed(mask: Mask, other: Mask) -> Mask:
    """Some token must be drawn, so `other` gives way where the two have none in common."""
    both = mask & other
    return both if both.any() else mask


def as_mask(is_allowed: NDArray[np.bool_]) -> Mask:
    """Pack the flags into whole words of 32 bits, like a grammar's mask."""
    return np.packbits(np.pad(is_allowed, (0, -len(is_allowed) % 32)), bitorder="little")
