"""The body of POST /v1/chat/completions."""

from typing import Literal

from pydantic import Field

from preheat.api.body import Json, JsonObject, Location, ShortList, WireModel, aliases, invalid, validated
from preheat.api.cache_markers import Breakpoint, Markable
from preheat.api.generation_fields import ConversationBody, Effort, Reasoning
from preheat.api.openai.choices import ChoicesBody
from preheat.api.openai.tool_choice import AUTO, AnyToolChoice
from preheat.api.parts import Part, Parts
from preheat.api.transcript import MAX_MESSAGES, Arguments, Text, Transcript
from preheat.chat.request import ChatRequest
from preheat_model.sampling.params import MAX_TOP_LOGPROBS
from preheat_model.text.prompt import Ending

_ROLES = {"developer": "system", "function": "tool"}


class FunctionCall(WireModel):
    name: str
    arguments: Arguments = "{}"


class ToolCall(WireModel):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Markable):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Parts | None = None
    refusal: str | None = None
    name: str | None = None
    reasoning_content: str | None = Field(None, validation_alias=aliases("reasoning_content reasoning"))
    tool_calls: ShortList[ToolCall] = []
    function_call: FunctionCall | None = None
    tool_call_id: str | None = None
    tools: ShortList[JsonObject] = Field([], description="Offered to the model, beside the request's own.")
    prefix: bool = Field(False, description="On the last message, the same as `continue_final_message`.")

    def add_to(self, transcript: Transcript, index: int) -> None:
        role = _ROLES.get(self.role, self.role)
        for place, tool in enumerate(self.tools):
            _add_tool(transcript, tool, ["messages", index, "tools", place])
        if self.content is None and role in ("system", "user") and not self.tools:
            raise invalid(["messages", index, "content"], "Field required")
        calls = self.tool_calls or ([ToolCall(function=self.function_call)] if self.function_call else [])
        parts = self.content or []
        if self.refusal:
            parts = [*parts, Part(text=self.refusal)]
        transcript.add_message(
            role,
            Text(["messages", index, "content"], enumerate(parts)),
            name=self.name,
            reasoning_content=self.reasoning_content,
            tool_calls=[call.model_dump() for call in calls],
            tool_call_id=self.tool_call_id,
        )
        transcript.mark_message(self, ["messages", index])


class ReasoningOptions(WireModel):
    enabled: bool | None = None
    effort: Effort | None = None
    max_tokens: int | None = None
    exclude: bool = False


class Prediction(WireModel):
    content: Parts = []


class ChatBody(ChoicesBody, ConversationBody):
    id_prefix = "chatcmpl-"

    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    prompt_cache_options: Breakpoint = Breakpoint()

    tools: ShortList[JsonObject] = []
    tool_choice: AnyToolChoice = AUTO
    parallel_tool_calls: bool = True
    functions: ShortList[JsonObject] = []
    function_call: AnyToolChoice = AUTO

    reasoning: ReasoningOptions = ReasoningOptions()
    prediction: Prediction | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)

    @property
    def uses_functions(self) -> bool:
        """The deprecated form, which has one `function_call` in place of `tool_calls`."""
        return bool(self.functions and not self.tools)

    def neutral(self, tenant: str) -> ChatRequest:
        if self.top_logprobs and not self.logprobs:
            raise invalid(["top_logprobs"], "needs `logprobs` to be true")
        transcript = Transcript(self.prompt_cache_options)
        for index, tool in enumerate(self.tools or [{"type": "function", "function": each} for each in self.functions]):
            _add_tool(transcript, tool, ("functions" if self.uses_functions else "tools", index))
        for index, message in enumerate(self.messages):
            message.add_to(transcript, index)
        if self.uses_functions:
            tool_use = transcript.checked(self.function_call.neutral(is_parallel=False), "function_call")
        else:
            tool_use = transcript.checked(self.tool_choice.neutral(self.parallel_tool_calls))
        reasoning = Reasoning(self.reasoning.enabled, self.reasoning.effort, self.reasoning.max_tokens)
        self.include_reasoning &= not self.reasoning.exclude
        return ChatRequest(
            **self.choice_options(tenant, self.top_logprobs if self.logprobs else None),
            **self.conversation_options(transcript, reasoning, self._ending()),
            tool_use=tool_use,
            prediction="".join(part.text or "" for part in self.prediction.content) if self.prediction else "",
        )

    def _ending(self) -> Ending:
        last = self.messages[-1]
        if not (self.continue_final_message or last.prefix):
            if self.add_generation_prompt:
                return "new_reply"
            return "closed_message"
        if last.tool_calls or last.function_call:
            field: Location = (
                ["messages", len(self.messages) - 1, "prefix"] if last.prefix else ["continue_final_message"]
            )
            raise invalid(field, "a message with tool calls cannot be continued")
        return "open_message"


def _add_tool(transcript: Transcript, tool: Json, location: Location) -> None:
    """Tools stay dicts, since the order of their keys is part of the prompt. Their markers are not."""
    if not (isinstance(tool.get("function"), dict) and isinstance(tool["function"].get("name"), str)):
        raise invalid(location, "must be a function with a `name`")

    def unmarked(fields: Json) -> Json:
        return {name: value for name, value in fields.items() if name not in Markable.model_fields}

    marked = validated(Markable, tool["function"] | tool, location)
    transcript.add_tool(unmarked(tool) | {"function": unmarked(tool["function"])}, marked, location)
