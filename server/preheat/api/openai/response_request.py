"""The body of POST /v1/responses."""

from functools import cache
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PrivateAttr

from preheat.api.body import Json, JsonObject, ShortList, WireModel, invalid, validated
from preheat.api.cache_markers import Breakpoint
from preheat.api.format_fields import OutputFormat
from preheat.api.generation_fields import ConversationBody, Effort, Reasoning
from preheat.api.openai.response_items import Item, add_items
from preheat.api.openai.response_tools import Toolbox
from preheat.api.openai.tool_choice import ToolChoiceField
from preheat.api.parts import Part
from preheat.api.transcript import MAX_MESSAGES, Text, Transcript
from preheat.chat.history import HistoryStore
from preheat.chat.prompt_limits import json_length, require_prompt_room
from preheat.chat.request import ChatRequest
from preheat.errors import RequestError
from preheat_model.sampling.params import MAX_TOP_LOGPROBS, SamplingParams
from preheat_model.text.template import Message

RESPONSE_PREFIX = "resp_"


def _as_items(value: Any) -> Any:
    if isinstance(value, str):
        return [{"role": "user", "content": value}]
    return value


def without_logprobs(item: Json) -> Json:
    """An item of a response's output, with its logprobs left out."""
    if item["type"] != "message":
        return item
    return item | {"content": [part | {"logprobs": []} for part in item["content"]]}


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

    reasoning: ReasoningOptions = ReasoningOptions()
    text: JsonObject = {}
    include: ShortList[str] = []
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)

    max_tool_calls: int | None = None
    prompt_cache_key: str | None = None

    _toolbox: Toolbox = PrivateAttr()
    _history: list[Message] = PrivateAttr(default_factory=list)
    _inherited_tools: list[Json] = PrivateAttr(default_factory=list)

    @property
    def toolbox(self) -> Toolbox:
        return self._toolbox

    def recall(self, histories: HistoryStore, tenant: str) -> None:
        if self.previous_response_id:
            if not (previous := histories.get(tenant, self.previous_response_id)):
                message = f"Previous response with id {self.previous_response_id[:80]!r} not found."
                raise RequestError(message, param="previous_response_id", code="previous_response_not_found")
            self._history = previous.messages
            self._inherited_tools = previous.reply.get("additional_tools", [])
        self._recall_items(histories, tenant)

    def _recall_items(self, histories: HistoryStore, tenant: str) -> None:
        """A few bytes can name a long item, so each response is fetched once, and the items are measured."""

        @cache
        def items_of(response_id: str) -> dict[str, Json]:
            stored = histories.get(tenant, response_id)
            if stored:
                return {each["id"]: without_logprobs(each) for each in stored.reply["output"]}
            return {}

        num_characters = 0
        for index, item in enumerate(self.input):
            if item.type == "item_reference" or (item.id and not item.type and not item.role):
                if not (found := items_of(RESPONSE_PREFIX + [*item.id.split("_"), ""][1]).get(item.id)):
                    raise invalid(["input", index, "id"], "there is no stored item with this id")
                num_characters += json_length(found)
                require_prompt_room(num_characters, "input")
                self.input[index] = validated(Item, found, ["input", index])

    def neutral(self, tenant: str) -> ChatRequest:
        transcript = Transcript(self.prompt_cache_options, "input")
        self._toolbox = Toolbox(self.tools, transcript)
        self._toolbox.add_later(self._inherited_tools, ["previous_response_id"])
        for index, item in enumerate(self.input):
            self._toolbox.add_later(item.tools, ["input", index, "tools"])
        if self.instructions:
            transcript.add_message("system", Text(["instructions"], [(0, Part(text=self.instructions))]))
        for message in self._history:
            transcript.origins[f"messages[{len(transcript.messages)}].content"] = "previous_response_id"
            transcript.messages.append(message)
        add_items(transcript, self.input)
        if not transcript.messages:
            raise invalid(["input"], "Field required")

        wants_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        answer_format = validated(TextOptions, self.text, ["text"]).format.neutral("text.format")
        choice = validated(ToolChoiceField, {"tool_choice": self.tool_choice}).tool_choice
        options = self.common_options(tenant, answer_format, self.top_logprobs if wants_logprobs else None)
        if self.prompt_cache_options.prewarm:
            options["max_tokens"] = 0
        return ChatRequest(
            **options,
            **self.conversation_options(transcript, Reasoning(effort=self.reasoning.effort)),
            tool_use=transcript.checked(choice.neutral(self.parallel_tool_calls)),
        )

    def settings(self, sampling: SamplingParams) -> Json:
        """What a response repeats of its request. `sampling` is what is used, with the checkpoint's defaults."""
        repeated = {"instructions", "previous_response_id", "store", "metadata", "tool_choice", "parallel_tool_calls"}
        repeated |= {"max_output_tokens", "top_logprobs", "max_tool_calls", "prompt_cache_key"}
        functions = {"description": None, "parameters": None, "strict": None}
        return self.model_dump(include=repeated) | {
            "tools": [functions | tool if tool.get("type") == "function" else tool for tool in self._toolbox.offered],
            "additional_tools": self._toolbox.additional,
            "skipped_tools": self._toolbox.skipped,
            "text": {"format": {"type": "text"}} | self.text,
            "reasoning": {"effort": self.reasoning.effort, "summary": None},
            "truncation": "disabled",
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "presence_penalty": sampling.presence_penalty,
            "frequency_penalty": sampling.frequency_penalty,
            "safety_identifier": self.safety_identifier or None,
            "background": False,
            "service_tier": "default",
        }
