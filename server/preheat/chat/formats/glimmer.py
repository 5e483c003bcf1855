"""Muse Glimmer addresses each message to itself, to the user or to a tool. Its arguments are tagged.

 to=self<|message|>Why<|eom|><|start|>assistant to=weather<|message|><atem:function_calls>
<atem:invoke name="weather">
<atem:parameter name="city">Oslo</atem:parameter>
</atem:invoke>
</atem:function_calls><|eot|>
"""

import re
from collections.abc import Mapping
from typing import Any

from preheat.chat.formats.base import Clues
from preheat.chat.formats.parts.addressed import MESSAGE, Address, AddressedFormat
from preheat.chat.formats.parts.reply import Reply
from preheat.chat.formats.parts.stream import Wait
from preheat.chat.formats.parts.tagged_values import ValueTags
from preheat.chat.formats.parts.unquoted_rules import TaggedRules
from preheat.chat.json_rules import Order, Rules
from preheat.chat.schemas import Enforceable

_INVOKE = '<atem:invoke name="'
_TAGS = ValueTags('<atem:parameter name="', '">', "</atem:parameter>", "</atem:invoke>")
_RECIPIENT = re.compile(r"\bto=(\S+)")
_NEAREST_STRENGTHS = {"none": "low", "minimal": "low", "max": "xhigh"}


class Glimmer(AddressedFormat):
    reasoning_header = (" to=self",)
    pauses = ("<|eom|>",)
    endings = ("<|eot|>",)

    @classmethod
    def is_used_by(cls, clues: Clues) -> bool:
        return clues.template.mentions(_INVOKE)

    def adapt_variables(self, variables: Mapping[str, Any]) -> Mapping[str, Any]:
        effort = variables.get("reasoning_effort")
        return {"reasoning_strength": _NEAREST_STRENGTHS.get(str(effort), effort), **variables}

    def address_of(self, header: str) -> Address:
        recipient = _RECIPIENT.search(header)
        if not recipient or recipient[1] == "user":
            return Address("text")
        return Address("reasoning") if recipient[1] == "self" else Address("call", recipient[1])

    def read_call(self, reply: Reply, tool: str) -> Wait[None]:
        """A message may invoke several tools. One that invokes none comes out as text."""
        stream = reply.stream
        stream.recording = []
        yield from stream.read_until(_INVOKE, *self.body_endings)
        while (yield from stream.accept(_INVOKE)):
            name = yield from stream.read_until('">', *self.body_endings)
            if name and (yield from stream.accept('">')):
                yield from _TAGS.read(reply, name, *self.body_endings)
            yield from stream.read_until(_INVOKE, *self.body_endings)
        reply.add_text("".join(stream.recording or []))
        stream.recording = None

    def header_rules(self) -> Rules:
        return {"answer_header": f'" to=user"? {self.markers.rule(MESSAGE)}', "preamble_header": "answer_header"}

    def call_rules(self, arguments: Mapping[str, str], is_single: bool) -> Rules:
        calls = []
        for name, rule in arguments.items():
            header = self.markers.rule(f" to={name}", MESSAGE, f'<atem:function_calls>\n{_INVOKE}{name}">\n')
            calls.append(rf'{header} {rule} "\n</atem:function_calls>"')
        return {"calls": "call" if is_single else "call (next call)*", "call": " | ".join(calls)}

    def argument_rules(self, name: str, schema: Enforceable, order: Order) -> Rules:
        return TaggedRules(name, schema.definitions, order, _TAGS).write(schema.root)
