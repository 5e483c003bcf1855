"""Decides what each step computes. There are no phases: a sequence runs whenever its KV is behind its tokens.

`plan` may be called once more before the last step is committed, where `can_plan_ahead` says so.
"""

from collections import Counter
from concurrent.futures import Future
from itertools import zip_longest
from operator import attrgetter
from typing import NamedTuple

from preheat.cache.keys import Selection
from preheat.cache.prefix_cache import PrefixCache
from preheat.engine.admission import Admission
from preheat.engine.budget import PrefillBudget
from preheat.engine.drafts.costs import Observed
from preheat.engine.drafts.drafter import NO_DRAFT, Draft, Drafter
from preheat.engine.fair_queue import FairQueue
from preheat.engine.messages import Counted, Event, Failed, Job, Load, Prefilled, Report, Scored, Token
from preheat.engine.sequence import JobState, Sequence
from preheat.engine.step import Step
from preheat_model.batch import PAGE_SIZE
from preheat_model.sampling.grammar import Matcher
from preheat_model.sampling.params import Sample

_is_finite = attrgetter("is_finite")


class Limits(NamedTuple):
    max_sequences: int
    """This is also the most rows of logits in a step."""
    max_step_tokens: int
    """It must be more than `max_sequences`."""
    min_cached_tokens: int = 0


