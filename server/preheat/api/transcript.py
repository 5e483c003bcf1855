"""Collects a dialect's messages and tools as one conversation, with its pins and the names of its fields."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator

from preheat.api.body import Json, Location, invalid, path_of
from preheat.api.cache_markers import Breakpoint, Markable, MarkerList
from preheat.api.parts import Part
from preheat.chat.prompt_limits import json_length, require_prompt_room
from preheat.chat.request import ToolUse
from preheat_model.text.template import Message, Tool

MAX_MESSAGES = 16_384
_MAX_TOOLS = 1024

# Some coding agents open the system prompt with this line. It keeps changing, so nothing after it could be cached.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


def drop_billing_header(system_text: str) -> str:
    return _BILLING_HEADER.sub("", system_text)


def as_json_text(arguments: Any) -> Any:
    if not isinstance(arguments, dict):
        return arguments or "{}"
    require_prompt_room(json_length(arguments), "messages")
    return json.dumps(arguments, ensure_ascii=False)


Arguments = Annotated[str, BeforeValidator(as_json_text)]


class Text(NamedTuple):
    """A message's parts, each with its place in the list at `location`."""

    location: Location
    parts: Iterable[tuple[int, Part]]


class Transcript:
    def __init__(self, cache_options: Breakpoint, list_name: str = "messages") -> None:
        self.messages = list[Message]()
        self.tools = list[Tool]()
        self.markers = MarkerList(cache_options, list_name)
        self.origins = {"messages": list_name}

    def add_message(self, role: str, text: Text, **fields: Any) -> None:
        index = len(self.messages)
        parts = list(text.parts)
        if index == MAX_MESSAGES:
            raise invalid(text.location, f"a conversation may have at most {MAX_MESSAGES:,} messages")
        if role == "assistant":
            thoughts = [part.read(role, [*text.location, place]) for place, part in parts if part.is_thought]
            parts = [(place, part) for place, part in parts if not part.is_thought]
            reasoning = fields.pop("reasoning_content", None) or "\n".join(filter(None, thoughts))
            fields = {"reasoning_content": reasoning} | fields
        texts = [part.read(role, [*text.location, place]) for place, part in parts]
        if texts and role == "system":
            texts[0] = drop_billing_header(texts[0])
        if len(texts) > 1:
            require_prompt_room(sum(map(len, texts)), path_of(text.location))
        content, ends = _join(texts)
        for (place, part), end in zip(parts, ends, strict=True):
            self.markers.add(part, [*text.location, place], index, end)
        self.messages.append(
            {"role": role, "content": content} | {key: value for key, value in fields.items() if value}
        )
        self.origins[f"messages[{index}].content"] = path_of(text.location)

    def mark_message(self, marked: Markable, location: Location) -> None:
        """Put the marker at the end of the latest message."""
        self.markers.add(marked, location, len(self.messages) - 1)

    def add_tool(self, tool: Tool, marked: Markable, location: Location) -> None:
        if len(self.tools) == _MAX_TOOLS:
            raise invalid(location[:1], f"there may be at most {_MAX_TOOLS:,} tools")
        self.markers.add(marked, location, len(self.tools), is_on_tool=True)
        self.origins[f"tools[{len(self.tools)}]"] = path_of(location)
        self.tools.append(tool)

    def add_function(self, function: Json, marked: Markable, location: Location) -> None:
        """Add a function in the form of a chat request, so that the dialects share the cache."""
        stated = {key: value for key, value in function.items() if value is not None}
        self.add_tool({"type": "function", "function": stated}, marked, location)

    def checked(self, use: ToolUse, field: str = "tool_choice") -> ToolUse:
        known = {tool["function"]["name"] for tool in self.tools}
        for name in use.names or ():
            if name not in known:
                raise invalid([field], f"there is no tool named {name[:80]!r}")
        if use.mode == "required" and not (known if use.names is None else use.names):
            raise invalid([field], "a call is required, but there is no tool that can be called")
        return use._replace(mode="none") if use.names == [] else use


def _join(parts: Sequence[str]) -> tuple[str, list[int]]:
    """The text, and where each part ends. A line break goes between parts that would otherwise run together."""
    pieces = list[str]()
    ends = []
    length = 0
    for part in parts:
        if part:
            runs_on = pieces and not (pieces[-1][-1].isspace() or part[0].isspace())
            pieces.append("\n" + part if runs_on else part)
            length += len(pieces[-1])
        ends.append(length)
    return "".join(pieces), ends
