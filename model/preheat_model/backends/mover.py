"""Copies pages of KV between the pool and main memory, from any thread, while steps run."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from numpy.typing import NDArray

from preheat_model.backends.base import Backend
from preheat_model.batch import PAGE_SIZE


class KvMover:
    def __init__(self, backend: Backend) -> None:
        self._backend, self._is_cuda = backend, backend.device.type == "cuda"
        self._first_page = backend.kv[:, :, :, 0]
        self.page_bytes = self._first_page.nbytes
        # Streams of their own, so that copies overlap the steps and each other. Their small kernels go first.
        streams = (torch.cuda.Stream(backend.device, priority=-1) if self._is_cuda else None for _ in range(2))
        self._reads, self._writes = streams

    def host_buffers(self, count: int) -> NDArray[np.uint8]:
        """[count, page_bytes], pinned where that lets a GPU copy by itself."""
        return torch.empty(count, self.page_bytes, dtype=torch.uint8, pin_memory=self._is_cuda).numpy()

    def read_page(self, page: int, num_tokens: int, target: NDArray[np.uint8]) -> None:
        """The page's step must have finished. Later slots hold what an earlier user left, so they are blanked."""
        words = torch.frombuffer(target, dtype=self._backend.word)
        with self._on(self._reads):
            words.copy_(self._backend.read_page(page).view(-1), non_blocking=self._is_cuda)
        if num_tokens < PAGE_SIZE:
            self._backend.blank_slots(words.view(self._first_page.dtype).view(self._first_page.shape), num_tokens)

    def begin_load(self) -> None:
        """A step in flight may still be using the load's pages for their last holder. Later steps are not."""
        with self._on(self._writes):
            if self._writes:
                self._writes.wait_stream(torch.cuda.default_stream(self._backend.device))

    def write_pages(self, pages: Sequence[int], sources: Sequence[NDArray[np.uint8]]) -> None:
        with self._on(self._writes):
            for page, source in zip(pages, sources, strict=True):
                words = torch.frombuffer(source, dtype=self._backend.word)
                self._backend.write_page(page, words.to(self._backend.device, non_blocking=self._is_cuda))

    @contextmanager
    def _on(self, stream: "torch.cuda.Stream | None") -> Iterator[None]:
        if stream:
            torch.cuda.set_device(stream.device)  # each thread starts on GPU 0, and would take memory there
        with torch.inference_mode(), torch.cuda.stream(stream) if stream else nullcontext():
            yield
        if stream:
            stream.synchronize()
