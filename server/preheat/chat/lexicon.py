"""Answers questions about a model's tokens, for the console and the command line alike."""

from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from preheat.errors import RequestError
from preheat_model.checkpoint import Checkpoint
from preheat_model.text.embeddings import EmbeddingTable, Likeness
from preheat_model.text.merges import MergeRules
from preheat_model.text.prompt import PromptBuilder, RawPrompt
from preheat_model.text.template import CHATML, ChatTemplate
from preheat_model.text.tokenizer import Tokenizer

Json = dict[str, Any]


class Lexicon:
    """Merge rules and embeddings are read when they are first needed."""

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        self._checkpoint = checkpoint
        self._tokenizer = tokenizer

    @cached_property
    def _rules(self) -> MergeRules:
        return MergeRules(self._checkpoint)

    @cached_property
    def _builder(self) -> PromptBuilder:
        return PromptBuilder(self._tokenizer, ChatTemplate(CHATML, {}))

    def describe(self, token_id: int) -> Json:
        """`text` spells a part of a character as escapes. `name` is the token as the vocabulary writes it."""
        data = self._tokenizer.token_bytes(token_id)
        return {"id": token_id, "text": _readable(data), "name": self._tokenizer.name_of(token_id), "bytes": list(data)}

    def explain(self, token_ids: Iterable[int]) -> list[Json]:
        def merges(token: Json) -> list[Json]:
            is_control = token["name"] in self._tokenizer.controls
            if is_control:
                return []
            return [merge._asdict() for merge in self._rules.trace(token["name"])]

        return [token | {"merges": merges(token)} for token in map(self.describe, token_ids)]

    def piece_texts(self, explained: Iterable[Json]) -> dict[str, str]:
        """The `text` of each piece that the merges of these tokens join or make, by its name."""
        names = set[str]()
        for token in explained:
            for merge in token["merges"]:
                names.update([merge["left"], merge["right"], *merge["pieces"]])
        return {name: _readable(self._tokenizer.bytes_of_name(name)) for name in sorted(names)}

    def locate(self, token_id: int, count: int) -> Json:
        """A token's place in embedding space."""
        self.check([token_id], "token")
        table = EmbeddingTable(self._checkpoint)
        vector = table.vector(token_id)
        neighbours = table.neighbours(token_id, count, self._tokenizer.size)
        place = {"embedding": vector.tolist(), "norm": float(np.linalg.norm(vector))}
        return self.describe(token_id) | place | {"neighbours": self._listed(neighbours)}

    def glitches(self, count: int) -> list[Json]:
        return self._listed(EmbeddingTable(self._checkpoint, for_output=True).untrained(self._tokenizer, count))

    def tokens_of(self, text: str) -> list[int]:
        """Control strings count as their tokens."""
        return self._builder.build(RawPrompt(text, adds_opening=False)).token_ids.tolist()

    def text_of(self, token_ids: Sequence[int]) -> str:
        self.check(token_ids, "tokens")
        text = self._tokenizer.spell(token_ids).decode(errors="replace")
        if self._tokenizer.strips_first_space:
            return text.removeprefix(" ")
        return text

    def check(self, token_ids: Sequence[int], path: str) -> None:
        require_token_ids(token_ids, self._tokenizer.size, path)

    def _listed(self, likenesses: list[Likeness]) -> list[Json]:
        return [self.describe(token_id) | {"similarity": round(value, 4)} for token_id, value in likenesses]


def _readable(data: bytes) -> str:
    return data.decode(errors="backslashreplace")


def require_token_ids(token_ids: Collection[int], vocab_size: int, path: str) -> None:
    for token_id in min(token_ids, default=0), max(token_ids, default=0):
        if not 0 <= token_id < vocab_size:
            raise RequestError(
                f"{path}: {token_id} is not a token id. They run from 0 to {vocab_size - 1}.", param=path
            )
