"""Draws one token for each row of logits. A row's result does not depend on the other rows."""

import math
from array import array
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from preheat_model.sampling import filters, penalties
from preheat_model.sampling.arrays import Array, DeviceArrays
from preheat_model.sampling.candidates import Candidates
from preheat_model.sampling.counts import TokenCounts
from preheat_model.sampling.grammar import Mask
from preheat_model.sampling.params import (
    DEFAULT_ORDER,
    MAX_TOP_LOGPROBS,
    PENALTY_STAGES,
    Draw,
    Guessed,
    Logprobs,
    Plan,
    Sample,
    SamplingParams,
)

_GROUP = 64
_UNLIKELY_LOGIT = -1e4  # It is finite, so that a grammar that allows nothing else still gets a token that it allows.
_MAX_ROWS_AT_ONCE = 64  # Some stages hold many copies of their rows.
_STAGES: dict[str, Callable[[Candidates], None]] = {
    stage: getattr(penalties if stage in PENALTY_STAGES else filters, stage) for stage in DEFAULT_ORDER
}


class Group(NamedTuple):
    """Draws that are computed together."""

    plan: Plan | None
    """It is None for forced tokens."""
    rows: list[int]
    draws: list[Draw]
    masks: Mapping[int, Mask]
    """Each row's mask, where it has one."""


class Samples:
    """Results that may still be on their way from the device."""

    def __init__(self, draws: Sequence[Draw], wait: Callable[[], list[NDArray[Any]]]) -> None:
        self._draws = draws
        self._wait = wait

    def read(self) -> list[Sample]:
        results, *scores = self._wait()
        token_ids, peaks, chances = (each[: len(self._draws)].tolist() for each in _split(results, np.float32))
        scored = zip(*(each.tolist() for each in scores), strict=True)
        samples = []
        for draw, token_id, peak, chance in zip(self._draws, token_ids, peaks, chances, strict=True):
            params = draw.params
            logprobs = None
            excess = draw.excess_surprise
            if (count := params.top_logprobs) is not None:
                drawn, top, top_ids, top_chances = next(scored)
                shown = top_chances[:count] if params.reports_chances else ()
                logprobs = Logprobs(drawn, list(zip(top_ids, top, strict=True))[:count], shown)
            if params.mirostat_tau is not None and "mirostat" in params.plan.stages and draw.forced is None:
                excess += -math.log2(chance) - params.mirostat_tau if chance > 0 else 0
            samples.append(Sample(token_id, math.isfinite(peak), logprobs, excess))
        return samples


def _split(results: Array, float32: Any) -> tuple[Array, Array, Array]:
    """Token ids, the rows' peaks, and for Mirostat the drawn tokens' chances. As one array, they need one copy."""
    peaks, chances = results[1].view(float32).reshape(2, -1)
    return results[0], peaks, chances


class _Scores:
    """The logprobs of the rows that ask for them, taken before any stage changes the logits."""

    def __init__(self, logits: Array, draws: Sequence[Draw], ops: DeviceArrays) -> None:
        self._rows = [row for row, draw in enumerate(draws) if draw.params.top_logprobs is not None]
        self._ops = ops
        self._places = _places_of(self._rows, ops)
        self._logprobs = ops.log_softmax(logits[self._places])
        # The count is always the same, so that ties are broken alike in every batch.
        self._top_ids = ops.best_columns(self._logprobs, MAX_TOP_LOGPROBS)
        self._top = ops.gather(self._logprobs, self._top_ids)
        self._chances = ops.xp.zeros_like(self._top)

    def note_chances(self, rows: list[int], tokens: Candidates, certain_ids: Array) -> None:
        for index, (row, draw) in enumerate(zip(rows, tokens.draws, strict=True)):
            if draw.params.reports_chances and row in self._rows:
                place = self._rows.index(row)
                top_ids = self._top_ids[place]
                if certain_ids is not None:
                    self._chances[place] = top_ids == certain_ids[row]
                else:
                    self._chances[place] = tokens.chances_of(index, top_ids)

    def figures(self, token_ids: Array) -> list[Array]:
        drawn = self._ops.gather(self._logprobs, token_ids[self._places][:, None])[:, 0]
        return [drawn, self._top, self._top_ids, self._chances]


