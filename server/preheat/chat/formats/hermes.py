"""JSON between tags, as Hermes, Qwen2.5, Qwen3 and Granite 4 write it. Templates with no tools are taught it.

<tool_call>
{"name": "weather", "arguments": {"city": "Oslo"}}
</tool_call>
"""

from preheat.chat.formats.base import Clues
from preheat.chat.formats.parts.inline import InlineFormat
from preheat.chat.formats.parts.json_calls import JSON_FILLER, json_call_rule, read_json_call
from preheat.chat.formats.parts.reply import Reply
from preheat.chat.formats.parts.stream import Wait
from preheat_model.text.tools import CALL_CLOSING, CALL_OPENING


class Hermes(InlineFormat):
    openings = (CALL_OPENING,)
    closings = (CALL_CLOSING,)
    separator = "\n"
    filler = JSON_FILLER

    @classmethod
    def is_used_by(cls, clues: Clues) -> bool:
        return True

    def read_call(self, reply: Reply, opening: str) -> Wait[None]:
        yield from read_json_call(reply, is_bare=False)

    def call_rule(self, name: str, arguments: str) -> str:
        return rf'"\n" {json_call_rule(name, arguments)} "\n" {self.markers.rule(CALL_CLOSING)}'
