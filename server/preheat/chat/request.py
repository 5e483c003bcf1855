"""A request in no particular dialect."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from preheat.cache.keys import Scope
from preheat.chat.markers import Marker
from preheat.chat.prompt_limits import count_characters
from preheat_model.text.prompt import Conversation, RawPrompt
from preheat_model.text.truncation import Side


class ToolUse(NamedTuple):
    mode: Literal["none", "auto", "required"] = "auto"
    names: Sequence[str] | None = None
    """The tools that may be called. None means all."""
    is_parallel: bool = True


class Format(NamedTuple):
    """What the answer must match."""

    kind: Literal["json", "regex", "choice", "grammar"]
    rule: Any
    """A JSON schema, a pattern, a list of strings, or GBNF or Lark."""
    path: str
    is_strict: bool = False


class Relaxation(NamedTuple):
    """A constraint that the caller asked for and that is not enforced."""

    path: str
    """The request's field that holds the format or the tool."""
    keyword: str
    """Its place in the schema."""


class Display(NamedTuple):
    """What a reply shows of the model's tokens."""

    shows_special_tokens: bool = False
    includes_stop: bool = False
    reasoning: Literal["apart", "inline", "hidden"] = "apart"


class Truncation(NamedTuple):
    max_tokens: int | None
    """None is as many as leave room for the reply."""
    side: Side


@dataclass(frozen=True, kw_only=True)
class ChatRequest:
    prompts: Sequence[Conversation] | Sequence[RawPrompt]
    """One conversation, or any number of raw prompts. Each gets `num_choices` replies."""
    sampling: Mapping[str, Any] = field(default_factory=dict)
    """The fields of `SamplingParams` that the caller set. The checkpoint's defaults fill in the rest."""
    dry_breakers: Sequence[str] = ()
    banned_token_ids: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """By the field that names them."""
    allowed_token_ids: Sequence[int] = ()
    bad_words: Sequence[str] = ()
    banned_strings: Sequence[str] = ()
    truncation: Truncation | None = None
    display: Display = field(default_factory=Display)
    max_tokens: int | None = None
    min_tokens: int = 0
    num_choices: int = 1
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    tool_use: ToolUse = field(default_factory=ToolUse)
    answer_format: Format | None = None
    thinking_budget: int | None = None
    prediction: str = ""
    """Text that the reply is expected to repeat much of."""
    prompt_logprobs: int | None = None
    echoes_prompt: bool = False
    returns_token_ids: bool = False
    user: str = ""
    """The caller's own customer, for the ledger."""
    scope: Scope = Scope()
    markers: Sequence[Marker] = ()
    origins: Mapping[str, str] = field(default_factory=dict)
    """The caller's names for fields, such as `system` for `messages[0].content`, where they differ."""

    @cached_property
    def num_characters(self) -> int:
        """Of all its prompts. Counting may take a while, so ask in a thread the first time."""
        return count_characters(self.prompts)

    @property
    def conversation(self) -> Conversation | None:
        if isinstance(self.prompts[0], Conversation):
            return self.prompts[0]
        return None

    @property
    def forbids_calls(self) -> bool:
        """Whether calls are forbidden although the prompt shows tools."""
        return bool(self.conversation and self.conversation.tools and self.tool_use.mode == "none")

    @property
    def callable_tools(self) -> dict[str, tuple[int, Mapping[str, Any]]]:
        """By name: each function's place among the tools, and its definition."""
        tools = self.conversation.tools if self.conversation and self.tool_use.mode != "none" else ()
        by_name = {tool["function"]["name"]: (index, tool["function"]) for index, tool in enumerate(tools)}
        if self.tool_use.names is None or not tools:
            return by_name
        return {name: by_name[name] for name in self.tool_use.names}