class Sampler:
    graph_sizes: tuple[int, ...] = ()
    recorded_params: Sequence[SamplingParams] = ()
    """One example of each plan that `replay` has graphs for."""

    def __init__(self, ops: DeviceArrays, max_rows: int) -> None:
        self._ops = ops
        self._results = ops.upload(np.zeros((2, max_rows), np.int64))
        self._token_ids, self._peaks, self._chances = _split(self._results, ops.xp.float32)
        self._counts = TokenCounts(ops, max_rows)
        self.drawn = torch.as_tensor(self._token_ids)
        """The tokens of the last call, by row, where they can feed the next step unread."""

    @np.errstate(all="ignore")  # Infinities are intended, and a NaN is reported through the peak.
    def sample(self, tensor: Tensor, draws: Sequence[Draw], masks: Mapping[int, Mask] = {}) -> Samples:
        """The logits are [draws, vocabulary] in float32, and are overwritten. `masks` has the rows under a grammar."""
        ops = self._ops
        logits = self._ops.view(tensor)
        draws = self._count_tokens(draws, logits.shape[1])
        scores = _Scores(logits, draws, ops) if any(draw.params.top_logprobs is not None for draw in draws) else None
        rows_by_plan = defaultdict[Plan | None, list[int]](list)
        for row, draw in enumerate(draws):
            rows_by_plan[draw.params.plan if draw.forced is None else None].append(row)
        for plan, all_rows in rows_by_plan.items():
            if self.replay(Group(plan, all_rows, [draws[row] for row in all_rows], masks)):
                continue
            for first in range(0, len(all_rows), _MAX_ROWS_AT_ONCE):
                rows = all_rows[first : first + _MAX_ROWS_AT_ONCE]
                places = _places_of(rows, ops)
                group = Group(plan, rows, [draws[row] for row in rows], masks)
                tokens = self.draw_rows(logits[places], places, group, ops)
                if scores and plan:
                    scores.note_chances(rows, tokens, self._token_ids if plan.is_greedy else None)
        return Samples(draws, ops.download([self._results, *(scores.figures(self._token_ids) if scores else ())]))

    def adopt(self, logits: Tensor, vocab_size: int) -> Tensor:
        """Copy a draft model's logits, cut or padded to the target's vocabulary, since a draw depends on the width."""
        return functional.pad(logits, (0, vocab_size - logits.shape[1]), value=_UNLIKELY_LOGIT)

    def guess(self, logits: Tensor, draws: Sequence[Draw], masks: Mapping[int, Mask]) -> Callable[[], list[Guessed]]:
        """Like `sample`, for logits that `adopt` has returned. The function that is returned waits for the results."""
        ops = self._ops
        probabilities = ops.softmax(ops.view(logits))
        self.sample(logits, draws, masks)
        token_ids = self._token_ids[: len(draws)]
        wait = ops.download([token_ids, ops.gather(probabilities, token_ids[:, None])[:, 0]])
        return lambda: list(map(Guessed, *(each.tolist() for each in wait())))

    def _count_tokens(self, draws: Sequence[Draw], vocab_size: int) -> Sequence[Draw]:
        """Brings the penalties' counts up to date. A penalised draw that names no sequence is given one of its own."""
        rows = [row for row, draw in enumerate(draws) if "penalties" in draw.params.plan.stages]
        if not rows:
            return draws
        draws = list(draws)
        for row in rows:
            if draws[row].sequence_key is None:
                draws[row] = draws[row]._replace(sequence_key=object())
        self._counts.update([draws[row] for row in rows], vocab_size, self._token_ids)
        return draws

    def replay(self, group: Group) -> bool:
        """A device may have a quicker way to do what `draw_rows` would."""
        return False

    def draw_rows(self, logits: Array, places: Array | slice, group: Group, ops: DeviceArrays) -> Candidates:
        """`logits` has only the group's rows. Their results go to `places`."""
        plan = group.plan
        tokens = Candidates(logits, group.draws, ops, self._counts)
        self._peaks[places] = ops.highest(logits)[:, 0]
        if plan is None:
            self._token_ids[places] = ops.per_draw(group.draws, lambda draw: draw.forced or 0, np.int64)[:, 0]
            return tokens
        run_stages(tokens, plan, [group.masks.get(row) for row in group.rows])
        columns = tokens.logits.argmax(1)[:, None] if plan.is_greedy else _draw(tokens)
        if tokens.token_ids is None:
            drawn_ids = columns
        else:
            drawn_ids = ops.gather(tokens.token_ids, columns)
        self._token_ids[places] = drawn_ids[:, 0]
        if "mirostat" in plan.stages:
            self._chances[places] = ops.gather(tokens.probabilities, columns)[:, 0]
        return tokens

    def run_costliest(self, logits: Tensor) -> None:
        """Run what takes the most memory, and each kind of shortlist, which may have kernels of its own."""
        masks = dict.fromkeys(range(len(logits)), np.full(-(-logits.shape[1] // 8), 0xFF, np.uint8))
        costly: dict[str, Any] = {"top_n_sigma": 9, "top_p": 0.9, "typical_p": 0.9, "tfs": 0.9, "smoothing_factor": 1}
        for top_k in (0, 20, 200, 1000):
            params = SamplingParams(top_k=top_k, top_logprobs=1, dynatemp_range=0.5, presence_penalty=1, **costly)
            self.sample(logits, [made_up_draw(params)] * len(logits), masks).read()


def made_up_draw(params: SamplingParams) -> Draw:
    return Draw(params, 0, 1, array("i", [0]), 1, sequence_key="made up")


def run_stages(tokens: Candidates, plan: Plan, masks: Sequence[Mask | None]) -> None:
    """Restrictions follow the leading penalties, and precede every filter."""
    split = next((index for index, stage in enumerate(plan.stages) if stage not in PENALTY_STAGES), len(plan.stages))
    for stage in plan.stages[:split]:
        _STAGES[stage](tokens)
    penalties.restrict(tokens, masks)
    for stage in plan.stages[split:]:
        _STAGES[stage](tokens)


def _places_of(rows: list[int], ops: DeviceArrays) -> Array | slice:
    if rows[-1] - rows[0] < len(rows):
        return slice(rows[0], rows[-1] + 1)
    return ops.upload(np.array(rows))


def _draw(tokens: Candidates) -> Array:
    """Draw a group of tokens and then a token in it, which avoids a running sum over the whole vocabulary."""
    ops = tokens.ops
    weights = tokens.weights
    random_bits = ops.per_draw(tokens.draws, Draw.random_bits, np.int64)
    (num_rows, width) = weights.shape
    group_size = math.gcd(width, _GROUP) if width > 4 * _GROUP else 1
    if group_size == 1:
        return ops.pick(weights, random_bits[:, :1])
    group = ops.pick(weights.reshape(num_rows, group_size, -1).sum(1), random_bits[:, :1])
    members = group + ops.spaced_columns(width, group_size, weights)
    return ops.gather(members, ops.pick(ops.gather(weights, members), random_bits[:, 1:]))
