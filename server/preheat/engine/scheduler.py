"""Decides what each step computes. There are no phases: a sequence runs whenever its KV is behind its tokens.

`plan` may be called once more before the last step is committed, where `can_plan_ahead` says so.
"""

from array import array
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from preheat.cache.index import common_tokens
from preheat.cache.keys import root_key
from preheat.cache.pool import PagePool
from preheat.engine.budget import PrefillBudget
from preheat.engine.messages import Admitted, Event, Failed, Job, Load, Report, Token
from preheat.engine.sequence import Sequence
from preheat_model.batch import PAGE_SIZE, Chunk
from preheat_model.sampling.params import Draw, Sample, SamplingParams

# A chunk that ends before its prompt does still gets logits, so that only finite KV is published.
_CHECK_ONLY = Draw(SamplingParams(temperature=0), 0, 0, array("i"), 0)


class Limits(NamedTuple):
    max_sequences: int
    max_step_tokens: int
    """More than `max_sequences`."""


@dataclass
class Step:
    """`sequences`, `chunks` and `draws` run in parallel."""

    copies: list[tuple[int, int]]
    sequences: list[Sequence] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    draws: list[Draw] = field(default_factory=list)
    token_ids: "array[int]" = field(default_factory=lambda: array("i"))
    carried: list[tuple[int, int]] = field(default_factory=list)
    """(place in `token_ids`, row of the last step) for inputs that the last step has yet to draw."""
    spent_budget: bool = False


