"""Turns a GGUF file's vocabulary into the tokenizer.json and tokenizer_config.json that it was made from."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gguf import TokenType

from preheat_model.errors import LoadError

Json = dict[str, Any]

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|\s+(?!\S)|\s+"
_GPT4 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}"
_QWEN2 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}|{_SIGNS}[\r\n]*|{_SPACES}"
_QWEN35 = rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
_TEKKEN = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}|{_SIGNS}[\r\n/]*|{_SPACES}"
_GPT4O = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?"
    rf"|\p{{N}}{{1,3}}|{_SIGNS}[\r\n/]*|{_SPACES}"
)


class Splitting(NamedTuple):
    """How a byte-level tokenizer cuts text into words. A file holds only a name for this."""

    patterns: tuple[str, ...]
    takes_whole_words: bool = False
    """Whether a word that is in the vocabulary skips the merges."""
    composes: bool = False
    """Whether text is put into Unicode's form NFC."""
    adds_bos: bool = False
    """For a file that does not say."""


_SPLITTING_NAMES = {
    # llama.cpp splits off digits for `refact`, but Granite's tokenizer, which gets that name, does not.
    ("gpt-2", "phi-2", "refact", "olmo", "mpt", "granite-docling"): Splitting((_GPT2,)),
    ("smollm", "starcoder", "command-r", "minerva-7b"): Splitting((r"\p{N}", _GPT2)),
    ("llama-bpe", "llama3", "llama-v3", "falcon3"): Splitting((_GPT4,), takes_whole_words=True, adds_bos=True),
    ("smaug-bpe",): Splitting((_GPT4,), takes_whole_words=True),
    ("dbrx",): Splitting((_GPT4,)),
    ("qwen2", "deepseek-r1-qwen", "megrez"): Splitting((_QWEN2,), composes=True),
    ("qwen35",): Splitting((_QWEN35,), composes=True),
    ("tekken", "pixtral"): Splitting((_TEKKEN,), takes_whole_words=True, adds_bos=True),
    ("gpt-4o", "llama4"): Splitting((_GPT4O,), takes_whole_words=True),
    ("deepseek-coder",): Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥ࠀ-一가-\ud7ff]+", r"\p{N}")),
    ("default",): Splitting((r"[\p{P}\$\+<=>\^~\|]+", _GPT2, r"\p{N}+", "[0-9][0-9][0-9]")),
}
_SPLITTINGS = {name: splitting for names, splitting in _SPLITTING_NAMES.items() for name in names}

_NAMED_IDS = {"bos_token": "bos", "eos_token": "eos", "pad_token": "padding", "unk_token": "unknown"}
# A file keeps one end token of its source's list, so the others are known by their text, as in llama.cpp.
_ENDINGS = frozenset([
    "</s>", "<eos>", "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>",
    "<end_of_turn>", "<turn|>",
])  # fmt: skip
# Some files give these a wrong type. `</s>` is left out, since many vocabularies have it as HTML.
_ALWAYS_CONTROLS = (_ENDINGS | {"<start_of_turn>"}) - {"</s>"}
_SPECIAL_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN)
_NEVER_STRIPPING = ("<unk>", "<s>", "<|endoftext|>")
_ONE_SPACE_FIRST = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": False}
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}


