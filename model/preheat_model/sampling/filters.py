"""The stages that reshape a distribution or cut it short. Tokens tied with the last one kept are kept too."""

import math

import numpy as np
from torch import Tensor

from preheat_model.sampling.candidates import Candidates, best_values, highest, reaches
from preheat_model.sampling.params import DRAW_BITS, LOWEST_TEMPERATURE, Draw

_FIRST_RANKS = 1024  # selecting them costs about the same as selecting a few
_LOWEST_LOGIT = -3e38


def temperature(tokens: Candidates) -> None:
    """A dynamic temperature rises with the entropy, from `dynatemp_range` below the stated one to as far above."""
    divisor = tokens.each(lambda draw: max(draw.params.temperature - draw.params.dynatemp_range, 0))
    if any(draw.params.dynatemp_range for draw in tokens.draws):
        hottest = tokens.each(lambda draw: draw.params.temperature + draw.params.dynatemp_range)
        most_entropy = reaches(tokens.logits, _LOWEST_LOGIT).sum(1, keepdim=True).clamp_(min=2).log_()
        share = (tokens.entropy(tokens.surprises()) / most_entropy).clamp_(0, 1)
        divisor += (hottest - divisor) * _power(share, tokens.each(lambda draw: draw.params.dynatemp_exponent))
    tokens.logits = tokens.logits.div_(divisor.clamp_(min=LOWEST_TEMPERATURE))


def _power(base: Tensor, exponent: Tensor) -> Tensor:
    """torch's own `pow` rounds a number differently in another place of the batch."""
    return (base.log() * exponent).nan_to_num_().exp_()


def quadratic(tokens: Candidates) -> None:
    factor = tokens.each(lambda draw: draw.params.smoothing_factor)
    curve = tokens.each(lambda draw: draw.params.smoothing_curve)
    peak = highest(tokens.logits)
    gap = tokens.logits - peak
    change = (gap * (curve - 1) - (3 - curve)).mul_(gap).mul_(gap).mul_(factor / 2)
    tokens.logits = change.nan_to_num_(nan=-math.inf, neginf=-math.inf).add_(peak)


def top_n_sigma(tokens: Candidates) -> None:
    """The deviation is that of the tokens still in the running."""
    logits = tokens.logits
    peak, count = highest(logits), reaches(logits, _LOWEST_LOGIT).sum(1, keepdim=True)
    gaps = (logits - peak).nan_to_num_(neginf=0)
    mean = gaps.sum(1, keepdim=True) / count
    variance = gaps.square_().sum(1, keepdim=True) / count - mean * mean
    deviation = variance.nan_to_num_(nan=math.inf).clamp_(min=0).sqrt_()
    tokens.keep(logits, peak - tokens.each(lambda draw: draw.params.top_n_sigma) * deviation)


def top_k(tokens: Candidates) -> None:
    shortlist = tokens.draws[0].params.plan.shortlist
    if shortlist:
        tokens.shorten(shortlist)
    logits = tokens.logits
    last = np.array([[min(draw.params.top_k, logits.shape[1]) - 1] for draw in tokens.draws])
    ranked = logits if shortlist else best_values(logits, last.max() + 1)
    tokens.logits = logits.masked_fill_(logits < ranked.gather(1, tokens.upload(last)), -math.inf)


def top_p(tokens: Candidates) -> None:
    probabilities = tokens.probabilities
    tokens.keep(probabilities, _floor_at_mass(probabilities, None, tokens.each(lambda draw: draw.params.top_p)))


def typical_p(tokens: Candidates) -> None:
    surprises = tokens.surprises()
    closeness = surprises.sub_(tokens.entropy(surprises)).abs_().neg_()
    wanted = tokens.each(lambda draw: draw.params.typical_p)
    tokens.keep(closeness, _floor_at_mass(closeness, tokens.probabilities, wanted))


def _floor_at_mass(keys: Tensor, masses: Tensor | None, wanted: Tensor, count: int = _FIRST_RANKS) -> Tensor:
    """The key at which the best-keyed tokens reach the wanted mass. With None, the keys are the masses.

    Only as many are ranked as it takes: a whole vocabulary costs more than the rest of sampling.
    """
    count = min(count, keys.shape[1])
    if masses is None:
        ranked = ranked_masses = best_values(keys, count)
    else:
        ranked, columns = keys.topk(count)
        ranked_masses = masses.gather(1, columns)
    last = (ranked_masses.cumsum(1) < wanted).sum(1, keepdim=True)
    floor = ranked.gather(1, last.clamp(max=count - 1))
    if count < keys.shape[1] and len(short := (last[:, 0] == count).nonzero()[:, 0]):
        floor[short] = _floor_at_mass(keys[short], None if masses is None else masses[short], wanted[short], count * 8)
    return floor


def tfs(tokens: Candidates) -> None:
    """Tail-free sampling cuts where the sorted probabilities have done that share of their bending."""
    probabilities = tokens.probabilities
    ranked = best_values(probabilities, probabilities.shape[1])
    bends = ranked.diff(2).abs_().cumsum_(1)
    last = (bends <= tokens.each(lambda draw: draw.params.tfs) * bends[:, -1:]).sum(1, keepdim=True)
    tokens.keep(probabilities, ranked.gather(1, last))


def min_p(tokens: Candidates) -> None:
    tokens.keep(tokens.weights, highest(tokens.weights) * tokens.each(lambda draw: draw.params.min_p))


def top_a(tokens: Candidates) -> None:
    tokens.keep_likelier(highest(tokens.probabilities).square_() * tokens.each(lambda draw: draw.params.top_a))


def epsilon_cutoff(tokens: Candidates) -> None:
    tokens.keep_likelier(tokens.each(lambda draw: draw.params.epsilon_cutoff))


def eta_cutoff(tokens: Candidates) -> None:
    eta = tokens.each(lambda draw: draw.params.eta_cutoff)
    tokens.keep_likelier(eta.minimum(eta.sqrt() * tokens.entropy(tokens.surprises()).neg_().exp_()))


def xtc(tokens: Candidates) -> None:
    """Now and then, drop every token that reaches the threshold but the least likely of them."""

    def threshold(draw: Draw) -> float:
        strikes = draw.random_bits(b"xtc")[0] < draw.params.xtc_probability * 2**DRAW_BITS
        return max(draw.params.xtc_threshold, 1e-30) if strikes else math.inf

    probabilities = tokens.probabilities
    # Adding one puts a token below the threshold out of the way.
    least = (1 - reaches(probabilities, tokens.each(threshold))).add_(probabilities).amin(1, keepdim=True)
    tokens.keep(-probabilities, -least)


def mirostat(tokens: Candidates) -> None:
    """Version 2: drop the tokens that would surprise by more bits than a limit, which feedback adjusts."""

    def floor(draw: Draw) -> float:
        assert draw.params.mirostat_tau is not None
        limit = 2 * draw.params.mirostat_tau - draw.params.mirostat_eta * draw.excess_surprise
        return math.exp2(-max(limit, 0))

    tokens.keep_likelier(tokens.each(floor))
