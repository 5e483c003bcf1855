"""Turns tokens into text as they come, holding back the bytes of an unfinished character."""

import codecs

from preheat_model.text.tokenizer import Tokenizer


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, *, continues_text: bool = False, shows_special: bool = False) -> None:
        self._hidden_ids = frozenset() if shows_special else tokenizer.special_ids
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._strip_space = tokenizer.strips_first_space and not continues_text

    def push(self, token_id: int) -> str:
        if token_id in self._hidden_ids:
            return ""
        data = self._tokenizer.token_bytes(token_id)
        if self._strip_space:
            data = data.removeprefix(b" ")
            self._strip_space = False
        return self._decoder.decode(data)

    def flush(self) -> str:
        return self._decoder.decode(b"", final=True)