class Scheduler:
    def __init__(self, pool: PagePool, budget: PrefillBudget, limits: Limits, model_key: bytes) -> None:
        self.pool, self._budget, self._limits, self._model_key = pool, budget, limits, model_key
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self._jobs: dict[int, list[Sequence]] = {}
        self._never_admitted: set[int] = set()
        self._events: list[Event] = []
        self._num_computed_tokens = self._num_preemptions = 0

    def submit(self, job_id: int, job: Job) -> None:
        """The prompt and `max_tokens` together must fit into the pool."""
        key = root_key(self._model_key, job.scope)
        self._jobs[job_id] = [Sequence(job_id, job, choice, key, job.prompt) for choice in range(job.num_choices)]
        self._never_admitted.add(job_id)
        self.waiting += self._jobs[job_id]

    def cancel(self, job_id: int, choice: int | None = None) -> None:
        for sequence in list(self._jobs.get(job_id, ())):
            if choice in (None, sequence.choice):
                self._end(sequence)

    def can_plan_ahead(self) -> bool:
        """Not if a draw needs the token in flight on the host, or if someone might have to be preempted."""
        has_room = self.pool.num_available >= len(self.running)
        return has_room and not any(sequence.job.sampling.needs_history for sequence in self.running)

    def plan(self) -> Step | None:
        if self._make_room():
            self._admit()
        streams = [sequence for sequence in self.running if sequence.num_tokens_behind == 1]
        behind = [sequence for sequence in self.running if sequence.num_tokens_behind > 1]
        room = self._limits.max_step_tokens - len(streams)
        grants = [
            *((stream, 1) for stream in streams),
            *self._budget.share(behind, max_tokens=room, busy=bool(streams)),
        ]
        if not grants:
            return None
        step = Step(self.pool.take_copies())
        step.spent_budget = sum(count for _, count in grants) < sum(s.num_tokens_behind for s in streams + behind)
        for sequence, num_tokens in grants:
            self._add_chunk(step, sequence, num_tokens)
        return step

    def commit(self, step: Step, samples: list[Sample], seconds: float) -> None:
        if step.spent_budget:
            work = sum(self._budget.work(chunk.start, chunk.stop - chunk.start) for chunk in step.chunks)
            self._budget.observe(work, seconds)
        self._num_computed_tokens += len(step.token_ids)
        for sequence, chunk, sample in zip(step.sequences, step.chunks, samples, strict=True):
            if sequence.lease is None:  # it ended while the step was in flight
                continue
            if not sample.is_finite:
                self._events.append(Failed(sequence.job_id, "The model's output is not a finite number."))
                self.cancel(sequence.job_id)
                continue
            sequence.num_computed_tokens = chunk.stop
            # Others may be waiting for a prompt's last token. Output can wait for its page to fill.
            if chunk.start < len(sequence.job.prompt) or chunk.stop - chunk.start > 1 or chunk.stop % PAGE_SIZE == 0:
                self.pool.publish(sequence.lease, sequence.token_ids, chunk.stop)
            if chunk.stop == len(sequence.token_ids):
                self._accept(sequence, sample)

    def take_report(self) -> Report:
        pool = self.pool
        active, stored = ((pool.num_pages - count) * PAGE_SIZE for count in (pool.num_available, pool.num_free))
        load = Load(len(self.running), len(self.waiting), active, stored)
        report = Report(self._events, load, self._num_computed_tokens, self._num_preemptions)
        self._events, self._num_computed_tokens, self._num_preemptions = [], 0, 0
        return report

    def _make_room(self) -> bool:
        """Give each sequence a page for its next token, preempting the youngest if need be. False if it did."""
        count = len(self.running)
        for sequence in self.running[:]:
            wanted = sequence.num_scheduled_tokens + sequence.num_tokens_behind
            while sequence.lease and not self.pool.grow(sequence.lease, wanted):
                self.waiting.appendleft(self.running[-1])
                self._release(self.running[-1])
                self._num_preemptions += 1
        return len(self.running) == count

    def _admit(self) -> None:
        """In order of arrival, passing over those that wait for another's KV."""
        passed_over = []
        while self.waiting and len(self.running) < self._limits.max_sequences:
            sequence = self.waiting[0]
            if not self._is_still_waiting(sequence):
                match = self.pool.index.match(sequence.root_key, sequence.token_ids[:-1])  # the last token always runs
                sequence.waits_for = self._find_leader(sequence, match.num_tokens)
                if not sequence.waits_for:
                    # The spare pages let everyone already running take a step, so nobody is admitted to be preempted.
                    sequence.lease = self.pool.lease(match, len(sequence.token_ids), spare_pages=len(self.running))
                    if sequence.lease is None:
                        break
                    self._start(self.waiting.popleft(), match.num_tokens)
                    continue
            passed_over.append(self.waiting.popleft())
        self.waiting.extendleft(reversed(passed_over))

    def _is_still_waiting(self, sequence: Sequence) -> bool:
        if not sequence.waits_for:
            return False
        leader, num_shared = sequence.waits_for
        return leader.lease is not None and leader.num_computed_tokens < num_shared

    def _find_leader(self, sequence: Sequence, num_cached: int) -> tuple[Sequence, int] | None:
        """A running sequence that is about to compute what this one would compute first."""
        tokens = sequence.token_ids
        for other in self.running if num_cached < len(tokens) - 1 else ():
            if (
                other.num_computed_tokens <= num_cached < len(other.token_ids)
                and other.token_ids[num_cached] == tokens[num_cached]
                and other.root_key == sequence.root_key
                and (num_shared := common_tokens(other.token_ids, tokens[:-1])) > num_cached
            ):
                return other, num_shared
        return None

    def _start(self, sequence: Sequence, num_cached: int) -> None:
        sequence.token_ids = sequence.token_ids[:]  # until now, a job's choices shared one array
        sequence.num_scheduled_tokens = sequence.num_computed_tokens = num_cached
        self.running.append(sequence)
        if sequence.job_id in self._never_admitted:
            self._never_admitted.remove(sequence.job_id)
            self._events.append(Admitted(sequence.job_id, num_cached))

    def _add_chunk(self, step: Step, sequence: Sequence, num_tokens: int) -> None:
        assert sequence.lease
        start, stop = sequence.num_scheduled_tokens, sequence.num_scheduled_tokens + num_tokens
        step.token_ids += sequence.token_ids[start:stop]
        if sequence.num_pending_tokens:
            step.carried.append((len(step.token_ids), sequence.pending_row))
            step.token_ids.append(0)
        draws = stop == sequence.num_known_tokens
        step.draws.append(sequence.next_draw() if draws else _CHECK_ONLY)
        if draws:
            sequence.num_pending_tokens += 1
            sequence.pending_row = len(step.sequences)
        step.sequences.append(sequence)
        step.chunks.append(Chunk(start, stop, sequence.lease.pages))
        sequence.num_scheduled_tokens = stop

    def _accept(self, sequence: Sequence, sample: Sample) -> None:
        finish_reason = sequence.accept(sample.token_id)
        self._events.append(Token(sequence.job_id, sequence.choice, sample.token_id, sample.logprobs, finish_reason))
        if finish_reason:
            self._end(sequence)

    def _end(self, sequence: Sequence) -> None:
        if sequence.lease:
            self._release(sequence)
        else:
            self.waiting.remove(sequence)
        self._jobs[sequence.job_id].remove(sequence)
        if not self._jobs[sequence.job_id]:
            del self._jobs[sequence.job_id]
            self._never_admitted.discard(sequence.job_id)

    def _release(self, sequence: Sequence) -> None:
        """Its KV stays in the cache, which is how a preempted sequence resumes."""
        assert sequence.lease
        self.pool.publish(sequence.lease, sequence.token_ids, sequence.num_computed_tokens)
        self.pool.release(sequence.lease)
        sequence.lease = None
        self.running.remove(sequence)
