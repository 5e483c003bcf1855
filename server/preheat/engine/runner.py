"""Runs a planned step on the device."""

from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from preheat.engine.step import Step
from preheat_model.batch import Batch
from preheat_model.decoder import Decoder
from preheat_model.sampling.grammar import GrammarCompiler, Mask, Matcher
from preheat_model.sampling.params import Draw
from preheat_model.sampling.sampler import Samples, sample


class Runner:
    def __init__(self, decoder: Decoder, grammars: GrammarCompiler) -> None:
        self._decoder, self._backend, self._grammars = decoder, decoder.backend, grammars
        self._compiler, self._masker = ThreadPoolExecutor(2, "grammar"), ThreadPoolExecutor(1, "masks")
        self._last: Samples | None = None
        self.is_asynchronous, self.copy_pages = decoder.backend.is_asynchronous, decoder.backend.copy_pages

    def compile_grammar(self, grammar: str, stop_token_ids: Collection[int]) -> Future[Matcher]:
        return self._compiler.submit(self._grammars.compile, grammar, stop_token_ids)

    def launch(self, step: Step) -> Samples:
        upload = self._backend.upload
        token_ids = upload(np.array(step.token_ids, np.int64))
        if step.carried:
            assert self._last
            places, rows = upload(np.array(step.carried).T.copy())
            token_ids[places] = self._last.token_ids[rows]
        batch = Batch.of(step.chunks)
        masking = self._masker.submit(_masks, step.draws) if any(draw.matcher for draw in step.draws) else None
        logits = self._decoder.forward(batch, token_ids)
        self._last = sample(logits, step.draws, upload, masking.result() if masking else {})
        return self._last


def _masks(draws: list[Draw]) -> dict[int, Mask]:
    return {row: draw.matcher.mask_after(draw.output) for row, draw in enumerate(draws) if draw.matcher}
