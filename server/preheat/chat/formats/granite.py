"""Granite 3 writes a list of calls. From 3.3 on it can reason, between tags that are not tokens.

<|tool_call|>[{"name": "weather", "arguments": {"city": "Oslo"}}]
<think>Why</think><response>What</response>
"""

from collections.abc import Mapping, Sequence
from typing import Any

from preheat.chat.formats.base import Clues
from preheat.chat.formats.parts.json_calls import JsonListFormat
from preheat.chat.formats.parts.reasoning import ReasoningTags
from preheat.chat.formats.parts.reply import Reply
from preheat.chat.formats.parts.stream import Wait
from preheat_model.text.template import Message, Tool
from preheat_model.text.tools import calls_as_list

_OPENING = "<|tool_call|>"
_SPELLED_OPENING = "<tool_call>"


class Granite3(JsonListFormat):
    reasoning = ReasoningTags("<think>", "</think>", may_be_spelled=True)
    openings = (_OPENING, _SPELLED_OPENING)
    endings = ("<|end_of_text|>",)

    @classmethod
    def is_used_by(cls, clues: Clues) -> bool:
        return clues.template.mentions("<|start_of_role|>") and clues.template.mentions(_OPENING)

    def adapt_messages(self, messages: list[Message], tools: Sequence[Tool]) -> list[Message]:
        if self.template.mentions("available_tools"):
            return calls_as_list(messages, _OPENING)
        # Granite 3.1 spells a tag of its own, and puts the name last unless a grammar has it come first.
        has_grammar = any(tool["function"].get("strict") for tool in tools)
        return calls_as_list(messages, _SPELLED_OPENING, names_last=not has_grammar)

    def adapt_variables(self, variables: Mapping[str, Any]) -> Mapping[str, Any]:
        return {"thinking": variables.get("enable_thinking", False), **variables}

    def read_answer(self, reply: Reply, blanks: str) -> Wait[None]:
        stream = reply.stream
        if reply.expected.thinking != "over" and not reply.expected.reasons_inline:
            blanks += yield from stream.skip()
            if (yield from stream.accept("<response>")):
                yield from stream.pass_until(["</response>"], reply.add_symbols)
                yield from stream.accept("</response>")
                blanks = ""
        yield from super().read_answer(reply, blanks)
