"""The stages that reshape a distribution or cut it short. Tokens tied with the last one kept are kept too."""

import math

import numpy as np

from preheat_model.sampling.arrays import total
from preheat_model.sampling.candidates import Candidates
from preheat_model.sampling.params import DRAW_BITS, LOWEST_TEMPERATURE, Draw


def temperature(tokens: Candidates) -> None:
    """A dynamic temperature rises with the entropy, from `dynatemp_range` below the stated one to as far above."""
    divisor = tokens.each(lambda draw: max(draw.params.temperature - draw.params.dynatemp_range, LOWEST_TEMPERATURE))
    if any(draw.params.dynatemp_range for draw in tokens.draws):
        xp = tokens.xp
        hottest = tokens.each(lambda draw: draw.params.temperature + draw.params.dynatemp_range)
        share = (tokens.entropy(tokens.surprises()) / xp.log(tokens.count().clip(min=2))).clip(1e-30, 1)
        # This avoids `**`, which may round a number differently in another place of the batch.
        divisor += (hottest - divisor) * xp.exp(xp.log(share) * tokens.each(lambda draw: draw.params.dynatemp_exponent))
    tokens.logits /= divisor


def quadratic(tokens: Candidates) -> None:
    factor = tokens.each(lambda draw: draw.params.smoothing_factor)
    curve = tokens.each(lambda draw: draw.params.smoothing_curve)
    peak = tokens.ops.highest(tokens.logits)
    gap = tokens.logits - peak
    change = (gap * (curve - 1) - (3 - curve)) * gap * gap * (factor / 2)
    tokens.logits = peak + tokens.xp.nan_to_num(change, nan=-math.inf, neginf=-math.inf)


def top_n_sigma(tokens: Candidates) -> None:
    """The standard deviation is taken over the tokens that earlier stages have kept."""
    xp = tokens.xp
    count = tokens.count()
    gaps = tokens.logits - tokens.ops.highest(tokens.logits)
    finite = xp.where(gaps > -math.inf, gaps, 0)
    mean = total(finite) / count
    variance = xp.nan_to_num(total(finite * finite) / count - mean * mean, nan=math.inf)
    tokens.keep(gaps >= -tokens.each(lambda draw: draw.params.top_n_sigma) * xp.sqrt(variance.clip(min=0)))


def top_k(tokens: Candidates) -> None:
    ops = tokens.ops
    shortlist = tokens.draws[0].params.plan.shortlist
    if shortlist:
        tokens.shorten(shortlist)
    logits = tokens.logits
    width = tokens.logits.shape[1]
    if shortlist:
        ranked = logits
    else:
        ranked = ops.best_values(logits, min(max(d.params.top_k for d in tokens.draws), width))
    last = ops.per_draw(tokens.draws, lambda draw: min(draw.params.top_k, width) - 1, np.int64)
    tokens.logits = tokens.xp.where(logits < ops.gather(ranked, last), -math.inf, logits)


def top_p(tokens: Candidates) -> None:
    probabilities = tokens.probabilities
    wanted = tokens.each(lambda draw: draw.params.top_p)
    tokens.keep(probabilities >= tokens.ops.floor_at_mass(probabilities, None, wanted))


def typical_p(tokens: Candidates) -> None:
    surprises = tokens.surprises()
    wanted = tokens.each(lambda draw: draw.params.typical_p)
    closeness = -abs(surprises - tokens.entropy(surprises))
    tokens.keep(closeness >= tokens.ops.floor_at_mass(closeness, tokens.probabilities, wanted))


def tfs(tokens: Candidates) -> None:
    """Tail-free sampling cuts where the sorted probabilities' second derivative has reached this share of its total."""
    ops = tokens.ops
    probabilities = tokens.probabilities
    ranked = ops.best_values(probabilities, probabilities.shape[1])
    bends = ops.running_sum(abs(tokens.xp.diff(ranked, n=2)))
    last = total(bends <= tokens.each(lambda draw: draw.params.tfs) * bends[:, -1:])
    tokens.keep(probabilities >= ops.gather(ranked, last))


def min_p(tokens: Candidates) -> None:
    tokens.keep(tokens.weights >= tokens.ops.highest(tokens.weights) * tokens.each(lambda draw: draw.params.min_p))


def top_a(tokens: Candidates) -> None:
    best = tokens.best_probability
    tokens.keep_likelier(best * best * tokens.each(lambda draw: draw.params.top_a))


def epsilon_cutoff(tokens: Candidates) -> None:
    tokens.keep_likelier(tokens.each(lambda draw: draw.params.epsilon_cutoff))


def eta_cutoff(tokens: Candidates) -> None:
    xp = tokens.xp
    eta = tokens.each(lambda draw: draw.params.eta_cutoff)
    tokens.keep_likelier(xp.minimum(eta, xp.sqrt(eta) * xp.exp(-tokens.entropy(tokens.surprises()))))


def xtc(tokens: Candidates) -> None:
    """Now and then, drop every token that reaches the threshold but the least likely of them."""

    def threshold(draw: Draw) -> float:
        strikes = draw.random_bits(b"xtc")[0] < draw.params.xtc_probability * 2**DRAW_BITS
        if strikes:
            return max(draw.params.xtc_threshold, 1e-30)
        return math.inf

    probabilities = tokens.probabilities
    # Adding one keeps a token from being the minimum.
    lifted = probabilities + (probabilities < tokens.each(threshold))
    tokens.keep(probabilities <= tokens.xp.amin(lifted, axis=1, keepdims=True))


def mirostat(tokens: Candidates) -> None:
    """Version 2: drop the tokens that would surprise by more bits than a limit, which feedback adjusts."""

    def floor(draw: Draw) -> float:
        assert draw.params.mirostat_tau is not None
        limit = 2 * draw.params.mirostat_tau - draw.params.mirostat_eta * draw.excess_surprise
        return math.exp2(-max(limit, 0))

    tokens.keep_likelier(tokens.each(floor))
