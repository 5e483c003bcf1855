"""Draws one token for each row of logits. A row's result does not depend on the other rows."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from preheat_model.backends.base import Upload
from preheat_model.sampling import filters, penalties
from preheat_model.sampling.candidates import Candidates, best_column, best_of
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

_BLOCK = 128
_STAGES: dict[str, Callable[[Candidates], None]] = {
    stage: getattr(penalties if stage in PENALTY_STAGES else filters, stage) for stage in DEFAULT_ORDER
}


class Samples:
    """Results that may still be on their way from the device. `token_ids` can feed the next step meanwhile."""

    def __init__(self, draws: Sequence[Draw], token_ids: Tensor, figures: Sequence[Tensor]) -> None:
        self.token_ids, self._draws = token_ids, draws
        self._results, self._arrived = [token_ids, *figures], None
        if token_ids.is_cuda:
            self._results = [tensor.to("cpu", non_blocking=True) for tensor in self._results]
            self._arrived = torch.cuda.current_stream().record_event()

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

    def __init__(self, logits: Tensor, draws: Sequence[Draw], upload: Upload) -> None:
        self._rows, self._upload = (
            [row for row, draw in enumerate(draws) if draw.params.top_logprobs is not None],
            upload,
        )
        self._logprobs = _rows_of(logits, self._rows, upload).log_softmax(1)
        self._top, self._top_ids = best_of(self._logprobs, MAX_TOP_LOGPROBS)  # always as many, so that ties fall alike
        self._chances = torch.zeros_like(self._top)

    def note_chances(self, rows: list[int], tokens: Candidates, certain_ids: Tensor | None) -> None:
        for index, (row, draw) in enumerate(zip(rows, tokens.draws, strict=True)):
            if draw.params.reports_chances and row in self._rows:
                top_ids = self._top_ids[place := self._rows.index(row)]
                self._chances[place] = (
                    top_ids == certain_ids[row] if certain_ids is not None else tokens.chances_of(index, top_ids)
                )

    def figures(self, token_ids: Tensor) -> list[Tensor]:
        drawn = self._logprobs.gather(1, _rows_of(token_ids, self._rows, self._upload)[:, None])[:, 0]
        return [drawn, self._top, self._top_ids, self._chances]


def sample(logits: Tensor, draws: Sequence[Draw], upload: Upload, masks: Mapping[int, Mask] = {}) -> Samples:
    """`logits` is [draws, vocabulary] in float32, and is overwritten. `masks` has the rows under a grammar."""
    peaks = logits.amax(1)  # a NaN wins, so the peak shows it
    scores = _Scores(logits, draws, upload) if any(draw.params.top_logprobs is not None for draw in draws) else None

    groups = defaultdict[Plan, list[int]](list)
    for row, draw in enumerate(draws):
        if draw.forced is None:
            groups[draw.params.plan].append(row)
    token_ids = upload(np.array([draw.forced or 0 for draw in draws]))
    chances = torch.zeros_like(peaks)  # of the drawn tokens, where Mirostat needs them
    for plan, rows in groups.items():
        tokens = Candidates(_rows_of(logits, rows, upload), [draws[row] for row in rows], upload)
        run_stages(tokens, plan, [masks.get(row) for row in rows])
        columns = (best_column(tokens.logits) if plan.is_greedy else _draw(tokens))[:, None]
        places = slice(None) if len(rows) == len(draws) else upload(np.array(rows))
        token_ids[places] = (columns if tokens.token_ids is None else tokens.token_ids.gather(1, columns))[:, 0]
        if "mirostat" in plan.stages:
            chances[places] = tokens.probabilities.gather(1, columns)[:, 0]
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


def _rows_of(tensor: Tensor, rows: list[int], upload: Upload) -> Tensor:
    return tensor if len(rows) == len(tensor) else tensor.index_select(0, upload(np.array(rows)))


def _draw(tokens: Candidates) -> Tensor:
    """A block of tokens first, then a token in it, which spares a running sum over the whole vocabulary."""
    weights, random_bits = tokens.weights, tokens.upload(np.array([draw.random_bits() for draw in tokens.draws]))
    num_rows, width = weights.shape
    if width <= 2 * _BLOCK:
        return _pick(weights, random_bits[:, :1])[:, 0]
    if excess := -width % _BLOCK:
        weights = functional.pad(weights, (0, excess))
    blocks = weights.view(num_rows, -1, _BLOCK)
    block = _pick(blocks.sum(2), random_bits[:, :1])
    inside = _pick(blocks.gather(1, block[:, :, None].expand(-1, 1, _BLOCK))[:, 0], random_bits[:, 1:])
    return (block * _BLOCK + inside)[:, 0].clamp_(max=width - 1)


def _pick(weights: Tensor, random_bits: Tensor) -> Tensor:
    """Inverts the cumulative weights. Integers sum exactly on any device, so a weight of zero is never drawn."""
    cumulative = (weights / weights.sum(1, keepdim=True)).mul_(2.0 ** (62 - DRAW_BITS)).long().cumsum_(1)
    targets = cumulative[:, -1:] * random_bits >> DRAW_BITS
    return torch.searchsorted(cumulative, targets, right=True).clamp_(max=weights.shape[1] - 1)  # NaN lands anywhere
