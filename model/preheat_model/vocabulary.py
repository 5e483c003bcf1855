"""Reads a checkpoint's tokenizer.json, less any tokens for which the model has no embedding.

A padding token is often added to a tokenizer without the model growing. Such a token's text is spelled with others.
"""

import json
import re
from typing import Any, NamedTuple

from preheat_model.checkpoint import Checkpoint

BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_MAX_ORDINARY_TOKENS = 256  # A tokenizer with more spare tokens than this belongs to another model.


class Definition(NamedTuple):
    text: str
    dropped_tokens: list[str]


def read_definition(checkpoint: Checkpoint) -> Definition:
    text = checkpoint.read_text("tokenizer.json")
    vocab_size = checkpoint.read_json("config.json", required=False).get("vocab_size")
    if not isinstance(vocab_size, int):
        return Definition(text, [])
    try:
        definition = json.loads(text)
        dropped = _drop_tokens(definition, vocab_size)
    except (ValueError, LookupError, TypeError):
        dropped = []  # The tokenizer's own reader says what is wrong with the file.
    return Definition(json.dumps(definition) if dropped else text, dropped)


def _drop_tokens(definition: dict[str, Any], vocab_size: int) -> list[str]:
    added = {token["content"] for token in definition["added_tokens"] if token["id"] >= vocab_size}
    model = definition["model"]
    ordinary = set[str]()
    if "merges" in model:
        # Only what BPE merges can be spelled in smaller pieces.
        beyond = (token for token, token_id in model["vocab"].items() if token_id >= vocab_size)
        ordinary = {token for token in beyond if len(token) > 1 and not BYTE_TOKEN.fullmatch(token)}
    if len(ordinary - added) > _MAX_ORDINARY_TOKENS:
        return []
    definition["added_tokens"] = [token for token in definition["added_tokens"] if token["content"] not in added]
    if ordinary:
        model["vocab"] = {token: token_id for token, token_id in model["vocab"].items() if token not in ordinary}
        pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
        model["merges"] = [pair for pair in pairs if ordinary.isdisjoint([*pair, "".join(pair)])]
    return sorted(added | ordinary)
