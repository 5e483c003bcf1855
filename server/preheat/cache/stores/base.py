"""What a tier needs of its store, and what a store needs of the device."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from preheat.cache.keys import Retention, Selection
from preheat.cache.nodes import PageNode

Buffer = NDArray[np.uint8]
Fetch = Callable[[PageNode, Buffer], bool]
"""Copies a node's KV from the device into a buffer. False if it was evicted meanwhile."""


class Row(NamedTuple):
    """A page as the disk's catalog lists it."""

    key: bytes
    parent: bytes
    depth: int
    tokens: bytes
    tenant: str
    owner: bytes
    used_at: float
    rank: float
    pinned_until: float
    model: bytes
    size: int


def tidy_interval(expiry_seconds: float) -> float:
    """The most seconds by which a stored page outlives its expiry."""
    return min(max(expiry_seconds / 100, 1), 3600)


class PageMover(Protocol):
    """Copies pages between the device and main memory. Any thread may call it, while steps run."""

    @property
    def page_bytes(self) -> int: ...

    def host_buffers(self, count: int) -> Buffer: ...

    def read_page(self, page: int, num_tokens: int, target: Buffer) -> None: ...

    def begin_load(self) -> None:
        """Call it once before a load's first `write_pages`. It waits for the steps in flight."""

    def write_pages(self, pages: Sequence[int], sources: Sequence[Buffer]) -> None: ...


class Store(Protocol):
    name: str
    retention: Retention
    """What a page must allow to be saved here."""
    tidy_seconds: float

    @property
    def capacity_pages(self) -> int: ...

    def save(self, nodes: Sequence[PageNode], fetch: Fetch) -> tuple[list[PageNode], list[bytes]]:
        """Returns the nodes that are now stored, and the keys of pages that had to go."""

    def load(self, nodes: Sequence[PageNode], pages: Sequence[int]) -> int:
        """Copy the nodes' KV into these device pages. Returns how many were copied before the first missing one."""

    def touch(self, nodes: Sequence[PageNode]) -> list[bytes]:
        """Take note of new ranks and pins. Returns the keys of those that turn out to be gone."""

    def drop(self, keys: Sequence[bytes]) -> None: ...

    def erase(self, selection: Selection) -> None: ...

    def tidy(self) -> set[bytes]:
        """Called at the start, and then every `tidy_seconds`. Returns the keys of the pages that remain."""
