"""The body of POST /v1/responses."""

from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field, PrivateAttr

from preheat.api.body import Json, JsonObject, Location, ShortList, WireModel, invalid, validated
from preheat.api.cache_markers import Breakpoint, Markable
from preheat.api.generation_fields import ConversationBody, Effort, OutputFormat, Reasoning, Refused
from preheat.api.openai.response_tools import Toolbox, wrap_input
from preheat.api.openai.tool_choice import ToolChoiceField, flat_name
from preheat.api.transcript import MAX_MESSAGES, Arguments, Part, Parts, Text, Transcript
from preheat.chat.history import HistoryStore
from preheat.chat.output import call_entry
from preheat.chat.request import ChatRequest
from preheat.errors import RequestError
from preheat_model.sampling.params import MAX_TOP_LOGPROBS
from preheat_model.text.template import Message

RESPONSE_PREFIX = "resp_"
_CALLS, _RESULTS = ("function_call", "custom_tool_call"), ("function_call_output", "custom_tool_call_output")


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

    @property
    def is_the_models(self) -> bool:
        return self.role == "assistant" or self.type in ("reasoning", *_CALLS)


class _Placed(NamedTuple):
    location: Location
    item: Item


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class CacheOptions(Breakpoint):
    prewarm: bool = False


class ReasoningOptions(WireModel):
    effort: Effort | None = None


class TextOptions(WireModel):
    format: OutputFormat = OutputFormat()


class ResponseBody(ConversationBody):
    id_prefix = RESPONSE_PREFIX

    input: Annotated[
        list[Item],
        Field(max_length=MAX_MESSAGES, fail_fast=True),
        BeforeValidator(_as_items, json_schema_input_type=str | list[Item]),
    ] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    metadata: JsonObject = {}
    prompt_cache_options: CacheOptions = CacheOptions()

    tools: ShortList[JsonObject] = []
    tool_choice: str | JsonObject = "auto"
    parallel_tool_calls: bool = True

    max_output_tokens: int | None = Field(None, ge=0)
    reasoning: ReasoningOptions = ReasoningOptions()
    text: JsonObject = {}
    include: ShortList[str] = []
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)

    background: Refused = None
    conversation: Refused = None
    prompt: Refused = None
    moderation: Refused = None

    _toolbox: Toolbox = PrivateAttr()
    _history: list[Message] = PrivateAttr(default_factory=list)

    @property
    def toolbox(self) -> Toolbox:
        return self._toolbox

    def recall(self, histories: HistoryStore, tenant: str) -> None:
        if self.previous_response_id:
            if not (previous := histories.get(tenant, self.previous_response_id)):
                message = f"Previous response with id {self.previous_response_id[:80]!r} not found."
                raise RequestError(message, param="previous_response_id", code="previous_response_not_found")
            self._history = previous.messages
        for index, item in enumerate(self.input):
            if item.type == "item_reference" or (item.id and not item.type and not item.role):
                stored = histories.get(tenant, RESPONSE_PREFIX + [*item.id.split("_"), ""][1])
                found = [each for each in (stored.reply["output"] if stored else ()) if each["id"] == item.id]
                if not found:
                    raise invalid(["input", index, "id"], "there is no stored item with this id")
                self.input[index] = validated(Item, found[0], ["input", index])

    def neutral(self, tenant: str) -> ChatRequest:
        transcript = Transcript(self.prompt_cache_options, "input")
        self._toolbox = Toolbox(self.tools, transcript)
        if self.instructions:
            transcript.add_message("system", Text(["instructions"], [(0, Part(text=self.instructions))]))
        for message in self._history:
            transcript.origins[f"messages[{len(transcript.messages)}].content"] = "previous_response_id"
            transcript.messages.append(message)
        placed = (_Placed(["input", index], item) for index, item in enumerate(self.input))
        for are_the_models, run in groupby(placed, lambda each: each.item.is_the_models):
            if are_the_models:
                for turn in _turns(list(run)):
                    _add_turn(transcript, turn)
            else:
                for location, item in run:
                    _add_item(transcript, location, item)
        if not transcript.messages:
            raise invalid(["input"], "Field required")

        wants_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        answer_format = validated(TextOptions, self.text, ["text"]).format.neutral("text.format")
        choice = validated(ToolChoiceField, {"tool_choice": self.tool_choice}).tool_choice
        return ChatRequest(
            **self.common_options(tenant, answer_format, self.top_logprobs if wants_logprobs else None),
            **self.conversation_options(transcript, Reasoning(effort=self.reasoning.effort)),
            max_tokens=0 if self.prompt_cache_options.prewarm else self.max_output_tokens,
            tool_use=transcript.checked(choice.neutral(self.parallel_tool_calls)),
        )

    def settings(self) -> Json:
        """What a response repeats of its request."""
        repeated = {"instructions", "previous_response_id", "store", "metadata", "tool_choice", "parallel_tool_calls"}
        repeated |= {"max_output_tokens", "top_logprobs", "temperature", "top_p"}
        functions = {"parameters": None, "strict": None}
        return self.model_dump(include=repeated) | {
            "tools": [functions | tool if tool.get("type") == "function" else tool for tool in self._toolbox.offered],
            "skipped_tools": self._toolbox.skipped,
            "text": {"format": {"type": "text"}} | self.text,
            "reasoning": {"effort": self.reasoning.effort, "summary": None},
            "truncation": "disabled",
        }


def _add_item(transcript: Transcript, location: Location, item: Item) -> None:
    if item.type in _RESULTS:
        transcript.add_message("tool", Text([*location, "output"], enumerate(item.output)), tool_call_id=item.call_id)
    elif item.type not in (None, "message"):
        raise invalid([*location, "type"], f"an item of type {item.type[:40]!r} is not supported")
    elif item.role is None:
        raise invalid([*location, "role"], "Field required")
    else:
        role = "system" if item.role == "developer" else item.role
        transcript.add_message(role, Text([*location, "content"], enumerate(item.content)))
    transcript.mark_message(item, location)


def _turns(items: list[_Placed]) -> Iterator[list[_Placed]]:
    """The items that the model wrote in one go make one message. Text that follows text starts another."""
    start = 0
    for index in range(1, len(items)):
        if items[index - 1].item.role and items[index].item.type not in _CALLS:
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
