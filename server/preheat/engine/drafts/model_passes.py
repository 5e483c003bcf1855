"""The draft model's forward passes: those that compute missing KV, and those that draft a token for each stream."""

import math
import time
from array import array
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, Protocol

from preheat.engine.drafts.model_cache import DraftCache, DraftSequence
from preheat.engine.drafts.model_costs import Calibration, Forecast
from preheat.engine.sequence import Sequence
from preheat_model.batch import Chunk
from preheat_model.sampling.params import Draw, Guessed

_OWN_PACE = 1 / 16  # A stream's acceptance rate follows about this many of its latest guesses.
_FADING = 0.97  # With each token that was not guessed, it moves back towards that of all streams.


class PassRunner(Protocol):
    is_asynchronous: bool
    """Whether `guess` returns before the device has finished. Then it reads the token id `~row` as in `Step`."""
    max_step_tokens: int
    max_rows: int
    max_context: int

    def copy_pages(self, copies: list[tuple[int, int]]) -> None: ...

    def prefill(self, chunks: list[Chunk], token_ids: "array[int]") -> list[bool]:
        """For each chunk, whether its output is finite."""

    def guess(self, chunks: list[Chunk], token_ids: "array[int]", draws: list[Draw]) -> Callable[[], list[Guessed]]:
        """Start a pass, and return a function that waits for its tokens."""


class Stream:
    """A sequence that the draft model drafts for."""

    def __init__(self, target: Sequence, calibration: Calibration) -> None:
        self.target = target
        self.own = DraftSequence.of(target)
        self.acceptance = calibration.overall.chance
        self.chances: list[float] = []
        """For each guess, the chance that the draft is right up to it."""
        self.max_guesses = 0
        self.num_launched = 0
        """Its guesses, with one that the device may still be drawing."""
        self._calibration = calibration
        self._confidences: list[float] = []
        self._sampling = replace(target.job.sampling, top_logprobs=None, reports_chances=False)

    def catch_up(self, cache: DraftCache) -> None:
        """Take the target's new tokens, and learn from them. They also judge a guess that no step had room for."""
        news = self.target.token_ids[len(self.own.token_ids) :]
        if not news:
            return
        num_right = cache.follow(self.own, news)
        judged = self._confidences[: min(num_right + 1, len(news))]
        for index, confidence in enumerate(judged):
            self._calibration.learn(confidence, index < num_right)
            self.acceptance += _OWN_PACE * ((index < num_right) - self.acceptance)
        overall = self._calibration.overall.chance
        self.acceptance = overall + (self.acceptance - overall) * _FADING ** max(len(news) - len(judged) - 1, 0)
        self._confidences = []
        self.chances = []
        self.num_launched = 0

    @property
    def next_chance(self) -> float:
        """The chance that a guess after those launched would be accepted."""
        known = self.chances[-1] if self.chances else 1
        return known * self.acceptance ** (1 + self.num_launched - len(self.chances))

    def launch(self, pending_row: int | None) -> tuple[Chunk, "array[int]", Draw]:
        """Its part of the next pass. The draw is the target's own, so the same random bits decide both."""
        own = self.own
        assert own.lease
        history = own.token_ids + own.guesses
        stop = len(own.token_ids) + self.num_launched
        start = stop - 1 if self.num_launched else own.num_computed_tokens
        token_ids = history[start:] if pending_row is None else array("i", [~pending_row])
        draw = self.target.draw_at(stop, history)
        self.num_launched += 1
        draw = draw._replace(params=self._sampling, num_drafted=len(own.guesses), pending_row=pending_row)
        return Chunk(start, stop, own.lease.pages), token_ids, draw

    def take(self, guessed: Guessed) -> None:
        own = self.own
        if len(own.guesses) == self.max_guesses:  # The draft ended while this token was being drawn.
            return
        if not math.isfinite(guessed.confidence):
            own.is_broken = True
            self.max_guesses = len(own.guesses)
            return
        own.num_scheduled_tokens = len(own.token_ids) + len(own.guesses)
        own.guesses.append(guessed.token_id)
        self._confidences.append(guessed.confidence)
        known = self.chances[-1] if self.chances else 1
        self.chances.append(known * self._calibration.chance(guessed.confidence))
        if guessed.token_id in self.target.job.stop_token_ids:
            self.max_guesses = len(own.guesses)


class _Pass(NamedTuple):
    streams: list[Stream]
    wait: Callable[[], list[Guessed]]


def draft(runner: PassRunner, streams: list[Stream], forecast: Forecast) -> int:
    """Run passes for as long as the next is expected to pay, and return how many ran.

    A GPU gets each pass before the last one is read, so it never waits for the host between them.
    """
    runs_ahead = runner.is_asynchronous and not any(stream.target.job.needs_history for stream in streams)
    in_flight = deque[_Pass]()
    num_passes = 0
    num_drafted = 0
    while True:
        in_flight.append(_launch(runner, streams, in_flight[-1].streams if in_flight else []))
        num_passes += 1
        num_drafted += len(streams)
        if len(in_flight) > runs_ahead:
            _read(in_flight.popleft())
        streams = [stream for stream in streams if stream.num_launched < stream.max_guesses]
        if not forecast.is_worth_a_pass(num_drafted, [stream.next_chance for stream in streams]):
            break
    if in_flight:
        _read(in_flight.pop())
    return num_passes


def _launch(runner: PassRunner, streams: list[Stream], unread: list[Stream]) -> _Pass:
    pending_rows = {stream: row for row, stream in enumerate(unread)}
    chunks = []
    token_ids = array("i")
    draws = []
    for stream in streams:
        chunk, own_token_ids, draw = stream.launch(pending_rows.get(stream))
        chunks.append(chunk)
        token_ids += own_token_ids
        draws.append(draw)
    return _Pass(streams, runner.guess(chunks, token_ids, draws))


def _read(done: _Pass) -> None:
    for stream, guessed in zip(done.streams, done.wait(), strict=True):
        stream.take(guessed)


def prefill(runner: PassRunner, cache: DraftCache, sequences: list[DraftSequence]) -> None:
    """Compute as much of their missing KV as one step's budget allows."""
    budget = cache.budget
    by_key = {sequence.key: sequence for sequence in sequences}
    chosen = []
    chunks = []
    token_ids = array("i")
    for granted, num_tokens in budget.share(list(sequences), max_tokens=runner.max_step_tokens, busy=True):
        sequence = by_key[granted.key]
        assert sequence.lease
        start = sequence.num_computed_tokens
        stop = start + min(num_tokens, sequence.num_missing_tokens)
        chosen.append(sequence)
        chunks.append(Chunk(start, stop, sequence.lease.pages))
        token_ids += sequence.token_ids[start:stop]
    started_at = time.perf_counter()
    are_finite = runner.prefill(chunks, token_ids)
    seconds = time.perf_counter() - started_at
    # A pass that left budget unspent shows only that the device is at least so fast.
    work = budget.work_of(chunks)
    spent_budget = len(token_ids) < sum(sequence.num_missing_tokens for sequence in sequences)
    if spent_budget or seconds < budget.seconds(0, int(work)):
        budget.observe(work, seconds)
    for sequence, chunk, is_finite in zip(chosen, chunks, are_finite, strict=True):
        if is_finite:
            cache.advance(sequence, chunk.stop)
        else:
            sequence.is_broken = True
