"""The checkpoint's tokenizer, with control tokens kept apart from text."""

import re
import secrets
from array import array
from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
import tokenizers
from numpy.typing import NDArray

from preheat_model.checkpoint import Checkpoint
from preheat_model.errors import LoadError, first_line
from preheat_model.vocabulary import BYTE_TOKEN, read_definition

_NAMED_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")
_MARKUP = re.compile(r"<.+>|\[.+\]")  # Other added tokens, such as runs of spaces, are ordinary vocabulary.


class Control(NamedTuple):
    """A special token, such as `<|im_start|>`, or added markup that is not special, such as `<think>`."""

    token_id: int
    is_special: bool
    strips_left: bool
    strips_right: bool


class Encoded(NamedTuple):
    token_ids: "array[int]"
    offsets: NDArray[np.int32]  # [tokens, 2], each token's range of characters


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        definition = read_definition(checkpoint)
        self.dropped_tokens = definition.dropped_tokens
        try:
            self._tokenizer = tokenizer = tokenizers.Tokenizer.from_str(definition.text)
        except Exception as error:  # The library raises nothing narrower.
            raise LoadError(f"Cannot read {checkpoint.place_of('tokenizer.json')}: {first_line(error)}") from None
        config = checkpoint.read_json("special_tokens_map.json", required=False)
        config |= checkpoint.read_json("tokenizer_config.json", required=False)
        named = {name: config[name] for name in _NAMED_TOKENS if config.get(name)}
        self.named_tokens = {name: text if isinstance(text, str) else text["content"] for name, text in named.items()}

        self.controls: dict[str, Control] = {}
        for token_id, token in tokenizer.get_added_tokens_decoder().items():
            is_special = token.special or token.content in self.named_tokens.values()
            if is_special or _MARKUP.fullmatch(token.content):
                self.controls[token.content] = Control(token_id, is_special, token.lstrip, token.rstrip)
        self.special_ids = frozenset(control.token_id for control in self.controls.values() if control.is_special)
        self._added_text = {key: token.content for key, token in tokenizer.get_added_tokens_decoder().items()}
        self.size = tokenizer.get_vocab_size()

        self._is_byte_level = tokenizer.decoder is not None and tokenizer.decoder.decode(["Ġ"]) == " "
        self.strips_first_space = not self._is_byte_level
        self.token_bytes = cache(self._token_bytes)

        tokenizer.no_truncation()
        tokenizer.no_padding()
        probe = tokenizer.encode("a")
        self.opening_ids: list[int] = probe.ids[: [*probe.special_tokens_mask, 0].index(0)]
        """What the tokenizer puts before any text, such as a beginning-of-text token."""
        if (adds_bos := config.get("add_bos_token")) is not None:
            bos_id = self.control_id(self.named_tokens.get("bos_token", ""))
            if not adds_bos:
                self.opening_ids = []
            elif bos_id is not None and not self.opening_ids:
                self.opening_ids = [bos_id]

        # From here on the library reads control strings as ordinary text, and reports untrimmed offsets.
        tokenizer.add_special_tokens(list(self.controls))
        tokenizer.encode_special_tokens = True
        tokenizer.post_processor = None
        # SentencePiece treats the start of a text differently, so a later run is put behind a token of our own.
        self._anchor = secrets.token_hex(16)
        tokenizer.add_tokens([tokenizers.AddedToken(self._anchor, normalized=False)])

    def encode_runs(self, runs: Sequence[tuple[str, bool]]) -> list[Encoded]:
        """Tokenize each (text, whether it follows a control token). No control token comes out.

        Text that may be long should come through `slicing.encode_in_slices`.
        """
        encodings = self._tokenizer.encode_batch([self._anchor * follows + text for text, follows in runs])
        return [
            Encoded(
                array("i", encoding.ids[follows:]),
                np.array(encoding.offsets[follows:], np.int32).reshape(-1, 2) - len(self._anchor) * follows,
            )
            for encoding, (_, follows) in zip(encodings, runs, strict=True)
        ]

    def control_id(self, text: str) -> int | None:
        if text in self.controls:
            return self.controls[text].token_id
        return None

    def name_of(self, token_id: int) -> str:
        """The token as the vocabulary writes it, such as `Ġthe`."""
        return self._tokenizer.id_to_token(token_id) or ""

    def spell(self, token_ids: Iterable[int]) -> bytes:
        return b"".join(map(self.token_bytes, token_ids))

    def spell_each(self, token_ids: "array[int]") -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
        """The bytes of a long run of tokens, and where each token starts, and then where the last ends."""
        spelled, _ = self.vocabulary
        starts, lengths = self._locate(token_ids)
        edges = np.append(0, lengths.cumsum())
        places = (starts - edges[:-1]).astype(np.int32).repeat(lengths)
        places += np.arange(edges[-1], dtype=np.int32)
        return np.frombuffer(spelled, np.uint8)[places], edges

    def count_bytes(self, token_ids: Sequence[int]) -> int:
        """The length of what `spell` would give."""
        _, lengths = self._locate(token_ids)
        return int(lengths.sum())

    def _locate(self, token_ids: Sequence[int]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Where each token's bytes start in the `vocabulary`, and how many they are."""
        _, ends = self.vocabulary
        known = np.minimum(np.asarray(token_ids, np.int64), self.size)
        starts = np.where(known > 0, ends[known - 1], 0)
        return starts, ends[known] - starts - 1

    def tokens_holding(self, text: str) -> list[int]:
        """The tokens whose text contains this one. If none does, the token that it ends with."""
        spelled, ends = self.vocabulary
        starts = [match.start() for match in re.finditer(re.escape(text.encode()), spelled)]
        holders = ends.searchsorted(starts, side="right")
        return np.unique(holders).tolist() or self.encode_runs([(text, True)])[0].token_ids[-1:].tolist()

    @cached_property
    def vocabulary(self) -> tuple[bytes, NDArray[np.int64]]:
        """Every token followed by a byte that no text holds, and where each of them ends. The last is empty."""
        tokens = [self._token_bytes(token_id) + b"\xff" for token_id in range(self.size + 1)]
        return b"".join(tokens), np.cumsum(list(map(len, tokens)))

    def _token_bytes(self, token_id: int) -> bytes:
        """The ids that only pad a model's vocabulary have no bytes."""
        if token_id in self._added_text or token_id >= self.size:
            return self._added_text.get(token_id, "").encode()
        return self.bytes_of_name(self.name_of(token_id))

    def bytes_of_name(self, name: str) -> bytes:
        """What a name in the vocabulary, or a part of one, stands for."""
        if self._is_byte_level:
            return b"".join(_BYTE_OF.get(character) or character.encode() for character in name)
        if byte := BYTE_TOKEN.fullmatch(name):
            return bytes.fromhex(byte[1])
        return name.replace("▁", " ").encode()


def _byte_alphabet() -> dict[str, bytes]:
    """Byte-level BPE writes a printable byte as itself, and numbers the others from U+0100."""
    hidden = [byte for byte in range(256) if not chr(byte).isprintable() or byte == ord(" ")]
    return {chr(0x100 + hidden.index(byte) if byte in hidden else byte): bytes([byte]) for byte in range(256)}


_BYTE_OF = _byte_alphabet()
