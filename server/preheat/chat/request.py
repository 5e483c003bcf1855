"""A request in no particular dialect."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from preheat.cache.keys import Scope
from preheat.chat.markers import Marker
from preheat_model.text.prompt import Conversation

# Some coding agents open the system prompt with this line. It keeps changing, so nothing after it could be cached.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


@dataclass(frozen=True, kw_only=True)
class ChatRequest:
    conversation: Conversation
    sampling: Mapping[str, Any] = field(default_factory=dict)
    """The fields of `SamplingParams` that the caller set. The checkpoint's defaults fill in the rest."""
    max_tokens: int | None = None
    num_choices: int = 1
    stop: Sequence[str] = ()
    ignore_eos: bool = False
    scope: Scope = Scope()
    markers: Sequence[Marker] = ()


def join_parts(parts: Iterable[str]) -> tuple[str, list[int]]:
    """The text, and where each part ends. A line break goes between parts that would otherwise run together."""
    pieces, ends, length = list[str](), [], 0
    for part in parts:
        if part:
            runs_on = pieces and not (pieces[-1][-1].isspace() or part[0].isspace())
            pieces.append("\n" + part if runs_on else part)
            length += len(pieces[-1])
        ends.append(length)
    return "".join(pieces), ends


def drop_billing_header(system_text: str) -> str:
    return _BILLING_HEADER.sub("", system_text)
