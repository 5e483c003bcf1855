"""Each sampler, read directly from its definition: one row of Python floats, in loops."""

import math
import statistics
from itertools import accumulate

DROPPED = -math.inf


def softmax(logits):
    peak = max(logits)
    weights = [math.exp(x - peak) for x in logits]
    total = sum(weights)
    return [weight / total for weight in weights]


def entropy(p):
    return -sum(q * math.log(q) for q in p if q)


def keeping(logits, kept):
    return [x if keep else DROPPED for x, keep in zip(logits, kept, strict=True)]


def from_floor(logits, floor):
    p = softmax(logits)
    floor = min(floor, max(p))
    return keeping(logits, [q >= floor for q in p])


def shortest_run(logits, key, mass):
    p, kept, total = softmax(logits), set(), 0
    for index in sorted((i for i in range(len(p)) if p[i]), key=lambda i: key(p[i])):
        kept.add(index)
        if (total := total + p[index]) >= mass:
            break
    return keeping(logits, [index in kept for index in range(len(p))])


def penalties(logits, draw):
    params, history, result = draw.params, list(draw.history[: draw.position]), list(logits)
    for token in set(history[-params.repetition_window :]):
        x = logits[token]
        result[token] = x / params.repetition_penalty if x > 0 else x * params.repetition_penalty
    output = history[draw.prompt_length :]
    for token in set(output):
        result[token] -= params.presence_penalty + params.frequency_penalty * output.count(token)
    return result


def dry(logits, draw):
    settings = draw.params.dry
    text = list(draw.history[: draw.position])[-settings.window :]
    is_breaker = [token in settings.breaker_ids for token in text]
    max_n = 0
    for i in range(1, min(len(text), settings.max_length) + 1):
        if is_breaker[-i]:
            break
        max_n = i
    if max_n <= settings.allowed_length:
        return logits
    lengths = [0] * len(logits)
    endpoints = [index for index, token in enumerate(text) if token == text[-1]][:-1]
    for index in reversed(endpoints[-settings.max_occurrences :]):
        matched = 0
        for u in range(1, min(index, max_n) + 1):
            if is_breaker[index - u] or text[index - u] != text[-u - 1]:
                break
            matched = u
        if matched:
            lengths[text[index + 1]] = max(lengths[text[index + 1]], matched + 1)
            if matched + 1 >= settings.early_exit_length:
                break
    return [
        x - settings.multiplier * settings.base ** (n - settings.allowed_length)
        if n and n >= settings.allowed_length
        else x
        for x, n in zip(logits, lengths, strict=True)
    ]


def temperature(logits, draw):
    params, count = draw.params, sum(x > DROPPED for x in logits)
    low, high = max(params.temperature - params.dynatemp_range, 0), params.temperature + params.dynatemp_range
    share = entropy(softmax(logits)) / math.log(count) if count > 1 else 1
    return [x / (low + (high - low) * share**params.dynatemp_exponent) for x in logits]


def top_n_sigma(logits, draw):
    floor = max(logits) - draw.params.top_n_sigma * statistics.pstdev(x for x in logits if x > DROPPED)
    return keeping(logits, [x >= floor for x in logits])


def top_k(logits, draw):
    floor = min(sorted(logits, reverse=True)[: draw.params.top_k])
    return keeping(logits, [x >= floor for x in logits])


def top_p(logits, draw):
    return shortest_run(logits, lambda q: -q, draw.params.top_p)


def top_a(logits, draw):
    return from_floor(logits, draw.params.top_a * max(softmax(logits)) ** 2)


def min_p(logits, draw):
    return from_floor(logits, draw.params.min_p * max(softmax(logits)))


def tfs(logits, draw):
    p = sorted(softmax(logits), reverse=True)
    bends = [abs(p[i] - 2 * p[i + 1] + p[i + 2]) for i in range(len(p) - 2)]
    total = sum(bends)
    kept = [p[0]] + [p[i + 1] for i, running in enumerate(accumulate(bends)) if running / total <= draw.params.tfs]
    return from_floor(logits, min(kept))


def eta_cutoff(logits, draw):
    eta = draw.params.eta_cutoff
    return from_floor(logits, min(eta, math.sqrt(eta) * math.exp(-entropy(softmax(logits)))))


def epsilon_cutoff(logits, draw):
    return from_floor(logits, draw.params.epsilon_cutoff)


def typical_p(logits, draw):
    expected = entropy(softmax(logits))
    return shortest_run(logits, lambda q: abs(-math.log(q) - expected), draw.params.typical_p)


def quadratic(logits, draw):
    peak, f, c = max(logits), draw.params.smoothing_factor, draw.params.smoothing_curve
    return [
        peak - f * (3 - c) * (x - peak) ** 2 / 2 + f * (c - 1) * (x - peak) ** 3 / 2 if x > DROPPED else x
        for x in logits
    ]


def xtc(logits, draw):
    """When it strikes."""
    p = softmax(logits)
    spared = min((q for q in p if q >= draw.params.xtc_threshold), default=1)
    return keeping(logits, [q <= spared for q in p])


def mirostat(logits, draw):
    mu = 2 * draw.params.mirostat_tau - draw.params.mirostat_eta * draw.excess_surprise
    return from_floor(logits, 2**-mu)
