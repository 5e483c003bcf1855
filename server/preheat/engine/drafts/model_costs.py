"""What a draft model's tokens are worth, and what its passes cost. Both are learned from the traffic."""

from bisect import bisect
from dataclasses import dataclass
from itertools import pairwise

from preheat.engine.drafts.costs import StepCosts
from preheat.engine.drafts.prompt_lookup import MAX_DRAFT_TOKENS, Record

_CONFIDENCE_EDGES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.97)
_PRIOR_ACCEPTANCE = 0.7
_PASS_PACE = 0.25
_LEAST_GAIN = 1.05  # A smaller gain is within the error of the estimates.


class Calibration:
    """How often the draft model has been right for one kind of sampling, by its own probability for the token."""

    def __init__(self) -> None:
        self.overall = Record(_PRIOR_ACCEPTANCE)
        self._records = [Record(0.2 + 0.8 * edge) for edge in (0, *_CONFIDENCE_EDGES)]

    def chance(self, confidence: float) -> float:
        return self._records[bisect(_CONFIDENCE_EDGES, confidence)].chance

    def learn(self, confidence: float, was_right: bool) -> None:
        self._records[bisect(_CONFIDENCE_EDGES, confidence)].learn(was_right)
        self.overall.learn(was_right)


@dataclass(frozen=True)
class Forecast:
    """What a step can expect from the draft model."""

    plain_rate: float
    """Tokens a second with no drafts."""
    best_rate: float
    """Tokens a second with drafts of the best length."""
    pass_seconds: float
    added_seconds: list[float]
    """What each number of drafted tokens adds to the target model's step."""

    @property
    def pays(self) -> bool:
        return self.best_rate > _LEAST_GAIN * self.plain_rate

    @property
    def seconds_saved_per_token(self) -> float:
        return 1 / self.plain_rate - 1 / self.best_rate

    def is_worth_a_pass(self, num_drafted: int, chances: list[float]) -> bool:
        """Whether tokens with these chances are worth more than the time to draft and verify them."""
        gain = 0.0
        best_gain = 0.0
        costs = pairwise(self.added_seconds[num_drafted:])  # These end where the step has no more room.
        for chance, (before, after) in zip(sorted(chances, reverse=True), costs, strict=False):
            gain += chance - self.best_rate * (after - before)
            best_gain = max(best_gain, gain)
        return best_gain > self.best_rate * self.pass_seconds


class PassCosts:
    """A pass's time is kept as a share of the target model's step, since both grow with the context."""

    def __init__(self, step_costs: StepCosts, prior_share: float) -> None:
        self._step_costs = step_costs
        self._prior_share = prior_share
        self._shares: dict[int, float] = {}

    def share(self, num_streams: int) -> float:
        return self._shares.get(num_streams.bit_length(), self._prior_share)

    def observe(self, num_streams: int, pass_seconds: float) -> None:
        """A slow pass counts for less than a quick one, since it may have lost its core."""
        share = self.share(num_streams)
        measured = pass_seconds / self._step_costs.plain_seconds(num_streams)
        self._shares[num_streams.bit_length()] = share + _PASS_PACE * (min(measured, 3 * share) - share)

    def forecast(self, num_streams: int, num_drafting: int, acceptance: float, max_tokens: int) -> Forecast | None:
        """None until a step of about this many streams has been timed."""
        plain_seconds = self._step_costs.plain_seconds(num_streams)
        if not plain_seconds:
            return None
        pass_seconds = self.share(num_streams) * plain_seconds
        added_seconds = self._step_costs.added_seconds(num_streams, min(max_tokens, num_drafting * MAX_DRAFT_TOKENS))
        num_drafting = min(num_drafting, max_tokens)
        tokens = float(num_streams)
        plain_rate = tokens / plain_seconds
        best_rate = plain_rate
        for depth, count in enumerate(range(num_drafting, len(added_seconds), num_drafting), 1):
            tokens += num_drafting * acceptance**depth
            best_rate = max(best_rate, tokens / (plain_seconds + depth * pass_seconds + added_seconds[count]))
        return Forecast(plain_rate, best_rate, pass_seconds, added_seconds)
