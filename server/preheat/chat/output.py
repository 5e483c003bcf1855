"""What a choice has written: blocks of reasoning, text and tool calls."""

import secrets
from array import array
from dataclasses import dataclass, field
from typing import Literal

from preheat.chat.scored_tokens import ScoredToken, ScoredTokens
from preheat_model.text.template import Message

Kind = Literal["reasoning", "text", "call"]
Ending = Literal["stop", "stop_string", "calls", "max_tokens", "context"]


@dataclass(eq=False)
class Block:
    kind: Kind
    name: str = ""
    """The name of the tool that is called."""
    utf8: bytearray = field(default_factory=bytearray)
    """A string for each token would take ten times the memory."""
    id: str = field(default_factory=lambda: secrets.token_hex(12))

    @classmethod
    def of_call(cls, name: str, written_id: str) -> "Block":
        """Models repeat the ids that they write. Such an id only ends the block's, where the next prompt finds it."""
        block = cls("call", name)
        if written_id:
            block.id += f"-{written_id}"
        return block

    @property
    def call_id(self) -> str:
        return f"call_{self.id}"

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return self.utf8.decode()


@dataclass
class Delta:
    """What is new in one choice."""

    choice: int
    pieces: list[tuple[Block, str]] = field(default_factory=list)
    logprobs: list[ScoredToken] = field(default_factory=list)
    token_ids: "array[int]" = field(default_factory=lambda: array("i"))
    ending: Ending | None = None


@dataclass
class Output:
    blocks: list[Block] = field(default_factory=list)
    logprobs: ScoredTokens = field(default_factory=ScoredTokens)
    """For the tokens of the text."""
    token_ids: "array[int]" = field(default_factory=lambda: array("i"))
    ending: Ending | None = None
    stop_string: str | None = None
    num_reasoning_tokens: int = 0
    num_predicted_tokens: int = 0

    @property
    def num_tokens(self) -> int:
        return len(self.token_ids)

    def joined(self, kind: Kind) -> str:
        return "".join(block.text for block in self.blocks if block.kind == kind)

    @property
    def calls(self) -> list[Block]:
        return [block for block in self.blocks if block.kind == "call"]

    def as_message(self, *, with_reasoning: bool) -> Message:
        """As a client would send it back."""
        calls = [call_entry(call.call_id, call.name, call.text) for call in self.calls]
        optional = {"reasoning_content": with_reasoning and self.joined("reasoning"), "tool_calls": calls}
        return {"role": "assistant", "content": self.joined("text")} | {k: v for k, v in optional.items() if v}


def call_entry(call_id: str, name: str, arguments: str) -> Message:
    """An item of a message's `tool_calls`."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
