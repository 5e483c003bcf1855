"""The tokens that are still in the running, for a group of draws with one plan."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from preheat_model.sampling.arrays import Array, DeviceArrays, total
from preheat_model.sampling.counts import TokenCounts
from preheat_model.sampling.params import Draw


class Candidates:
    """Arrays are [draws, candidates]. Logits and probabilities are each brought up to date only when read."""

    _logits: Array
    _logits_are_stale: bool

    def __init__(self, logits: Array, draws: Sequence[Draw], ops: DeviceArrays, counts: TokenCounts) -> None:
        """Stages overwrite `logits`."""
        self.draws = draws
        self.ops = ops
        self.xp = ops.xp
        self.counts = counts
        self.token_ids: Array = None
        """Until there is a shortlist, a candidate's column is its id."""
        self.logits = logits

    def each(self, value_of: Callable[[Draw], float]) -> Array:
        """One value for each draw, as a column [draws, 1]."""
        return self.ops.per_draw(self.draws, value_of, np.float32)

    @property
    def logits(self) -> Array:
        """A token that was dropped has a logit of minus infinity."""
        if self._logits_are_stale:
            self._logits = self.xp.where(self.weights == 0, -math.inf, self._logits)
            self._logits_are_stale = False
        return self._logits

    @logits.setter
    def logits(self, logits: Array) -> None:
        self._logits = logits
        self._logits_are_stale = False
        self._weights: Array = None

    @property
    def weights(self) -> Array:
        """Values that are proportional to the probabilities."""
        if self._weights is None:
            self._weights = self.ops.softmax(self._logits)
            self._sums_to_one = True
        return self._weights

    @property
    def probabilities(self) -> Array:
        weights = self.weights
        if not self._sums_to_one:
            self._sums_to_one = True
            weights /= total(weights)
        return weights

    @property
    def best_probability(self) -> Array:
        return self.ops.highest(self.probabilities)

    def count(self) -> Array:
        return total(self.xp.ones_like(self.logits) * (self.logits > -math.inf))

    def surprises(self) -> Array:
        """Minus the log of each probability. Taking it from the logits is many times as fast as `log`."""
        return (self.ops.highest(self.logits) - self.xp.log(self.best_probability)) - self.logits

    def entropy(self, surprises: Array) -> Array:
        # Without the clip, a dropped token would give zero times infinity.
        return total(self.probabilities * surprises.clip(max=1e30))

    def keep(self, is_kept: Array) -> None:
        weights = self.weights
        weights *= is_kept
        self._logits_are_stale = True
        self._sums_to_one = False

    def keep_likelier(self, floor: Array) -> None:
        """Drop the tokens whose probability is below the floor, but never the likeliest."""
        self.keep(self.probabilities >= self.xp.minimum(floor, self.best_probability))

    def chances_of(self, row: int, token_ids: Array) -> Array:
        if self.token_ids is None:
            return self.probabilities[row][token_ids]
        return (self.probabilities[row] * (self.token_ids[row] == token_ids[:, None])).sum(1)

    def shorten(self, count: int) -> None:
        """Go on with only the best candidates, the best first."""
        self.token_ids = self.ops.best_columns(self.logits, count)
        self.logits = self.ops.gather(self.logits, self.token_ids)
