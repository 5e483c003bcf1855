"""Finds out whether an earlier prompt had other tools, or a system prompt that this one lacks.

The cache knows only the earlier prompt's tokens, and what was removed has no place in this one. So the conversation's
opening is rendered again with such a part put in or taken out, and compared with the earlier prompt.
"""

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import takewhile
from operator import eq
from typing import Literal

from preheat_model.errors import TemplateError
from preheat_model.text.fitting import PROBE_TOOL
from preheat_model.text.prompt import Conversation, Prompt, PromptBuilder
from preheat_model.text.traced import Span

Change = Literal["tools_removed", "tools_added", "system_removed"]

_PROBE_SYSTEM = {"role": "system", "content": "probe"}
_TELLING_CHARACTERS = 16  # Fewer characters can agree by chance.


class Opening:
    def __init__(self, prompts: PromptBuilder, conversation: Conversation, prompt: Prompt) -> None:
        self._prompts = prompts
        self._prompt = prompt
        num_system = next((i for i, message in enumerate(conversation.messages) if message["role"] != "system"), 0)
        messages = conversation.messages[: num_system + 1]
        self._conversation = replace(conversation, messages=messages, ending="closed_message")

    def holds(self, position: int) -> bool:
        """Whether this character lies before the first turn, and in the template's own text or at its edge."""
        for span in self._prompt.spans:
            if span.source.path and span.stop > position:
                return position <= span.start
            if span.source.kind not in ("system", "tools", "template"):
                return False
        return False

    def find_change(self, earlier: str, position: int) -> Change | None:
        """`earlier` is the start of the earlier prompt, and `position` its first character that differs."""
        with contextlib.suppress(TemplateError):
            if self._had_more_tools(earlier, position):
                return "tools_removed"
            if self._had_no_tools(earlier, position):
                return "tools_added"
            if self._had_system_prompt(earlier, position):
                return "system_removed"
        return None

    def _had_more_tools(self, earlier: str, position: int) -> bool:
        tools = self._conversation.tools
        text = self._prompts.render(replace(self._conversation, tools=[*tools, PROBE_TOOL]))
        starts = [span.start for span in text.spans if span.source.path == f"tools[{len(tools)}]"]
        # A template that writes the tools as one list leaves the last of them no span.
        probe_start = min(starts, default=text.rfind(PROBE_TOOL["function"]["name"]))
        return earlier.startswith(text[: max(probe_start, position + 1)])

    def _had_no_tools(self, earlier: str, position: int) -> bool:
        if not self._conversation.tools:
            return False
        text = self._prompts.render(replace(self._conversation, tools=[]))
        return earlier.startswith(text[: position + _TELLING_CHARACTERS])

    def _had_system_prompt(self, earlier: str, position: int) -> bool:
        messages = self._conversation.messages
        if messages[0]["role"] == "system":
            return False
        text = self._prompts.render(replace(self._conversation, messages=[_PROBE_SYSTEM, *messages]))
        probe = next((span for span in text.spans if span.source.kind == "system"), None)
        if probe is None or not earlier.startswith(text[: probe.start]):
            return False
        parting = _count_shared(text[: probe.start], self._prompt.text)
        ours = _template_text_from(self._prompt.text, self._prompt.spans, parting)
        if position >= parting + len(ours):
            return False
        # A template's default system prompt may have changed by itself, as one with a date does.
        num_shared = _count_shared(reversed(ours), reversed(_template_text_from(text, text.spans, probe.stop)))
        default = ours[: len(ours) - num_shared]
        return not _mostly_recurs(default, earlier)


def _template_text_from(text: str, spans: Sequence[Span], start: int) -> str:
    """Up to the next text that the caller sent."""
    stop = next((span.start for span in spans if span.source.path and span.start >= start), len(text))
    return text[start:stop]


def _count_shared(first: Iterable[str], second: Iterable[str]) -> int:
    return sum(takewhile(bool, map(eq, first, second)))


def _mostly_recurs(text: str, earlier: str) -> bool:
    starts = range(0, len(text) - _TELLING_CHARACTERS + 1, _TELLING_CHARACTERS)
    num_recurring = sum(text[start : start + _TELLING_CHARACTERS] in earlier for start in starts)
    return num_recurring > len(starts) / 2
