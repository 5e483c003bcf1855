"""What drafted tokens add to a step, learned from steps that follow one another."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

_MARGIN = 1.15  # A drafted token must be worth this many times its estimated cost.
_MAX_TRIES = 40
_PROBING_SHARE = 0.005  # This share of the time may go to drafts that only measure the costs.
_PRIOR_TOKENS = 5  # Until it is measured, reading the weights is taken to cost as much as this many tokens.


class Observed(NamedTuple):
    num_streams: int
    num_drafted: int
    seconds: float


@dataclass(eq=False)
class _Estimate:
    seconds: float
    tries: int = 1

    def correct(self, error: float, step_seconds: float) -> None:
        """Move the estimate towards a measurement.

        An older estimate moves less, since one step may have lost its core.
        """
        self.tries = min(self.tries + 1, _MAX_TRIES)
        bound = self.seconds + step_seconds * 12 / self.tries
        self.seconds = max(self.seconds + max(-bound, min(error, bound)) / self.tries, step_seconds / 500)


class StepCosts:
    """Estimates what drafted tokens add to a step's time.

    The first has a cost of its own, since it stops a GPU from overlapping steps. The others are estimated in groups:
    token 2, tokens 3 to 4, 5 to 8, and so on.
    """

    def __init__(self) -> None:
        self._estimates: dict[tuple[int, int], _Estimate] = {}
        self._last: Observed | None = None
        self._plain_seconds = 0.0
        self._num_streams = 0
        self._seconds_since_draft = 0.0

    def observe(self, step: Observed | None) -> None:
        """Learn from a step. Pass None for a step that did more than decode."""
        last = self._last
        self._last = step
        if step is None:
            return
        num_streams, num_drafted, seconds = step
        self._num_streams = num_streams
        self._seconds_since_draft = 0 if num_drafted else self._seconds_since_draft + seconds
        if last is None or last.num_streams != num_streams:
            self._plain_seconds = seconds / (1 + num_drafted / (num_streams + _PRIOR_TOKENS))
            return
        fewer, more = sorted((last, step))
        if between := self._for_tokens(num_streams, fewer.num_drafted, more.num_drafted):
            error = more.seconds - fewer.seconds - sum(estimate.seconds for estimate in between)
            for estimate in set(between):
                estimate.correct(error / len(between), self._plain_seconds)
            if more.num_drafted > 1:
                self._extrapolate(num_streams, more.num_drafted)
        plain = seconds - sum(estimate.seconds for estimate in self._for_tokens(num_streams, 0, num_drafted))
        pace = 1 / (4 + 4 * num_drafted)  # A step with more drafted tokens says less about the base cost.
        self._plain_seconds += pace * (max(seconds / 8, min(plain, 2 * self._plain_seconds)) - self._plain_seconds)

    def plain_seconds(self, num_streams: int) -> float:
        """The time of a step with no drafts. It is zero unless the last one timed had about this many streams."""
        if num_streams.bit_length() == self._num_streams.bit_length():
            return self._plain_seconds
        return 0

    def added_seconds(self, num_streams: int, max_drafted: int) -> list[float]:
        """What each number of drafted tokens, from zero on, adds to a step. This includes the margin."""
        estimates = self._for_tokens(num_streams, 0, max_drafted)
        return list(accumulate((_MARGIN * estimate.seconds for estimate in estimates), initial=0.0))

    def least_chance(self, num_streams: int) -> float:
        """The lowest acceptance probability at which a drafted token can pay for itself."""
        if not self._plain_seconds:
            return 1
        cheapest = min(estimate.seconds for estimate in self._for_tokens(num_streams, 0, 2))
        return min(cheapest * num_streams / self._plain_seconds, 0.6)

    def best_count(self, num_streams: int, chances: Sequence[float]) -> int:
        """How many of these tokens, likeliest first, give the most tokens in a second."""
        if not (self._plain_seconds and chances):
            return 0
        tokens = float(num_streams)
        seconds = self._plain_seconds
        estimates = self._for_tokens(num_streams, 0, len(chances))
        best_rate = tokens / seconds
        best_count = 0
        for count, (chance, estimate) in enumerate(zip(chances, estimates, strict=True), 1):
            tokens = tokens + chance
            seconds = seconds + _MARGIN * estimate.seconds
            if tokens / seconds > best_rate:
                best_rate = tokens / seconds
                best_count = count
        # Only steps with drafts measure the costs.
        may_probe = self._seconds_since_draft * _PROBING_SHARE > estimates[0].seconds
        return best_count or int(may_probe)

    def _extrapolate(self, num_streams: int, num_drafted: int) -> None:
        """Expect the next group, until it is tried, to cost what the last did. Otherwise it might never be tried."""
        (last,) = self._for_tokens(num_streams, num_drafted - 1, num_drafted)
        (following,) = self._for_tokens(num_streams, 2 * num_drafted - 1, 2 * num_drafted)
        if following.tries == 1:
            following.seconds = last.seconds

    def _for_tokens(self, num_streams: int, start: int, stop: int) -> list[_Estimate]:
        keys = [(num_streams.bit_length(), index.bit_length()) for index in range(start, stop)]
        for key in set(keys) - self._estimates.keys():
            self._estimates[key] = _Estimate(self._plain_seconds / (num_streams + _PRIOR_TOKENS))
        return [self._estimates[key] for key in keys]
