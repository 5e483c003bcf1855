"""KV in main memory, under a GPU."""

import threading
import time
from collections.abc import Sequence

from preheat.cache.eviction import EvictionQueue
from preheat.cache.keys import Retention, Selection
from preheat.cache.nodes import PageNode
from preheat.cache.stores.base import Buffer, Fetch, PageMover

_SLAB_BYTES = 1 << 28  # Pinning memory is slow, so it is done one slab at a time as the tier fills.


class RamStore:
    name = "ram"
    retention = Retention.MEMORY
    tidy_seconds = 3600.0

    def __init__(self, max_bytes: int, mover: PageMover) -> None:
        self._mover = mover
        self._unallocated_bytes = max_bytes
        self.capacity_pages = max_bytes // mover.page_bytes
        self._free: list[Buffer] = []
        self._entries: dict[bytes, tuple[PageNode, Buffer]] = {}
        self._order = EvictionQueue(self.capacity_pages)
        self._lock = threading.RLock()  # It keeps a buffer from being reused while a load reads it.

    def save(self, nodes: Sequence[PageNode], fetch: Fetch) -> tuple[list[PageNode], list[bytes]]:
        evicted = []
        for node in nodes:
            self.drop([node.key])
            self._order.put(node, time.time())
            if not (self._free or self._allocate()):
                evicted.append((victim := self._order.pop(node.root.owner.tenant, time.time())).key)
                self.drop([victim.key])
                if victim is node:
                    continue
            if fetch(node, self._free[-1]):
                self._entries[node.key] = node, self._free.pop()
            else:
                self._order.discard(node)
        return [node for node in nodes if node.key in self._entries], evicted

    def load(self, nodes: Sequence[PageNode], pages: Sequence[int]) -> int:
        with self._lock:
            count = next((index for index, node in enumerate(nodes) if node.key not in self._entries), len(nodes))
            self._mover.write_pages(pages[:count], [self._entries[node.key][1] for node in nodes[:count]])
        return count

    def touch(self, nodes: Sequence[PageNode]) -> list[bytes]:
        for node in nodes:
            if node in self._order:
                self._order.put(node, time.time())
        return [node.key for node in nodes if node not in self._order]

    def drop(self, keys: Sequence[bytes]) -> None:
        with self._lock:
            for node, buffer in filter(None, (self._entries.pop(key, None) for key in keys)):
                self._order.discard(node)
                self._free.append(buffer)

    def erase(self, selection: Selection) -> None:
        self.drop([key for key, (node, _) in self._entries.items() if selection.covers(node.root.owner)])

    def tidy(self) -> set[bytes]:
        return set(self._entries)

    def _allocate(self) -> bool:
        # The size is a power of two, since torch rounds pinned allocations up to one.
        size = min(_SLAB_BYTES, 1 << self._unallocated_bytes.bit_length() >> 1)
        if count := size // self._mover.page_bytes:
            self._unallocated_bytes -= size
            self._free += list(self._mover.host_buffers(count))
        return bool(count)
