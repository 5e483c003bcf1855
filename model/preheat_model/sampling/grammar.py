"""Which tokens a grammar allows next, through llguidance. Needs no torch."""

import copy
from array import array
from collections.abc import Collection

import llguidance
import numpy as np
from numpy.typing import NDArray

from preheat_model.checkpoint import Checkpoint
from preheat_model.errors import GrammarError, PreheatError, first_line
from preheat_model.sampling.grammar_check import LIMITS
from preheat_model.vocabulary import read_definition

Mask = NDArray[np.uint8]
"""One bit for each token, the lowest bit first."""

_MAX_FORCED_BYTES = 4096  # Every mask tokenizes all the text that must follow, and the whole step waits for that.


class Matcher:
    """Follows one sequence's output, forward or back."""

    def __init__(self, vocabulary: llguidance.LLTokenizer, grammar: str, stop_token_ids: Collection[int]) -> None:
        self._matcher = llguidance.LLMatcher(vocabulary, grammar, log_level=0, limits=LIMITS)
        self._vocabulary = vocabulary
        self._stop_token_ids = stop_token_ids
        self._consumed = array("i")
        # Copies share this list, so that only one of them has to meet a refusal.
        self._refusals: list[GrammarError] = []

    def copy(self) -> "Matcher":
        twin = copy.copy(self)
        twin._matcher = self._matcher.deep_copy()
        twin._consumed = self._consumed[:]
        return twin

    @property
    def failure(self) -> GrammarError | None:
        if self._matcher.is_error():
            return GrammarError(self._matcher.get_error())
        return next(iter(self._refusals), None)

    def mask_after(self, output: "array[int]", *, ends_in_draft: bool = False) -> Mask:
        """A draft may take a branch that the reply will not, so it never leads to a refusal."""
        self._move_to(output)
        # A step's masks must be of one size, and llguidance's own may have a word more than the vocabulary needs.
        num_bytes = (self._vocabulary.vocab_size + 31) // 32 * 4
        if ends_in_draft and len(text := self._matcher.compute_ff_bytes()) > _MAX_FORCED_BYTES:
            return self._allow_first_byte(text, np.zeros(num_bytes, np.uint8))
        if self._forces_too_much():
            return np.full(num_bytes, 0xFF, np.uint8)
        mask = np.frombuffer(bytearray(self._matcher.compute_bitmask()), np.uint8, num_bytes)
        if self._matcher.is_accepting():  # Only one of the tokens that end a reply is known to llguidance.
            for token_id in self._stop_token_ids:
                mask[token_id >> 3] |= 1 << (token_id & 7)
        elif np.count_nonzero(mask) == 1:
            self._mend_forced(mask)
        return mask

    def forced_after(self, output: "array[int]") -> "array[int]":
        self._move_to(output)
        return array("i", () if self._forces_too_much() else self._matcher.compute_ff_tokens())

    def count_allowed(self, output: "array[int]", following: "array[int]") -> int:
        self._move_to(output)
        return self._matcher.validate_tokens(following.tolist())

    def _forces_too_much(self) -> bool:
        if not self._refusals and len(self._matcher.compute_ff_bytes()) > _MAX_FORCED_BYTES:
            self._refusals.append(GrammarError(f"it dictates more than {_MAX_FORCED_BYTES:,} bytes in a row"))
        return bool(self._refusals)

    def _mend_forced(self, mask: Mask) -> None:
        """Text that must follow is tokenized, which can change it: `<|im_end|>` would become that token."""
        place = int(mask.argmax())
        token_id = place * 8 + int(mask[place]).bit_length() - 1
        if not self._matcher.validate_tokens([token_id]) and (text := self._matcher.compute_ff_bytes()):
            mask[place] = 0
            self._allow_first_byte(text, mask)

    def _allow_first_byte(self, text: bytes, mask: Mask) -> Mask:
        token_id = self._vocabulary.tokenize_bytes(text[:1])[0]
        mask[token_id >> 3] = 1 << (token_id & 7)
        return mask

    def _move_to(self, output: "array[int]") -> None:
        while self._consumed != output[: len(self._consumed)]:
            self._consumed.pop()
            self._matcher.rollback(1)
        news = output[len(self._consumed) :]
        self._matcher.consume_tokens(news.tolist())
        self._consumed += news


class GrammarCompiler:
    def __init__(self, checkpoint: Checkpoint, vocab_size: int) -> None:
        """Takes up to a second, which a request should not have to wait for."""
        self._vocabulary: llguidance.LLTokenizer | None = None
        try:
            ending = min(checkpoint.stop_token_ids(), default=None)
            self._vocabulary = llguidance.LLTokenizer(read_definition(checkpoint).text, vocab_size, ending)
        except (ValueError, PreheatError) as error:  # Requests without a grammar still work.
            self._obstacle = f"this model's tokenizer does not work with grammars ({first_line(error)})"

    def compile(self, grammar: str, stop_token_ids: Collection[int]) -> Matcher:
        """Releases the GIL while it works."""
        if self._vocabulary is None:
            raise GrammarError(self._obstacle)
        matcher = Matcher(self._vocabulary, grammar, stop_token_ids)
        matcher.mask_after(array("i"))
        if failure := matcher.failure:
            raise failure
        return matcher
