"""What the server asks of a reply format."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import ClassVar, Literal, NamedTuple

from preheat.chat.formats.parts.markers import Markers
from preheat.chat.formats.parts.reply import Expectation, Reply, Thinking
from preheat.chat.formats.parts.stream import Wait
from preheat.chat.json_rules import Order, Rules, json_rules
from preheat.chat.schemas import Enforceable
from preheat.engine.thinking import ThinkingBudget
from preheat_model.text.fitting import TemplateAdapter
from preheat_model.text.template import ChatTemplate
from preheat_model.text.tokenizer import Tokenizer


class Clues(NamedTuple):
    """What a format is recognised by."""

    template: ChatTemplate
    rendered_call: str
    """A prompt with a call of the tool `probe`."""


class Allowed(NamedTuple):
    """What a grammar lets a reply hold. The rule `formatted` is the caller's."""

    text: Literal["none", "free", "formatted"]
    arguments: Mapping[str, str]
    """The rule for the arguments of each tool that may be called, by name."""


class ReplyFormat(TemplateAdapter, ABC):
    endings: ClassVar[tuple[str, ...]] = ()
    """Tokens that end the model's turn. A checkpoint does not always list them."""
    pauses: ClassVar[tuple[str, ...]] = ()
    """Tokens that do not end the turn, even if a checkpoint lists them."""

    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self.template = template
        self.tokenizer = tokenizer
        self.markers = Markers(tokenizer, self.list_markers())

    @classmethod
    @abstractmethod
    def is_used_by(cls, clues: Clues) -> bool: ...

    @abstractmethod
    def list_markers(self) -> Collection[str]:
        """All that `read` should see as one symbol, where the tokenizer has a token for it."""

    @abstractmethod
    def thinking_after(self, last_turn: Sequence[int], continues_text: bool) -> Thinking:
        """`last_turn` is the end of the prompt, from where the messages before the reply end."""

    @abstractmethod
    def thinking_budget(self, max_tokens: int, thinking: Thinking) -> ThinkingBudget:
        """For a reply that may reason."""

    @abstractmethod
    def read(self, reply: Reply) -> Wait[None]:
        """Takes the reply's stream to its end, and adds what it finds to the reply."""

    @abstractmethod
    def reply_rules(self, allowed: Allowed, expected: Expectation, stop_token_ids: Collection[int]) -> Rules:
        """The rule `start`, and those that it needs. Reasoning is always free."""

    def argument_rules(self, name: str, schema: Enforceable, order: Order) -> Rules:
        """The rule `name` for a call's arguments, and those that it needs."""
        return json_rules(name, schema, order)

    @property
    def call_token_ids(self) -> frozenset[int] | None:
        """The tokens to ban so that no call is made. None if only a grammar can see to that."""
        return None

    def stop_token_ids(self, listed: Collection[int]) -> frozenset[int]:
        """`listed` are the checkpoint's own."""
        # A base model that is given ChatML does not list the token that ends a turn.
        endings = [ending for ending in (*self.endings, "<|im_end|>") if self.template.mentions(ending)]
        endings.append(self.tokenizer.named_tokens.get("eos_token", ""))
        ending_ids = frozenset(Markers(self.tokenizer, endings).by_id)
        return ending_ids.union(listed).difference(Markers(self.tokenizer, self.pauses).by_id)