class Scheduler:
    def __init__(
        self, cache: PrefixCache, budget: PrefillBudget, limits: Limits, drafter: Drafter | None = None
    ) -> None:
        self._drafter = drafter
        self.cache = cache
        self.draft_model = drafter.model if drafter else None
        self.caches = [cache]
        """The target model's, and then the draft model's."""
        if self.draft_model:
            self.caches.append(self.draft_model.kv.cache)
        self.pool = cache.pool
        self.budget = budget
        self._limits = limits
        self._jobs: dict[int, JobState] = {}
        self._events: list[Event] = []
        self._counts = Counter[Counted]()
        self._unpublished: list[tuple[Sequence, bool]] = []  # Each comes with whether it has finished.
        self.admission = Admission(cache, budget.seconds, self._events.append, limits.min_cached_tokens)
        self.queue = FairQueue(self.admission, self.pool, limits.max_sequences)
        self.running = self.queue.running

    def submit(self, job_id: int, job: Job, grammar: Future[Matcher] | None = None) -> None:
        """The prompt and `max_tokens` together must fit into the pool."""
        self._jobs[job_id] = state = JobState(job_id, job, grammar=grammar)
        owner = job.scope.owner_for_job()
        num_choices = job.num_choices if job.max_tokens else 1
        state.sequences += (Sequence(state, job, choice, owner, job.prompt) for choice in range(num_choices))
        self.queue.add(state.sequences)

    def cancel(self, job_id: int, choice: int | None = None) -> None:
        if job_id not in self._jobs:
            return
        for sequence in self._jobs[job_id].sequences[:]:
            if choice in (None, sequence.choice):
                self._end(sequence)

    def pause(self, job_id: int, is_paused: bool) -> None:
        if (state := self._jobs.get(job_id)) and state.is_paused != is_paused:
            self.queue.pause(state, is_paused)

    def withdraw(self, job_id: int) -> int | None:
        """Cancel a job, and tell how many of its tokens have had KV. None if it had ended."""
        state = self._jobs.get(job_id)
        num_computed = max(sequence.num_computed_tokens for sequence in state.sequences) if state else None
        self.cancel(job_id)
        return num_computed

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
        erasures = self.cache.erase(selection)
        if self._drafter:
            erasures += self._drafter.erase(selection)
        return erasures

    def can_plan_ahead(self, in_flight: Step) -> bool:
        """Whether the next step can be planned while this one runs.

        It cannot if a draw or a draft needs the token in flight on the host, or if a sequence might have to be
        preempted.
        """
        if in_flight.drafts or self.queue.is_preemption_due or self.pool.num_available < len(self.running):
            return False
        active = [sequence for sequence in self.running if not sequence.state.is_paused]
        if any(sequence.job.needs_history for sequence in active):
            return False
        if self._drafter and active and in_flight.only_decodes:
            return not self._drafter.would_draft(active, self._limits.max_sequences - len(active))
        return True

    def plan(self) -> Step | None:
        self.queue.refill()
        streams = list[Sequence]()
        behind = list[Sequence]()
        for sequence in self.running:
            if num_behind := sequence.num_tokens_behind:
                (streams if num_behind == 1 else behind).append(sequence)
        # Sequences that share pages become neighbours, so that a back end reads those pages once for them all.
        streams.sort(key=attrgetter("lease.pages"))
        room = self._limits.max_step_tokens - len(streams)
        shares = list(self.budget.share(behind, max_tokens=room, busy=bool(streams)))
        if not (streams or shares):
            return None
        step = Step(only_decodes=not behind)
        step.spent_budget = sum(count for _, count in shares) < sum(each.num_tokens_behind for each in behind)
        may_draft = step.only_decodes and not any(stream.num_pending_tokens for stream in streams)
        drafts = dict[Sequence, Draft]()
        if self._drafter and may_draft:
            drafts, step.drafting_seconds = self._drafter.propose(streams, self._limits.max_sequences - len(streams))
        for stream in streams:
            step.add(stream, 1, self._with_room(stream, drafts[stream]) if stream in drafts else NO_DRAFT)
        spare_rows = self._limits.max_sequences - len(streams) - len(shares)
        for sequence, num_tokens in shares:
            if sequence.state.is_scoring and num_tokens > 1:
                num_tokens = min(num_tokens, 1 + spare_rows)
                spare_rows -= num_tokens - 1
                step.spent_budget = False  # The extra logits would distort the measured prefill rate.
            step.add(sequence, num_tokens, NO_DRAFT)
        return step

    def commit(self, step: Step, samples: list[Sample], seconds: float) -> None:
        """Take a step's results. `publish` must follow, and the step's report can go out in between."""
        if step.spent_budget:
            self.budget.observe(self.budget.work_of(step.chunks), seconds)
        num_drafted = sum(len(draft.token_ids) for draft in step.drafts.values())
        self._counts["drafted_tokens"] += num_drafted
        if self._drafter:
            own_seconds = max(seconds - step.drafting_seconds, seconds / 100)
            self._drafter.observe(Observed(len(step.chunks), num_drafted, own_seconds) if step.only_decodes else None)
        row = 0
        num_computed = 0
        num_preheated = 0
        for sequence, (start, stop, _, num_logits) in zip(step.sequences, step.chunks, strict=True):
            results = samples[row : row + num_logits]
            draft = step.drafts.get(sequence, NO_DRAFT)
            row = row + num_logits
            stop -= len(draft.token_ids)
            if draft.is_from_model:
                self._counts["draft_model_drafted_tokens"] += len(draft.token_ids)
            if sequence.job.is_background:
                num_preheated += stop - start
            else:
                num_computed += stop - start
            # The sequence may have ended during the step.
            if sequence.lease and self._is_sound(sequence, results, draft):
                self._advance(sequence, start, stop, results, draft)
        self._counts["computed_tokens"] += num_computed
        self._counts["preheated_tokens"] += num_preheated

    def publish(self) -> None:
        """Put the committed KV in the index, and end finished sequences. For a long prompt this takes milliseconds."""
        for sequence, is_done in self._unpublished:
            if sequence.lease and is_done:
                self._end(sequence)
            elif sequence.lease:
                self.pool.publish(sequence.lease, sequence.token_ids, sequence.num_computed_tokens)
        self._unpublished.clear()

    @property
    def has_only_ongoing_tokens(self) -> bool:
        """Whether nothing has begun, ended or failed since the last report."""
        return all(isinstance(event, Token) and not event.finish_reason for event in self._events)

    def take_report(self) -> Report:
        pool = self.pool
        active, stored = ((pool.num_pages - count) * PAGE_SIZE for count in (pool.num_available, pool.num_free))
        load = Load(len(self.running), self.queue.num_waiting, active, stored)
        self._counts["preemptions"] = self.queue.num_preemptions
        self.queue.num_preemptions = 0
        if self.draft_model:
            self._counts.update(self.draft_model.kv.counts)
            self.draft_model.kv.counts.clear()
        report = Report(self._events[:], load, self._counts)
        self._events.clear()
        self._counts = Counter()
        return report

    def _with_room(self, sequence: Sequence, draft: Draft) -> Draft:
        """Fit the draft to the room there is, since a draft must never lead to a preemption."""
        assert sequence.lease
        if not draft.token_ids or self.pool.num_available <= len(self.running) + 1:
            return NO_DRAFT
        if self.pool.grow(sequence.lease, len(sequence.token_ids) + len(draft.token_ids)):
            return draft
        return NO_DRAFT

    def _is_sound(self, sequence: Sequence, results: list[Sample], draft: Draft) -> bool:
        job_id = sequence.state.job_id
        is_finite = all(map(_is_finite, results))
        if sequence.matcher and (failure := sequence.matcher.failure):
            self.fail(Failed(job_id, "grammar", str(failure)))
        elif not is_finite and draft.token_ids:  # The draft may be to blame, so the token runs again without it.
            sequence.shuns_drafts = True
            sequence.num_pending_tokens = 0
            sequence.num_scheduled_tokens = sequence.num_computed_tokens
        elif not is_finite:
            self.fail(Failed(job_id, "not_finite", "The model's output is not a finite number."))
        return is_finite and sequence.lease is not None

    def _advance(self, sequence: Sequence, start: int, stop: int, results: list[Sample], draft: Draft) -> None:
        """Move a sequence past its chunk. `stop` is the position at which its draft starts."""
        if sequence.state.is_scoring:
            self._report_scores(sequence.state, start, results)
        sequence.num_computed_tokens = stop
        is_done = stop == len(sequence.token_ids) and self._accept(
            sequence, results[-1 - len(draft.token_ids) :], draft
        )
        # Others may be waiting for a prompt's last token. Output can wait for its page to fill.
        has_filled_page = sequence.num_computed_tokens // PAGE_SIZE > start // PAGE_SIZE
        if is_done or has_filled_page or start < len(sequence.job.prompt) or stop - start > 1:
            self._unpublished.append((sequence, is_done))

    def _report_scores(self, state: JobState, start: int, results: list[Sample]) -> None:
        """A sequence that was preempted may score some tokens a second time."""
        news = results[state.num_scored_tokens - start : len(state.job.prompt) - 1 - start]
        state.num_scored_tokens += len(news)
        self._events.append(Scored(state.job_id, [sample.logprobs for sample in news if sample.logprobs]))

    def _accept(self, sequence: Sequence, samples: list[Sample], draft: Draft) -> bool:
        """Take the first sample, and one more for each that agrees with the draft. True if that ends the sequence."""
        job_id = sequence.state.job_id
        if not sequence.job.max_tokens:
            self._events.append(Prefilled(job_id))
            return True
        sequence.num_pending_tokens -= 1
        for sample, guessed in zip_longest(samples, draft.token_ids):
            finish_reason = sequence.accept(sample)
            is_right = sample.token_id == guessed
            was_predicted = is_right and draft.is_prediction
            self._events.append(
                Token(job_id, sequence.choice, sample.token_id, sample.logprobs, finish_reason, was_predicted)
            )
            if finish_reason or not is_right:
                break
            sequence.num_computed_tokens = sequence.num_scheduled_tokens = len(sequence.token_ids)
            self._counts.update(("computed_tokens", "accepted_draft_tokens"))
            if draft.is_from_model:
                self._counts["draft_model_accepted_tokens"] += 1
        return finish_reason is not None

    def _end(self, sequence: Sequence) -> None:
        self.queue.remove(sequence)
        if self._drafter:
            self._drafter.retire(sequence)
        sequence.state.sequences.remove(sequence)
        if not sequence.state.sequences:
            del self._jobs[sequence.state.job_id]
            if not sequence.job.scope.uses_cache:
                for cache in self.caches:
                    cache.forget(sequence.owner)
