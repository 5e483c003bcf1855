"""Turns one choice's tokens into its output, and ends it at a stop string."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import Literal

from preheat.chat.formats.base import ReplyFormat
from preheat.chat.formats.parts.reply import Expectation, Reply
from preheat.chat.formats.parts.stream import MarkerToken
from preheat.chat.output import Block, Delta, Ending, Kind, Output
from preheat.chat.request import Display, Relaxation
from preheat.chat.scored_tokens import ScoredToken
from preheat.chat.stops import StopScanner, StopStrings
from preheat.engine.messages import Token
from preheat_model.text.detokenizer import Detokenizer
from preheat_model.text.tokenizer import Tokenizer

_MAX_HELD_SCORES = 64  # A reply can go on for ever with an ending that may become a stop string.


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How to read a prompt's replies."""

    tokenizer: Tokenizer
    reply_format: ReplyFormat | None = None
    """With none, all of a reply is text."""
    expected: Expectation = field(default_factory=Expectation)
    stops: Sequence[str] = ()
    min_tokens: int = 0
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
        return Detokenizer(self.tokenizer, continues_text=self.expected.continues_text, shows_special=shows_special)


class OutputParser:
    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self.output = Output()
        self._detokenizer = reading.detokenizer()
        self._scanner = StopScanner(reading.stop_strings, includes_stop=reading.display.includes_stop)
        reply_format = reading.reply_format
        self._markers = reply_format.markers.by_id if reply_format else {}
        self._reply = Reply(reading.expected, set(self._markers.values()))
        if reply_format:
            self._reader = reply_format.read(self._reply)
        else:
            self._reader = self._reply.read_text()
        next(self._reader)  # Then the reply knows whether it begins with reasoning.
        self._held_scores: list[ScoredToken] = []

    def push(self, token: Token, delta: Delta) -> None:
        """Add what `token` yields to the output, and to `delta`."""
        self._delta = delta
        output = self.output
        output.token_ids.append(token.token_id)
        delta.token_ids.append(token.token_id)
        output.num_predicted_tokens += token.was_predicted
        # A stop token that is not shown is billed all the same.
        is_shown = token.finish_reason != "stop" or self._reading.display.includes_stop
        if is_shown:
            is_text = self._read(token.token_id)
        else:
            is_text = self._reading.scores_stop_token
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
            if token.finish_reason != "length":
                return "calls"
            return self._reading.limit
        if token.finish_reason == "stop" or self._scanner.found:
            if self.output.calls:
                return "calls"
            if self._scanner.found:
                return "stop_string"
            return "stop"
        return self._reading.limit if token.finish_reason else None

    @property
    def _has_called_enough(self) -> bool:
        return self._reading.expected.ends_after_one_call and self._reply.num_calls > 0

    def _read(self, token_id: int) -> bool:
        """Whether the token is part of the answer's text."""
        reply = self._reply
        place = reply.place
        stop_mark = self._reading.stop_strings.marks.get(token_id) if place == "text" else None
        if marker := self._markers.get(token_id):
            is_hidden = (
                token_id in self._reading.tokenizer.special_ids and not self._reading.display.shows_special_tokens
            )
            reply.stream.unread += self._detokenizer.flush()
            reply.stream.unread.append(MarkerToken.of(marker, stop_mark or ("" if is_hidden else marker)))
        elif stop_mark:
            reply.stream.unread += self._detokenizer.flush() + stop_mark
        else:
            reply.stream.unread += self._detokenizer.push(token_id)
        self._advance()
        if "reasoning" in (place, reply.place):
            self.output.num_reasoning_tokens += 1
            return False
        return reply.place == "text"

    def _flush(self) -> None:
        self._reply.stream.unread += self._detokenizer.flush()
        self._reply.stream.has_ended = True
        self._advance()
        self._add("text", self._scanner.release())

    def _advance(self) -> None:
        """Lets the format read what has come, and takes what it has found."""
        next(self._reader, None)
        is_single = self._reading.expected.ends_after_one_call
        for kind, run in groupby(self._reply.found, lambda found: found.kind):
            found = list(run)
            text = "".join([each.text for each in found])
            if self._scanner.found or (is_single and kind != "arguments" and self.output.calls):
                break
            if kind == "text":
                self._add_answer(text)
            elif kind == "arguments":
                self._add("call", text)
            else:
                self._add("text", self._scanner.release())
                if kind == "reasoning":
                    self._add("reasoning", text)
                else:
                    self.output.blocks.append(Block.of_call(text, found[0].call_id))
                    self._delta.pieces.append((self.output.blocks[-1], ""))
        self._reply.found.clear()

    def _add_answer(self, text: str) -> None:
        if self.output.num_tokens <= self._reading.min_tokens:
            self._add("text", self._reading.stop_strings.without_marks(text))
        else:
            self._add("text", self._scanner.push(text))

    def _add(self, kind: Kind, text: str) -> None:
        if not text or (kind == "reasoning" and self._reading.display.reasoning == "hidden"):
            return
        blocks = self.output.blocks
        pieces = self._delta.pieces
        if not blocks or blocks[-1].kind != kind:
            blocks.append(Block(kind))
        blocks[-1].utf8 += text.encode()
        if pieces and pieces[-1][0] is blocks[-1]:
            text = pieces.pop()[1] + text
        pieces.append((blocks[-1], text))
