"""The tokens that are still in the running, for a group of draws with one plan."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from preheat_model.backends.base import Upload
from preheat_model.sampling.params import Draw

_COMB = 32


class Candidates:
    """Tensors are [draws, candidates]. Logits and probabilities are each brought up to date only when read."""

    _logits_are_stale: bool

    def __init__(self, logits: Tensor, draws: Sequence[Draw], upload: Upload) -> None:
        """Stages overwrite `logits`."""
        self.draws, self.upload = draws, upload
        self.token_ids: Tensor | None = None
        """Until there is a shortlist, a candidate's column is its id."""
        self.logits = logits

    def each(self, value_of: Callable[[Draw], float]) -> Tensor:
        """[draws, 1]"""
        return self.upload(np.array([[value_of(draw)] for draw in self.draws], np.float32))

    @property
    def logits(self) -> Tensor:
        """Minus infinity for a token that was dropped."""
        if self._logits_are_stale:
            self._logits.masked_fill_(self.weights == 0, -math.inf)
            self._logits_are_stale = False
        return self._logits

    @logits.setter
    def logits(self, logits: Tensor) -> None:
        self._logits, self._logits_are_stale = logits, False
        self._weights: Tensor | None = None

    @property
    def weights(self) -> Tensor:
        """In proportion to the probabilities."""
        if self._weights is None:
            self._weights, self._sums_to_one = self._logits.softmax(1), True
        return self._weights

    @property
    def probabilities(self) -> Tensor:
        weights = self.weights
        if not self._sums_to_one:
            self._sums_to_one = True
            weights /= weights.sum(1, keepdim=True)
        return weights

    def surprises(self) -> Tensor:
        """Minus the log of each probability. Taking it from the logits is many times as fast as `log`."""
        return (highest(self.logits) - highest(self.probabilities).log()) - self.logits

    def entropy(self, surprises: Tensor) -> Tensor:
        return (self.probabilities * surprises).nansum(1, keepdim=True)  # a dropped token gives zero times infinity

    def keep(self, keys: Tensor, floor: Tensor) -> None:
        """Drop the tokens whose key is below the floor."""
        self.weights.mul_(reaches(keys, floor))
        self._logits_are_stale, self._sums_to_one = True, False

    def keep_likelier(self, floor: Tensor) -> None:
        """Drop the tokens whose probability is below the floor, but never the likeliest."""
        self.keep(self.probabilities, floor.minimum(highest(self.probabilities)))

    def chances_of(self, row: int, token_ids: Tensor) -> Tensor:
        if self.token_ids is None:
            return self.probabilities[row, token_ids]
        return (self.probabilities[row] * (self.token_ids[row] == token_ids[:, None])).sum(1)

    def shorten(self, count: int) -> None:
        """Go on with only the best candidates, the best first."""
        self.logits, self.token_ids = best_of(self.logits, count)


def highest(values: Tensor) -> Tensor:
    return values.amax(1, keepdim=True)


def reaches(values: Tensor, floor: Tensor | float) -> Tensor:
    """Ones and zeros, because converting a mask of booleans takes longer than using it."""
    return torch.ge(values, floor, out=torch.empty_like(values))


def best_of(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk`, which is slow on a long row. The best values lie in the groups that have the best maxima."""
    num_rows, width = values.shape
    if width % _COMB or width < 4 * count * _COMB:
        top = values.topk(min(count, width))
        return top.values, top.indices
    teeth = values.view(num_rows, _COMB, -1)  # a group is a column of this
    groups = teeth.amax(1).topk(count, sorted=False).indices
    top = teeth.gather(2, groups[:, None].expand(-1, _COMB, -1)).flatten(1).topk(count)
    return top.values, top.indices // count * teeth.shape[2] + groups.gather(1, top.indices % count)


def best_values(values: Tensor, count: int) -> Tensor:
    """Sorted, the best first."""
    if values.is_cpu:  # NumPy's selection and sort are vectorised, and several times as fast as torch's
        rows = values.numpy() if count == values.shape[1] else np.partition(values.numpy(), -count)[:, -count:]
        return torch.from_numpy(np.sort(rows)).flip(1)
    return values.topk(count).values


def best_column(values: Tensor) -> Tensor:
    if values.is_cpu:  # NumPy's argmax is vectorised, and ten times as fast as torch's
        return torch.from_numpy(values.numpy().argmax(1))
    return values.argmax(1)
