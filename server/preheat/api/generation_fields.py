"""What the request bodies of all dialects have in common."""

from abc import ABC, abstractmethod
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field
from pydantic_core import from_json

from preheat.api.body import Json, JsonObject, WireModel, aliases, invalid
from preheat.api.cache_markers import Markable
from preheat.api.sampling_fields import SamplingFields, TokenIds
from preheat.api.transcript import Transcript
from preheat.cache.keys import Retention, Scope
from preheat.chat.history import HistoryStore
from preheat.chat.request import ChatRequest, Format
from preheat_model.text.prompt import Conversation, Ending

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_THINKING_BUDGETS: dict[Effort | None, int] = {"none": 0, "minimal": 128, "low": 1024, "medium": 4096, "high": 16_384}


def _refuse_if_set(value: Any) -> None:
    if value or value == {}:
        raise ValueError("is not supported")


def _as_name(user: Any) -> str:
    """PostgreSQL cannot store a NUL."""
    return str(user).replace("\0", "\ufffd")


def _parsed(schema: Any) -> Any:
    return from_json(schema, allow_inf_nan=False) if isinstance(schema, str) else schema


Refused = Annotated[Any, AfterValidator(_refuse_if_set)]
"""A reply that ignored such a field would break the caller's program."""
Schema = Annotated[JsonObject, BeforeValidator(_parsed)]
UserName = Annotated[str, Field(max_length=512), BeforeValidator(_as_name)]
Choices = Annotated[list[str], Field(min_length=1, max_length=65_536, fail_fast=True)]
Stops = Annotated[
    list[Annotated[str, Field(max_length=1024)]],
    Field(max_length=64, fail_fast=True),
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop, json_schema_input_type=str | list[str]),
]


class NamedSchema(WireModel):
    rule: Schema = Field({"type": "object"}, validation_alias="schema")


class OutputFormat(WireModel):
    """The schema is nested in a chat request, and beside the type in the other dialects."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None
    rule: Schema | None = Field(None, validation_alias="schema")

    def neutral(self, path: str) -> Format | None:
        schema = self.json_schema.rule if self.json_schema else self.rule
        if self.type == "json_schema" and schema is None:
            raise invalid([path], "a format of type 'json_schema' needs a schema")
        return None if self.type == "text" else Format("json", {"type": "object"} if schema is None else schema, path)


class StructuredOutputs(WireModel):
    rule: Schema | None = Field(None, validation_alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Choices | None = None
    grammar: Refused = None
    structural_tag: Refused = None


class Reasoning(NamedTuple):
    is_on: bool | None = None
    """None leaves it to the template."""
    effort: Effort | None = None
    budget: int | None = None


class GenerationBody(SamplingFields, ABC):
    id_prefix: ClassVar[str]

    user: UserName = ""
    safety_identifier: UserName = ""
    model: str = Field("", description="Any name is answered by the loaded model.")
    stream: bool = False
    cache_salt: str = Field("", max_length=1024)
    cache_prompt: bool = Field(True, description="With false, the cache is neither read nor written.")
    prompt_cache_retention: Literal["in_memory", "in-memory", "24h"] | None = Field(
        None, description="With in_memory, the prompt is not written to the disk cache."
    )

    stop: Stops = Field([], validation_alias=aliases("stop stop_sequences stopping_strings"))
    stop_token_ids: TokenIds = []
    min_tokens: int = Field(0, ge=0)
    ignore_eos: bool = False
    ban_eos_token: bool = False

    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: Schema | None = Field(None, validation_alias=aliases("guided_json json_schema"))
    guided_regex: str | None = Field(None, validation_alias=aliases("guided_regex regex"))
    guided_choice: Choices | None = None
    grammar: Refused = Field(None, validation_alias=aliases("grammar guided_grammar grammar_string ebnf"))

    def recall(self, histories: HistoryStore, tenant: str) -> None:
        """Fetch what the request names by id, in a dialect that can. Call it before `neutral`."""

    @abstractmethod
    def neutral(self, tenant: str) -> ChatRequest: ...

    def common_options(self, tenant: str, own_format: Format | None, top_logprobs: int | None = None) -> Json:
        """The fields of a `ChatRequest` that follow from these."""
        return self.sampling_options(top_logprobs) | {
            "scope": Scope(tenant, self.cache_salt, self._retention()),
            "user": self.user or self.safety_identifier,
            "stop": [stop for stop in self.stop if stop],
            "stop_token_ids": self.stop_token_ids,
            "min_tokens": self.min_tokens,
            "ignore_eos": self.ignore_eos or self.ban_eos_token,
            "answer_format": self._answer_format(own_format),
        }

    def _retention(self) -> Retention:
        if not self.cache_prompt:
            return Retention.NONE
        if self.prompt_cache_retention in ("in_memory", "in-memory"):  # Older SDKs spell it with a hyphen.
            return Retention.MEMORY
        return Retention.DISK

    def _answer_format(self, own_format: Format | None) -> Format | None:
        nested = self.structured_outputs
        candidates = [
            Format("json", nested.rule, "structured_outputs.json"),
            Format("json", {"type": "object"} if nested.json_object else None, "structured_outputs.json_object"),
            Format("regex", nested.regex, "structured_outputs.regex"),
            Format("choice", nested.choice, "structured_outputs.choice"),
            Format("json", self.guided_json, "guided_json"),
            Format("regex", self.guided_regex or None, "guided_regex"),
            Format("choice", self.guided_choice, "guided_choice"),
        ]
        given = [each for each in (own_format, *candidates) if each and each.rule is not None]
        if clashing := [each for each in given if each[:2] != given[0][:2]]:
            raise invalid([clashing[0].path], f"cannot be combined with {given[0].path}")
        return given[0] if given else None


class ConversationBody(GenerationBody, Markable, ABC):
    chat_template_kwargs: JsonObject = {}
    thinking_budget: int | None = Field(
        None, validation_alias=aliases("thinking_budget thinking_token_budget thinking_budget_tokens reasoning_budget")
    )

    def conversation_options(self, transcript: Transcript, reasoning: Reasoning, ending: Ending = "new_reply") -> Json:
        """The fields of a `ChatRequest` that follow from the messages."""
        transcript.mark_message(self, [])
        is_on = reasoning.is_on if reasoning.is_on is not None else reasoning.effort and reasoning.effort != "none"
        stated = {"enable_thinking": is_on, "reasoning_effort": reasoning.effort}
        variables = {name: value for name, value in stated.items() if value is not None} | self.chat_template_kwargs
        # The budget of zero serves templates that cannot turn reasoning off.
        implied = 0 if is_on is False and not variables["enable_thinking"] else _THINKING_BUDGETS.get(reasoning.effort)
        budget = next((each for each in (self.thinking_budget, reasoning.budget, implied) if each is not None), -1)
        return {
            "prompts": [Conversation(transcript.messages, transcript.tools, variables, ending)],
            "thinking_budget": budget if budget >= 0 else None,
            "markers": transcript.markers.effective(),
            "origins": transcript.origins,
        }
