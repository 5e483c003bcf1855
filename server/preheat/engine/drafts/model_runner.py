"""Runs the draft model's passes on the device. The target model's sampler draws their tokens."""

from array import array
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from preheat.engine.runner import Runner
from preheat_model.batch import Batch, Chunk
from preheat_model.decoder import Decoder
from preheat_model.sampling.params import Draw, Guessed, SamplingParams
from preheat_model.sampling.sampler import made_up_draw


class DraftRunner:
    def __init__(self, decoder: Decoder, target: Runner, target_vocab_size: int) -> None:
        """The vocabularies may be padded to different sizes. An id that the draft model lacks is read as its last."""
        self._decoder = decoder
        self._target = target
        self._target_vocab_size = target_vocab_size
        self._last_id = decoder.spec.vocab_size - 1
        self.is_asynchronous = decoder.backend.is_asynchronous
        self.max_step_tokens = decoder.backend.max_step_tokens
        self.max_rows = decoder.backend.max_logit_rows
        self.max_context = decoder.backend.max_context

    def copy_pages(self, copies: list[tuple[int, int]]) -> None:
        self._decoder.backend.pool.copy_pages(copies)

    def warm_up(self) -> None:
        self._decoder.warm_up()
        self.prefill([Chunk(0, 1, [0])], array("i", [0]))
        self.guess([Chunk(0, 1, [0])], array("i", [0]), [made_up_draw(SamplingParams(temperature=0))])()

    def prefill(self, chunks: list[Chunk], token_ids: "array[int]") -> list[bool]:
        return self._forward(chunks, token_ids).amax(1).isfinite().tolist()

    def guess(self, chunks: list[Chunk], token_ids: "array[int]", draws: list[Draw]) -> Callable[[], list[Guessed]]:
        sampler = self._target.sampler
        if token_ids[0] < 0:
            torch.clamp(sampler.drawn, max=self._last_id, out=self._decoder.backend.drawn)
        masks = self._target.start_masks(draws)
        logits = sampler.adopt(self._forward(chunks, token_ids), self._target_vocab_size)
        return sampler.guess(logits, draws, masks())

    def _forward(self, chunks: list[Chunk], token_ids: "array[int]") -> Tensor:
        return self._decoder.forward(Batch.of(chunks), np.minimum(np.array(token_ids, np.int64), self._last_id))
