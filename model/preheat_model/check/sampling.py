"""Compares a device's sampler, with its kernels and graphs, with the same sampler on NumPy."""

from array import array
from dataclasses import replace

import torch
from torch import Tensor

from preheat_model.check.comparison import Comparison
from preheat_model.sampling.arrays import HostArrays
from preheat_model.sampling.params import Draw, SamplingParams
from preheat_model.sampling.sampler import Sampler

_NUM_CASES = 16
_SPREAD = 8  # This leaves a few likely tokens, as a real model does.
_NUM_ROUNDS = 2
_MAX_DIFFERING_CASES = 1  # Rounding may move a draw that falls on the edge between two tokens.

# No graph holds these, so they are launched operation by operation.
_UNUSUAL_PARAMS = [
    SamplingParams(typical_p=0.9, top_logprobs=5),
    SamplingParams(top_k=200, top_p=0.95, logit_bias={0: 5}, repetition_penalty=1.5, repetition_window=2),
]


def compare_sampler(sampler: Sampler, logits: Tensor) -> Comparison:
    """`logits` is where the back end leaves a step's, [rows, vocabulary]. It is overwritten."""
    cases = _SPREAD * torch.randn(_NUM_CASES, logits.shape[1], generator=torch.Generator().manual_seed(0))
    on_device = cases.to(logits.device)
    histories = [array("i", best) for best in cases.topk(4).indices.tolist()]
    sizes = sorted({1, len(logits), *sampler.graph_sizes})
    examples = [*sampler.recorded_params, *_UNUSUAL_PARAMS]
    name = f"Sampling, {len(examples)} settings on 1 to {sizes[-1]} streams"
    worst = 0
    for params in examples:
        draws = [
            Draw(replace(params, seed=case), 0, len(history), history, 2) for case, history in enumerate(histories)
        ]
        expected = Sampler(HostArrays(), _NUM_CASES).sample(cases.clone(), draws).read()
        for size in sizes:
            differing = set()
            for first in [*range(0, _NUM_CASES, size)] * _NUM_ROUNDS:
                rows = [case % _NUM_CASES for case in range(first, first + size)]
                logits[:size] = on_device[rows]
                found = sampler.sample(logits[:size], [draws[case] for case in rows]).read()
                for case, sample in zip(rows, found, strict=True):
                    if sample.token_id != expected[case].token_id or not sample.is_finite:
                        differing.add(case)
            worst = max(worst, len(differing))
    detail = f"{worst} of {_NUM_CASES} draws differ, limit {_MAX_DIFFERING_CASES}"
    return Comparison(name, worst <= _MAX_DIFFERING_CASES, detail)
