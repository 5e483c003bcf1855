"""Mistral's models. Mistral Small 3.2 puts `[CALL_ID]` and an id before `[ARGS]`, and older ones write a JSON list.

[THINK]Why[/THINK][TOOL_CALLS]weather[ARGS]{"city": "Oslo"}
[TOOL_CALLS][{"name": "weather", "arguments": {"city": "Oslo"}, "id": "a1b2c3d4e"}]
"""

from collections.abc import Sequence

from preheat.chat.formats.base import Clues
from preheat.chat.formats.parts.inline import InlineFormat
from preheat.chat.formats.parts.json_calls import JSON_FILLER, JsonListFormat, read_json_arguments
from preheat.chat.formats.parts.reasoning import ReasoningTags
from preheat.chat.formats.parts.reply import Reply
from preheat.chat.formats.parts.stream import Wait
from preheat_model.text.template import Message, Tool
from preheat_model.text.tools import SHORT_ID

_CALLS = "[TOOL_CALLS]"
_ID = "[CALL_ID]"
_ARGUMENTS = "[ARGS]"


class Mistral(InlineFormat):
    reasoning = ReasoningTags("[THINK]", "[/THINK]", is_verbatim=True)
    openings = (_CALLS,)
    inner_markers = (_ID, _ARGUMENTS)
    filler = JSON_FILLER

    @classmethod
    def is_used_by(cls, clues: Clues) -> bool:
        return clues.template.mentions(_CALLS) and clues.template.mentions(_ARGUMENTS)

    def adapt_messages(self, messages: list[Message], tools: Sequence[Tool]) -> list[Message]:
        if not self.template.mentions(self.reasoning.opening):
            return messages
        return [self.reasoning.put_into_text(message) for message in messages]

    def read_call(self, reply: Reply, opening: str) -> Wait[None]:
        stream = reply.stream
        name = yield from stream.read_until(_ID, _ARGUMENTS, _CALLS, "{", "\n")
        call_id = ""
        if (yield from stream.accept(_ID)):
            call_id = yield from stream.read_until(_ARGUMENTS, _CALLS, "{")
        if name.strip() and ((yield from stream.accept(_ARGUMENTS)) or (yield from stream.find("{"))):
            reply.start_call(name.strip(), call_id if SHORT_ID.fullmatch(call_id) else "")
            yield from read_json_arguments(reply)

    def call_rule(self, name: str, arguments: str) -> str:
        rule = self.markers.rule
        call_id = f"{rule(_ID)} /{SHORT_ID.pattern}/" if self.template.mentions(_ID) else ""
        return f"{rule(name)} {call_id} {rule(_ARGUMENTS)} {arguments}"


class MistralList(JsonListFormat):
    openings = (_CALLS,)

    @classmethod
    def is_used_by(cls, clues: Clues) -> bool:
        return clues.template.mentions(_CALLS)

    def call_rule(self, name: str, arguments: str) -> str:
        without_brace = super().call_rule(name, arguments).removesuffix('"}"')
        return rf'{without_brace} /, "id": "{SHORT_ID.pattern}"/? "}}"'
