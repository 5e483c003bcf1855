"""The stages that change single logits, by token id."""

import operator
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from preheat_model.sampling.arrays import Array
from preheat_model.sampling.candidates import Candidates
from preheat_model.sampling.counts import PER_OUTPUT
from preheat_model.sampling.grammar import Mask
from preheat_model.sampling.params import Draw, Dry

_LARGEST = 1e30  # This leaves room for a division by the lowest temperature.
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_OFFSETS_BY_OCTET = np.where(_BITS, 0, -np.inf).astype(np.float32)  # [256, 8]

Change = tuple[Sequence[int], float | Sequence[float]]
"""Token ids, and one amount for all of them or one for each. `~row` is the token that the last step drew there."""


def penalties(tokens: Candidates) -> None:
    """The repetition penalty covers prompt and output. Presence and frequency cover only the output."""

    def within_window(draw: Draw) -> Change | None:
        if not draw.params.repetition_window:
            return None
        token_ids = draw.last(draw.params.repetition_window)
        if draw.pending_row is not None:
            token_ids.append(~draw.pending_row)
        return token_ids, _divisor(draw)

    def settings(draw: Draw) -> tuple[float, float, float]:
        divisor = 1 if draw.params.repetition_window else _divisor(draw)
        return divisor, draw.params.presence_penalty, draw.params.frequency_penalty

    def penalise(logits: Array, counts: Array, divisor: Array, presence: Array, frequency: Array) -> Array:
        occurrences = tokens.ops.floats(counts // PER_OUTPUT)
        return _scale_down(logits, divisor) - (presence * (occurrences > 0) + frequency * occurrences)

    ops = tokens.ops
    _apply(tokens, map(within_window, tokens.draws), _scale_down)
    counts = tokens.counts.read(tokens.draws, ops)
    amounts = ops.per_draw(tokens.draws, settings, np.float32).T[:, :, None]  # [3, draws, 1]
    tokens.logits = ops.change_where(counts > 0, penalise, tokens.logits, counts, *amounts)


def _divisor(draw: Draw) -> float:
    return max(draw.params.repetition_penalty, 1 / _LARGEST)


def _scale_down(logits: Array, divisors: Array) -> Array:
    return (logits / divisors).clip(0, _LARGEST) + (logits * divisors).clip(max=0)


def dry(tokens: Candidates) -> None:
    def change(draw: Draw) -> Change:
        settings = draw.params.dry
        assert settings
        lengths = repeat_lengths(draw.last(settings.window), settings)
        powers = (settings.base ** (length - settings.allowed_length) for length in lengths.values())
        return list(lengths), [-min(settings.multiplier * power, _LARGEST) for power in powers]

    _apply(tokens, map(change, tokens.draws), operator.add)


def repeat_lengths(history: Sequence[int], settings: Dry) -> dict[int, int]:
    """For each token that once followed what the history ends with: the length of that repeat, if it is penalised."""
    reach = 0
    while reach < min(len(history), settings.max_length) and history[-1 - reach] not in settings.breaker_ids:
        reach += 1
    lengths: dict[int, int] = {}
    if reach <= settings.allowed_length:
        return lengths
    ends = (np.asarray(history)[:-1] == history[-1]).nonzero()[0][::-1][: settings.max_occurrences]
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

    if any(draw.params.logit_bias or draw.banned for draw in tokens.draws):
        _apply(tokens, map(bias, tokens.draws), operator.add)
        _apply(tokens, map(ban, tokens.draws, masks), operator.add)
    if size := next((len(mask) for mask in masks if mask is not None), 0):
        octets = np.stack([np.full(size, 255, np.uint8) if mask is None else mask for mask in masks])
        offsets = tokens.ops.look_up(tokens.ops.upload(_OFFSETS_BY_OCTET), tokens.ops.upload(octets))
        tokens.logits += offsets.reshape(len(masks), -1)[:, : tokens.logits.shape[1]]


def _apply(tokens: Candidates, changes: Iterable[Change | None], combine: Callable[[Array, Array], Array]) -> None:
    """One change for each draw. A token that it names twice is changed once."""
    given = [(row, *change) for row, change in enumerate(changes) if change and len(change[0])]
    if not given:
        return
    size = sum(len(token_ids) for _, token_ids, _ in given)
    start = 0
    places = np.empty((2, size), np.int64)
    amounts = np.empty(size, np.float32)
    for row, token_ids, amount in given:
        stop = start + len(token_ids)
        places[0, start:stop] = row
        places[1, start:stop] = token_ids
        amounts[start:stop] = amount
        start = stop
    logits = tokens.logits
    rows, columns = tokens.ops.upload(places)
    if places[1].min() < 0:
        columns = tokens.counts.resolve(columns)
    logits[rows, columns] = combine(logits[rows, columns], tokens.ops.upload(amounts))
    tokens.logits = logits
