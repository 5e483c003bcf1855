"""Draws one token for each row of logits. A row's result does not depend on the other rows."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from preheat_model.backends.base import Upload
from preheat_model.sampling import filters, penalties
from preheat_model.sampling.arrays import Array, DeviceArrays, arrays_for
from preheat_model.sampling.candidates import Candidates, total
from preheat_model.sampling.grammar import Mask
from preheat_model.sampling.params import (
    DEFAULT_ORDER,
    DRAW_BITS,
    MAX_TOP_LOGPROBS,
    PENALTY_STAGES,
    Draw,
    Logprobs,
    Plan,
    Sample,
)

_GROUP = 64
_STAGES: dict[str, Callable[[Candidates], None]] = {
    stage: getattr(penalties if stage in PENALTY_STAGES else filters, stage) for stage in DEFAULT_ORDER
}


class Samples:
    """Results that may still be on their way from the device. `token_ids` can feed the next step meanwhile."""

    def __init__(self, draws: Sequence[Draw], token_ids: Array, figures: Sequence[Array]) -> None:
        self._token_ids, self._draws = token_ids, draws
        self._results, self._arrived = [token_ids, *figures], None
        if isinstance(token_ids, Tensor) and token_ids.is_cuda:
            self._results = [tensor.to("cpu", non_blocking=True) for tensor in self._results]
            self._arrived = torch.cuda.current_stream().record_event()

    @property
    def token_ids(self) -> Tensor:
        return torch.as_tensor(self._token_ids)

    def read(self) -> list[Sample]:
        if self._arrived:
            self._arrived.synchronize()
        token_ids, peaks, chances, *scores = (tensor.tolist() for tensor in self._results)
        scored = zip(*scores, strict=True)
        samples = []
        for draw, token_id, peak, chance in zip(self._draws, token_ids, peaks, chances, strict=True):
            logprobs = None
            if (count := draw.params.top_logprobs) is not None:
                drawn, top, top_ids, top_chances = next(scored)
                shown = top_chances[:count] if draw.params.reports_chances else ()
                logprobs = Logprobs(drawn, list(zip(top_ids, top, strict=True))[:count], shown)
            excess = -math.log2(chance) - (draw.params.mirostat_tau or 0) if chance > 0 else 0
            samples.append(Sample(token_id, math.isfinite(peak), logprobs, draw.excess_surprise + excess))
        return samples


class _Scores:
    """The logprobs of the rows that ask for them, taken before any stage changes the logits."""

    def __init__(self, logits: Array, draws: Sequence[Draw], ops: DeviceArrays) -> None:
        self._rows, self._ops = [row for row, draw in enumerate(draws) if draw.params.top_logprobs is not None], ops
        self._logprobs = ops.log_softmax(_rows_of(logits, self._rows, ops))
        self._top_ids = ops.best_columns(self._logprobs, MAX_TOP_LOGPROBS)  # always as many, so that ties fall alike
        self._top = ops.gather(self._logprobs, self._top_ids)
        self._chances = ops.xp.zeros_like(self._top)

    def note_chances(self, rows: list[int], tokens: Candidates, certain_ids: Array) -> None:
        for index, (row, draw) in enumerate(zip(rows, tokens.draws, strict=True)):
            if draw.params.reports_chances and row in self._rows:
                top_ids = self._top_ids[place := self._rows.index(row)]
                self._chances[place] = (
                    top_ids == certain_ids[row] if certain_ids is not None else tokens.chances_of(index, top_ids)
                )

    def figures(self, token_ids: Array) -> list[Array]:
        drawn = self._ops.gather(self._logprobs, _rows_of(token_ids, self._rows, self._ops)[:, None])[:, 0]
        return [drawn, self._top, self._top_ids, self._chances]


@np.errstate(all="ignore")  # infinities are meant, and a NaN is reported through the peak
def sample(tensor: Tensor, draws: Sequence[Draw], upload: Upload, masks: Mapping[int, Mask] = {}) -> Samples:
    """The logits are [draws, vocabulary] in float32, and are overwritten. `masks` has the rows under a grammar."""
    ops = arrays_for(tensor, upload)
    logits = ops.view(tensor)
    peaks = ops.highest(logits)[:, 0]
    scores = _Scores(logits, draws, ops) if any(draw.params.top_logprobs is not None for draw in draws) else None

    groups = defaultdict[Plan, list[int]](list)
    for row, draw in enumerate(draws):
        if draw.forced is None:
            groups[draw.params.plan].append(row)
    token_ids = ops.upload(np.array([draw.forced or 0 for draw in draws]))
    chances = peaks * 0  # of the drawn tokens, where Mirostat needs them
    for plan, rows in groups.items():
        tokens = Candidates(_rows_of(logits, rows, ops), [draws[row] for row in rows], ops)
        run_stages(tokens, plan, [masks.get(row) for row in rows])
        columns = tokens.logits.argmax(1)[:, None] if plan.is_greedy else _draw(tokens)
        places = slice(None) if len(rows) == len(draws) else ops.upload(np.array(rows))
        token_ids[places] = (columns if tokens.token_ids is None else ops.gather(tokens.token_ids, columns))[:, 0]
        if "mirostat" in plan.stages:
            chances[places] = ops.gather(tokens.probabilities, columns)[:, 0]
        if scores:
            scores.note_chances(rows, tokens, token_ids if plan.is_greedy else None)
    return Samples(draws, token_ids, [peaks, chances, *(scores.figures(token_ids) if scores else ())])


def run_stages(tokens: Candidates, plan: Plan, masks: Sequence[Mask | None]) -> None:
    """Restrictions follow the leading penalties, and precede every filter."""
    split = next((index for index, stage in enumerate(plan.stages) if stage not in PENALTY_STAGES), len(plan.stages))
    for stage in plan.stages[:split]:
        _STAGES[stage](tokens)
    penalties.restrict(tokens, masks)
    for stage in plan.stages[split:]:
        _STAGES[stage](tokens)


def _rows_of(values: Array, rows: list[int], ops: DeviceArrays) -> Array:
    return values if len(rows) == len(values) else values[ops.upload(np.array(rows))]


def _draw(tokens: Candidates) -> Array:
    """A group of tokens first, then a token in it, which spares a running sum over the whole vocabulary."""
    ops, weights = tokens.ops, tokens.weights
    random_bits, (num_rows, width) = ops.upload(np.array([draw.random_bits() for draw in tokens.draws])), weights.shape
    group_size = math.gcd(width, _GROUP) if width > 4 * _GROUP else 1
    if group_size == 1:
        return _pick(ops, weights, random_bits[:, :1])
    group = _pick(ops, weights.reshape(num_rows, group_size, -1).sum(1), random_bits[:, :1])
    members = group + ops.upload(np.arange(0, width, width // group_size))
    return ops.gather(members, _pick(ops, ops.gather(weights, members), random_bits[:, 1:]))


def _pick(ops: DeviceArrays, weights: Array, random_bits: Array) -> Array:
    """Inverts the cumulative weights. Integers sum exactly on any device, so a weight of zero is never drawn."""
    cumulative = ops.whole_numbers(weights / total(weights) * 2.0 ** (62 - DRAW_BITS)).cumsum(1)
    return total(cumulative[:, :-1] <= cumulative[:, -1:] * random_bits >> DRAW_BITS)
