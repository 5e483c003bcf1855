"""gpt-oss writes Harmony. A call's recipient stands before or after its channel, and a call ends the turn.

<|channel|>analysis<|message|>Why<|end|>
<|start|>assistant to=functions.weather<|channel|>commentary json<|message|>{"city": "Oslo"}<|call|>
<|start|>assistant<|channel|>final<|message|>What<|return|>
"""

import re
from collections.abc import Mapping
from typing import Any

from preheat.chat.formats.base import Clues
from preheat.chat.formats.parts.addressed import MESSAGE, Address, AddressedFormat
from preheat.chat.formats.parts.json_calls import read_json_arguments
from preheat.chat.formats.parts.reply import Reply
from preheat.chat.formats.parts.stream import Wait
from preheat.chat.json_rules import Rules

_CHANNEL = "<|channel|>"
_CONSTRAIN = "<|constrain|>"
_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]+)")
_NEAREST_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


class Harmony(AddressedFormat):
    header_markers = (_CHANNEL, _CONSTRAIN)
    reasoning_header = (_CHANNEL, "analysis")
    pauses = ("<|end|>",)
    endings = ("<|return|>", "<|call|>")

    @classmethod
    def is_used_by(cls, clues: Clues) -> bool:
        return clues.template.mentions(f"{_CHANNEL}final{MESSAGE}")

    def adapt_variables(self, variables: Mapping[str, Any]) -> Mapping[str, Any]:
        """The model knows only three efforts."""
        if nearest := _NEAREST_EFFORTS.get(str(variables.get("reasoning_effort"))):
            return {**variables, "reasoning_effort": nearest}
        return variables

    def address_of(self, header: str) -> Address:
        if recipient := _RECIPIENT.search(header):
            return Address("call", recipient[1])
        return Address("reasoning" if f"{_CHANNEL}analysis" in header else "text")

    def read_call(self, reply: Reply, tool: str) -> Wait[None]:
        stream = reply.stream
        reply.start_call(tool)
        yield from stream.skip()
        if (yield from stream.find("{", *self.body_endings)):
            yield from read_json_arguments(reply)
        else:  # The model's built-in tools take plain text.
            yield from stream.pass_until(self.body_endings, lambda run: reply.add_arguments("".join(run)))
            reply.end_call()

    def header_rules(self) -> Rules:
        rule = self.markers.rule
        return {
            "header_end": f'(" json" | " "? {rule(_CONSTRAIN)} "json")? {rule(MESSAGE)}',
            "answer_header": f"{rule(_CHANNEL, 'final')} header_end",
            "preamble_header": rule(_CHANNEL, "commentary", MESSAGE),
        }

    def call_rules(self, arguments: Mapping[str, str], is_single: bool) -> Rules:
        channel = self.markers.rule(_CHANNEL, "commentary")
        calls = []
        for name, rule in arguments.items():
            recipient = self.markers.rule(f" to=functions.{name}")
            calls.append(f"({recipient} {channel} | {channel} {recipient}) header_end {rule}")
        return {"calls": " | ".join(calls)}
