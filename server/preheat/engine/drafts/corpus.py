"""Finds where a text's ending occurred before. Tokens are held as characters, so that `str.rfind` does the search."""

from array import array

import numpy as np
from cachetools import LRUCache

from preheat.cache.keys import Owner, Selection

LONGEST_MATCH = 24
BOUNDARY = "\0"
_FIRST_CHARACTER = 0x10000  # Tokens map to characters from here on, which avoids the surrogates.
_TOKENS_PER_OWNER = 1 << 15
_TOKENS_IN_ALL = 1 << 22


def as_text(token_ids: "array[int]") -> str:
    if len(token_ids) < 32:
        return "".join([chr(token_id + _FIRST_CHARACTER) for token_id in token_ids])
    return str(np.asarray(token_ids, "<u4") + _FIRST_CHARACTER, "utf-32-le")


def as_tokens(text: str) -> list[int]:
    return [ord(character) - _FIRST_CHARACTER for character in text.partition(BOUNDARY)[0]]


def longest_match(corpus: str, ending: str) -> tuple[int, int]:
    """Find the longest suffix of `ending` that occurs in `corpus` with something after it.

    Returns its length, and where its last occurrence ends.
    """
    length = 0
    stop = len(corpus)
    while length < len(ending) and (start := corpus.rfind(ending[-length - 1 :], 0, stop - 1)) >= 0:
        length += 1
        stop = start + length
        while length < min(len(ending), stop) and corpus[stop - length - 1] == ending[-length - 1]:
            length += 1
    return length, stop


class EarlierOutputs:
    """The latest outputs of each tenant and salt."""

    def __init__(self) -> None:
        self._texts = LRUCache[Owner, str](_TOKENS_IN_ALL, lambda text: len(text) + 100)

    def of(self, owner: Owner) -> str:
        return self._texts.get(owner, "")

    def add(self, owner: Owner, token_ids: "array[int]") -> None:
        self._texts[owner] = (self.of(owner) + as_text(token_ids) + BOUNDARY)[-_TOKENS_PER_OWNER:]

    def erase(self, selection: Selection) -> None:
        for owner in list(filter(selection.covers, self._texts)):
            del self._texts[owner]
