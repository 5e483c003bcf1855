"""Turns one choice's tokens into its output, and ends it at a stop string."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import Literal

from preheat.chat.calls import CallReader, CallSyntax, Found
from preheat.chat.output import Block, Delta, Ending, Kind, Output
from preheat.chat.request import Display, Relaxation
from preheat.chat.scored_tokens import ScoredToken
from preheat.chat.served_model import Tags
from preheat.chat.stops import StopScanner, StopStrings
from preheat.engine.messages import Token
from preheat_model.text.detokenizer import Detokenizer
from preheat_model.text.tokenizer import Tokenizer
from preheat_model.text.tools import CALL_CLOSING, CALL_OPENING

Thinking = Literal["possible", "open", "over"]

_MAX_HELD_SCORES = 64  # A reply can go on for ever with an ending that may become a stop string.


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How to read a prompt's replies."""

    tokenizer: Tokenizer
    think_tags: Tags | None = None
    thinking: Thinking = "over"
    """As the prompt leaves it."""
    call_tags: Tags | None = None
    call_syntax: CallSyntax | None = None
    ends_after_one_call: bool = False
    stops: Sequence[str] = ()
    min_tokens: int = 0
    continues_text: bool = False
    scores_stop_token: bool = False
    limit: Literal["max_tokens", "context"] = "max_tokens"
    display: Display = field(default_factory=Display)
    relaxations: Sequence[Relaxation] = ()
    """What the replies cannot be trusted to keep to."""

    @cached_property
    def stop_strings(self) -> StopStrings:
        return StopStrings(self.stops, None if self.display.shows_special_tokens else self.tokenizer)

    def detokenizer(self) -> Detokenizer:
        shows_special = self.display.shows_special_tokens
        return Detokenizer(self.tokenizer, continues_text=self.continues_text, shows_special=shows_special)


