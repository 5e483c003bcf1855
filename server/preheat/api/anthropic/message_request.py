"""The body of POST /v1/messages."""

from itertools import groupby
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from preheat.api.body import JsonObject, Location, ShortList, WireModel, aliases, invalid
from preheat.api.cache_markers import Breakpoint, Markable
from preheat.api.format_fields import OutputFormat
from preheat.api.generation_fields import ConversationBody, Effort, Reasoning, UserName
from preheat.api.parts import Part, Parts, as_parts, nested_parts
from preheat.api.transcript import MAX_MESSAGES, Arguments, Text, Transcript
from preheat.chat.output import call_entry
from preheat.chat.request import ChatRequest, ToolUse


class Block(Part):
    id: str = Field("", validation_alias=aliases("id tool_use_id"))
    name: str = ""
    input: Arguments = "{}"
    is_error: bool = False

    @property
    def is_call(self) -> bool:
        """This includes calls to a tool that another server ran itself, such as `server_tool_use`."""
        return self.type.endswith("tool_use")

    @property
    def is_result(self) -> bool:
        return self.type.endswith("tool_result")


class Turn(WireModel):
    role: Literal["user", "assistant", "system"]
    content: Annotated[ShortList[Block], BeforeValidator(as_parts, json_schema_input_type=str | list[Block])]

    def add_to(self, transcript: Transcript, location: Location) -> None:
        if self.role == "assistant" and not self.content:
            _add_reply(transcript, location, [])
        for are_results, run in groupby(enumerate(self.content), lambda each: each[1].is_result):
            if are_results:
                for place, block in run:
                    _add_result(transcript, [*location, place], block)
            elif self.role == "assistant":
                _add_reply(transcript, location, list(run))
            else:
                transcript.add_message(self.role, Text(location, run))


def _add_reply(transcript: Transcript, location: Location, numbered: list[tuple[int, Block]]) -> None:
    calls = [(place, block) for place, block in numbered if block.is_call]
    transcript.add_message(
        "assistant",
        Text(location, [(place, block) for place, block in numbered if not block.is_call]),
        tool_calls=[call_entry(block.id, block.name, block.input) for _, block in calls],
    )
    for place, block in calls:
        transcript.mark_message(block, [*location, place])


def _add_result(transcript: Transcript, location: Location, result: Block) -> None:
    fields = result.model_extra or {}
    parts = list(enumerate(nested_parts(fields, "content", location)))
    if result.is_error or fields.get("status") == "failed":
        parts.insert(0, (0, Part(text="The tool failed.")))
    transcript.add_message("tool", Text([*location, "content"], parts), tool_call_id=result.id)
    transcript.mark_message(result, location)


class Tool(Markable):
    type: str = "custom"
    name: str
    description: str | None = None
    input_schema: JsonObject | None = None
    strict: bool | None = None


class ToolChoice(WireModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def neutral(self) -> ToolUse:
        if self.type == "tool":
            return ToolUse("required", [self.name], is_parallel=False)
        return ToolUse("required" if self.type == "any" else self.type, None, not self.disable_parallel_tool_use)


class OutputConfig(WireModel):
    effort: Effort | None = None
    format: OutputFormat | None = None


class Metadata(WireModel):
    user_id: UserName = ""


class CountBody(ConversationBody):
    id_prefix = "msg_"

    messages: list[Turn] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: Parts = []
    tools: ShortList[Tool] = []
    tool_choice: ToolChoice = ToolChoice()
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat = OutputFormat()
    metadata: Metadata = Metadata()

    def neutral(self, tenant: str) -> ChatRequest:
        transcript = Transcript(Breakpoint())
        self.user = self.metadata.user_id or self.user
        for index, tool in enumerate(self.tools):
            if tool.type != "custom":
                raise invalid(["tools", index, "type"], f"{tool.type[:40]!r} is built into Anthropic's own models only")
            function = {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
            transcript.add_function(function | {"strict": tool.strict}, tool, ["tools", index])
        if self.system:
            transcript.add_message("system", Text(["system"], enumerate(self.system)))
        for index, turn in enumerate(self.messages):
            turn.add_to(transcript, ["messages", index, "content"])
        if not transcript.messages:
            raise invalid(["messages"], "there is no content")
        last = transcript.messages[-1]
        is_prefill = last["role"] == "assistant" and "tool_calls" not in last
        asks_for_thinking = self.thinking or self.enable_thinking is not None or self.reasoning_effort
        reasoning = Reasoning(None if asks_for_thinking else False, self.output_config.effort)
        answer_format = self.output_format.neutral("output_format")
        if self.output_config.format:
            answer_format = self.output_config.format.neutral("output_config.format")
        return ChatRequest(
            **self.common_options(tenant, answer_format),
            **self.conversation_options(transcript, reasoning, "open_message" if is_prefill else "new_reply"),
            tool_use=transcript.checked(self.tool_choice.neutral()),
        )


class MessageBody(CountBody):
    max_tokens: int = Field(ge=0, description="Zero only warms the cache.")
