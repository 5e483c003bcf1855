"""Fits tools and tool calls to what a template can show. What it would drop goes in as ChatML's usual text."""

import json
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from preheat_model.errors import TemplateError
from preheat_model.text.template import ChatTemplate, Message, Tool
from preheat_model.text.traced import describe, join

_TOOLS_OPENING = "You can call these functions, each given as a JSON schema:\n<tools>\n"
_TOOLS_CLOSING = (
    "\n</tools>\n\nTo call one, answer in this form:\n"
    '<tool_call>\n{"name": <function name>, "arguments": <JSON object>}\n</tool_call>'
)


class ToolSupport:
    def __init__(self, template: ChatTemplate) -> None:
        question = {"role": "user", "content": "?"}
        function = {"name": "probe_function", "description": "", "parameters": {"type": "object", "properties": {}}}
        call = {"id": "probecall", "type": "function", "function": {"name": "probe_function", "arguments": {}}}
        exchange: list[Message] = [
            question,
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "!", "tool_call_id": "probecall"},
        ]
        self._shows_tools = _shows_probe(template, [question], [{"type": "function", "function": function}])
        self._shows_calls = _shows_probe(template, exchange, [])
        # As text, arguments are rendered as the model wrote them, which keeps their KV useful.
        self._takes_argument_text = "arguments is string" in template.source or not self._shows_calls

    def parse_arguments(self, message: Message) -> Message:
        """Most templates expect a call's arguments as an object, and would quote the JSON text a second time."""
        if self._takes_argument_text or not message.get("tool_calls"):
            return message
        calls = [
            call | {"function": call["function"] | {"arguments": _parsed(call["function"]["arguments"])}}
            for call in message["tool_calls"]
        ]
        return message | {"tool_calls": calls}

    def fold(self, messages: list[Message], tools: Sequence[Tool]) -> list[Message]:
        if tools and not self._shows_tools:
            listing = join([describe(json.dumps(tool, ensure_ascii=False), tool) for tool in tools], "\n")
            system = [message["content"] for message in messages[:1] if message["role"] == "system"]
            content = join([*system, _TOOLS_OPENING + listing + _TOOLS_CLOSING], "\n\n")
            messages = [{"role": "system", "content": content}, *messages[len(system) :]]
        if self._shows_calls:
            return messages
        folded: list[Message] = []
        for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
            if are_results:
                results = ["<tool_response>\n" + message["content"] + "\n</tool_response>" for message in group]
                folded.append({"role": "user", "content": join(results, "\n")})
            else:
                folded += map(_fold_calls, group)
        return folded


def _fold_calls(message: Message) -> Message:
    if not message.get("tool_calls"):
        return message
    calls = [
        '<tool_call>\n{"name": "' + call["name"] + '", "arguments": ' + call["arguments"] + "}\n</tool_call>"
        for call in (call["function"] for call in message["tool_calls"])
    ]
    return {"role": message["role"], "content": join(filter(None, [message["content"], *calls]), "\n")}


def _shows_probe(template: ChatTemplate, messages: list[Message], tools: list[Tool]) -> bool:
    try:
        return "probe_function" in template.render(messages, tools, {})
    except TemplateError:
        return False


def _parsed(arguments: str) -> Any:
    """A model may have written arguments that are not valid JSON. They stay text."""
    try:
        value = json.loads(arguments)
        json.dumps(value, ensure_ascii=False).encode()  # refuses an escaped lone surrogate
    except (ValueError, RecursionError):
        return arguments
    return value
