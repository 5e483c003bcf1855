"""The stages that change single logits, by token id."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from preheat_model.sampling.candidates import Candidates
from preheat_model.sampling.grammar import Mask
from preheat_model.sampling.params import Draw, Dry

_LARGEST = 1e30  # leaves room for a division by the lowest temperature

Change = tuple[Sequence[int] | NDArray[Any], ArrayLike]
"""Token ids, and one amount for all of them or one for each."""


def penalties(tokens: Candidates) -> None:
    """The repetition penalty covers prompt and output. Presence and frequency cover only the output."""

    def repetition(draw: Draw) -> Change | None:
        params = draw.params
        divisor = max(params.repetition_penalty, 1 / _LARGEST)
        return (draw.last(params.repetition_window), divisor) if divisor != 1 else None

    def presence_and_frequency(draw: Draw) -> Change | None:
        params = draw.params
        if not (params.presence_penalty or params.frequency_penalty):
            return None
        seen, counts = np.unique(draw.output, return_counts=True)
        return seen, -params.presence_penalty - params.frequency_penalty * counts

    _apply(tokens, map(repetition, tokens.draws), _scale_down)
    _apply(tokens, map(presence_and_frequency, tokens.draws), torch.add)


def _scale_down(logits: Tensor, divisors: Tensor) -> Tensor:
    return (logits / divisors).clamp_(max=_LARGEST).where(logits > 0, logits * divisors)


def dry(tokens: Candidates) -> None:
    def change(draw: Draw) -> Change:
        settings = draw.params.dry
        assert settings
        lengths = repeat_lengths(draw.last(settings.window), settings)
        powers = (settings.base ** (length - settings.allowed_length) for length in lengths.values())
        return list(lengths), [-min(settings.multiplier * power, _LARGEST) for power in powers]

    _apply(tokens, map(change, tokens.draws), torch.add)


def repeat_lengths(history: Sequence[int], settings: Dry) -> dict[int, int]:
    """For each token that once followed what the history ends with: the length of that repeat, if it is penalised."""
    reach = 0
    while reach < min(len(history), settings.max_length) and history[-1 - reach] not in settings.breaker_ids:
        reach += 1
    lengths: dict[int, int] = {}
    if reach <= settings.allowed_length:
        return lengths
    ends = np.flatnonzero(np.asarray(history)[:-1] == history[-1])[::-1][: settings.max_occurrences]
    for end in ends.tolist():
        length = 1
        while length <= min(end, reach) and history[-1 - length] == history[end - length]:
            if history[end - length] in settings.breaker_ids:
                break
            length += 1
        if length >= max(settings.allowed_length, 2):
            lengths[history[end + 1]] = max(lengths.get(history[end + 1], 0), length)
        if length >= max(settings.early_exit_length, 2):
            break
    return lengths


def restrict(tokens: Candidates, masks: Sequence[Mask | None]) -> None:
    """Biases, bans and grammars. A ban gives way where the grammar allows nothing else."""

    def bias(draw: Draw) -> Change:
        return list(draw.params.logit_bias), list(draw.params.logit_bias.values())

    def ban(draw: Draw, mask: Mask | None) -> Change | None:
        banned = list(draw.banned)
        if banned and mask is not None:
            allowed = np.unpackbits(mask, count=tokens.logits.shape[1], bitorder="little")
            if np.count_nonzero(allowed) == np.count_nonzero(allowed[banned]):
                return None
        return banned, -np.inf

    _apply(tokens, map(bias, tokens.draws), torch.add)
    _apply(tokens, map(ban, tokens.draws, masks), torch.add)
    if size := next((len(mask) for mask in masks if mask is not None), 0):
        octets = np.stack([np.full(size, 255, np.uint8) if mask is None else mask for mask in masks])
        logits = tokens.logits
        offsets = _offsets_by_octet(logits.device).index_select(0, tokens.upload(octets).flatten().int())
        tokens.logits = logits.add_(offsets.view(len(masks), -1)[:, : logits.shape[1]])


@cache
def _offsets_by_octet(device: torch.device) -> Tensor:
    """[256, 8]: zero for each bit that is set, and minus infinity for the others."""
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
    return torch.tensor(np.where(bits, 0, -np.inf), dtype=torch.float32, device=device)


def _apply(tokens: Candidates, changes: Iterable[Change | None], combine: Callable[[Tensor, Tensor], Tensor]) -> None:
    """One change for each draw. A token that it names twice is changed once."""
    given = [(row, *change) for row, change in enumerate(changes) if change and len(change[0])]
    if not given:
        return
    logits = tokens.logits.contiguous()
    places: NDArray[Any] = np.empty(sum(len(token_ids) for _, token_ids, _ in given), np.int64)
    amounts, start = np.empty(len(places), np.float32), 0
    for row, token_ids, amount in given:
        stop = start + len(token_ids)
        places[start:stop], amounts[start:stop] = token_ids, amount
        places[start:stop] += row * logits.shape[1]
        start = stop
    indices = tokens.upload(places)
    tokens.logits = logits.put_(indices, combine(logits.take(indices), tokens.upload(amounts)))
