"""Decides when a draft model runs, and for which streams.

It computes nothing until drafts are expected to repay that, or the server is idle. So it adds no time to a first
token, nor to steps that are too full for drafts.
"""

import math
import time
from collections import defaultdict, deque
from collections.abc import Mapping
from concurrent.futures import Future
from statistics import fmean
from typing import NamedTuple

from preheat.cache.keys import Selection
from preheat.engine.drafts import model_passes
from preheat.engine.drafts.model_cache import DraftCache, DraftSequence
from preheat.engine.drafts.model_costs import Calibration, Forecast, PassCosts
from preheat.engine.drafts.model_passes import PassRunner, Stream
from preheat.engine.drafts.prompt_lookup import MAX_DRAFT_TOKENS
from preheat.engine.sequence import Sequence

_TYPICAL_REPLY_TOKENS = 128  # A reply is expected to go on for this long, or for as long as it has already.
_MAX_FED_TOKENS = 8  # A stream that lacks the KV of more tokens needs a pass of its own first.
_PROBING_SHARE = 0.01  # This share of the time may go to drafts that only measure whether drafts would pay.
_MAX_PROBING_SECONDS = 0.05  # This much of that time can be saved up, or that of two steps if they are slow.
_LEAST_RETURN = 2  # Missing KV must be expected to save this many times its cost, since a reply may end early.
_MAX_BACKLOG = 64


class Proposal(NamedTuple):
    streams: list[Stream]
    is_probe: bool = False
    """Whether the step must verify it, whatever that is thought to cost."""
    seconds: float = 0.0


