"""Names a request's conversation by what stays the same in all of its turns, in any dialect."""

import hashlib
import json
from itertools import islice
from typing import Any

from preheat.api.gateway import AFFINITY_LENGTH
from preheat.api.json_reader import parse_json
from preheat.api.openai.response_request import RESPONSE_PREFIX
from preheat.api.transcript import drop_billing_header
from preheat.errors import RequestError

_PROMPT_START = 1024  # A raw prompt grows at its end, so only this many of its first characters name it.
_MAX_NAMING_CHARACTERS = 1 << 20


def affinity_of(data: bytes) -> str | None:
    """Returns None for a body that is no conversation. The replica will say what is wrong with it."""
    try:
        body = parse_json(data)
        if isinstance(previous := body.get("previous_response_id"), str):
            affinity = previous.removeprefix(RESPONSE_PREFIX)[:AFFINITY_LENGTH]
            if affinity.isascii() and affinity.isalnum():
                return affinity
            return None
        opening = [_text(body.get("system") or body.get("instructions")), *_opening(body)]
        name = json.dumps([body.get("cache_salt") or "", "".join(opening)[:_MAX_NAMING_CHARACTERS]])
    except (ValueError, AttributeError, TypeError, RequestError):
        return None
    if any(opening):
        return hashlib.sha256(name.encode()).hexdigest()[:AFFINITY_LENGTH]
    return None


def _opening(body: dict[str, Any]) -> list[str]:
    """The texts through the first user message. Markers are left out, since clients move them from turn to turn."""
    turns = body.get("messages") or body.get("input") or []
    if isinstance(turns, str) or not turns:
        return [str(turns or "") or str(body.get("prompt") or "")[:_PROMPT_START]]
    count = next((index + 1 for index, turn in enumerate(turns) if turn.get("role") == "user"), 1)
    return [_text(turn.get("content")) for turn in islice(turns, count)]


def _text(content: Any) -> str:
    if isinstance(content, str):
        parts = [content]
    else:
        parts = [part.get("text") or "" for part in content or ()]
    return "".join(map(drop_billing_header, parts))