class Vocabulary:
    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata = metadata
        self._kind = self._get("model")
        if self._kind not in ("gpt2", "llama", "gemma4"):
            raise LoadError(f"The tokenizer {self._kind!r} is not supported.")
        tokens = metadata["tokenizer.ggml.tokens"].read()
        types = self._get("token_type", np.full(len(tokens), TokenType.NORMAL))
        if len(types) != len(tokens):
            raise LoadError(f"It has {len(tokens)} tokens, but types for {len(types)}.")
        # The converter pads the vocabulary to the embedding's size, with tokens that have no text.
        size = np.flatnonzero(types != TokenType.UNUSED)[-1] + 1
        self._tokens: list[str] = tokens[:size]
        self._types = types[:size].copy()
        self._types[[each for each, token in enumerate(self._tokens) if token in _ALWAYS_CONTROLS]] = TokenType.CONTROL

    def definition(self, *, controls_strip_right: bool) -> Json:
        """tokenizer.json"""
        ids = {token: token_id for token_id, token in enumerate(self._tokens)}
        if self._kind == "gpt2":
            definition = self._byte_level()
        else:
            definition = self._sentencepiece(ids)
        definition["model"] |= {"type": "BPE", "vocab": ids}
        return definition | {"version": "1.0", "added_tokens": self._added_tokens(controls_strip_right)}

    def settings(self) -> Json:
        """tokenizer_config.json"""
        named = {name: self._get(f"{key}_token_id") for name, key in _NAMED_IDS.items()}
        settings: Json = {name: self._tokens[each] for name, each in named.items() if self._is_token(each)}
        by_default = self._kind != "gpt2" or self._splitting().adds_bos
        settings["add_bos_token"] = self._kind == "gemma4" or self._get("add_bos_token", by_default)
        keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
        settings["chat_template"] = {name: self._metadata[key] for name, key in keys.items() if self._metadata.get(key)}
        return settings

    def stop_token_ids(self) -> list[int]:
        stated = [self._get(f"{name}_token_id") for name in ("eos", "eot", "eom")]
        known = [each for each in self._ids_of(TokenType.CONTROL) if self._tokens[each] in _ENDINGS]
        return sorted({*filter(self._is_token, stated), *known})

    def _byte_level(self) -> Json:
        splitting = self._splitting()
        splits = [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            for pattern in splitting.patterns
        ]
        return {
            "normalizer": {"type": "NFC"} if splitting.composes else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, _BYTE_LEVEL]},
            "decoder": _BYTE_LEVEL,
            "model": {"merges": self._stored_merges(), "ignore_merges": splitting.takes_whole_words},
        }

    def _sentencepiece(self, ids: Mapping[str, int]) -> Json:
        decoders: list[Json] = [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
        ]
        normalizers: list[Json] = [{"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
        definition: Json = {
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "decoder": {"type": "Sequence", "decoders": decoders},
        }
        if self._get("add_space_prefix", self._kind == "llama"):
            decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
            # Mistral's templates write that space themselves, and its tokenizers add no second one.
            if "[INST]" in ids or " [INST]" in self._metadata.get("tokenizer.chat_template", ""):
                definition["pre_tokenizer"] = _ONE_SPACE_FIRST
            else:
                normalizers.append({"type": "Prepend", "prepend": "▁"})
        unknown = next((self._tokens[each] for each in self._ids_of(TokenType.UNKNOWN)), None)
        merges = self._merges_by_score(ids) if self._kind == "llama" else self._stored_merges()
        return definition | {"model": {"merges": merges, "byte_fallback": True, "fuse_unk": True, "unk_token": unknown}}

    def _stored_merges(self) -> list[str]:
        merges: list[str] = self._metadata["tokenizer.ggml.merges"].read()
        return merges

    def _merges_by_score(self, ids: Mapping[str, int]) -> list[tuple[str, str]]:
        """SentencePiece joins the neighbours that make the best-scoring token, so each way to cut one is a merge."""
        ordinary = np.flatnonzero(self._types == TokenType.NORMAL)
        scores = self._metadata["tokenizer.ggml.scores"][ordinary]
        tokens = [self._tokens[each] for each in ordinary[np.argsort(-scores, kind="stable")].tolist()]
        return [
            (token[:cut], token[cut:])
            for token in tokens
            for cut in range(len(token) - 1, 0, -1)
            if token[:cut] in ids and token[cut:] in ids
        ]

    def _added_tokens(self, controls_strip_right: bool) -> list[Json]:
        added = []
        for token_id in self._ids_of(*_SPECIAL_TYPES, TokenType.USER_DEFINED):
            text = self._tokens[token_id]
            # The converter demotes the special tokens that llama.cpp must show to its parsers, such as `<|channel>`.
            is_special = self._types[token_id] in _SPECIAL_TYPES or text.startswith("<|") or text.endswith("|>")
            strips_right = controls_strip_right and text not in _NEVER_STRIPPING
            strips_left = strips_right and self._get("pre") == "dbrx"  # Phi-4 strips both sides.
            flags = {"special": is_special, "rstrip": strips_right, "lstrip": strips_left}
            added.append({"id": token_id, "content": text, "single_word": False, "normalized": False, **flags})
        return added

    def _splitting(self) -> Splitting:
        name = self._get("pre", "default")
        if name not in _SPLITTINGS:
            raise LoadError(f"The pre-tokenizer {name!r} is not supported.")
        return _SPLITTINGS[name]

    def _ids_of(self, *types: TokenType) -> list[int]:
        return np.flatnonzero(np.isin(self._types, types)).tolist()

    def _is_token(self, token_id: int | None) -> bool:
        return token_id is not None and 0 <= token_id < len(self._tokens)

    def _get(self, key: str, default: Any = None) -> Any:
        return self._metadata.get(f"tokenizer.ggml.{key}", default)