class DraftModel:
    def __init__(self, runner: PassRunner, cache: DraftCache, costs: PassCosts, *, uses_idle_time: bool) -> None:
        self.kv = cache
        self.costs = costs
        self._runner = runner
        self._calibrations = defaultdict[tuple[bool, bool], Calibration](Calibration)
        self._streams: dict[Sequence, Stream] = {}
        self._probing_seconds = _MAX_PROBING_SECONDS
        self._may_probe = False
        self.backlog = deque[DraftSequence](maxlen=_MAX_BACKLOG * uses_idle_time)
        """Finished sequences whose KV it may lack, the latest last."""
        self._idle: DraftSequence | None = None

    def observe(self, seconds: float, *, had_drafts: bool) -> None:
        """Note a step. A probe must follow one with no drafts, since costs are learned from the difference."""
        most = max(_MAX_PROBING_SECONDS, 2 * seconds)
        self._probing_seconds = min(self._probing_seconds + _PROBING_SHARE * seconds, most)
        self._may_probe = not had_drafts

    def would_run(self, targets: list[Sequence], max_tokens: int) -> bool:
        forecast = self._forecast(len(targets), targets, max_tokens)
        if forecast is None:
            return False
        if self._choose(len(targets), targets, forecast):
            return True
        if not forecast.pays:  # Looking for a stream to probe with takes time too.
            self._probing_seconds -= forecast.pass_seconds
        return False

    def propose(self, targets: list[Sequence], other_chances: Mapping[Sequence, float], max_tokens: int) -> Proposal:
        """`other_chances` has the chance of the first token that another source offers for free."""
        started_at = time.perf_counter()
        wanting = [target for target in targets if other_chances.get(target, 0) < self._acceptance_of(target)]
        forecast = self._forecast(len(targets), wanting, max_tokens)
        if forecast is None:
            return Proposal([])
        streams = self._prepare(self._choose(len(targets), wanting, forecast)[:max_tokens], forecast)
        if streams:
            self._draft(len(targets), streams, forecast)
        seconds = time.perf_counter() - started_at
        if not forecast.pays:
            self._probing_seconds -= seconds + forecast.added_seconds[len(streams)]
        return Proposal(streams, not forecast.pays, seconds)

    def retire(self, target: Sequence) -> None:
        if stream := self._streams.pop(target, None):
            stream.catch_up(self.kv)
            self.kv.release(stream.own)
        may_be_kept = target.job.scope.uses_cache and not target.state.is_erased
        is_of_use = self.costs.share(1) < self._calibration_of(target).overall.chance
        is_done = stream is not None and (stream.own.is_broken or not stream.own.num_missing_tokens)
        if may_be_kept and is_of_use and not is_done and 0 < target.num_computed_tokens < self._runner.max_context:
            self.backlog.append(DraftSequence.of(target, is_background=True))

    def erase(self, selection: Selection) -> list[Future[None]]:
        self._leave_idle_work()
        for sequence in [sequence for sequence in self.backlog if selection.covers(sequence.owner)]:
            self.backlog.remove(sequence)
        return self.kv.cache.erase(selection)

    def use_idle_time(self) -> bool:
        """Compute a little of the KV that a next turn would need. Returns whether to call again at once."""
        if not self.backlog:
            return False
        sequence = self.backlog[-1]
        if sequence is not self._idle:
            self._leave_idle_work()
            self._release_stalled()
            sequence.has_begun = True  # No request is spared anything by these hits.
            self._idle = sequence
        if (sequence.lease or not self.kv.has(sequence)) and self.kv.try_admit(sequence):
            if sequence.num_missing_tokens:
                model_passes.prefill(self._runner, self.kv, [sequence])
                return True
        elif sequence.is_loading:
            return False
        self._leave_idle_work()
        self.backlog.pop()
        return True

    def close(self) -> None:
        self._leave_idle_work()
        self.backlog.clear()

    def _forecast(self, num_streams: int, targets: list[Sequence], max_tokens: int) -> Forecast | None:
        """None if the draft model is not to run in this step."""
        if not (targets and max_tokens):
            return None
        forecast = self.costs.forecast(num_streams, len(targets), fmean(map(self._acceptance_of, targets)), max_tokens)
        if forecast and (forecast.pays or self._spare_probing_seconds(len(targets), forecast) > 0):
            return forecast
        return None

    def _spare_probing_seconds(self, num_drafting: int, forecast: Forecast) -> float:
        """What a probe with one token for each stream leaves for their missing KV."""
        if not self._may_probe:
            return 0
        return self._probing_seconds - forecast.pass_seconds - forecast.added_seconds[: num_drafting + 1][-1]

    def _choose(self, num_streams: int, targets: list[Sequence], forecast: Forecast) -> list[Stream]:
        """The streams whose missing KV would take less time than their drafts would save."""
        self._leave_idle_work()
        self._release_stalled()
        chosen = []
        for target in targets:
            if not target.takes_drafts or self._room_after(target) < 1:
                continue
            if (stream := self._streams.get(target)) is None:
                stream = self._streams[target] = Stream(target, self._calibration_of(target))
            stream.catch_up(self.kv)
            stream.own.state.is_erased = target.state.is_erased
            if not self.kv.try_admit(stream.own):
                continue
            seconds = self.kv.budget.seconds(stream.own.num_computed_tokens, stream.own.num_missing_tokens)
            if forecast.pays:
                num_expected = max(_TYPICAL_REPLY_TOKENS, len(target.token_ids) - len(target.job.prompt))
                num_saving = min(num_expected, target.num_tokens_left) * num_streams / len(targets)
                affordable_seconds = num_saving * forecast.seconds_saved_per_token / _LEAST_RETURN
            else:
                affordable_seconds = self._spare_probing_seconds(len(targets), forecast) / len(targets)
            if seconds < affordable_seconds or seconds == math.inf:  # The first pass measures the rate.
                chosen.append(stream)
        return chosen[: self._runner.max_rows]

    def _prepare(self, streams: list[Stream], forecast: Forecast) -> list[Stream]:
        """Get pages, compute missing KV, and return the streams that can now draft."""
        for stream in streams:
            stream.max_guesses = min(MAX_DRAFT_TOKENS if forecast.pays else 1, self._room_after(stream.target))
        streams = [stream for stream in streams if self.kv.grow(stream.own, stream.max_guesses)]
        most_missing = min(_MAX_FED_TOKENS, self._runner.max_step_tokens // max(len(streams), 1) - 1)
        if behind := [stream.own for stream in streams if stream.own.num_missing_tokens > most_missing]:
            model_passes.prefill(self._runner, self.kv, behind)
        return [stream for stream in streams if stream.own.num_missing_tokens <= most_missing]

    def _draft(self, num_streams: int, streams: list[Stream], forecast: Forecast) -> None:
        is_typical = sum(stream.own.num_missing_tokens for stream in streams) <= len(streams)
        started_at = time.perf_counter()
        num_passes = model_passes.draft(self._runner, streams, forecast)
        seconds = (time.perf_counter() - started_at) / num_passes
        if is_typical or seconds < forecast.pass_seconds:
            self.costs.observe(num_streams, seconds)

    def _room_after(self, target: Sequence) -> int:
        return min(target.num_tokens_left - 1, self._runner.max_context - len(target.token_ids))

    def _calibration_of(self, target: Sequence) -> Calibration:
        return self._calibrations[target.job.sampling.plan.is_greedy, bool(target.job.grammar)]

    def _acceptance_of(self, target: Sequence) -> float:
        if stream := self._streams.get(target):
            return stream.acceptance
        return self._calibration_of(target).overall.chance

    def _release_stalled(self) -> None:
        """A sequence that is preempted or paused gives up its pages here too, and resumes through the cache."""
        for target in [target for target in self._streams if target.state.is_paused or not target.lease]:
            stream = self._streams.pop(target)
            stream.catch_up(self.kv)
            self.kv.release(stream.own)

    def _leave_idle_work(self) -> None:
        """Its place in the backlog goes to a copy, since a load may still be under way for the original."""
        if sequence := self._idle:
            self._idle = None
            self.kv.release(sequence)
            if sequence in self.backlog:
                self.backlog[self.backlog.index(sequence)] = sequence.afresh()
