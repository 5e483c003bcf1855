"""Changes to single logits: biases, and penalties on tokens that have occurred."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from preheat_model.backends.base import Upload
from preheat_model.sampling.params import Draw


def penalize(logits: Tensor, draws: Sequence[Draw], upload: Upload) -> Tensor:
    """The repetition penalty covers prompt and output, presence and frequency only the output. Biases come last."""
    vocab_size = logits.shape[1]
    divisors: list[tuple[NDArray[Any], NDArray[Any]]] = []  # (places in the flat logits, amounts)
    penalties, biases = divisors.copy(), divisors.copy()
    for row, draw in enumerate(draws):
        params, first = draw.params, np.int64(row * vocab_size)
        if params.repetition_penalty != 1:
            seen = np.flatnonzero(np.bincount(draw.history[: draw.position]))
            divisors.append((first + seen, np.full(len(seen), params.repetition_penalty)))
        if params.presence_penalty or params.frequency_penalty:
            seen, counts = np.unique(draw.history[draw.prompt_length : draw.position], return_counts=True)
            penalties.append((first + seen, -params.presence_penalty - params.frequency_penalty * counts))
        if params.logit_bias:
            biases.append((first + np.array(list(params.logit_bias)), np.array(list(params.logit_bias.values()))))
    if not (divisors or penalties or biases):
        return logits

    flat = logits.clone().flatten()
    for changes in filter(None, (divisors, penalties, biases)):
        places = upload(np.concatenate([places for places, _ in changes]))
        amounts = upload(np.concatenate([amounts for _, amounts in changes], dtype=np.float32))
        old = flat[places]
        new = (old / amounts).where(old > 0, old * amounts) if changes is divisors else old + amounts
        flat[places] = new.nan_to_num()  # an extreme penalty must not leave an infinity
    return flat.view(logits.shape)
