"""The order in which a tier gives up its pages."""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import Generic, TypeVar

from preheat.cache.nodes import PageNode

Item = TypeVar("Item", bound=Hashable)

_ACTIVE_SECONDS = 3600


def fair_shares(last_uses: Mapping[str, float], capacity: int, now: float) -> dict[str, int]:
    """The room that each tenant keeps, however busy the others are. Recently active tenants get equal parts."""
    active = [tenant for tenant, used_at in last_uses.items() if used_at > now - _ACTIVE_SECONDS]
    return dict.fromkeys(last_uses, 0) | {tenant: capacity // len(active) for tenant in active}


class _Heap(Generic[Item]):
    """A min-heap whose items can be removed, or given a new priority, at any time."""

    def __init__(self) -> None:
        self._entries: dict[Item, tuple[float, int, int, Item]] = {}
        self._heap: list[tuple[float, int, int, Item]] = []  # It also holds stale entries.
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

    def discard(self, item: Item) -> bool:
        return self._entries.pop(item, None) is not None

    def lowest(self) -> tuple[float, Item]:
        while self._entries.get(self._heap[0][-1]) is not self._heap[0]:
            heapq.heappop(self._heap)
        return self._heap[0][0], self._heap[0][-1]


class EvictionQueue:
    """Evicts the lowest-ranked pages of tenants that have more than their share. Pinned pages go last."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._size = 0
        self._plain = defaultdict[str, _Heap[PageNode]](_Heap)
        self._pinned = _Heap[PageNode]()
        self._last_uses: dict[str, float] = {}

    def __len__(self) -> int:
        return self._size

    def __contains__(self, node: PageNode) -> bool:
        return node in self._plain.get(node.root.owner.tenant, ()) or node in self._pinned

    def put(self, node: PageNode, now: float) -> None:
        self.discard(node)
        self._size += 1
        if node.pinned_until > now:
            self._pinned.put(node, node.pinned_until, node.depth)
        else:
            tenant = node.root.owner.tenant
            self._plain[tenant].put(node, node.rank, node.depth)
            self._last_uses[tenant] = max(self._last_uses.get(tenant, 0), node.used_at)

    def discard(self, node: PageNode) -> None:
        pages = self._plain.get(tenant := node.root.owner.tenant)
        if pages is not None and pages.discard(node):
            self._size -= 1
            if not pages:
                del self._plain[tenant]
                self._last_uses.pop(tenant, None)
        elif self._pinned.discard(node):
            self._size -= 1

    def num_shielded_from(self, taker: str, now: float) -> int:
        shares = self._shares(taker, now)
        return sum(min(len(pages), shares[tenant]) for tenant, pages in self._plain.items() if tenant != taker)

    def pop(self, taker: str, now: float) -> PageNode:
        """Choose the page to evict so that the tenant `taker` can have it."""
        while self._pinned and self._pinned.lowest()[0] <= now:
            self.put(self._pinned.lowest()[1], now)
        # Pins may fill half of the largest tier. They must not crowd all else out of a smaller one.
        is_crowded = len(self._pinned) > self._capacity // 2 and "disk" in self._pinned.lowest()[1].tiers
        if is_crowded or not self._plain:
            _, node = self._pinned.lowest()
        else:
            _, node = self._next_to_give(taker, now).lowest()
        self.discard(node)
        return node

    def _next_to_give(self, taker: str, now: float) -> _Heap[PageNode]:
        givers = list(self._plain.values())
        if len(givers) == 1:
            return givers[0]
        shares = self._shares(taker, now)
        greedy = [pages for tenant, pages in self._plain.items() if len(pages) > shares[tenant]]
        givers = greedy or ([self._plain[taker]] if taker in self._plain else givers)
        return min(givers, key=lambda pages: pages.lowest()[0])

    def _shares(self, taker: str, now: float) -> dict[str, int]:
        return fair_shares(self._last_uses | {taker: now}, self._capacity, now)
