"""The body of POST /v1/chat/completions."""

import json
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AliasChoices, BeforeValidator, Field, field_validator

from preheat.api.body import WireModel, invalid, validated
from preheat.api.openai.cache_markers import Breakpoint, Markable, MarkerList
from preheat.cache.keys import Scope
from preheat.chat.request import ChatRequest, drop_billing_header, join_parts
from preheat_model.sampling.params import MAX_TOP_LOGPROBS
from preheat_model.text.prompt import Conversation

_ROLES = {"developer": "system", "function": "tool"}
_SAMPLING_FIELDS = (
    *("temperature", "top_k", "top_p", "min_p", "seed", "logit_bias"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)


# Without `fail_fast`, pydantic would describe every item of a long, wrong list.
Item = TypeVar("Item")
ShortList = Annotated[list[Item], Field(max_length=1024, fail_fast=True)]


class Part(Markable):
    type: str = "text"
    text: str | None = Field(default=None, validation_alias=AliasChoices("text", "refusal"))


def _as_parts(content: Any) -> Any:
    if not isinstance(content, str | list):
        raise ValueError("must be a string or a list of parts")
    return [{"text": content}] if isinstance(content, str) else content


def _as_json_text(arguments: Any) -> Any:
    return json.dumps(arguments, ensure_ascii=False) if isinstance(arguments, dict) else arguments or "{}"


def _as_list(stop: Any) -> Any:
    return [stop] if isinstance(stop, str) else stop


class FunctionCall(WireModel):
    name: str
    arguments: Annotated[str, BeforeValidator(_as_json_text)] = "{}"


class ToolCall(WireModel):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Markable):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[ShortList[Part] | None, BeforeValidator(_as_parts, json_schema_input_type=str | list[Part])] = (
        None
    )
    name: str | None = None
    reasoning_content: str | None = Field(default=None, validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: ShortList[ToolCall] = []
    function_call: FunctionCall | None = None
    tool_call_id: str | None = None

    def neutral(self, index: int, markers: MarkerList) -> dict[str, Any]:
        role = _ROLES.get(self.role, self.role)
        if self.content is None and role in ("system", "user"):
            raise invalid(["messages", index, "content"], "Field required")
        texts = [
            self._text_of(part, role, ["messages", index, "content", i]) for i, part in enumerate(self.content or ())
        ]
        if texts and role == "system":
            texts[0] = drop_billing_header(texts[0])
        content, ends = join_parts(texts)
        for place, part in enumerate(self.content or ()):
            markers.add(part, ["messages", index, "content", place], index, ends[place])
        markers.add(self, ["messages", index], index)
        calls = self.tool_calls or ([ToolCall(function=self.function_call)] if self.function_call else [])
        optional = {
            "name": self.name,
            "reasoning_content": self.reasoning_content,
            "tool_calls": [call.model_dump() for call in calls],
            "tool_call_id": self.tool_call_id,
        }
        return {"role": role, "content": content} | {key: value for key, value in optional.items() if value}

    @staticmethod
    def _text_of(part: Part, role: str, location: list[str | int]) -> str:
        if part.text is not None:
            return part.text
        if part.type == "text":
            raise invalid([*location, "text"], "Field required")
        # An agent sends its tool results again with every turn, so a refusal would end the conversation for good.
        if role == "tool":
            return (
                f"[{'An image' if 'image' in part.type else 'An attachment'} was left out: this model reads only text.]"
            )
        raise invalid(location, f"this model reads only text, and cannot take a part of type {part.type[:40]!r}")


class StreamOptions(WireModel):
    include_usage: bool = False


class ResponseFormat(WireModel):
    type: str = "text"


class ChatBody(Markable):
    model: str = Field(default="", description="Any name is answered by the loaded model.")
    messages: list[Message] = Field(min_length=1, max_length=16_384, fail_fast=True)
    tools: ShortList[dict[str, Any]] = []
    functions: ShortList[dict[str, Any]] = []
    chat_template_kwargs: dict[str, Any] = {}

    max_completion_tokens: int | None = Field(default=None, ge=0)
    max_tokens: int | None = Field(default=None, ge=0, description="Zero only warms the cache.")
    n: int = Field(default=1, ge=1, le=128)
    stop: Annotated[
        list[Annotated[str, Field(max_length=1024)]],
        Field(max_length=64, fail_fast=True),
        BeforeValidator(_as_list, json_schema_input_type=str | list[str]),
    ] = []
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    cache_salt: str = Field(default="", max_length=1024)
    prompt_cache_options: Breakpoint = Breakpoint()

    temperature: float | None = Field(default=None, ge=0, le=2)
    top_k: int | None = Field(default=None, description="Zero or less turns it off.")
    top_p: float | None = Field(default=None, ge=0, le=1)
    min_p: float | None = Field(default=None, ge=0, le=1)
    presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    repetition_penalty: float | None = Field(default=None, gt=0, le=100)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = Field(
        default=None, max_length=4096, fail_fast=True
    )
    seed: int | None = None
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_TOP_LOGPROBS)

    # A reply that ignored one of these would break the caller's program, so they are refused.
    response_format: ResponseFormat = ResponseFormat()
    tool_choice: Any = "auto"
    function_call: Any = "auto"
    modalities: ShortList[Literal["text"]] = []
    audio: Any = None
    web_search_options: Any = None
    moderation: Any = None

    @field_validator("response_format")
    @classmethod
    def _plain_text_only(cls, response_format: ResponseFormat) -> ResponseFormat:
        if response_format.type != "text":
            raise ValueError("structured output is not supported, only the type 'text'")
        return response_format

    @field_validator("tool_choice", "function_call")
    @classmethod
    def _not_forced(cls, choice: Any) -> Any:
        if choice not in ("auto", "none"):
            raise ValueError("a call cannot be forced, so this must be 'auto' or 'none'")
        return choice

    @field_validator("audio", "web_search_options", "moderation")
    @classmethod
    def _absent(cls, _: Any) -> None:
        raise ValueError("is not supported")

    def neutral(self) -> ChatRequest:
        if self.top_logprobs and not self.logprobs:
            raise invalid(["top_logprobs"], "needs `logprobs` to be true")
        markers = MarkerList(self.prompt_cache_options)
        field = "tools" if self.tools else "functions"
        tools = self.tools or [{"type": "function", "function": function} for function in self.functions]
        tools = [_unmarked_tool(tool, (field, index), markers) for index, tool in enumerate(tools)]
        messages = [message.neutral(index, markers) for index, message in enumerate(self.messages)]
        markers.add(self, [], len(messages) - 1)
        sampling = {name: value for name in _SAMPLING_FIELDS if (value := getattr(self, name)) is not None}
        return ChatRequest(
            conversation=Conversation(messages, tools, self.chat_template_kwargs),
            sampling=sampling | {"top_logprobs": self.top_logprobs if self.logprobs else None},
            max_tokens=self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens,
            num_choices=self.n,
            stop=[stop for stop in self.stop if stop],
            ignore_eos=self.ignore_eos,
            scope=Scope(salt=self.cache_salt),
            markers=markers.effective(),
        )


def _unmarked_tool(tool: dict[str, Any], location: tuple[str, int], markers: MarkerList) -> dict[str, Any]:
    """Tools stay dicts, since the order of their keys is part of the prompt. Their markers are not."""
    if not (isinstance(tool.get("function"), dict) and isinstance(tool["function"].get("name"), str)):
        raise invalid(location, "must be a function with a `name`")

    def unmarked(fields: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in fields.items() if name not in Markable.model_fields}

    markers.add(validated(Markable, tool["function"] | tool, location), location, location[1])
    return unmarked(tool) | {"function": unmarked(tool["function"])}
