"""Draws one token for each row of logits. A row's result does not depend on the other rows."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from preheat_model.backends.base import Upload
from preheat_model.sampling.filters import filter_probabilities
from preheat_model.sampling.params import DRAW_BITS, MAX_TOP_LOGPROBS, Draw, Logprobs, Sample
from preheat_model.sampling.penalties import penalize

_BLOCK = 128


class Samples:
    """Results that may still be on their way from the device. `token_ids` can feed the next step meanwhile."""

    def __init__(self, draws: Sequence[Draw], token_ids: Tensor, peaks: Tensor, scores: Sequence[Tensor]) -> None:
        self.token_ids, self._draws = token_ids, draws
        self._results, self._arrived = [token_ids, peaks, *scores], None
        if token_ids.is_cuda:
            self._results = [tensor.to("cpu", non_blocking=True) for tensor in self._results]
            self._arrived = torch.cuda.current_stream().record_event()

    def read(self) -> list[Sample]:
        if self._arrived:
            self._arrived.synchronize()
        token_ids, peaks, *scores = (tensor.tolist() for tensor in self._results)
        scored = zip(*scores, strict=True)
        samples = []
        for draw, token_id, peak in zip(self._draws, token_ids, peaks, strict=True):
            logprobs = None
            if (count := draw.params.top_logprobs) is not None:
                drawn, top_ids, top = next(scored)
                logprobs = Logprobs(drawn, list(zip(top_ids, top, strict=True))[:count])
            samples.append(Sample(token_id, math.isfinite(peak), logprobs))
        return samples


def sample(logits: Tensor, draws: Sequence[Draw], upload: Upload) -> Samples:
    """`logits` is [draws, vocabulary] in float32."""
    penalized = penalize(logits, draws, upload)
    peaks, token_ids = _best(penalized)  # a NaN wins, so the peak shows it
    if random_rows := [row for row, draw in enumerate(draws) if not draw.params.is_greedy]:
        rows, chosen = upload(np.array(random_rows)), [draws[row] for row in random_rows]
        temperatures = upload(np.array([[draw.params.temperature] for draw in chosen], np.float32))
        probabilities = penalized.index_select(0, rows).sub_(peaks[rows, None]).div_(temperatures).softmax(1)
        kept = filter_probabilities(probabilities, [draw.params for draw in chosen], upload)
        token_ids[rows] = _draw(kept, upload(np.array([draw.random_bits() for draw in chosen])))
    scores: Sequence[Tensor] = ()
    if scored_rows := [row for row, draw in enumerate(draws) if draw.params.top_logprobs is not None]:
        rows = upload(np.array(scored_rows))
        logprobs = logits.index_select(0, rows).log_softmax(1)
        top = logprobs.topk(min(MAX_TOP_LOGPROBS, logits.shape[1]))  # always as many, so that ties fall alike
        scores = (logprobs.gather(1, token_ids[rows, None])[:, 0], top.indices, top.values)
    return Samples(draws, token_ids, peaks if penalized is logits else logits.amax(1), scores)


def _best(logits: Tensor) -> tuple[Tensor, Tensor]:
    if logits.is_cpu:  # NumPy's argmax is vectorised, and ten times as fast as torch's
        token_ids = torch.from_numpy(logits.numpy().argmax(1))
        return logits.gather(1, token_ids[:, None])[:, 0], token_ids
    peaks, token_ids = logits.max(1)
    return peaks, token_ids


def _draw(weights: Tensor, random_bits: Tensor) -> Tensor:
    """A block of tokens first, then a token in it, which spares a running sum over the whole vocabulary."""
    num_rows, vocab_size = weights.shape
    if excess := -vocab_size % _BLOCK:
        weights = functional.pad(weights, (0, excess))
    blocks = weights.view(num_rows, -1, _BLOCK)
    block = _pick(blocks.sum(2), random_bits[:, :1])
    inside = _pick(blocks.gather(1, block[:, :, None].expand(-1, 1, _BLOCK))[:, 0], random_bits[:, 1:])
    return (block * _BLOCK + inside)[:, 0].clamp_(max=vocab_size - 1)


def _pick(weights: Tensor, random_bits: Tensor) -> Tensor:
    """Inverts the cumulative weights. Integers sum exactly on any device, so a weight of zero is never drawn."""
    cumulative = (weights / weights.sum(1, keepdim=True)).mul_(2.0 ** (62 - DRAW_BITS)).long().cumsum_(1)
    targets = cumulative[:, -1:] * random_bits >> DRAW_BITS
    return torch.searchsorted(cumulative, targets, right=True).clamp_(max=weights.shape[1] - 1)  # NaN lands anywhere
