"""One reply while it is read: what has come, and what a format has found in it."""

from collections.abc import Collection, Mapping
from typing import Any, Literal, NamedTuple

from preheat.chat.formats.parts.stream import SymbolStream, Wait, shown

Thinking = Literal["possible", "open", "over"]
"""Whether a reply may begin with reasoning, begins inside it, or has none."""


class Found(NamedTuple):
    kind: Literal["reasoning", "text", "name", "arguments"]
    text: str
    call_id: str = ""
    """With a name, the id that the model gave the call."""


class Expectation(NamedTuple):
    """What the request and its prompt say about the reply."""

    thinking: Thinking = "over"
    continues_text: bool = False
    reasons_inline: bool = False
    """Reasoning and its markers are then part of the text."""
    tools: Mapping[str, Any] = {}
    """The schema of the parameters of each tool that may be called, by name."""
    requires_call: bool = False
    """What is not a call can then only be the start of one, cut short, and is dropped."""
    has_formatted_answer: bool = False
    """No call can then follow text."""
    ends_after_one_call: bool = False


class Reply:
    def __init__(self, expected: Expectation, marker_tokens: Collection[str]) -> None:
        self.expected = expected
        self.stream = SymbolStream(marker_tokens)
        self.found: list[Found] = []
        self.place: Literal["reasoning", "text", "markup"] = "text"
        """What the model is writing. Calls count as markup."""
        self.has_text = False
        self.num_calls = 0
        """Those that have ended."""

    def add_text(self, text: str) -> None:
        if text:
            self.place = "text"
            self.has_text = True
            if not self.expected.requires_call:
                self.found.append(Found("text", text))

    def add_symbols(self, symbols: list[str]) -> None:
        self.add_text(shown(symbols))

    def read_text(self) -> Wait[None]:
        """All the rest of the reply."""
        yield from self.stream.pass_until([], self.add_symbols)

    def start_reasoning(self) -> None:
        self.place = "text" if self.expected.reasons_inline else "reasoning"

    def add_reasoning(self, text: str) -> None:
        if text:
            self.found.append(Found("text" if self.expected.reasons_inline else "reasoning", text))

    def add_reasoning_marker(self, marker: str) -> None:
        if self.expected.reasons_inline:
            self.add_reasoning(marker)

    def start_call(self, name: str, call_id: str = "") -> None:
        """From here on, what is taken from the stream can no longer turn out to be text."""
        self.stream.recording = None
        self.found.append(Found("name", name, call_id))

    def add_arguments(self, json_text: str) -> None:
        self.found.append(Found("arguments", json_text))

    def end_call(self) -> None:
        self.num_calls += 1
