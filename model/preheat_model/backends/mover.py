"""Copies pages of KV between the pool and main memory, from any thread, while steps run."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from numpy.typing import NDArray

from preheat_model.backends.pool import KvPool
from preheat_model.batch import PAGE_SIZE


class KvMover:
    def __init__(self, pool: KvPool) -> None:
        self._pool = pool
        self._is_cuda = pool.device.type == "cuda"
        self.page_bytes = pool.page_bytes
        # Streams of their own, so that copies overlap the steps and each other. Their small kernels go first.
        streams = (torch.cuda.Stream(pool.device, priority=-1) if self._is_cuda else None for _ in range(2))
        self._reads, self._writes = streams

    def host_buffers(self, count: int) -> NDArray[np.uint8]:
        """[count, page_bytes], pinned where that lets a GPU copy by itself."""
        return torch.empty(count, self.page_bytes, dtype=torch.uint8, pin_memory=self._is_cuda).numpy()

    def read_page(self, page: int, num_tokens: int, target: NDArray[np.uint8]) -> None:
        """The page's step must have finished. Later slots hold what an earlier user left, so they are blanked."""
        words = torch.frombuffer(target, dtype=self._pool.word)
        with self._on(self._reads):
            words.copy_(self._pool.read_page(page), non_blocking=self._is_cuda)
        if num_tokens < PAGE_SIZE:
            self._pool.blank_slots(words, num_tokens)

    def begin_load(self) -> None:
        """A step in flight may still be using the load's pages for their last holder. Later steps are not."""
        with self._on(self._writes):
            if self._writes:
                self._writes.wait_stream(torch.cuda.default_stream(self._pool.device))

    def write_pages(self, pages: Sequence[int], sources: Sequence[NDArray[np.uint8]]) -> None:
        with self._on(self._writes):
            for page, source in zip(pages, sources, strict=True):
                words = torch.frombuffer(source, dtype=self._pool.word)
                self._pool.write_page(page, words.to(self._pool.device, non_blocking=self._is_cuda))

    @contextmanager
    def _on(self, stream: "torch.cuda.Stream | None") -> Iterator[None]:
        if stream:
            torch.cuda.set_device(stream.device)  # each thread starts on GPU 0, and would take memory there
        with torch.inference_mode(), torch.cuda.stream(stream) if stream else nullcontext():
            yield
        if stream:
            stream.synchronize()
