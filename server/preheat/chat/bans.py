"""Turns a request's allowed tokens and banned phrases into a filter that the sampler can apply quickly."""

import re
from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import cache, cached_property

import numpy as np

from preheat.chat.request import ChatRequest
from preheat.errors import RequestError
from preheat_model.sampling.token_filter import Completions, TokenFilter, TokenIds, as_mask, is_inside_word
from preheat_model.text.tokenizer import Tokenizer


class FilterBuilder:
    """A phrase is banned as text, so that the model cannot get round it by cutting it into other tokens."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._word_index = _Index(tokenizer, is_for_words=True)
        self._string_index = _Index(tokenizer, is_for_words=False)

    def build(self, request: ChatRequest) -> TokenFilter | None:
        if not (request.allowed_token_ids or request.bad_words or request.banned_strings):
            return None
        is_allowed = np.full(self._vocab_size, not request.allowed_token_ids)
        is_allowed[list(request.allowed_token_ids)] = True
        words = {word.strip() or word for word in request.bad_words}
        # The index folds the case of ASCII only.
        strings = {
            form for text in request.banned_strings for form in (text, text.lower(), text.capitalize(), text.upper())
        }
        completions = []
        for index, phrases in ((self._word_index, words), (self._string_index, strings)):
            if phrases:
                is_allowed[index.tokens_holding(phrases)] = False
                completions.append(index.completions(phrases))
        if not is_allowed.any():
            field = "bad_words" if words else "banned_strings"
            raise RequestError(f"{field}: no token is left that could be drawn.", param=field)
        if not completions:
            return TokenFilter(as_mask(is_allowed))
        spelled, ends = self._tokenizer.vocabulary
        return TokenFilter(as_mask(is_allowed), completions, spelled, array("i", ends.astype(np.int32).tobytes()))


class _Index:
    """Finds tokens by their text. A word must match whole and in its case, and a string anywhere and in any case."""

    def __init__(self, tokenizer: Tokenizer, *, is_for_words: bool) -> None:
        self._tokenizer = tokenizer
        self._is_for_words = is_for_words

    def tokens_holding(self, phrases: Collection[str]) -> list[int]:
        """A control token counts only where it is named in full, or a ban on "end" would keep a reply from ending."""
        spelled = self._fold(self._tokenizer.vocabulary[0])
        starts = [
            match.start()
            for phrase in self._encoded(phrases)
            for match in re.finditer(re.escape(phrase), spelled)
            if self._is_edge(spelled, match.start()) and self._is_edge(spelled, match.end())
        ]
        holders = set(self._tokenizer.vocabulary[1].searchsorted(starts, side="right").tolist())
        named = {token_id for token_id in map(self._tokenizer.control_id, phrases) if token_id is not None}
        return list((holders - self._control_ids) | named)

    def completions(self, phrases: Collection[str]) -> Completions:
        starting_with = cache(self._starting_with)  # Phrases that end alike share one array.
        by_beginning = defaultdict[bytes, list[TokenIds]](list)
        for phrase in self._encoded(phrases):
            for cut in range(1, len(phrase)):
                if len(token_ids := starting_with(phrase[cut:])):
                    by_beginning[phrase[:cut]].append(token_ids)
        longest = max(map(len, by_beginning), default=0)
        return Completions(dict(by_beginning), longest, not self._is_for_words, self._is_for_words)

    def _starting_with(self, text: bytes) -> TokenIds:
        def matches() -> Iterator[int]:
            for place in range(bisect_left(self._sorted_ids, text, key=self._text_of), len(self._sorted_ids)):
                token = self._text_of(self._sorted_ids[place])
                if not token.startswith(text):
                    return
                if self._is_edge(token, len(text)):
                    yield self._sorted_ids[place]

        return np.fromiter(matches(), np.int32)

    @cached_property
    def _sorted_ids(self) -> "array[int]":
        return array("i", sorted(set(range(self._tokenizer.size)) - self._control_ids, key=self._text_of))

    @cached_property
    def _control_ids(self) -> set[int]:
        return {control.token_id for control in self._tokenizer.controls.values()}

    def _text_of(self, token_id: int) -> bytes:
        return self._fold(self._tokenizer.token_bytes(token_id))

    def _encoded(self, phrases: Collection[str]) -> set[bytes]:
        return {self._fold(phrase.encode()) for phrase in phrases}

    def _fold(self, text: bytes) -> bytes:
        return text if self._is_for_words else text.lower()

    def _is_edge(self, text: bytes, place: int) -> bool:
        return not (self._is_for_words and is_inside_word(text, place))
