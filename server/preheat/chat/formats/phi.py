"""Phi-4-mini writes a list of calls between tags. Its template looks for the tools in the system message.

<|tool_call|>[{"name": "weather", "arguments": {"city": "Oslo"}}]<|/tool_call|>
"""

from collections.abc import Sequence

from preheat.chat.formats.base import Clues
from preheat.chat.formats.parts.json_calls import JsonListFormat
from preheat_model.text.template import Message, Tool
from preheat_model.text.tools import as_json, calls_as_list

_OPENING = "<|tool_call|>"
_CLOSING = "<|/tool_call|>"
_SYSTEM: Message = {"role": "system", "content": "You are a helpful assistant with some tools."}


class Phi4(JsonListFormat):
    openings = (_OPENING,)
    closings = (_CLOSING,)
    endings = ("<|end|>",)

    @classmethod
    def is_used_by(cls, clues: Clues) -> bool:
        return clues.template.mentions("<|/tool|>")

    def adapt_messages(self, messages: list[Message], tools: Sequence[Tool]) -> list[Message]:
        messages = calls_as_list(messages, _OPENING, _CLOSING)
        if not tools:
            return messages
        if not messages or messages[0]["role"] != "system":
            messages = [_SYSTEM, *messages]
        return [messages[0] | {"tools": as_json([tool["function"] for tool in tools])}, *messages[1:]]
