"""What the request bodies of all dialects have in common."""

from abc import ABC, abstractmethod
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, TypeVar

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from preheat.api.body import Json, JsonObject, WireModel, aliases, invalid
from preheat.api.cache_markers import Markable
from preheat.api.field_table import refuse_unsupported
from preheat.api.format_fields import FormatFields
from preheat.api.sampling_fields import SamplingFields, TokenIds
from preheat.api.transcript import Transcript
from preheat.cache.keys import Retention, Scope
from preheat.chat.history import HistoryStore
from preheat.chat.request import ChatRequest, Display, Format, Truncation
from preheat_model.text.prompt import Conversation, Ending
from preheat_model.text.truncation import Side

Value = TypeVar("Value")
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_THINKING_BUDGETS: dict[Effort | None, int] = {"none": 0, "minimal": 128, "low": 1024, "medium": 4096, "high": 16_384}
_BUDGET_NAMES = "thinking_budget thinking_token_budget thinking_budget_tokens reasoning_budget reasoning_budget_tokens"


def _as_name(user: Any) -> str:
    """PostgreSQL cannot store a NUL."""
    return str(user).replace("\0", "\ufffd")


UserName = Annotated[str, Field(max_length=512), BeforeValidator(_as_name)]
Stops = Annotated[
    list[Annotated[str, Field(max_length=1024)]],
    Field(max_length=64, fail_fast=True),
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop, json_schema_input_type=str | list[str]),
]


class Thinking(WireModel):
    type: Literal["enabled", "adaptive", "auto", "between_tools", "disabled"] = "disabled"
    budget_tokens: int | None = Field(None, ge=0)


def _as_thinking(value: Any) -> Any:
    if isinstance(value, bool):
        return {"type": "enabled" if value else "disabled"}
    return value


class Reasoning(NamedTuple):
    is_on: bool | None = None
    """None leaves it to the template."""
    effort: Effort | None = None
    budget: int | None = None


