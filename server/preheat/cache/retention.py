"""Which prompts are worth keeping.

A page's rank is the time of its last use, plus a bonus for being likely to return soon. If the chance of a return
fades with the usual gap between turns, then odds that are e times as good are worth one gap of recency.

The gap and the odds are learned from the traffic, the odds by a small logistic regression. Where its features
tell nothing, their weights fall towards zero, and what remains is LRU.
"""

import math
from collections import deque

from preheat.cache.index import Match
from preheat.cache.nodes import Visit
from preheat_model.batch import PAGE_SIZE

# These weigh `_features`. Long conversations tend to continue, sooner if their turns are quick. Big pastes do not.
_FIRST_WEIGHTS = (-1.0, 0.8, -0.6, 0.0, -0.3)
_LEARNING_RATE = 0.012
_STRENGTH = 1.2  # It is above 1 because real gaps have a longer tail than an exponential.
_PATIENCE = 2  # After this many usual gaps, it is decided whether a visit was continued.
_MEMORY = 0.995
_MAX_UNJUDGED = 20_000


class ReturnModel:
    """Predicts whether a conversation will continue. Averages are weighted by pages, since the cache keeps pages."""

    def __init__(self) -> None:
        self._weights = list(_FIRST_WEIGHTS)
        self._unjudged: deque[Visit] = deque(maxlen=_MAX_UNJUDGED)
        self._gap_sum = self._gap_pages = self._usual_pages = self._usual_new = 0.0
        self._num_visits = 0

    @property
    def gap(self) -> float:
        """The usual seconds between turns, or zero until one has been seen."""
        if self._gap_pages:
            return self._gap_sum / self._gap_pages
        return 0.0

    def observe(self, known: Match, num_tokens: int, now: float) -> Visit:
        visit = Visit(now, num_tokens // PAGE_SIZE)
        previous = last_visit(known)
        if previous and previous.returned_after is None:
            previous.returned_after = gap = max(now - previous.at, 0.01)
            self._gap_sum = self._gap_sum * _MEMORY + previous.num_pages * gap
            self._gap_pages = self._gap_pages * _MEMORY + previous.num_pages
            visit.turn = previous.turn + 1
            visit.pace = (previous.pace + gap) / 2 if previous.turn else gap
        novelty = math.log1p((num_tokens - known.num_tokens) / PAGE_SIZE)
        self._num_visits += 1
        share = max(1 / self._num_visits, 1 - _MEMORY)
        self._usual_pages += (visit.num_pages - self._usual_pages) * share
        self._usual_new += (novelty - self._usual_new) * share
        visit.features = self._features(visit, novelty - self._usual_new)

        self._unjudged.append(visit)
        while self.gap and self._unjudged[0].at < now - _PATIENCE * self.gap:
            self._learn(self._unjudged.popleft())
        return visit

    def bonus(self, visit: Visit | None) -> float:
        """The seconds that are added to the eviction rank of the visit's pages."""
        if visit:
            return _STRENGTH * self.gap * (self._log_odds(visit) - self._weights[0])
        return 0.0

    def _features(self, visit: Visit, novelty: float) -> tuple[float, ...]:
        if not visit.turn:
            return (1, 0, 0, novelty, 0)
        return (1, math.log1p(visit.turn), novelty, 0, math.log(visit.pace / self.gap + 0.1))

    def _log_odds(self, visit: Visit) -> float:
        return sum(weight * feature for weight, feature in zip(self._weights, visit.features, strict=True))

    def _learn(self, visit: Visit) -> None:
        # A late return counts for less, since the pages had to be kept for longer.
        outcome = math.exp(-visit.returned_after / (_PATIENCE * self.gap)) if visit.returned_after else 0
        error = outcome - (1 + math.tanh(self._log_odds(visit) / 2)) / 2
        step = _LEARNING_RATE * error * min(visit.num_pages / max(self._usual_pages, 1), 4)
        self._weights = [weight + step * feature for weight, feature in zip(self._weights, visit.features, strict=True)]


def last_visit(known: Match) -> Visit | None:
    return next((node.visit for node in reversed(known.whole) if node.visit), None)