class OutputParser:
    """Line breaks around the reasoning belong to the template, which puts them back in the next turn's prompt."""

    def __init__(self, reading: Reading) -> None:
        self._reading, self.output = reading, Output()
        self._detokenizer = reading.detokenizer()
        self._scanner = StopScanner(reading.stop_strings, includes_stop=reading.display.includes_stop)
        self._calls = CallReader(reading.call_syntax) if reading.call_syntax else None
        self._thinking: Thinking = "over" if reading.display.reasoning == "inline" else reading.thinking
        self._skips_breaks = self._thinking == "open" and not reading.continues_text
        self._held_blanks: list[str] = []
        self._held_scores: list[ScoredToken] = []

    def push(self, token: Token, delta: Delta) -> None:
        """Add what `token` yields to the output, and to `delta`."""
        self._delta, output = delta, self.output
        output.token_ids.append(token.token_id)
        delta.token_ids.append(token.token_id)
        output.num_predicted_tokens += token.was_predicted
        # A stop token that is not shown is billed all the same.
        is_shown = token.finish_reason != "stop" or self._reading.display.includes_stop
        is_text = self._read(token.token_id) if is_shown else self._reading.scores_stop_token
        if is_text and token.logprobs:
            self._held_scores.append(ScoredToken(token.token_id, token.logprobs))
            output.logprobs.append(self._held_scores[-1])
        if self._held_scores and not self._scanner.holds_text:
            self._release_scores(delta)
        elif len(self._held_scores) > _MAX_HELD_SCORES:
            delta.logprobs.append(self._held_scores.pop(0))
        if token.finish_reason:
            self._flush()
        if ending := self._ending(token):
            self.end(ending, delta)

    def cut_short(self, delta: Delta) -> None:
        """As if the last token had been the last allowed."""
        self._delta = delta
        self._flush()
        self.end("max_tokens", delta)

    def end(self, ending: Ending, delta: Delta) -> None:
        self.output.ending = delta.ending = ending
        self.output.stop_string = self._scanner.found
        self._release_scores(delta)

    def _release_scores(self, delta: Delta) -> None:
        """Logprobs wait with text that may become a stop string, so that they never come ahead of their text."""
        delta.logprobs += self._held_scores
        self._held_scores.clear()

    def _ending(self, token: Token) -> Ending | None:
        if self._has_called_enough:
            return "calls" if token.finish_reason != "length" else self._reading.limit
        if token.finish_reason == "stop" or self._scanner.found:
            return "calls" if self.output.calls else "stop_string" if self._scanner.found else "stop"
        return self._reading.limit if token.finish_reason else None

    @property
    def _has_called_enough(self) -> bool:
        return bool(self._reading.ends_after_one_call and self._calls and self._calls.num_calls)

    def _read(self, token_id: int) -> bool:
        """Whether the token is part of the answer's text."""
        opening, closing = self._reading.think_tags or (None, None)
        was_thinking, tags = self._thinking == "open", self._reading.call_tags
        if self._thinking != "over" and token_id == (closing if was_thinking else opening):
            self._write(self._detokenizer.flush())
            self._thinking = "over" if was_thinking else "open"
            self._skips_breaks = True
            self._held_blanks.clear()
        elif self._calls and not was_thinking and token_id in (tags or ()):
            self._write(self._detokenizer.flush())
            self._thinking = "over"
            self._held_blanks.clear()
            self._take(self._calls.push_tag(CALL_OPENING if tags and token_id == tags.opening else CALL_CLOSING))
        elif token_id in self._reading.stop_strings.marks and not (was_thinking or self._is_in_call):
            self._write(self._detokenizer.flush() + self._reading.stop_strings.marks[token_id])
        else:
            self._write(self._detokenizer.push(token_id))
        if was_thinking or self._thinking == "open":
            self.output.num_reasoning_tokens += 1
            return False
        return not self._is_in_call

    @property
    def _is_in_call(self) -> bool:
        return bool(self._calls and self._calls.is_in_call)

    def _write(self, text: str) -> None:
        if self._skips_breaks:
            text = text.lstrip("\n")
            self._skips_breaks = not text
        if self._thinking == "open":
            body = text.rstrip("\n")
            if body:
                self._add("reasoning", self._release_blanks() + body)
            self._held_blanks.append(text[len(body) :])
        elif self._thinking == "possible" and not text.strip():
            self._held_blanks.append(text)
        else:
            self._thinking = "over"
            if self._held_blanks:
                text = self._release_blanks() + text
            if self._calls:
                self._take(self._calls.push(text))
            elif not self._scanner.found:
                self._add_answer(text)

    def _release_blanks(self) -> str:
        """They are joined only now, or each token of a long run of them would copy the whole run."""
        blanks = "".join(self._held_blanks)
        self._held_blanks.clear()
        return blanks

    def _flush(self) -> None:
        if self._thinking == "possible":
            self._thinking = "over"
        self._write(self._detokenizer.flush())
        if self._calls:
            self._take(self._calls.flush())
        self._add("text", self._scanner.release())

    def _take(self, findings: Iterable[Found]) -> None:
        for kind, run in groupby(findings, lambda found: found.kind):
            text = "".join(found.text for found in run)
            if self._scanner.found or (kind != "arguments" and self._reading.ends_after_one_call and self.output.calls):
                return
            if kind == "text":
                self._add_answer(text)
            elif kind == "arguments":
                self._add("call", text)
            else:
                self._add("text", self._scanner.release())
                self.output.blocks.append(Block("call", text))
                self._delta.pieces.append((self.output.blocks[-1], ""))

    def _add_answer(self, text: str) -> None:
        if self.output.num_tokens <= self._reading.min_tokens:
            self._add("text", self._reading.stop_strings.without_marks(text))
        else:
            self._add("text", self._scanner.push(text))

    def _add(self, kind: Kind, text: str) -> None:
        if not text or (kind == "reasoning" and self._reading.display.reasoning == "hidden"):
            return
        blocks, pieces = self.output.blocks, self._delta.pieces
        if not blocks or blocks[-1].kind != kind:
            blocks.append(Block(kind))
        blocks[-1].utf8 += text.encode()
        if pieces and pieces[-1][0] is blocks[-1]:
            text = pieces.pop()[1] + text
        pieces.append((blocks[-1], text))
