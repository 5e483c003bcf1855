"""Runs a planned step on the device."""

from collections.abc import Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from weakref import WeakValueDictionary

import numpy as np

from preheat.engine.messages import Job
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
        self._grammars_in_use = WeakValueDictionary[Hashable, Future[Matcher]]()
        self._last: Samples | None = None
        self.is_asynchronous, self.copy_pages = decoder.backend.is_asynchronous, decoder.backend.copy_pages

    def compile_grammar(self, job: Job) -> Future[Matcher]:
        """Once for all of a scope's live jobs that have it."""
        assert job.grammar
        key = (job.scope, job.grammar, job.stop_token_ids)
        if (compiling := self._grammars_in_use.get(key)) is None:
            compiling = self._compiler.submit(self._grammars.compile, job.grammar, job.stop_token_ids)
            self._grammars_in_use[key] = compiling
        return compiling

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
