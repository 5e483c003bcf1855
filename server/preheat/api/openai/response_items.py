"""The items of a Responses request's `input`, and the messages that they make."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, Literal, NamedTuple

from pydantic import Field, model_validator

from preheat.api.body import Json, JsonObject, Location, ShortList, invalid
from preheat.api.cache_markers import Markable
from preheat.api.openai.response_tools import wrap_input
from preheat.api.openai.tool_choice import flat_name
from preheat.api.parts import Parts
from preheat.api.transcript import Arguments, Text, Transcript
from preheat.chat.output import call_entry

_CALLS = ("function_call", "custom_tool_call")
_RESULTS = ("function_call_output", "custom_tool_call_output")
_REFUSED = {
    "compaction": "its summary is encrypted, and only the server that wrote it can read it",
    "compaction_trigger": "this server does not compact conversations",
}


class _BuiltInCall(NamedTuple):
    """Which fields of an item hold a call's arguments, and which its result if that has no item of its own."""

    arguments: tuple[str, ...]
    result: tuple[str, ...] | None = None


# A conversation that began on another server holds calls to OpenAI's own tools. The model reads them as functions.
_BUILT_IN_CALLS = {
    "file_search_call": _BuiltInCall(("queries",), ("results",)),
    "web_search_call": _BuiltInCall(("action",), ("results",)),
    "image_generation_call": _BuiltInCall(("revised_prompt",), ()),
    "code_interpreter_call": _BuiltInCall(("code",), ("outputs",)),
    "mcp_call": _BuiltInCall(("server_label", "name", "arguments"), ("output", "error")),
    "mcp_list_tools": _BuiltInCall(("server_label",), ("tools", "error")),
    "mcp_approval_request": _BuiltInCall(("server_label", "name", "arguments")),
    "computer_call": _BuiltInCall(("action", "actions")),
    "local_shell_call": _BuiltInCall(("action",)),
    "shell_call": _BuiltInCall(("action",)),
    "apply_patch_call": _BuiltInCall(("operation",)),
    "tool_search_call": _BuiltInCall(("arguments",)),
    "program": _BuiltInCall(("code",)),
}
_BUILT_IN_RESULTS = {
    "mcp_approval_response": ("approve", "reason"),
    "computer_call_output": (),
    "local_shell_call_output": ("output",),
    "shell_call_output": ("output",),
    "apply_patch_call_output": ("output",),
    "tool_search_output": ("tools",),
    "program_output": ("result",),
}
_YIELD_A_PICTURE = ("image_generation_call", "computer_call_output")


class Item(Markable):
    type: str | None = None
    id: str = ""
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Parts = []
    summary: Parts = []
    call_id: str = ""
    name: str = ""
    namespace: str | None = None
    arguments: Arguments = "{}"
    input: str = ""
    output: Parts = []
    tools: ShortList[JsonObject] = Field([], description="Offered to the model, beside the request's own.")

    @model_validator(mode="before")
    @classmethod
    def _built_in_as_function(cls, fields: Any) -> Any:
        match fields:
            case {"type": str(kind)} if kind in _BUILT_IN_CALLS or kind in _BUILT_IN_RESULTS:
                return _as_function_item(kind, fields)
        return fields

    @property
    def is_the_models(self) -> bool:
        return self.role == "assistant" or self.type in ("reasoning", *_CALLS)


class _Placed(NamedTuple):
    location: Location
    item: Item


def add_items(transcript: Transcript, items: Sequence[Item]) -> None:
    placed = (_Placed(["input", index], item) for index, item in enumerate(items) if item.type != "additional_tools")
    for are_the_models, run in groupby(placed, lambda each: each.item.is_the_models):
        if are_the_models:
            for turn in _turns(list(run)):
                _add_turn(transcript, turn)
        else:
            for location, item in run:
                _add_item(transcript, location, item)


def _as_function_item(kind: str, fields: Json) -> Json:
    def chosen(names: Sequence[str]) -> Json:
        return {name: fields[name] for name in names if fields.get(name) is not None}

    def result(names: Sequence[str]) -> list[Json]:
        if kind in _YIELD_A_PICTURE:
            return [{"type": "image"}]
        return [{"type": "result", "status": fields.get("status") or "completed"} | chosen(names)]

    call_id = fields.get("call_id") or fields.get("approval_request_id") or fields.get("id") or ""
    item = chosen(list(Markable.model_fields)) | {"call_id": call_id}
    if kind in _BUILT_IN_RESULTS:
        return item | chosen(["tools"]) | {"type": "function_call_output", "output": result(_BUILT_IN_RESULTS[kind])}
    call = _BUILT_IN_CALLS[kind]
    item |= {"type": "function_call", "name": kind.removesuffix("_call"), "arguments": chosen(call.arguments)}
    if call.result is None:
        return item
    return item | {"output": result(call.result)}


def _add_item(transcript: Transcript, location: Location, item: Item) -> None:
    if item.type in _RESULTS:
        _add_result(transcript, location, item)
    elif item.type not in (None, "message"):
        reason = _REFUSED.get(item.type, "this server does not know it")
        raise invalid([*location, "type"], f"an item of type {item.type[:40]!r} is not supported: {reason}")
    elif item.role is None:
        raise invalid([*location, "role"], "Field required")
    else:
        role = "system" if item.role == "developer" else item.role
        transcript.add_message(role, Text([*location, "content"], enumerate(item.content)))
    transcript.mark_message(item, location)


def _add_result(transcript: Transcript, location: Location, item: Item) -> None:
    transcript.add_message("tool", Text([*location, "output"], enumerate(item.output)), tool_call_id=item.call_id)


def _turns(items: list[_Placed]) -> Iterator[list[_Placed]]:
    """What the model wrote in one go makes one message. A result ends it, and so does text that follows text."""
    start = 0
    for index in range(1, len(items)):
        previous = items[index - 1].item
        if previous.output or (previous.role and items[index].item.type not in _CALLS):
            yield items[start:index]
            start = index
    yield items[start:]


def _add_turn(transcript: Transcript, items: list[_Placed]) -> None:
    spoken = [each for each in items if each.item.role]
    parts = [numbered for _, item in spoken for numbered in enumerate(item.content)]
    thoughts = [part for _, item in items if item.type == "reasoning" for part in item.content or item.summary]
    calls = [
        call_entry(
            item.call_id,
            flat_name(item.namespace, item.name),
            item.arguments if item.type == "function_call" else wrap_input(item.input),
        )
        for _, item in items
        if item.type in _CALLS
    ]
    if spoken or calls:
        text = Text([*(spoken or items)[0].location, "content"], parts)
        reasoning = "\n".join(part.text or "" for part in thoughts)
        transcript.add_message("assistant", text, reasoning_content=reasoning, tool_calls=calls)
        for location, item in items:
            transcript.mark_message(item, location)
    if items[-1].item.output:
        _add_result(transcript, *items[-1])
