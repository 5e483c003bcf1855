"""Turns one choice's tokens into reasoning and answer text, and ends it at a stop string."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from preheat.engine.messages import FinishReason, Token
from preheat_model.sampling.params import Logprobs
from preheat_model.text.detokenizer import Detokenizer
from preheat_model.text.tokenizer import Tokenizer


@dataclass
class Delta:
    """What is new in one choice."""

    choice: int
    reasoning: str = ""
    content: str = ""
    logprobs: list[tuple[int, Logprobs]] = field(default_factory=list)
    """(token id, scores) for the answer's tokens."""
    finish_reason: FinishReason | None = None


class StopScanner:
    """Passes text on up to the first stop string, holding back an ending that may become one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.held = ""
        self.has_stopped = False

    def push(self, text: str) -> str:
        if not self._stops:
            return text
        text = self.held + text
        # The stop that is complete first wins, so the result does not depend on how the text was cut up.
        if found := [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.held, self.has_stopped = "", True
            return text[: min(found)[1]]
        safe = next((i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stops)), len(text))
        self.held = text[safe:]
        return text[:safe]


class ThinkTokens(NamedTuple):
    opening: int | None
    closing: int | None

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "ThinkTokens":
        return cls(tokenizer.control_id("<think>"), tokenizer.control_id("</think>"))


class OutputParser:
    """Line breaks around the reasoning belong to the template, which puts them back in the next turn's prompt."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str], *, starts_in_reasoning: bool) -> None:
        self._think = ThinkTokens.of(tokenizer)
        self._detokenizer, self._scanner = Detokenizer(tokenizer), StopScanner(stops)
        self._part: Literal["undecided", "reasoning", "answer"] = "reasoning" if starts_in_reasoning else "undecided"
        self._skips_breaks = starts_in_reasoning
        self._held_breaks = ""
        self.num_tokens = self.num_reasoning_tokens = 0
        self.is_finished = False

    def push(self, token: Token, delta: Delta) -> None:
        """Add what `token` yields to `delta`."""
        self.num_tokens += 1
        if token.finish_reason != "stop":  # the stop token is billed, and not shown
            self._read(token, delta)
        if token.finish_reason and not self._scanner.has_stopped:
            self._write(self._detokenizer.flush(), delta)
            delta.content += self._scanner.held
        delta.finish_reason = "stop" if self._scanner.has_stopped else token.finish_reason
        self.is_finished = delta.finish_reason is not None

    def _read(self, token: Token, delta: Delta) -> None:
        opens = self._part == "undecided" and token.token_id == self._think.opening
        if opens or self._part == "reasoning":
            self.num_reasoning_tokens += 1
        elif token.logprobs:
            delta.logprobs.append((token.token_id, token.logprobs))
        if opens or (self._part == "reasoning" and token.token_id == self._think.closing):
            self._write(self._detokenizer.flush(), delta)
            self._part, self._skips_breaks = "reasoning" if opens else "answer", True
        else:
            self._write(self._detokenizer.push(token.token_id), delta)

    def _write(self, text: str, delta: Delta) -> None:
        if self._skips_breaks:
            text = text.lstrip("\n")
            self._skips_breaks = not text
        if self._part == "reasoning":
            text = self._held_breaks + text
            body = text.rstrip("\n")
            self._held_breaks = text[len(body) :]
            delta.reasoning += body
        else:
            delta.content += self._scanner.push(text)
            if text.strip():
                self._part = "answer"
