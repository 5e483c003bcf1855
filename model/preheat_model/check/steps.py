"""Runs the probe through a back end in steps of every kind and size, and compares their logits with plain torch's."""

from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from preheat_model.backends.base import Backend
from preheat_model.batch import PAGE_SIZE, Batch, Chunk, pages_for
from preheat_model.check.comparison import Comparison
from preheat_model.check.probe import Deviation, Probe
from preheat_model.decoder import Decoder

_PRODUCT_LIMIT = 1e-3


class Extent(NamedTuple):
    """How much of the pool the check uses. A small pool or context gets a smaller check."""

    num_tokens: int
    num_own_pages: int
    """For the steps to write to, beside two copies of the probe's KV."""

    @classmethod
    def fitting(cls, backend: Backend, num_pages: int, max_context: int) -> Self:
        num_tokens = min(backend.probe_length, max_context, num_pages // 3 * PAGE_SIZE)
        wanted = max(backend.max_logit_rows, pages_for(num_tokens))
        return cls(num_tokens, min(wanted, num_pages - 2 * pages_for(num_tokens)))


class _Span(NamedTuple):
    """Tokens of the probe to compute again, on top of one copy of its KV."""

    start: int
    stop: int
    copy: int = 0


class StepCheck:
    def __init__(self, decoder: Decoder, probe: Probe, extent: Extent, num_pages: int) -> None:
        self._decoder = decoder
        self._backend = decoder.backend
        self._probe = probe
        self._length = extent.num_tokens
        # The pool's last pages have the largest offsets, which is where 32-bit arithmetic overflows.
        size = pages_for(self._length)
        used = range(num_pages - 2 * size - extent.num_own_pages, num_pages)
        shuffled: list[int] = np.random.default_rng(0).permutation(used).tolist()
        self.copies = (shuffled[:size], shuffled[size : 2 * size])
        self.own_pages = shuffled[2 * size :]
        self._num_rounds = 4 if self._backend.is_asynchronous else 2

    def compare(self) -> Iterator[Comparison]:
        if errors := self._backend.product_errors():
            yield _judge("Quantized products", [Deviation(error, _PRODUCT_LIMIT) for error in errors])
        yield self._compare_prefill()
        self._backend.pool.copy_pages(list(zip(*self.copies, strict=True)))
        sizes = self._backend.step_sizes
        most_streams = min(self._backend.max_logit_rows, len(self.own_pages))
        counts = sorted({min(size, most_streams) for size in sizes})
        lengths = sorted({min(size, self._length) for size in sizes})
        shared = sorted({min(count, most_streams) for count in (2, 6, counts[-1])})
        yield self._compare(f"Decoding, {_range_of(counts)} streams", list(map(self._separate_streams, counts)))
        yield self._compare(f"A shared prefix, {_range_of(shared)} streams", list(map(self._sharing_streams, shared)))
        yield self._compare(f"Prompts of {_range_of(lengths)} tokens", list(map(self._short_prompt, lengths)))

    def _compare_prefill(self) -> Comparison:
        """The first step is most of the probe. The second starts inside a page, on top of the first's KV."""
        positions = self._probe.positions
        middle = positions[len(positions) * 7 // 8] + 1
        deviations = []
        for start, stop in ((0, middle), (middle, self._length)):
            if start < stop:
                logits = self._forward([Chunk(start, stop, self.copies[0])])
                deviations.append(self._probe.deviation(logits, [stop - 1]))
        return _judge(f"Prefill of {self._length} tokens", deviations)

    def _separate_streams(self, count: int) -> list[_Span]:
        """Neighbours read different copies, so they share nothing. The first has the longest context."""
        positions = self._probe.positions
        picked = np.random.default_rng(count).choice(positions, count - 1).tolist()
        return [_Span(position, position + 1, row % 2) for row, position in enumerate([positions[-1], *picked])]

    def _sharing_streams(self, count: int) -> list[_Span]:
        later_half = self._probe.positions[len(self._probe.positions) // 2 :]
        return [_Span(position, position + 1) for position in islice(cycle(later_half[::-1]), count)]

    def _short_prompt(self, num_tokens: int) -> list[_Span]:
        stops = [position + 1 for position in self._probe.positions if position + 1 >= num_tokens]
        stop = stops[num_tokens * 7 % len(stops)]
        return [_Span(stop - num_tokens, stop)]

    def _compare(self, name: str, steps: list[list[_Span]]) -> Comparison:
        """A race seldom ends alike twice, so each step runs again, after the others, and must give the same bits."""
        deviations = []
        checksums: dict[int, Tensor] = {}
        for _ in range(self._num_rounds):
            for index, spans in enumerate(steps):
                logits = self._run(spans)
                checksum = logits.view(torch.int32).sum(1)
                if index not in checksums:
                    checksums[index] = checksum
                    deviations.append(self._probe.deviation(logits, [span.stop - 1 for span in spans]))
                elif not torch.equal(checksum, checksums[index]):
                    return Comparison(name, False, "a step gave other logits when it was repeated")
        return _judge(name, deviations)

    def _run(self, spans: list[_Span]) -> Tensor:
        """Each span writes to pages of its own, whose slots are blank so that a missing write shows."""
        free_pages = iter(self.own_pages)
        chunks = []
        for start, stop, copy in spans:
            stored = self.copies[copy]
            first = start // PAGE_SIZE
            own = list(islice(free_pages, pages_for(stop) - first))
            for index, page in enumerate(own, first):
                self._backend.pool.write_page(page, self.first_slots(stored[index], max(start - index * PAGE_SIZE, 0)))
            chunks.append(Chunk(start, stop, [*stored[:first], *own]))
        return self._forward(chunks)

    def first_slots(self, page: int, num_slots: int) -> Tensor:
        """A copy of a page, in words, that is blank after so many slots."""
        words = self._backend.pool.read_page(page)
        self._backend.pool.blank_slots(words, num_slots)
        return words

    def _forward(self, chunks: list[Chunk]) -> Tensor:
        batch = Batch.of(chunks)
        return self._decoder.forward(batch, self._probe.token_ids[batch.positions])


def _judge(name: str, deviations: list[Deviation]) -> Comparison:
    worst = max(deviations, key=lambda deviation: deviation.share_of_limit)
    return Comparison(name, worst.error <= worst.limit, f"error {worst.error:.2g}, limit {worst.limit:.2g}")


def _range_of(counts: Sequence[int]) -> str:
    return f"{counts[0]} to {counts[-1]}"
