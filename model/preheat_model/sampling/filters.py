"""Top-k, top-p and min-p, applied in that order. Each comes down to a lowest probability that is kept."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from preheat_model.backends.base import Upload
from preheat_model.sampling.params import SamplingParams

_FIRST_CANDIDATES = 2048  # selecting them costs about the same as selecting a few


def filter_probabilities(probabilities: Tensor, params: Sequence[SamplingParams], upload: Upload) -> Tensor:
    """Zero what the filters drop, without normalising again. Tokens tied with the last one kept are kept too."""
    vocab_size = probabilities.shape[1]
    top_k = np.array([p.top_k if 0 < p.top_k < vocab_size else 0 for p in params])
    top_p, min_p = np.array([(p.top_p, p.min_p) for p in params], np.float32).T.copy()
    floors = []
    if top_k.any() or (top_p < 1).any():
        floors.append(_rank_floor(probabilities, top_k, top_p, upload))
    if min_p.any():
        floors.append(probabilities.amax(1, keepdim=True) * upload(min_p)[:, None])
    if not floors:
        return probabilities
    # A mask of floats, because converting one of booleans takes longer than the product.
    return torch.ge(probabilities, torch.stack(floors).amax(0), out=torch.empty_like(probabilities)).mul_(probabilities)


def _rank_floor(probabilities: Tensor, top_k: np.ndarray, top_p: np.ndarray, upload: Upload) -> Tensor:
    """Sorts only as many candidates as it takes: a whole vocabulary costs more than the rest of sampling."""
    vocab_size = probabilities.shape[1]
    unbounded = (top_k == 0) & (top_p < 1)
    count = min(max(top_k.max(), _FIRST_CANDIDATES if unbounded.any() else 1), vocab_size)
    k, p = upload(top_k)[:, None], upload(top_p)[:, None]
    while True:
        ranked = _largest(probabilities, count)  # [rows, count]
        mass = ranked.cumsum(1)
        wanted = p * mass.gather(1, (k - 1).clamp(min=0)).where(k > 0, 1)
        if count == vocab_size or not unbounded.any() or not (mass[:, -1:] < wanted)[upload(unbounded)].any():
            break
        count = min(count * 8, vocab_size)
    last = (mass < wanted).sum(1, keepdim=True).where(p < 1, k - 1).clamp(0, count - 1)
    return ranked.gather(1, last).where((k > 0) | (p < 1), 0)


def _largest(probabilities: Tensor, count: int) -> Tensor:
    if probabilities.is_cpu:  # NumPy's selection and sort are vectorised, and several times as fast as torch's
        return torch.from_numpy(np.sort(np.partition(probabilities.numpy(), -count)[:, -count:])).flip(1)
    return probabilities.topk(count).values
