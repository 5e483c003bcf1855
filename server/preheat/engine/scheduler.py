"""Decides what each step computes. There are no phases: a sequence runs whenever its KV is behind its tokens.

`plan` may be called once more before the last step is committed, where `can_plan_ahead` says so.
"""

from array import array
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from preheat.cache.keys import Selection
from preheat.cache.prefix_cache import PrefixCache
from preheat.engine.admission import Admission
from preheat.engine.budget import PrefillBudget
from preheat.engine.messages import Event, Failed, Job, Load, Prefilled, Report, Scored, Token
from preheat.engine.sequence import JobState, Sequence
from preheat_model.batch import PAGE_SIZE, Chunk
from preheat_model.sampling.grammar import Matcher
from preheat_model.sampling.params import Draw, Sample, SamplingParams

# A chunk that ends before its prompt does still gets logits, so that only finite KV is published.
_CHECK_ONLY = Draw(SamplingParams(temperature=0), 0, 0, array("i"), 0)


class Limits(NamedTuple):
    max_sequences: int
    """Also the most rows of logits in a step."""
    max_step_tokens: int
    """More than `max_sequences`."""
    min_cached_tokens: int = 0


@dataclass
class Step:
    """`sequences` and `chunks` run in parallel. There is a draw for each row of logits."""

    sequences: list[Sequence] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    draws: list[Draw] = field(default_factory=list)
    token_ids: "array[int]" = field(default_factory=lambda: array("i"))
    carried: list[tuple[int, int]] = field(default_factory=list)
    """(place in `token_ids`, row of the last step) for inputs that the last step has yet to draw."""
    spent_budget: bool = False


