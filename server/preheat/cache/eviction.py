"""The order in which a tier gives up its pages."""

import heapq
import itertools
from collections.abc import Hashable
from typing import Generic, TypeVar

from preheat.cache.nodes import PageNode

Item = TypeVar("Item", bound=Hashable)


class _Heap(Generic[Item]):
    """Lowest first. An item can be taken out, or given a new place, at any time."""

    def __init__(self) -> None:
        self._entries: dict[Item, tuple[float, int, int, Item]] = {}
        self._heap: list[tuple[float, int, int, Item]] = []  # with entries that no longer count
        self._order = itertools.count()

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, item: Item) -> bool:
        return item in self._entries

    def put(self, item: Item, rank: float, depth: int) -> None:
        self._entries[item] = entry = (rank, -depth, next(self._order), item)
        heapq.heappush(self._heap, entry)
        if len(self._heap) > 2 * len(self._entries) + 1024:
            self._heap = sorted(self._entries.values())

    def discard(self, item: Item) -> None:
        self._entries.pop(item, None)

    def lowest(self) -> tuple[float, Item]:
        while self._entries.get(self._heap[0][-1]) is not self._heap[0]:
            heapq.heappop(self._heap)
        return self._heap[0][0], self._heap[0][-1]


class EvictionQueue:
    """By rank, and live pins last."""

    def __init__(self, capacity: int) -> None:
        self._max_pinned = capacity // 2
        self._plain, self._pinned = _Heap[PageNode](), _Heap[PageNode]()

    def __len__(self) -> int:
        return len(self._plain) + len(self._pinned)

    def __contains__(self, node: PageNode) -> bool:
        return node in self._plain or node in self._pinned

    def put(self, node: PageNode, now: float) -> None:
        self.discard(node)
        if node.pinned_until > now:
            self._pinned.put(node, node.pinned_until, node.depth)
        else:
            self._plain.put(node, node.rank, node.depth)

    def discard(self, node: PageNode) -> None:
        self._plain.discard(node)
        self._pinned.discard(node)

    def pop(self, now: float) -> PageNode:
        while self._pinned and self._pinned.lowest()[0] <= now:
            self.put(self._pinned.lowest()[1], now)
        # Pins may fill half of the largest tier. They must not crowd all else out of a smaller one.
        use_pinned = not self._plain or (
            len(self._pinned) > self._max_pinned and "disk" in self._pinned.lowest()[1].tiers
        )
        _, node = (self._pinned if use_pinned else self._plain).lowest()
        self.discard(node)
        return node
