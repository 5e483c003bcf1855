"""Runs a planned step on the device."""

import numpy as np

from preheat.engine.scheduler import Step
from preheat_model.batch import Batch
from preheat_model.decoder import Decoder
from preheat_model.sampling.sampler import Samples, sample


class Runner:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self._backend = decoder, decoder.backend
        self._last: Samples | None = None
        self.is_asynchronous, self.copy_pages = decoder.backend.is_asynchronous, decoder.backend.copy_pages

    def launch(self, step: Step) -> Samples:
        upload = self._backend.upload
        token_ids = upload(np.array(step.token_ids, np.int64))
        if step.carried:
            assert self._last
            places, rows = upload(np.array(step.carried).T.copy())
            token_ids[places] = self._last.token_ids[rows]
        logits = self._decoder.forward(Batch.of(step.chunks), token_ids)
        self._last = sample(logits, step.draws, upload)
        return self._last
