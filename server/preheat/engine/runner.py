"""Runs a planned step on the device."""

import time
from array import array
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from weakref import WeakValueDictionary

import numpy as np

from preheat.engine.messages import Job, MemoryLimit
from preheat.engine.step import Step
from preheat_model.backends.choose import host_threads
from preheat_model.batch import Batch, Chunk
from preheat_model.check.bandwidth import measure_read_rate
from preheat_model.check.weight_bytes import bytes_read_per_token
from preheat_model.decoder import Decoder
from preheat_model.sampling.choose import choose_sampler
from preheat_model.sampling.grammar import GrammarCompiler, Mask, Matcher
from preheat_model.sampling.params import Draw, SamplingParams
from preheat_model.sampling.sampler import Samples, made_up_draw
from preheat_model.sampling.token_filter import narrowed

_MEASURED_BYTES = 448 << 20  # This fits into the memory that a GPU keeps spare.


class Runner:
    def __init__(self, decoder: Decoder, grammars: GrammarCompiler) -> None:
        self._decoder = decoder
        self._grammars = grammars
        self.sampler = choose_sampler(decoder.backend)
        self.least_step_seconds = 0.0
        """What a step of one token took in the warm-up."""
        decoder.backend.drawn = self.sampler.drawn
        self._compiler = ThreadPoolExecutor(2, "grammar")
        self._masker = ThreadPoolExecutor(1, "masks")
        self._grammars_in_use = WeakValueDictionary[Hashable, Future[Matcher]]()
        self.is_asynchronous = decoder.backend.is_asynchronous

    def copy_pages(self, copies: list[tuple[int, int]]) -> None:
        self._decoder.backend.pool.copy_pages(copies)

    def run_costliest(self) -> None:
        """Run the step that takes the most memory."""
        self.sampler.run_costliest(self._decoder.run_costliest())

    def warm_up(self) -> None:
        """Run first steps outside the scheduler, so that none of their KV is published."""
        self._decoder.warm_up()
        draw = made_up_draw(SamplingParams(top_p=0.9, repetition_penalty=1.1, top_logprobs=1))
        started_at = time.perf_counter()
        self.launch(Step([], [Chunk(0, 1, [0])], [draw], array("i", [0]))).read()
        self.least_step_seconds = time.perf_counter() - started_at

    def measure_memory(self, num_threads: int | None) -> MemoryLimit:
        backend = self._decoder.backend
        with host_threads(num_threads):
            read_rate = measure_read_rate(backend.device, _MEASURED_BYTES)
        return MemoryLimit(read_rate, bytes_read_per_token(self._decoder))

    def compile_grammar(self, job: Job) -> Future[Matcher]:
        """Compile the job's grammar. Live jobs of one scope that have the same grammar share the result."""
        assert job.grammar
        key = (job.scope, job.grammar, job.stop_token_ids)
        if (compiling := self._grammars_in_use.get(key)) is None:
            compiling = self._compiler.submit(self._grammars.compile, job.grammar, job.stop_token_ids)
            self._grammars_in_use[key] = compiling
        return compiling

    def launch(self, step: Step) -> Samples:
        batch = Batch.of(step.chunks)
        masks = self.start_masks(step.draws)
        logits = self._decoder.forward(batch, np.array(step.token_ids, np.int64))
        return self.sampler.sample(logits, step.draws, masks())

    def start_masks(self, draws: list[Draw]) -> Callable[[], dict[int, Mask]]:
        """Compute the rows' masks beside a forward pass. The function that is returned waits for them."""
        if any(draw.matcher or draw.token_filter for draw in draws):
            return self._masker.submit(_masks, draws).result
        return dict


def _masks(draws: list[Draw]) -> dict[int, Mask]:
    masks = {}
    for row, draw in enumerate(draws):
        if draw.matcher:
            masks[row] = draw.matcher.mask_after(draw.output, ends_in_draft=bool(draw.num_drafted))
        if draw.token_filter:
            allowed = draw.token_filter.mask_at(draw.history, draw.prompt_length, draw.position)
            masks[row] = narrowed(masks[row], allowed) if row in masks else allowed
    return masks