class GenerationBody(SamplingFields, FormatFields, ABC):
    id_prefix: ClassVar[str]
    default_max_tokens: ClassVar[int | None] = None

    user: UserName = ""
    safety_identifier: UserName = ""
    model: str = Field("", description="Any name is answered by the loaded model.")
    stream: bool = False
    cache_salt: str = Field("", max_length=1024, validation_alias=aliases("cache_salt extra_key"))
    cache_prompt: bool = Field(True, description="With false, the cache is neither read nor written.")
    prompt_cache_retention: Literal["in_memory", "in-memory", "24h"] | None = Field(
        None, description="With in_memory, the prompt is not written to the disk cache."
    )

    stop: Stops = Field([], validation_alias=aliases("stop stop_sequences stopping_strings"))
    stop_token_ids: TokenIds = []
    min_tokens: int = Field(0, ge=0)
    ignore_eos: bool = False
    ban_eos_token: bool = False
    max_completion_tokens: int | None = Field(None, ge=0)
    max_output_tokens: int | None = Field(None, ge=0)
    max_tokens: int | None = Field(None, ge=0, description="Zero only warms the cache.")
    n_predict: int | None = Field(None, validation_alias=aliases("n_predict max_new_tokens"))
    truncate_prompt_tokens: int | None = Field(None, ge=-1, description="-1 keeps as many as fit beside the reply.")
    truncation_side: Side = "left"

    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = Field(False, validation_alias=aliases("include_stop_str_in_output no_stop_trim"))
    include_reasoning: bool = True
    separate_reasoning: bool = True
    reasoning_format: Literal["auto", "deepseek", "deepseek-legacy", "parsed", "none", "raw", "hidden"] = "auto"

    @classmethod
    @cache
    def declared_names(cls) -> frozenset[str]:
        names: set[Any] = set()
        for name, field in cls.model_fields.items():
            names.update(field.validation_alias.choices if isinstance(field.validation_alias, AliasChoices) else [name])
        return frozenset(names)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, fields: Any) -> Any:
        if isinstance(fields, dict):
            refuse_unsupported(fields, cls.declared_names())
        return fields

    def recall(self, histories: HistoryStore, tenant: str) -> None:
        """Fetch what the request names by id, in a dialect that can. Call it before `neutral`."""

    @abstractmethod
    def neutral(self, tenant: str) -> ChatRequest: ...

    def common_options(self, tenant: str, own_format: Format | None = None, top_logprobs: int | None = None) -> Json:
        """The fields of a `ChatRequest` that follow from these."""
        return self.sampling_options(top_logprobs) | {
            "scope": Scope(tenant, self.cache_salt, self._retention()),
            "user": self.user or self.safety_identifier,
            "stop": [stop for stop in self.stop if stop],
            "stop_token_ids": self.stop_token_ids,
            "min_tokens": self.min_tokens,
            "ignore_eos": self.ignore_eos or self.ban_eos_token,
            "answer_format": self.answer_format(own_format),
            "max_tokens": self._max_tokens(),
            "truncation": self._truncation(),
            "display": self._display(),
        }

    def _retention(self) -> Retention:
        if not self.cache_prompt:
            return Retention.NONE
        if self.prompt_cache_retention in ("in_memory", "in-memory"):  # Older SDKs spell it with a hyphen.
            return Retention.MEMORY
        return Retention.DISK

    def _max_tokens(self) -> int | None:
        limits = (self.max_completion_tokens, self.max_output_tokens, self.max_tokens, self.n_predict)
        limit = _first_given(*limits, self.default_max_tokens)
        return None if limit is None or limit < 0 else limit

    def _truncation(self) -> Truncation | None:
        if self.truncate_prompt_tokens is None:
            return None
        if self.truncate_prompt_tokens == 0:
            raise invalid(["truncate_prompt_tokens"], "must be at least 1, or -1")
        max_tokens = None if self.truncate_prompt_tokens == -1 else self.truncate_prompt_tokens
        return Truncation(max_tokens, self.truncation_side)

    def _display(self) -> Display:
        display = Display(not self.skip_special_tokens, self.include_stop_str_in_output)
        if not self.include_reasoning or self.reasoning_format == "hidden":
            return display._replace(reasoning="hidden")
        if not self.separate_reasoning or self.reasoning_format in ("none", "raw"):
            return display._replace(reasoning="inline")
        return display


class ConversationBody(GenerationBody, Markable, ABC):
    chat_template_kwargs: JsonObject = {}
    enable_thinking: bool | None = None
    thinking: Annotated[Thinking, BeforeValidator(_as_thinking)] | None = None
    reasoning_effort: Effort | None = None
    thinking_budget: int | None = Field(None, validation_alias=aliases(_BUDGET_NAMES))

    def conversation_options(self, transcript: Transcript, reasoning: Reasoning, ending: Ending = "new_reply") -> Json:
        """The fields of a `ChatRequest` that follow from the messages. `reasoning` is from the dialect's own fields."""
        transcript.mark_message(self, [])
        thinking = self.thinking or Thinking(type="auto")
        effort = self.reasoning_effort or reasoning.effort
        switch = {"enabled": True, "disabled": False}.get(thinking.type)
        is_on = _first_given(reasoning.is_on, self.enable_thinking, switch, effort != "none" if effort else None)
        stated = {"enable_thinking": is_on, "reasoning_effort": effort}
        variables = {name: value for name, value in stated.items() if value is not None} | self.chat_template_kwargs
        # The budget of zero serves templates that cannot turn reasoning off.
        implied = 0 if is_on is False and not variables["enable_thinking"] else _THINKING_BUDGETS.get(effort)
        budget = _first_given(self.thinking_budget, reasoning.budget, thinking.budget_tokens, implied)
        return {
            "prompts": [Conversation(transcript.messages, transcript.tools, variables, ending)],
            "thinking_budget": None if budget is None or budget < 0 else budget,
            "markers": transcript.markers.effective(),
            "origins": transcript.origins,
        }


def _first_given(*values: Value | None) -> Value | None:
    return next((value for value in values if value is not None), None)
