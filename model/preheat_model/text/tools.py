"""Fits tools and tool calls to what a template can show. What it would drop goes in as ChatML's usual text."""

import json
import re
from collections import deque
from collections.abc import Sequence
from itertools import groupby, zip_longest
from typing import Any

from preheat_model.errors import TemplateError
from preheat_model.text.template import ChatTemplate, Message, Tool
from preheat_model.text.traced import describe, join

CALL_OPENING, CALL_CLOSING = "<tool_call>", "</tool_call>"

_BARE_CALL = re.compile(r'\{"name": "probe_function", "parameters"')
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
        tool = {"type": "function", "function": function}
        self._shows_tools = "probe_function" in _try_rendering(template, [question], [tool])
        one_call = _try_rendering(template, exchange, [])
        self._shows_calls = "probe_function" in one_call
        self.writes_bare_calls = CALL_OPENING not in one_call and bool(_BARE_CALL.search(one_call))
        """Llama 3's way: a JSON object with `name` and `parameters`, and no tags around it."""
        exchange[1]["tool_calls"] = [call, call]
        self._shows_parallel_calls = _try_rendering(template, exchange, []).count("probe_function") >= 2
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
            return messages if self._shows_parallel_calls else _one_call_at_a_time(messages)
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


def _one_call_at_a_time(messages: list[Message]) -> list[Message]:
    """Each of a message's calls becomes a message of its own, followed by its result."""
    spread: list[Message] = []
    pending = deque(messages)
    while pending:
        message = pending.popleft()
        if len(calls := message.get("tool_calls", ())) < 2:
            spread.append(message)
            continue
        results = []
        while pending and pending[0]["role"] == "tool":
            results.append(pending.popleft())
        places = {call["id"]: place for place, call in enumerate(calls)}
        results.sort(key=lambda result: places.get(result.get("tool_call_id"), 0))
        turns = [
            message | {"tool_calls": [call], "content": "" if place else message["content"]}
            for place, call in enumerate(calls)
        ]
        spread += (turn for pair in zip_longest(turns, results) for turn in pair if turn)
    return spread


def _try_rendering(template: ChatTemplate, messages: list[Message], tools: list[Tool]) -> str:
    try:
        return template.render(messages, tools, {})
    except TemplateError:
        return ""


def _parsed(arguments: str) -> Any:
    """A model may have written arguments that are not valid JSON. They stay text."""
    try:
        value = json.loads(arguments)
        json.dumps(value, ensure_ascii=False).encode()  # refuses an escaped lone surrogate
    except (ValueError, RecursionError):
        return arguments
    return value
