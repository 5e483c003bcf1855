"""Tells whether a template shows all of a conversation, by putting a number in the place of each text."""

import re
from collections.abc import Callable, Sequence

from preheat_model.errors import TemplateError
from preheat_model.text.template import Message, Tool

_PREFIX = "73518264"  # Digits come through every filter that changes case or escapes text.
_NUMBER = re.compile(_PREFIX + r"\d{7}")
_ORDERED = ("a system message", "a user message")


class Skeleton:
    def __init__(self, messages: Sequence[Message], tools: Sequence[Tool]) -> None:
        self._meanings: dict[str, str] = {}
        self._messages = [self._number_message(message) for message in messages]
        self._tools = [tool | {"function": tool["function"] | {"name": self._number("a tool")}} for tool in tools]

    def require_shown(self, render: Callable[[list[Message], Sequence[Tool]], str]) -> None:
        if loss := self._find_loss(render(self._messages, self._tools)):
            raise TemplateError(f"The model's chat template leaves out {loss}.")

    def _find_loss(self, rendered: str) -> str | None:
        """What the template left out or moved, such as "a user message"."""
        shown = dict.fromkeys(_NUMBER.findall(rendered))
        for number, meaning in self._meanings.items():
            if number not in shown:
                return meaning
        ordered = [number for number in shown if self._meanings.get(number) in _ORDERED]
        for number, expected in zip(ordered, sorted(ordered), strict=True):
            if number != expected:
                return self._meanings[number]
        return None

    def _number(self, meaning: str) -> str:
        number = f"{_PREFIX}{len(self._meanings):07}"
        self._meanings[number] = meaning
        return number

    def _number_message(self, message: Message) -> Message:
        numbered = dict(message)
        if has_text(message):
            article = "an" if message["role"] == "assistant" else "a"
            numbered["content"] = self._number(f"{article} {message['role']} message")
        if message.get("tool_calls"):
            numbered["tool_calls"] = [self._number_call(call) for call in message["tool_calls"]]
        return numbered

    def _number_call(self, call: Message) -> Message:
        name = self._number("a tool call")
        value = self._number("a tool call's arguments")
        is_text = isinstance(call["function"]["arguments"], str)
        arguments = f'{{"key": "{value}"}}' if is_text else {"key": value}
        return call | {"function": {"name": name, "arguments": arguments}}


def has_text(message: Message) -> bool:
    return bool(message["content"]) and not message["content"].isspace()
