"""Reads chat templates from the places and forms in which checkpoints and operators keep them."""

import json
import re
from collections.abc import Mapping
from typing import Any

from preheat_model.checkpoint import Checkpoint
from preheat_model.errors import LoadError
from preheat_model.text.template import ChatTemplate

_JINJA_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
_JSON_FILES = ("tokenizer_config.json", "chat_template.json")
# An object, a list of objects, or a template in quotes. Jinja would render any of them, escapes and all.
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"|\s*".*"\s*\Z')


def load_template(checkpoint: Checkpoint, named_tokens: Mapping[str, str], override: str | None = None) -> ChatTemplate:
    """`override` is the text of a Jinja or JSON file, to be used in place of the checkpoint's templates."""
    return ChatTemplate(_stored(checkpoint) if override is None else _parse_file(override), named_tokens)


def _stored(checkpoint: Checkpoint) -> dict[str, str]:
    """As in transformers, Jinja files outrank the tokenizer's config."""
    if by_name := {name: checkpoint.read_text(file) for name, file in _JINJA_FILES.items() if checkpoint.has(file)}:
        return by_name
    for file in _JSON_FILES:
        if stored := checkpoint.read_json(file, required=False).get("chat_template"):
            return _by_name(stored, f"The model's {file}")
    return {}


def _parse_file(text: str) -> dict[str, str]:
    if not text.strip():
        raise LoadError("The chat template's file is empty.")
    if not (_JSON_START.match(text) or '"chat_template":' in text):
        return {"default": text}
    try:
        document = json.loads(text)
    except ValueError as error:
        raise LoadError(f"The chat template's file is not valid JSON: {error}.") from None
    if isinstance(document, dict):
        stored = document.get("chat_template", document)
    else:
        stored = document
    return _by_name(stored, "The chat template's file")


def _by_name(stored: Any, place: str) -> dict[str, str]:
    if isinstance(stored, str):
        stored = {"default": stored}
    elif isinstance(stored, list):
        stored = {str(entry.get("name")): entry.get("template") for entry in stored if isinstance(entry, dict)}
    candidates = stored if isinstance(stored, dict) else {}
    by_name = {name: text for name, text in candidates.items() if name in _JINJA_FILES and isinstance(text, str)}
    if not any(by_name.values()):
        raise LoadError(f"{place} holds no `chat_template`, and no template named `default` or `tool_use`.")
    return by_name
