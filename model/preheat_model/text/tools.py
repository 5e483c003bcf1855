"""Rewrites tools and calls for templates that cannot show them as they are. As text, they take ChatML's usual form."""

import hashlib
import json
import re
from collections import deque
from collections.abc import Sequence
from itertools import groupby, zip_longest
from typing import Any

from preheat_model.text.template import Message, Tool
from preheat_model.text.traced import describe, join

CALL_OPENING = "<tool_call>"
CALL_CLOSING = "</tool_call>"

_SHORT_ID_LENGTH = 9  # Mistral's templates take no other length.
SHORT_ID = re.compile(f"[a-zA-Z0-9]{{{_SHORT_ID_LENGTH}}}")
_ENDS_WITH_SHORT_ID = re.compile(rf"[0-9a-f]{{24}}-({SHORT_ID.pattern})\Z")  # The model wrote that part.
_TOOLS_OPENING = "You can call these functions, each given as a JSON schema:\n<tools>\n"
_TOOLS_CLOSING = (
    "\n</tools>\n\nTo call one, answer in this form:\n"
    '<tool_call>\n{"name": <function name>, "arguments": <JSON object>}\n</tool_call>'
)


def parse_arguments(message: Message) -> Message:
    """Most templates expect a call's arguments as an object, and would quote the JSON text a second time."""
    if not message.get("tool_calls"):
        return message
    calls = [
        call | {"function": call["function"] | {"arguments": _parsed(call["function"]["arguments"])}}
        for call in message["tool_calls"]
    ]
    return message | {"tool_calls": calls}


def complete_tool(tool: Tool) -> Tool:
    """Some templates fail on a function with no description or no parameters."""
    function = tool["function"]
    defaults = {"description": "", "parameters": {"type": "object", "properties": {}}}
    missing = {key: value for key, value in defaults.items() if not function.get(key)}
    return tool | {"function": function | missing}


def tools_as_text(messages: list[Message], tools: Sequence[Tool]) -> list[Message]:
    listing = join(map(as_json, tools), "\n")
    system = [message["content"] for message in messages[:1] if message["role"] == "system"]
    content = join([*system, _TOOLS_OPENING + listing + _TOOLS_CLOSING], "\n\n")
    return [{"role": "system", "content": content}, *messages[len(system) :]]


def calls_as_text(messages: list[Message]) -> list[Message]:
    return stray_results_as_text([_fold_calls(message) for message in messages])


def calls_as_list(
    messages: list[Message], opening: str, closing: str = "", *, names_last: bool = False
) -> list[Message]:
    """A message's calls become a JSON list at the end of its text. Results keep their role."""
    folded = []
    for message in messages:
        if calls := message.get("tool_calls"):
            objects = [_call_as_json(call, name_last=names_last) for call in calls]
            listing = opening + "[" + join(objects, ", ") + "]" + closing
            message = _without_calls(message) | {"content": message["content"] + listing}
        folded.append(message)
    return folded


def stray_results_as_text(messages: list[Message]) -> list[Message]:
    """Results that follow no call become a user turn. A client that shortens its history leaves such results."""
    folded: list[Message] = []
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        follows_call = bool(folded and folded[-1].get("tool_calls"))
        if are_results and not follows_call:
            results = ["<tool_response>\n" + message["content"] + "\n</tool_response>" for message in group]
            folded.append({"role": "user", "content": join(results, "\n")})
        else:
            folded += group
    return folded


def text_before_calls(messages: list[Message]) -> list[Message]:
    """A message with both text and calls becomes two."""
    split: list[Message] = []
    for message in messages:
        if message.get("tool_calls") and message["content"].strip():
            split.append(_without_calls(message))
            split.append({"role": message["role"], "content": "", "tool_calls": message["tool_calls"]})
        else:
            split.append(message)
    return split


def shorten_call_ids(messages: list[Message]) -> list[Message]:
    shortened = [dict(message) for message in messages]
    for message in shortened:
        if message["role"] == "tool":
            message["tool_call_id"] = _short_id(message.get("tool_call_id", ""))
        if message.get("tool_calls"):
            message["tool_calls"] = [call | {"id": _short_id(call["id"])} for call in message["tool_calls"]]
    return shortened


def one_call_at_a_time(messages: list[Message]) -> list[Message]:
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


def _fold_calls(message: Message) -> Message:
    if not message.get("tool_calls"):
        return message
    calls = ["<tool_call>\n" + _call_as_json(call) + "\n</tool_call>" for call in message["tool_calls"]]
    return _without_calls(message) | {"content": join(filter(None, [message["content"], *calls]), "\n")}


def _call_as_json(call: Message, *, name_last: bool = False) -> str:
    members = ['"name": "' + call["function"]["name"] + '"', '"arguments": ' + as_json(call["function"]["arguments"])]
    return "{" + join(reversed(members) if name_last else members, ", ") + "}"


def _without_calls(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != "tool_calls"}


def as_json(value: Any) -> str:
    if isinstance(value, str):
        return value
    return describe(json.dumps(value, ensure_ascii=False), value)


def _short_id(call_id: str) -> str:
    if len(call_id) == _SHORT_ID_LENGTH:
        return call_id
    if written := _ENDS_WITH_SHORT_ID.search(call_id):
        return written[1]
    return hashlib.sha256(call_id.encode(errors="surrogatepass")).hexdigest()[:_SHORT_ID_LENGTH]


def _parsed(arguments: str) -> dict[str, Any]:
    """Arguments that were cut short, or are no JSON object for another reason, stay text inside one."""
    try:
        value = json.loads(arguments)
        json.dumps(value, ensure_ascii=False).encode()  # This refuses an escaped lone surrogate.
    except (ValueError, RecursionError):
        value = None
    if isinstance(value, dict):
        return value
    return {"invalid_json": arguments}
