"""Tokens with their logprobs."""

from array import array
from collections.abc import Iterator
from typing import NamedTuple

from preheat_model.sampling.params import Logprobs


class ScoredToken(NamedTuple):
    token_id: int
    logprobs: Logprobs


class ScoredTokens:
    """A list of them, packed into arrays. As Python objects they would take ten times the memory."""

    def __init__(self) -> None:
        self._token_ids = array("i")
        self._drawn = array("d")
        self._top_counts = array("B")
        self._top_ids = array("i")
        self._top_logprobs = array("d")
        self._chances = array("d")

    def __len__(self) -> int:
        return len(self._token_ids)

    def __iter__(self) -> Iterator[ScoredToken]:
        start = 0
        for token_id, drawn, count in zip(self._token_ids, self._drawn, self._top_counts, strict=True):
            place = slice(start, start + count)
            top = list(zip(self._top_ids[place], self._top_logprobs[place], strict=True))
            yield ScoredToken(token_id, Logprobs(drawn, top, self._chances[place]))
            start += count

    @property
    def num_logprobs(self) -> int:
        return len(self._drawn) + len(self._top_logprobs)

    def append(self, token: ScoredToken) -> None:
        """Either all tokens have chances, or none has."""
        scores = token.logprobs
        self._token_ids.append(token.token_id)
        self._drawn.append(scores.drawn)
        self._top_counts.append(len(scores.top))
        self._top_ids.extend([token_id for token_id, _ in scores.top])
        self._top_logprobs.extend([logprob for _, logprob in scores.top])
        self._chances.extend(scores.chances)