class Scheduler:
    def __init__(self, cache: PrefixCache, budget: PrefillBudget, limits: Limits) -> None:
        self.cache, self.pool, self.budget, self._limits = cache, cache.pool, budget, limits
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self._jobs: dict[int, JobState] = {}
        self._events: list[Event] = []
        self._num_computed_tokens = self._num_background_tokens = self._num_preemptions = 0
        self.admission = Admission(cache, budget.seconds, self._events.append, limits.min_cached_tokens)

    def submit(self, job_id: int, job: Job, grammar: Future[Matcher] | None = None) -> None:
        """The prompt and `max_tokens` together must fit into the pool."""
        self._jobs[job_id] = state = JobState(job_id, job, grammar=grammar)
        owner, num_choices = job.scope.owner, job.num_choices if job.max_tokens else 1
        state.sequences += (Sequence(state, choice, owner, job.prompt) for choice in range(num_choices))
        self.waiting += state.sequences

    def cancel(self, job_id: int, choice: int | None = None) -> None:
        for sequence in self._jobs[job_id].sequences[:] if job_id in self._jobs else ():
            if choice in (None, sequence.choice):
                self._end(sequence)

    def fail(self, failure: Failed) -> None:
        if failure.job_id in self._jobs:
            self._events.append(failure)
            self.cancel(failure.job_id)

    def cancel_all(self) -> None:
        for job_id in list(self._jobs):
            self.cancel(job_id)

    def erase(self, selection: Selection) -> list[Future[None]]:
        for state in self._jobs.values():
            state.is_erased |= selection.covers(state.job.scope.owner)
        return self.cache.erase(selection)

    def can_plan_ahead(self) -> bool:
        """Not if a draw needs the token in flight on the host, or if someone might have to be preempted."""
        has_room = self.pool.num_available >= len(self.running)
        return has_room and not any(sequence.job.needs_history for sequence in self.running)

    def plan(self) -> Step | None:
        if self._make_room():
            self._admit()
        streams = [sequence for sequence in self.running if sequence.num_tokens_behind == 1]
        behind = [sequence for sequence in self.running if sequence.num_tokens_behind > 1]
        room = self._limits.max_step_tokens - len(streams)
        grants = [
            *((stream, 1) for stream in streams),
            *self.budget.share(behind, max_tokens=room, busy=bool(streams)),
        ]
        if not grants:
            return None
        step = Step()
        step.spent_budget = sum(count for _, count in grants) < sum(s.num_tokens_behind for s in streams + behind)
        spare_rows = self._limits.max_sequences - len(grants)
        for sequence, num_tokens in grants:
            if sequence.state.is_scoring:
                num_tokens = min(num_tokens, 1 + spare_rows)
                spare_rows -= num_tokens - 1
                step.spent_budget = False  # all those logits would spoil the measure
            self._add_chunk(step, sequence, num_tokens)
        return step

    def commit(self, step: Step, samples: list[Sample], seconds: float) -> None:
        if step.spent_budget:
            work = sum(self.budget.work(chunk.start, chunk.stop - chunk.start) for chunk in step.chunks)
            self.budget.observe(work, seconds)
        unread = iter(samples)
        for sequence, chunk in zip(step.sequences, step.chunks, strict=True):
            results, job_id = list(islice(unread, chunk.num_logits)), sequence.state.job_id
            if sequence.job.is_background:
                self._num_background_tokens += chunk.stop - chunk.start
            else:
                self._num_computed_tokens += chunk.stop - chunk.start
            if sequence.lease is None:  # it ended while the step was in flight
                continue
            if not all(sample.is_finite for sample in results):
                self.fail(Failed(job_id, "not_finite", "The model's output is not a finite number."))
                continue
            if sequence.matcher and (failure := sequence.matcher.failure):
                self.fail(Failed(job_id, "grammar", str(failure)))
                continue
            if sequence.state.is_scoring:
                self._report_scores(sequence.state, chunk, results)
            sequence.num_computed_tokens = chunk.stop
            # Others may be waiting for a prompt's last token. Output can wait for its page to fill.
            if chunk.start < len(sequence.job.prompt) or chunk.stop - chunk.start > 1 or chunk.stop % PAGE_SIZE == 0:
                self.pool.publish(sequence.lease, sequence.token_ids, chunk.stop)
            if chunk.stop == len(sequence.token_ids):
                self._accept(sequence, results[-1])

    def take_report(self) -> Report:
        pool = self.pool
        active, stored = ((pool.num_pages - count) * PAGE_SIZE for count in (pool.num_available, pool.num_free))
        load = Load(len(self.running), len(self.waiting), active, stored)
        counts = (self._num_computed_tokens, self._num_background_tokens, self._num_preemptions)
        report = Report(self._events[:], load, *counts)
        self._events.clear()
        self._num_computed_tokens = self._num_background_tokens = self._num_preemptions = 0
        return report

    def _make_room(self) -> bool:
        """Give each sequence a page for its next token, preempting the youngest if need be. False if it did."""
        count = len(self.running)
        for sequence in self.running[:]:
            wanted = sequence.num_scheduled_tokens + sequence.num_tokens_behind
            while sequence.lease and not self.pool.grow(sequence.lease, wanted):
                victim = next(other for other in reversed(self.running) if not other.is_loading)
                self._release(victim)
                self.waiting.appendleft(victim)
                self._num_preemptions += 1
        return len(self.running) == count or not self.running

    def _admit(self) -> None:
        """In order of arrival, passing over those that wait for something, or whose job has half of the places."""
        passed_over: list[Sequence] = []
        while self.waiting and len(self.running) < self._limits.max_sequences:
            sequence = self.waiting[0]
            if sequence.is_ready and sequence.state.num_running * 2 < self._limits.max_sequences:
                self.admission.try_admit(sequence, self.running)
                if not (sequence.lease or sequence.waits_for):
                    break
                sequence.state.num_running += bool(sequence.lease)
            (self.running if sequence.lease else passed_over).append(self.waiting.popleft())
        self.waiting.extendleft(reversed(passed_over))

    def _add_chunk(self, step: Step, sequence: Sequence, num_tokens: int) -> None:
        assert sequence.lease
        start, stop = sequence.num_scheduled_tokens, sequence.num_scheduled_tokens + num_tokens
        step.token_ids += sequence.token_ids[start:stop]
        if sequence.num_pending_tokens:
            step.carried.append((len(step.token_ids), sequence.pending_row))
            step.token_ids.append(0)
        first_row = len(step.draws)
        if sequence.state.is_scoring:
            step.draws += map(sequence.score_at, range(start + 1, min(stop + 1, len(sequence.job.prompt))))
        if stop == sequence.num_known_tokens and sequence.job.max_tokens > 0:
            sequence.num_pending_tokens += 1
            sequence.pending_row = len(step.draws)
            step.draws.append(sequence.draw_at(stop))
        elif stop >= len(sequence.job.prompt) or not sequence.state.is_scoring:
            step.draws.append(_CHECK_ONLY)
        step.sequences.append(sequence)
        step.chunks.append(Chunk(start, stop, sequence.lease.pages, len(step.draws) - first_row))
        sequence.num_scheduled_tokens = stop

    def _report_scores(self, state: JobState, chunk: Chunk, results: list[Sample]) -> None:
        """A sequence that was preempted may score some tokens a second time."""
        news = results[state.num_scored_tokens - chunk.start : len(state.job.prompt) - 1 - chunk.start]
        state.num_scored_tokens += len(news)
        self._events.append(Scored(state.job_id, [sample.logprobs for sample in news if sample.logprobs]))

    def _accept(self, sequence: Sequence, sample: Sample) -> None:
        if not sequence.job.max_tokens:
            self._events.append(Prefilled(sequence.state.job_id))
            self._end(sequence)
            return
        sequence.num_pending_tokens -= 1
        finish_reason = sequence.accept(sample)
        self._events.append(
            Token(sequence.state.job_id, sequence.choice, sample.token_id, sample.logprobs, finish_reason)
        )
        if finish_reason:
            self._end(sequence)

    def _end(self, sequence: Sequence) -> None:
        if sequence.lease:
            self._release(sequence)
        else:
            self.waiting.remove(sequence)
        sequence.state.sequences.remove(sequence)
        if not sequence.state.sequences:
            del self._jobs[sequence.state.job_id]

    def _release(self, sequence: Sequence) -> None:
        self.admission.release(sequence)
        self.running.remove(sequence)
        sequence.state.num_running -= 1
